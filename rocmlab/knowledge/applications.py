"""The applications that rocmlab knows, such as ComfyUI. Each is one file in `data/applications`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pydantic import Field

from rocmlab.knowledge import files
from rocmlab.knowledge.switch_entries import Switch
from rocmlab.model.resources import DATA


class ServerProtocol(files.DataEntry):
    """How an application is asked for work, and how to tell that this is done.

    A request's pattern must match the whole of its method and path, as in `POST /api/prompt`, with no query.
    """

    work: tuple[str, ...] = Field(min_length=1)  # patterns of the requests that make it compute
    also: tuple[str, ...] = ()  # and of those that these need, or that fetch their result. No other is resent
    ready: str = ""  # a path that answers with 200 once it takes work
    queue: str = ""  # a path that tells whether work is left
    idle: str = ""  # a pattern in that path's reply once none is
    reply_errors: tuple[str, ...] = ()  # patterns in a reply that has failed in spite of its status 200
    when_imported: bool = False  # a script that imports the application serves in this way too


class NodeGraph(files.DataEntry):
    """Where an application that runs a graph of nodes keeps the node that is running."""

    module: str
    variable: str  # a ContextVar in that module
    attribute: str  # of that variable's value: the node's id
    model_inputs: tuple[str, ...]  # the names of the inputs through which a node gets a model


class OwnFolder(files.DataEntry):
    """How the folder of an application that is unpacked or cloned is known, and what starts it."""

    files: tuple[str, ...] = Field(min_length=1)  # all of these are in it
    scripts: tuple[str, ...] = Field(min_length=1)  # the Python scripts that start it, the usual one first
    start_scripts: tuple[str, ...] = ()  # the usual .bat and .sh files, from that folder; the likeliest first
    names: tuple[str, ...] = ()  # one of these is usually part of the folder's name, in lower case


class OwnPackage(files.DataEntry):
    """How an application that pip installs is started. A script may also import it."""

    name: str  # as it is imported
    also_imported: tuple[str, ...] = ()  # other packages whose import counts as its own
    starts: tuple[str, ...] = ()  # commands and modules with their first arguments, such as `vllm serve`


class CommandLine(files.DataEntry):
    """Where an application's flags and variables are declared, and what its command line can say."""

    declared_in: tuple[str, ...] = ()  # globs of source files, from its folder or its package
    declaration: str = r"""["']{flag}["']\s*[,)]"""  # a flag's pattern there; {name} is it as an identifier
    variable: str = ""  # a variable whose words it adds to its command line
    cpu_flags: tuple[str, ...] = ()  # with one of these it uses no GPU


class Application(files.DataEntry):
    """One file of `data/applications`."""

    title: str
    sources: tuple[str, ...] = Field(min_length=1)
    read: str  # the versions whose source the file was written from
    ran: str = ""  # the version that rocmlab has really run, if any
    on_amd: tuple[str, ...] = ()  # what it does by default on an AMD GPU, in sentences
    folder: OwnFolder | None = None
    package: OwnPackage | None = None
    command_line: CommandLine = CommandLine()
    parts: dict[str, str] = Field(default_factory=dict)  # patterns for a call's site; the first that fits
    switches: dict[str, Switch] = Field(default_factory=dict)  # the likeliest to help first
    log_errors: tuple[str, ...] = ()  # patterns of a line that reports an error, with its text as group 1
    server: ServerProtocol | None = None
    nodes: NodeGraph | None = None


@cache
def applications() -> Mapping[str, Application]:
    """Return every application by its file's name."""
    return files.read_folder(DATA / "applications", Application)


def application_in(folder: Path) -> str:
    """Return the name of the application whose own folder this is, or an empty string.

    A fork has the files of its original too, so the application that is known by the most files wins.
    """
    matches = {
        name: len(application.folder.files)
        for name, application in applications().items()
        if application.folder and all(os.path.isfile(folder / file) for file in application.folder.files)  # noqa: PTH113  # Path.is_file raises in a folder that may not be read
    }
    return max(matches, key=matches.__getitem__, default="")
