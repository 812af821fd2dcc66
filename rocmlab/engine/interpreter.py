"""Finding the Python under test, and remembering it for a folder of notebooks.

`start.py` imports this before anything is installed, so it may use only the standard library.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rocmlab.engine.outputs import expand_home, write_whole
from rocmlab.model.embedded import without_user_site
from rocmlab.model.errors import LabError
from rocmlab.model.words import is_in_notebook, spell_option

PYTHON_VARIABLE = "ROCMLAB_PYTHON"  # the default for --python; `rocmlab notebook` passes it to its kernel
LAB_VARIABLE = "ROCMLAB_LAB"  # the folder that `rocmlab lab` serves, for its kernels and terminals
_MEMORY_FILE = ".rocmlab-python.json"
_EXECUTABLES = ("bin/python", "Scripts/python.exe", "python.exe")
# Where a program's folder keeps its environment. The first is ComfyUI's portable build, which spells it so.
_ENVIRONMENTS = ("python_embeded", "python_env", ".venv", "venv", "ComfyUI/.venv", "ComfyUI/venv")
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


class RememberedPython(NamedTuple):
    """The Python that a folder of notebooks tests."""

    python: str
    chosen: bool  # the user named it; else it was the active environment's, and gives way to the next one


def read_remembered_python(folder: Path) -> RememberedPython | None:
    """Return the Python that `folder` remembers, if any. It may be gone since."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads((folder / _MEMORY_FILE).read_bytes())
        if isinstance(saved["python"], str) and saved["python"]:
            return RememberedPython(saved["python"], bool(saved.get("chosen", True)))
    return None


def remember_python(folder: Path, python: str, chosen: bool = True) -> None:
    """Make `python` the one that the notebooks in `folder` test."""
    write_whole(folder / _MEMORY_FILE, json.dumps(RememberedPython(python, chosen)._asdict(), indent=1))


def lab_folder() -> Path | None:
    """Return the folder of this process's notebooks. A command in an ordinary terminal has none."""
    if served := os.environ.get(LAB_VARIABLE):
        return Path(served)
    return Path.cwd() if is_in_notebook() else None


def _python_of_this_lab() -> str | None:
    """Return the Python that this lab remembers.

    It is read at each call, so that a choice made in one notebook holds in those that are already open.
    """
    folder = lab_folder()
    remembered = read_remembered_python(folder) if folder else None
    return remembered.python if remembered else None


def unquoted(typed: str) -> str:
    """Return a path without the quotes that came with it.

    Windows copies a path with quotes, and PowerShell puts `& '...'` around one that is dropped on it.
    """
    text = typed.strip().removeprefix("& ")
    return text[1:-1] if text[:1] == text[-1:] == "'" else text.strip('"')


def _executable(path: Path) -> str | None:
    """Return the full path of an executable, or of a command on the PATH, if there is one."""
    located = shutil.which(str(path)) or shutil.which(str(path.absolute()))
    return located and str(Path(located).absolute())  # not resolved: a virtual environment's Python is a link


def pythons_in(folder: Path) -> list[str]:
    """Return an environment's Python, and those that a program such as ComfyUI keeps in its folder."""
    homes = [folder, *(folder / name for name in _ENVIRONMENTS)]
    if folder.name.lower() == "comfyui":
        homes.append(folder.parent / "python_embeded")
    pythons = []
    for home in homes:
        for name in _EXECUTABLES:
            if python := _executable(home / name):
                pythons.append(python)
                break
    return pythons


def _python_at(name: str) -> str | None:
    """Return the Python that a path or a command names, if there is one."""
    with suppress(OSError, ValueError):  # no path can be so long, or hold such a character
        path = expand_home(name)
        return next(iter(pythons_in(path)), None) if path.is_dir() else _executable(path)
    return None


def chosen_python() -> str | None:
    """Return the Python that the user has made the default, if any."""
    return os.environ.get(PYTHON_VARIABLE) or _python_of_this_lab()


def _has_torch(python: str) -> bool:
    """Return whether a Python has torch, without importing it, which may be what fails."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = without_user_site([python, "-B", "-c", _HAS_TORCH])
        return not subprocess.run(command, capture_output=True, timeout=60).returncode
    return False


@cache
def _python_of_active(folder: str) -> str:
    """Return the active environment's Python if it has torch, and else rocmlab's own.

    It says once which that is, since the user may expect the other.
    """
    python = _python_at(folder)
    if python and _has_torch(python):
        message = f"Testing {python}, of the active environment; {spell_option('python')} chooses another."
    else:
        lacks, python = "torch" if python else "Python", sys.executable
        message = f"The active environment, {folder}, has no {lacks}, so this tests rocmlab's own {python}."
    print(message, file=sys.stderr, flush=True)
    return python


def _default_python() -> str:
    """Return the Python to test when the user has named none.

    A notebook's kernel was chosen by the user, and inherits the server's environment only by accident.
    """
    folder = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not folder or is_in_notebook() or Path(folder).resolve() == Path(sys.prefix).resolve():
        return sys.executable
    return _python_of_active(folder)


def find_python(given: str | os.PathLike[str] | None) -> str:
    """Return the path of the Python to test, or raise LabError.

    It takes an executable, a command on the PATH, an environment's folder, or a folder that holds one.
    """
    name = unquoted(os.fspath(given or chosen_python() or _default_python()))
    if python := _python_at(name):
        return python
    if not given and name == _python_of_this_lab():
        raise LabError(f"the Python that this lab remembers, {name}, is gone; choose another in start_here")
    raise LabError(
        f"there is no Python at {name}; "
        f"give {spell_option('python')} an executable or an environment's folder"
    )
