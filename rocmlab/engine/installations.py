"""The Pythons on this machine that a user may want tested. Only files are read: none of them is started."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from rocmlab.engine.interpreter import pythons_in

_CONDAS = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")
_IN_HOME = ("", "Desktop", "Documents", "Downloads", "OneDrive/Desktop", "OneDrive/Documents")
_ON_LINUX = ("/opt", "/workspace")
_SITES = ("Lib/site-packages", "lib*/python3*/*-packages", "local/lib/python3*/dist-packages")
_MOST_ENTRIES = 500  # that are looked at in one folder
_CONSTANT = re.compile(r"""^(\w+)(?::[^=\n]+)? *= *['"]([^'"\n]+)""", re.MULTILINE)


@dataclass(frozen=True)
class Installation:
    python: str
    origin: str  # such as ComfyUI, or a conda environment's name
    torch: str = ""  # its version; empty if none was found
    build: str = ""  # ROCm or CUDA with its version, or CPU

    @property
    def script(self) -> str:
        """ComfyUI's, if this is the Python of one."""
        beside = _prefix(self.python).parent
        homes = (home for home in (beside, beside / "ComfyUI") if (home / "comfy").is_dir())
        return next((str(home / "main.py") for home in homes if (home / "main.py").is_file()), "")


def _prefix(python: str) -> Path:
    folder = Path(python).parent
    return folder.parent if folder.name.lower() in ("bin", "scripts") else folder


def _text(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _json(path: Path) -> Any:
    with suppress(ValueError):
        return json.loads(_text(path))


def _package_folders(python: str) -> Iterator[Path]:
    """Its `sys.path`, as far as files tell."""
    if python == sys.executable and (spec := find_spec("torch")) and spec.origin:
        yield Path(spec.origin).parents[1]
    prefix = _prefix(python)
    for site in (site for pattern in _SITES for site in prefix.glob(pattern)):
        yield site
        yield from (site / line for file in site.glob("*.pth") for line in _text(file).splitlines())
    settings = _text(prefix / "pyvenv.cfg")
    if not settings:  # pip falls back on the user's own folder
        yield Path.home() / ".local/lib" / Path(python).resolve().name / "site-packages"
        yield Path(os.environ.get("APPDATA") or Path.home(), "Python", prefix.name, "site-packages")
    elif re.search(r"system-site-packages *= *true", settings):
        for home in re.findall(r"(?m)^home *= *(.+)", settings):
            base = _prefix(str(Path(home.strip(), "python")))
            yield from (site for pattern in _SITES for site in base.glob(pattern))


def described(python: str, origin: str) -> Installation:
    for folder in _package_folders(python):
        told = dict(_CONSTANT.findall(_text(folder / "torch" / "version.py")))
        if version := told.get("__version__"):
            rocm = ".".join(told.get("rocm", told.get("hip", "")).split(".")[:2])
            other = "Intel XPU" if "xpu" in told else "CPU"
            build = f"ROCm {rocm}" if "hip" in told else f"CUDA {told['cuda']}" if "cuda" in told else other
            return Installation(python, origin, version.partition("+")[0], build)
    return Installation(python, origin)


def _folders(parent: Path) -> list[Path]:
    with suppress(OSError), os.scandir(parent) as entries:
        some = itertools.islice(entries, _MOST_ENTRIES)
        return sorted(Path(one) for one in some if one.name[0] not in ".$" and one.is_dir())
    return []


def _usual_places() -> list[Path]:
    drives = (one.mountpoint for one in psutil.disk_partitions() if "fixed" in one.opts)
    roots = map(Path, drives if os.name == "nt" else _ON_LINUX)
    return [*(Path.home() / name for name in _IN_HOME), Path.cwd().parent, *roots]


def _conda_environments() -> Iterator[Path]:
    """conda lists every one that it has made. mamba and a copied installation may not."""
    yield from map(Path, filter(None, _text(Path.home() / ".conda/environments.txt").splitlines()))
    parents = filter(None, (Path.home(), *map(os.environ.get, ("LOCALAPPDATA", "PROGRAMDATA"))))
    roots = [Path(parent, name) for parent in parents for name in _CONDAS]
    roots += [Path(named) for named in [os.environ.get("MAMBA_ROOT_PREFIX")] if named]
    roots += [Path(named).parent.parent for named in [os.environ.get("CONDA_EXE")] if named]
    for root in roots:
        yield from (root, *_folders(root / "envs"))


def _comfyui_apps() -> Iterator[Path]:
    """The desktop app's, old and new, and Stability Matrix's."""
    settings = Path(os.environ.get("APPDATA") or Path.home() / ".config")
    listed = _json(settings / "Comfy Desktop/installations.json")
    for entry in (_json(settings / "ComfyUI/config.json"), *(listed if isinstance(listed, list) else ())):
        named = (entry.get("basePath") or entry.get("installPath")) if isinstance(entry, dict) else None
        if isinstance(named, str):
            yield Path(named)
    yield from filter(_is_comfyui, _folders(settings / "StabilityMatrix/Packages"))


def _is_comfyui(folder: Path) -> bool:
    return "comfy" in folder.name.lower()


def _comfyui_folders() -> Iterator[Path]:
    """Such as D:/AI/ComfyUI_windows_portable_amd/ComfyUI_windows_portable, as Windows unpacks it."""
    for place in _usual_places():
        near = _folders(place)
        for folder in filter(_is_comfyui, (*near, *(below for one in near for below in _folders(one)))):
            yield from (folder, *filter(_is_comfyui, _folders(folder)))


def _candidates() -> Iterator[tuple[Path, str]]:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if folder := os.environ.get(variable):
            yield Path(folder), "active environment"
    yield from ((folder, "ComfyUI") for folder in _comfyui_apps())
    yield from ((folder, f"conda {folder.name}") for folder in _conda_environments())
    yield from ((folder, "ComfyUI") for folder in _comfyui_folders())


def installations() -> Iterator[Installation]:
    """Each Python once. They come as they are found, since a sleeping disk can take seconds."""
    seen: set[Path] = set()

    def new(python: str, origin: str) -> Iterator[Installation]:
        if (prefix := _prefix(python).resolve()) not in seen:
            seen.add(prefix)
            yield described(python, origin)

    yield from new(sys.executable, "rocmlab's own")
    for folder, origin in _candidates():
        with suppress(OSError, ValueError):
            for python in pythons_in(folder):
                yield from new(python, origin)
    for python in filter(None, map(shutil.which, ("python", "python3"))):
        if "WindowsApps" not in python:  # Windows' stand-in, which opens its store
            yield from new(python, "on the PATH")
