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
    """A Python that was found, and its torch."""

    python: str
    origin: str  # such as ComfyUI, or a conda environment's name
    torch: str = ""  # its version; empty if none was found
    build: str = ""  # ROCm or CUDA with its version, or CPU

    @property
    def script(self) -> str:
        """The path of ComfyUI's main script, if this is the Python of one."""
        beside = _prefix(self.python).parent
        homes = (home for home in (beside, beside / "ComfyUI") if (home / "comfy").is_dir())
        return next((str(home / "main.py") for home in homes if (home / "main.py").is_file()), "")


def _prefix(python: str) -> Path:
    """Return the folder of the environment that a Python belongs to."""
    folder = Path(python).parent
    return folder.parent if folder.name.lower() in ("bin", "scripts") else folder


def _text_of(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    with suppress(OSError, ValueError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def _json_of(path: Path) -> Any:
    with suppress(ValueError):
        return json.loads(_text_of(path))


def _package_folders(python: str) -> Iterator[Path]:
    """Yield the entries of a Python's `sys.path`, as far as files tell."""
    if python == sys.executable and (spec := find_spec("torch")) and spec.origin:
        yield Path(spec.origin).parents[1]
    prefix = _prefix(python)
    for site in (site for pattern in _SITES for site in prefix.glob(pattern)):
        yield site
        yield from (site / line for file in site.glob("*.pth") for line in _text_of(file).splitlines())
    settings = _text_of(prefix / "pyvenv.cfg")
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
    for folder in _package_folders(python):
        constants = dict(_CONSTANT.findall(_text_of(folder / "torch" / "version.py")))
        if version := constants.get("__version__"):
            return Installation(python, origin, version.partition("+")[0], _build_name(constants))
    return Installation(python, origin)


def _subfolders(parent: Path) -> list[Path]:
    """Return the visible folders among the first entries of `parent`."""
    with suppress(OSError), os.scandir(parent) as entries:
        first_entries = itertools.islice(entries, _MOST_ENTRIES)
        return sorted(Path(entry) for entry in first_entries if entry.name[0] not in ".$" and entry.is_dir())
    return []


def _usual_places() -> list[Path]:
    """Return the folders in which people unpack programs."""
    drives = (partition.mountpoint for partition in psutil.disk_partitions() if "fixed" in partition.opts)
    roots = map(Path, drives if os.name == "nt" else _ON_LINUX)
    return [*(Path.home() / name for name in _IN_HOME), Path.cwd().parent, *roots]


def _conda_environments() -> Iterator[Path]:
    """Yield conda's environments. conda lists every one that it has made; mamba and a copied one may not."""
    yield from map(Path, filter(None, _text_of(Path.home() / ".conda/environments.txt").splitlines()))
    parents = filter(None, (Path.home(), *map(os.environ.get, ("LOCALAPPDATA", "PROGRAMDATA"))))
    roots = [Path(parent, name) for parent in parents for name in _CONDAS]
    if mamba := os.environ.get("MAMBA_ROOT_PREFIX"):
        roots.append(Path(mamba))
    if conda := os.environ.get("CONDA_EXE"):
        roots.append(Path(conda).parent.parent)
    for root in roots:
        yield from (root, *_subfolders(root / "envs"))


def _comfyui_apps() -> Iterator[Path]:
    """Yield the installations of ComfyUI's desktop app, old and new, and of Stability Matrix."""
    settings = Path(os.environ.get("APPDATA") or Path.home() / ".config")
    listed = _json_of(settings / "Comfy Desktop/installations.json")
    entries = [_json_of(settings / "ComfyUI/config.json")]
    if isinstance(listed, list):
        entries += listed
    for entry in entries:
        if isinstance(entry, dict) and isinstance(
            path := entry.get("basePath") or entry.get("installPath"), str
        ):
            yield Path(path)
    yield from filter(_is_comfyui, _subfolders(settings / "StabilityMatrix/Packages"))


def _is_comfyui(folder: Path) -> bool:
    return "comfy" in folder.name.lower()


def _comfyui_folders() -> Iterator[Path]:
    """Yield the folders of ComfyUI in the usual places.

    Windows unpacks one as D:/AI/ComfyUI_windows_portable_amd/ComfyUI_windows_portable.
    """
    for place in _usual_places():
        near = _subfolders(place)
        for folder in filter(
            _is_comfyui, (*near, *(below for parent in near for below in _subfolders(parent)))
        ):
            yield from (folder, *filter(_is_comfyui, _subfolders(folder)))


def _candidates() -> Iterator[tuple[Path, str]]:
    """Yield each folder that may hold a Python, with the origin to show for it."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if folder := os.environ.get(variable):
            yield Path(folder), "active environment"
    yield from ((folder, "ComfyUI") for folder in _comfyui_apps())
    yield from ((folder, f"conda {folder.name}") for folder in _conda_environments())
    yield from ((folder, "ComfyUI") for folder in _comfyui_folders())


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
