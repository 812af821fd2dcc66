"""The applications that rocmlab knows, such as ComfyUI. Each is one file in `data/applications`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from pydantic import Field

from rocmlab.knowledge import files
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


class NodeGraph(files.DataEntry):
    """Where an application that runs a graph of nodes keeps the node that is running."""

    module: str
    variable: str  # a ContextVar in that module
    attribute: str  # of that variable's value: the node's id
    model_inputs: tuple[str, ...]  # the names of the inputs through which a node gets a model


class Application(files.DataEntry):
    """One file of `data/applications`."""

    title: str
    sources: tuple[str, ...] = Field(min_length=1)
    log_errors: tuple[str, ...] = ()  # patterns of a line that reports an error, with its text as group 1
    server: ServerProtocol | None = None
    nodes: NodeGraph | None = None


@cache
def applications() -> Mapping[str, Application]:
    """Return every application by its file's name."""
    return files.read_folder(DATA / "applications", Application)
