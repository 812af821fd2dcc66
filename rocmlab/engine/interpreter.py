"""Finding the Python under test."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from rocmlab.engine import remembered
from rocmlab.engine.outputs import expanded
from rocmlab.model.errors import LabError
from rocmlab.model.words import in_notebook, option

VARIABLE = "ROCMLAB_PYTHON"  # the default for --python; `rocmlab notebook` passes it to its kernel
_INSIDE = ("bin/python", "Scripts/python.exe", "python.exe")
# Where a program's folder keeps its environment. The first is ComfyUI's portable build, which spells it so.
_ENVIRONMENTS = ("python_embeded", "python_env", ".venv", "venv", "ComfyUI/.venv", "ComfyUI/venv")
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


def unquoted(typed: str) -> str:
    """Windows copies a path with quotes, and PowerShell puts `& '...'` around one that is dropped on it."""
    text = typed.strip().removeprefix("& ")
    return text[1:-1] if text[:1] == text[-1:] == "'" else text.strip('"')


def _executable(path: Path) -> str | None:
    found = shutil.which(str(path)) or shutil.which(str(path.absolute()))
    return found and str(Path(found).absolute())  # not resolved: a virtual environment's Python is a link


def pythons_in(folder: Path) -> list[str]:
    """That of an environment, or else those that a program such as ComfyUI keeps in its folder."""
    homes = [folder, *(folder / name for name in _ENVIRONMENTS)]
    if folder.name.lower() == "comfyui":
        homes.append(folder.parent / "python_embeded")
    found = (next(filter(None, (_executable(home / one) for one in _INSIDE)), None) for home in homes)
    return list(filter(None, found))


def _python_at(name: str) -> str | None:
    with suppress(OSError, ValueError):  # no path can be so long, or hold such a character
        path = expanded(name)
        return next(iter(pythons_in(path)), None) if path.is_dir() else _executable(path)
    return None


def chosen_python() -> str | None:
    """What the user has made the default."""
    return os.environ.get(VARIABLE) or remembered.of_this_lab()


def _has_torch(python: str) -> bool:
    """Without importing it, which may be what fails."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(
            [python, "-B", "-c", _HAS_TORCH], capture_output=True, timeout=60
        ).returncode
    return False


@cache
def _in_active(folder: str) -> str:
    """It says once which Python that is, since the user may expect the other."""
    python = _python_at(folder)
    if python and _has_torch(python):
        said = f"Testing {python}, of the active environment; {option('python')} chooses another."
    else:
        lacks, python = "torch" if python else "Python", sys.executable
        said = f"The active environment, {folder}, has no {lacks}, so this tests rocmlab's own {python}."
    print(said, file=sys.stderr, flush=True)
    return python


def _default() -> str:
    """A notebook's kernel was chosen by the user, and inherits the server's environment only by accident."""
    folder = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not folder or in_notebook() or Path(folder).resolve() == Path(sys.prefix).resolve():
        return sys.executable
    return _in_active(folder)


def find_python(given: str | os.PathLike[str] | None) -> str:
    """Take an executable, a command on the PATH, an environment's folder, or a folder that holds one."""
    name = unquoted(os.fspath(given or chosen_python() or _default()))
    if found := _python_at(name):
        return found
    if not given and name == remembered.of_this_lab():
        raise LabError(f"the Python that this lab remembers, {name}, is gone; choose another in start_here")
    raise LabError(
        f"there is no Python at {name}; give {option('python')} an executable or an environment's folder"
    )
