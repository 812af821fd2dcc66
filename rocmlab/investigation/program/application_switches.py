"""The switches of a program's own applications, checked against its command line and the installed source."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rocmlab.engine.installations import package_folders
from rocmlab.investigation.program.application import UsedApplication, applications_of, source_text
from rocmlab.investigation.program.program import Program, split_arguments
from rocmlab.knowledge.applications import CommandLine, applications
from rocmlab.knowledge.switch_entries import Switch, SwitchValue
from rocmlab.knowledge.switches import general_switches, owner_of, switch_value, switches_of
from rocmlab.model.case import DEFAULT
from rocmlab.model.errors import LabError
from rocmlab.worker.launch import with_flags


def variable_of(program: Program, name: str) -> str:
    """Return the value that a program starts with for a variable: its launcher's, or else the lab's."""
    return program.env.get(name, os.environ.get(name)) or ""


def _editable_projects(site: Path, package: str) -> Iterator[Path]:
    """Yield the folder from which a package was installed with `pip install -e`."""
    for record in site.glob(f"{package}-*.dist-info/direct_url.json"):
        with suppress(ValueError, KeyError, TypeError):
            project = Path(url2pathname(urlsplit(json.loads(source_text(record))["url"]).path))
            yield from (project, project / "src")


def _package_folder(program: Program, package: str) -> Path | None:
    """Return the folder from which the program's Python imports a package, as far as files tell."""
    places = [program.folder] if program.module else []
    places += [
        program.folder / entry for entry in variable_of(program, "PYTHONPATH").split(os.pathsep) if entry
    ]
    for site in package_folders(program.python) if program.python else ():
        places += [site, *_editable_projects(site, package)]
    return next((place / package for place in places if any(place.glob(f"{package}/__init__.py"))), None)


def _installed_source(program: Program, used: UsedApplication) -> str:
    """Return the source in which an application declares its settings, or nothing if it is not found."""
    package = used.entry.package
    root = _package_folder(program, package.name) if package else used.folder
    if not root:
        return ""
    return "\n".join(
        source_text(file) for glob in used.entry.command_line.declared_in for file in root.glob(glob)
    )


class InstalledSettings:
    """What one application of a program can be given, and what it is given already."""

    def __init__(self, program: Program, used: UsedApplication) -> None:
        self._program, self._used = program, used
        self._source = _installed_source(program, used)

    def words_in_variable(self) -> list[str]:
        """Return the words that the application adds to its command line from a variable."""
        with suppress(LabError):
            return split_arguments(variable_of(self._program, self._used.entry.command_line.variable))
        return []

    def given(self, flags: Sequence[str]) -> list[str]:
        """Return those of these flags that the application is started with."""
        words = {word.partition("=")[0] for word in (*self._program.args, *self.words_in_variable())}
        return [flag for flag in flags if flag in words]

    def _flag_source(self) -> str:
        """Return the source that reads the flags. For an imported application that is the script."""
        if not self._used.is_imported:
            return self._source
        return source_text(self._used.script) if self._used.script else ""

    def _declares(self, flag: str) -> bool:
        command_line = CommandLine() if self._used.is_imported else self._used.entry.command_line
        name = flag.lstrip("-").replace("-", "_")
        pattern = command_line.declaration.replace("{flag}", re.escape(flag)).replace(
            "{name}", re.escape(name)
        )
        return bool(self.given([flag]) or re.search(pattern, self._flag_source()))

    @property
    def is_checked(self) -> bool:
        """Whether the source was found that declares the flags. If not, it seems to lack them all."""
        return bool(self._source) or self._used.is_imported

    def lacks(self, value: SwitchValue) -> list[str]:
        """Return a value's flags and variables that the installed version does not have."""
        if value.needs:
            lacking = [] if re.search(value.needs, self._flag_source()) else value.flags
        else:
            lacking = [flag for flag in value.flags if not self._declares(flag)]
        if self._source:  # else they are let through: a variable that is not read does no harm
            lacking += [name for name in value.env if not re.search(rf"\b{name}\b", self._source)]
        return lacking

    def has_already(self, value: SwitchValue) -> bool:
        """Return whether the program's flags and variables are as the value would make them."""
        line = (*self._program.args, *self.words_in_variable())
        words = [part for word in line for part in (word.split("=", 1) if word.startswith("--") else [word])]
        changed = with_flags(words, {**dict.fromkeys(value.flags, 0), **value.removes}, list(value.arguments))
        same_variables = all(variable_of(self._program, name) == text for name, text in value.env.items())
        return same_variables and sorted(changed) == sorted(words)

    def is_worth_trying(self, value: SwitchValue) -> bool:
        """Return whether the application takes a value, and is started otherwise with it than without."""
        if self.lacks(value) or self.has_already(value):
            return False
        if value.only_with and not self.given(value.only_with):
            return False
        # A flag is taken off the command line only, and two that exclude each other may be refused.
        return not any(word in value.removes for word in self.words_in_variable())


def _why_refused(program: Program, name: str, word: str) -> str:
    """Return why a program cannot be run with this value of an application's switch, or an empty string."""
    title = applications()[owner_of(name)].title
    used = next((used for used in applications_of(program) if used.name == owner_of(name)), None)
    if not used:
        return f"the switch {name} is for {title}, which {program.name} neither starts nor imports"
    if word == DEFAULT:
        return ""
    settings, value = InstalledSettings(program, used), switch_value(name, word)
    if settings.is_checked and (lacking := settings.lacks(value)):
        taker = program.name if used.is_imported and value.flags else f"this version of {title}"
        return f"{name}={word} needs {' and '.join(lacking)}, which {taker} does not have"
    return ""


def require_switches(program: Program, grid: Mapping[str, Sequence[str]]) -> None:
    """Raise LabError for a switch of another application, or one that the installed version lacks."""
    for name in filter(owner_of, grid):
        for word in grid[name]:
            if why := _why_refused(program, name, word):
                raise LabError(why)


def offered_switches(program: Program) -> dict[str, Switch]:
    """Return a program's switches, with only the values that it takes. Its applications' come first."""
    offered = {}
    for used in applications_of(program):
        settings = InstalledSettings(program, used)
        for name, switch in switches_of(used.name).items():
            values = {
                word: value
                for word, value in switch.values.items()
                if not (settings.is_checked and settings.lacks(value))
            }
            if values:
                offered[name] = switch.model_copy(update={"values": values})
    return {**offered, **general_switches()}
