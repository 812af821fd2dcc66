"""Which known applications a program is, or imports. Only its command line and its files are read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from rocmlab.engine.encoding import decoded_lines
from rocmlab.investigation.program.installed_commands import SUFFIXES
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.applications import Application, application_in, applications

_IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +import +\(?\s*([\w, ]*)|import +([\w., ]+))", re.MULTILINE)
_MOST_OWN_MODULES = 50  # that are read for their imports, besides the script


@dataclass(frozen=True)
class UsedApplication:
    """An application that a program starts, or that its script imports."""

    name: str  # of its file in data/applications
    folder: Path | None = None  # its own, unless it is a package
    is_imported: bool = False
    script: Path | None = None  # the user's script that imports it

    @property
    def entry(self) -> Application:
        """What is known of it."""
        return applications()[self.name]


@lru_cache(maxsize=256)
def _read(path: Path, _stamp: tuple[int, int]) -> str:
    return decoded_lines(path.read_bytes()).removeprefix("\ufeff")


def source_text(path: Path) -> str:
    """Return the text of a source file, or nothing if it cannot be read. It is read again once it changes."""
    with suppress(OSError, ValueError):
        if path.is_file():
            status = path.stat()
            return _read(path, (status.st_mtime_ns, status.st_size))
    return ""


def _modules_named_in(source: str) -> Iterator[str]:
    """Yield the dotted names that a source imports. After `from`, each name may be a module too."""
    for package, members, modules in _IMPORT.findall(source):
        names = [part.split()[0] for part in (members or modules).split(",") if part.strip()]
        if package:
            names = [package, *(f"{package.rstrip('.')}.{name}" for name in names)]
        yield from names


def _module_source(folder: Path, module: str) -> Path | None:
    """Return the file below `folder` that a dotted name stands for, if there is one."""
    place = folder.joinpath(*module.split("."))
    files = (place / "__main__.py", place.parent / f"{place.name}.py", place / "__init__.py")
    return next(filter(source_text, files), None)


def _imported_packages(source: str, folder: Path) -> set[str]:
    """Return the packages that a source imports, itself or through the user's modules in `folder`."""
    packages: set[str] = set()
    own_modules: set[Path] = set()
    sources = [(source, folder)]
    for text, its_folder in sources:
        for module in _modules_named_in(text):
            file = _module_source(its_folder if module.startswith(".") else folder, module)
            if not file:
                packages.add(module.partition(".")[0])
            elif file not in own_modules and len(own_modules) < _MOST_OWN_MODULES:
                own_modules.add(file)
                sources.append((source_text(file), file.parent))
    return packages


def _started_name(program: Program) -> str:
    """Return the module or the command that a program starts. A command may be given by its path."""
    if program.path and Path(program.path).suffix.lower() not in SUFFIXES:
        return Path(program.path).stem
    return program.module or program.command.removesuffix(".exe")


def _script_of(program: Program) -> Path | None:
    """Return the script that runs: the program's own, or the one that a tool such as torchrun is given."""
    if not _started_name(program):
        return Path(program.path).absolute() if program.path else None
    if program.module and (own := _module_source(program.folder, program.module)):
        return own
    scripts = (program.folder / word for word in program.args if word.lower().endswith(SUFFIXES))
    return next(filter(source_text, scripts), None)


def _started_package(program: Program) -> str:
    """Return the name of the application whose command or module the program is, or an empty string."""
    words = [_started_name(program), *program.args]
    for name, application in applications().items():
        starts = (start.split() for start in (application.package.starts if application.package else ()))
        if any(words[: len(start)] == start for start in starts):
            return name
    return ""


def applications_of(program: Program) -> list[UsedApplication]:
    """Return the one application that a program starts, or else all that its script or cell imports."""
    if name := _started_package(program):
        return [UsedApplication(name)]
    script = _script_of(program)
    if script and (name := application_in(script.parent)):
        own_folder = applications()[name].folder
        if own_folder and script.name.lower() in own_folder.scripts:
            return [UsedApplication(name, script.parent)]
    source = source_text(script) if script else program.cell.text if program.cell else ""
    folder = script.parent if script and not program.module else program.folder
    imported = {*_imported_packages(source, folder), _started_name(program).partition(".")[0]}
    return [
        UsedApplication(name, is_imported=True, script=script)
        for name, application in applications().items()
        if application.package and imported & {application.package.name, *application.package.also_imported}
    ]


def application_of(program: Program) -> Application | None:
    """Return the application that a program starts, or the one with which its script serves."""
    for used in applications_of(program):
        if not used.is_imported or (used.entry.server and used.entry.server.when_imported):
            return used.entry
    return None


def title_of(program: Program) -> str:
    """Return what its user calls a program: the application that it starts, or else its own name."""
    return next((used.entry.title for used in applications_of(program) if not used.is_imported), program.name)
