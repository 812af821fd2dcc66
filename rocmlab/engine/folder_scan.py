"""Compare the user's folders before and after a run, to learn of writers that the undo log does not see."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rocmlab.worker.guard import is_cache

MOST_FILES = 20_000  # the nearest; a data set may have millions
_NOT_THE_PROGRAMS = ("site-packages", "node_modules", "conda-meta", "python_embeded")
_SAVED_BY_THE_LAB = (".ipynb",)


class FileState(NamedTuple):
    size: int
    changed_ns: int


Listing = dict[str, FileState]


def _is_passed_over(folder: os.DirEntry[str], working_folder: str) -> bool:
    hidden = folder.name.startswith(".") or folder.name in _NOT_THE_PROGRAMS
    return hidden or is_cache(folder.path, working_folder) or Path(folder.path, "pyvenv.cfg").exists()


@dataclass(frozen=True)
class FolderScan:
    """The files of some folders at one time, and the folders that were read whole."""

    files: Listing
    folders: list[str]


def _read(folder: str, files: Listing, most: int) -> list[os.DirEntry[str]] | None:
    """Add a folder's files to `files`, and return its subfolders. None if it has more than `most` entries."""
    found: Listing = {}
    subfolders = []
    with suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            if count >= most:
                return None
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry)
                elif entry.is_file(follow_symlinks=False) and not entry.name.endswith(_SAVED_BY_THE_LAB):
                    status = entry.stat()
                    found[entry.path] = FileState(status.st_size, status.st_mtime_ns)
    files.update(found)
    return subfolders


def scan(roots: Iterable[Path], working_folder: Path, ignored: Collection[str]) -> FolderScan:
    """List the files below `roots`, the nearest first, as far as MOST_FILES."""
    files: Listing = {}
    read: dict[str, None] = {}
    waiting, left = deque(map(str, roots)), MOST_FILES
    while waiting and left > 0:
        if (folder := waiting.popleft()) in read or folder in ignored:
            continue
        before = len(files)
        subfolders = _read(folder, files, left)
        if subfolders is None:
            left //= 2  # reading that far has taken time too
            continue
        read[folder] = None
        left -= len(files) - before + len(subfolders)
        waiting.extend(one.path for one in subfolders if not _is_passed_over(one, str(working_folder)))
    return FolderScan(files, list(read))


@dataclass(frozen=True)
class FolderChanges:
    new: list[Path]
    destroyed: list[Path]  # changed or deleted


def _open_elsewhere() -> set[str]:
    """Return the files that other programs have open, such as the log of `| tee`.

    Windows is too slow to ask.
    """
    import psutil

    if os.name == "nt":
        return set()
    opened = (process.info["open_files"] or () for process in psutil.process_iter(["open_files"]))
    return {file.path for files in opened for file in files}


def _shared_inode(path: str) -> tuple[int, int] | None:
    """Return what the names of a file have in common, if it has several."""
    with suppress(OSError):
        status = Path(path).stat()
        return (status.st_dev, status.st_ino) if status.st_nlink > 1 else None
    return None


def changes_since(before: FolderScan, working_folder: Path, logged: Collection[Path]) -> FolderChanges:
    """Read the same folders again, once the program has ended. What the undo log has is no news."""
    now: Listing = {}
    for folder in before.folders:
        _read(folder, now, 2 * MOST_FILES + len(logged))
    known = set(map(str, logged))
    differing = [
        path
        for path in {**before.files, **now}
        if before.files.get(path) != now.get(path)
        and path not in known
        and not is_cache(path, str(working_folder))
    ]
    if not differing:
        return FolderChanges([], [])
    others, linked = _open_elsewhere(), set(filter(None, map(_shared_inode, known)))
    own = [path for path in differing if path not in others and _shared_inode(path) not in linked]
    return FolderChanges(
        [Path(path) for path in own if path not in before.files],
        [Path(path) for path in own if path in before.files],
    )
