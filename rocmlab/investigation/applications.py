"""The work of `rocmlab.applications`: each way of starting a known application on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.engine.application_folders import application_folders, title_by_name
from rocmlab.engine.application_managers import ManagedCopy
from rocmlab.engine.installations import Installation, describe_installation
from rocmlab.engine.interpreter import pythons_in
from rocmlab.engine.looking_around import files_in, text_of
from rocmlab.investigation.program.program import split_arguments
from rocmlab.investigation.program.start_script.records import BATCH_SUFFIXES
from rocmlab.knowledge.applications import OwnFolder, application_in, applications
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.case import UNSET
from rocmlab.model.errors import LabError
from rocmlab.model.shell import rocmlab_command
from rocmlab.privacy.arguments import is_secret

START_SCRIPT_SUFFIXES = BATCH_SUFFIXES if os.name == "nt" else (".sh",)


def env_settings(env: EnvGrid) -> list[str]:
    """Return variables as they are typed, NAME=VALUE each. A bare comma separates two values there."""
    settings = []
    for name, values in env_grid(env).items():
        typed = (UNSET if value is None else value.replace(",", "\\,") for value in values)
        settings.append(f"{name}={','.join(typed)}")
    return settings


@dataclass(frozen=True)
class FoundApplication:
    """One way of starting an application that is on this machine."""

    title: str
    folder: Path  # the application's own
    started_by: str  # the name of a start script, of a script, or of the program that manages it
    program: Path
    installation: Installation | None  # its own Python, if it has one
    cwd: Path | None = None  # None for a start script, which says where it runs, and with which Python
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def python(self) -> str | None:
        """The Python to name for it."""
        return self.installation.python if self.installation and self.cwd else None

    @property
    def variables(self) -> EnvGrid:
        """The application's environment variables as the `env` of `investigate`: `{name: [value]}`."""
        return {name: [value] for name, value in self.env.items()}

    @property
    def command(self) -> str:
        """The `rocmlab investigate` command line for this application."""
        words = ["investigate", str(self.program)]
        words += ["--python", self.python] if self.python else []
        words += ["--cwd", str(self.cwd)] if self.cwd else []
        words += [word for setting in env_settings(self.variables) for word in ("--env", setting)]
        return rocmlab_command(*words, *(("--", *self.args) if self.args else ()))

    def to_dict(self) -> dict[str, Any]:
        """Return its entry in what `rocmlab applications --json` prints."""
        return {
            "title": self.title,
            "folder": str(self.folder),
            "started_by": self.started_by,
            "program": str(self.program),
            "python": self.python,
            "cwd": self.cwd and str(self.cwd),
            "args": list(self.args),
            "env": dict(self.env),
            "torch": self.installation and self.installation.torch,
            "build": self.installation and self.installation.build,
            "command": self.command,
        }


def _own_python(home: Path, title: str) -> Installation | None:
    """Return the Python that a folder holds. Of several, one with torch."""
    installations = [describe_installation(python, title) for python in pythons_in(home)]
    return max(installations, key=lambda installation: bool(installation.torch), default=None)


def _start_scripts(folder: Path, own: OwnFolder, installation: Installation | None) -> list[Path]:
    """Return an application's usual start scripts, and then the user's own, which name its script."""
    usual = [Path(os.path.normpath(folder / name)) for name in own.start_scripts]
    usual = [path for path in usual if path.suffix in START_SCRIPT_SUFFIXES and path.is_file()]
    is_portable = installation and not Path(installation.python).is_relative_to(folder)
    homes = (folder.parent, folder) if is_portable else (folder,)
    names_script = re.compile(rf"\b({'|'.join(map(re.escape, own.scripts))})\b")
    others = (
        path for home in homes for path in files_in(home) if path.suffix.lower() in START_SCRIPT_SUFFIXES
    )
    return list(dict.fromkeys((*usual, *(path for path in others if names_script.search(text_of(path))))))


def _usable_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return a manager's variables that a run can take. A secret is left out, since they are shown."""
    usable = {}
    for name, value in env.items():
        with suppress(LabError):
            if env_grid({name: [value]}) and not is_secret(name, value):
                usable[name] = value
    return usable


def _ways_to_start(folder: Path, managed: ManagedCopy | None) -> list[FoundApplication]:
    """Return the ways to start the application in a folder, if it has one. The likeliest is first."""
    application = applications().get(application_in(folder))
    if not (application and (own := application.folder)):
        return []
    title, script = application.title, folder / ((managed and managed.script) or own.scripts[0])
    installation = _own_python(managed.python_home if managed else folder, title)
    if not (installation or managed) and title_by_name(folder.parent) == title:
        installation = _own_python(folder.parent, title)  # that folder is the application's too
    plain = FoundApplication(title, folder, script.name, script, installation, cwd=folder)
    if managed:
        args, env = tuple(split_arguments(managed.arguments)), _usable_variables(managed.env)
        return [replace(plain, started_by=managed.manager, cwd=managed.cwd, args=args, env=env)]
    # A start script goes first, since it has the user's own variables and flags.
    start_scripts = _start_scripts(folder, own, installation)
    return [
        *(FoundApplication(title, folder, path.name, path, installation) for path in start_scripts),
        plain,
    ]


def find_applications() -> Iterator[FoundApplication]:
    """Yield each way of starting each application, as it is found. No process is started."""
    seen: set[Path] = set()
    for found in application_folders():
        ways = []
        with suppress(OSError, ValueError, LabError):  # a folder that is closed to us, or damaged settings
            if (folder := found.folder.resolve()) not in seen:
                ways = _ways_to_start(found.folder, found if isinstance(found, ManagedCopy) else None)
                seen.add(folder)
        yield from ways
