"""Finding the Python under test."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from rocmlab.engine.outputs import expanded
from rocmlab.model.errors import LabError

VARIABLE = "ROCMLAB_PYTHON"  # the default for --python; `rocmlab lab --python` passes it to the notebooks
_INSIDE = ("bin/python", "Scripts/python.exe", "python.exe")
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


def _python_at(name: str) -> str | None:
    path = expanded(name)
    for candidate in [path / inside for inside in _INSIDE] if path.is_dir() else [path]:
        if found := shutil.which(str(candidate)) or shutil.which(str(candidate.absolute())):
            return str(Path(found).absolute())  # not resolved: a virtual environment's Python is a link
    return None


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
        said = f"Testing {python}, of the active environment; --python chooses another."
    else:
        lacks, python = "torch" if python else "Python", sys.executable
        said = f"The active environment, {folder}, has no {lacks}, so this tests rocmlab's own {python}."
    print(said, file=sys.stderr, flush=True)
    return python


def _default() -> str:
    """A notebook's kernel was chosen by the user, and inherits the server's environment only by accident."""
    folder = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not folder or "ipykernel" in sys.modules or Path(folder).resolve() == Path(sys.prefix).resolve():
        return sys.executable
    return _in_active(folder)


def find_python(given: str | os.PathLike[str] | None) -> str:
    """Take an executable, a command on the PATH or an environment's folder."""
    name = os.fspath(given or os.environ.get(VARIABLE) or _default()).strip().strip('"')
    if found := _python_at(name):
        return found
    raise LabError(f"there is no Python at {name}; give --python an executable or an environment's folder")
