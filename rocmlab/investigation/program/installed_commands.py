"""The commands that pip installs, such as `torchrun`: where they are, and which Python they belong to."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from rocmlab.engine.interpreter import find_python
from rocmlab.model.errors import LabError

SUFFIXES = (".py", ".pyw")
SHELL_SUFFIXES = (".sh", ".bash", ".bat", ".cmd", ".ps1")


def _command_folders(python: str) -> list[Path]:
    """Return the folders in which pip may put a Python's commands."""
    return [Path(python).parent, Path(python).parent / "Scripts"]


def python_of(command: str) -> str | None:
    """Return the Python of the environment that a command on the PATH belongs to, if it belongs to one."""
    path = shutil.which(command)
    if not path:
        return None
    for folder in Path(path).parents[:2]:
        for name in ("python.exe", "python", "python3"):
            python = folder / name
            if python.is_file() and Path(path).parent in _command_folders(str(python)):
                return str(python)
    return None


def _find_command(command: str, python: str) -> Path | None:
    """Return the file of a command that this Python can run."""
    for ending in ("-script.py", ".exe", ""):
        for folder in _command_folders(python):
            if (file := folder / f"{command}{ending}").is_file():
                return file
    # A command that pip put in the user's own folder belongs to no environment.
    on_path = shutil.which(command)
    return Path(on_path).absolute() if on_path and not python_of(command) else None


def command_path(command: str, python: str) -> str:
    """Return the path of a Python's copy of a command. Raise LabError if it has none that is Python."""
    file = _find_command(command, python)
    if file is None:
        if elsewhere := shutil.which(command):
            require_python(Path(elsewhere))
        hint = f"; it is installed for {other}" if (other := python_of(command)) else ""
        raise LabError(f"{python} has no command {command}{hint}")
    require_python(file)
    return str(file)


def is_command(word: str, pythons: Sequence[str | os.PathLike[str] | None]) -> bool:
    """Return whether a word names an installed command, on the PATH or of one of these Pythons."""
    if not re.fullmatch(r"[\w.+-]+", word) or word.lower().endswith(SUFFIXES) or Path(word).is_file():
        return False
    return bool(shutil.which(word)) or any(
        _find_command(word, find_python(python)) for python in pythons or [None]
    )


def is_python(path: Path) -> bool:
    """Return whether a file can be Python, since it is no shell script and no native program."""
    if path.suffix.lower() in (*SUFFIXES, *SHELL_SUFFIXES):
        return path.suffix.lower() in SUFFIXES
    if path.suffix.lower() == ".exe":
        import zipfile

        return zipfile.is_zipfile(path)
    with path.open("rb") as file:
        start = file.read(512)
    # pip starts a command through sh where the path of its Python is long or has a space.
    names_python = b"python" in start.partition(b"\n")[0] or b"'''exec" in start
    return b"\0" not in start and (start[:2] != b"#!" or names_python)


def require_python(path: Path) -> None:
    """Raise LabError if a file is a shell script or a native program."""
    if not is_python(path):
        raise LabError(f"{path} is not a Python program; name the Python script that it starts")
