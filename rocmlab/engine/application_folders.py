"""The folders in which people keep the applications of `data/applications`. Only files are read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from rocmlab.engine.application_managers import ManagedCopy, managed_copies, stability_matrix_copies
from rocmlab.engine.looking_around import subfolders
from rocmlab.knowledge.applications import application_in, applications

_IN_HOME = ("", "Desktop", "Documents", "Downloads", "OneDrive/Desktop", "OneDrive/Documents")
_ON_LINUX = ("/opt", "/workspace")
# Windows unpacks one as D:/AI/ComfyUI_windows_portable_amd/ComfyUI_windows_portable/ComfyUI.
_MOST_NESTED = 2


class LikelyFolder(NamedTuple):
    """A folder that holds the application `title`, or that is named as if it did."""

    folder: Path
    title: str


def _usual_places() -> list[Path]:
    """Return the folders in which people unpack programs."""
    drives = (partition.mountpoint for partition in psutil.disk_partitions() if "fixed" in partition.opts)
    roots = map(Path, drives if os.name == "nt" else _ON_LINUX)
    return list(dict.fromkeys((*(Path.home() / name for name in _IN_HOME), Path.cwd().parent, *roots)))


def title_by_name(folder: Path) -> str:
    """Return the title of the application that a folder is named after, or nothing."""
    for application in applications().values():
        if application.folder and any(name in folder.name.lower() for name in application.folder.names):
            return application.title
    return ""


def _likely(folder: Path, depth: int = _MOST_NESTED) -> Iterator[LikelyFolder]:
    """Yield a folder if it is an application's. If it is only named so, yield those in it too."""
    if name := application_in(folder):
        yield LikelyFolder(folder, applications()[name].title)
    elif title := title_by_name(folder):
        yield LikelyFolder(folder, title)
        for inner in subfolders(folder) if depth else ():
            yield from _likely(inner, depth - 1)


def application_folders() -> Iterator[ManagedCopy | LikelyFolder]:
    """Yield what the managers list, and then what lies in the usual places. One may come more than once.

    In a usual place, a folder may have any name. One level down, only those with a telling name are opened.
    """
    yield from managed_copies()
    for place in _usual_places():
        near = subfolders(place)
        below = [folder for parent in near for folder in subfolders(parent)]
        for folder in (*near, *below):
            if "stability" in folder.name.lower():
                yield from stability_matrix_copies(folder / "Data")
        for folder in (*near, *filter(title_by_name, below)):
            yield from _likely(folder)
