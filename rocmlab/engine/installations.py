"""The Pythons on this machine that a user may want tested. Only files are read: none of them is started."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rocmlab.engine.application_folders import application_folders
from rocmlab.engine.application_managers import ManagedCopy
from rocmlab.engine.interpreter import pythons_in
from rocmlab.engine.looking_around import subfolders, text_of

_CONDAS = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")
_SITES = ("Lib/site-packages", "lib*/python3*/*-packages", "local/lib/python3*/dist-packages")
_CONSTANT = re.compile(r"""^(\w+)(?::[^=\n]+)? *= *['"]([^'"\n]+)""", re.MULTILINE)


@dataclass(frozen=True)
class Installation:
    """A Python that was found, and its torch."""

    python: str
    origin: str  # such as ComfyUI, or a conda environment's name
    torch: str = ""  # its version; empty if none was found
    build: str = ""  # ROCm or CUDA with its version, or CPU


def _prefix(python: str) -> Path:
    """Return the folder of the environment that a Python belongs to."""
    folder = Path(python).parent
    return folder.parent if folder.name.lower() in ("bin", "scripts") else folder


def package_folders(python: str) -> Iterator[Path]:
    """Yield the entries of a Python's `sys.path`, as far as files tell."""
    if python == sys.executable and (spec := find_spec("torch")) and spec.origin:
        yield Path(spec.origin).parents[1]
    prefix = _prefix(python)
    for site in (site for pattern in _SITES for site in prefix.glob(pattern)):
        yield site
        yield from (site / line for file in site.glob("*.pth") for line in text_of(file).splitlines())
    settings = text_of(prefix / "pyvenv.cfg")
    if not settings:  # pip falls back on the user's own folder
        yield Path.home() / ".local/lib" / Path(python).resolve().name / "site-packages"
        yield Path(os.environ.get("APPDATA") or Path.home(), "Python", prefix.name, "site-packages")
    elif re.search(r"system-site-packages *= *true", settings):
        for home in re.findall(r"(?m)^home *= *(.+)", settings):
            base = _prefix(str(Path(home.strip(), "python")))
            yield from (site for pattern in _SITES for site in base.glob(pattern))


def _build_name(constants: dict[str, str]) -> str:
    """Return what a torch is built for, from the constants in its version.py."""
    if "hip" in constants:
        version = constants.get("rocm", constants["hip"])
        return f"ROCm {'.'.join(version.split('.')[:2])}"
    if "cuda" in constants:
        return f"CUDA {constants['cuda']}"
    return "Intel XPU" if "xpu" in constants else "CPU"


def describe_installation(python: str, origin: str) -> Installation:
    """Return a Python with the version and the build of its torch, if its files show one."""
    for folder in package_folders(python):
        constants = dict(_CONSTANT.findall(text_of(folder / "torch" / "version.py")))
        if version := constants.get("__version__"):
            return Installation(python, origin, version.partition("+")[0], _build_name(constants))
    return Installation(python, origin)


def conda_environments() -> Iterator[Path]:
    """Yield conda's environments. conda lists every one that it has made; mamba and a copied one may not."""
    yield from map(Path, filter(None, text_of(Path.home() / ".conda/environments.txt").splitlines()))
    parents = filter(None, (Path.home(), *map(os.environ.get, ("LOCALAPPDATA", "PROGRAMDATA"))))
    roots = [Path(parent, name) for parent in parents for name in _CONDAS]
    if mamba := os.environ.get("MAMBA_ROOT_PREFIX"):
        roots.append(Path(mamba))
    if conda := os.environ.get("CONDA_EXE"):
        roots.append(Path(conda).parent.parent)
    for root in roots:
        yield from (root, *subfolders(root / "envs"))


def _candidates() -> Iterator[tuple[Path, str]]:
    """Yield each folder that may hold a Python, with the origin to show for it."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if folder := os.environ.get(variable):
            yield Path(folder), "active environment"
    yield from ((folder, f"conda {folder.name}") for folder in conda_environments())
    for found in application_folders():
        yield (found.python_home, found.manager) if isinstance(found, ManagedCopy) else found


def find_installations() -> Iterator[Installation]:
    """Yield each Python once. They come as they are found, since a sleeping disk can take seconds."""
    seen: set[Path] = set()

    def unless_seen(python: str, origin: str) -> Iterator[Installation]:
        if (prefix := _prefix(python).resolve()) not in seen:
            seen.add(prefix)
            yield describe_installation(python, origin)

    yield from unless_seen(sys.executable, "rocmlab's own")
    for folder, origin in _candidates():
        with suppress(OSError, ValueError):
            for python in pythons_in(folder):
                yield from unless_seen(python, origin)
    for python in filter(None, map(shutil.which, ("python", "python3"))):
        if "WindowsApps" not in python:  # Windows' stand-in, which opens its store
            yield from unless_seen(python, "on the PATH")
