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

MOST_FILES = 20_000  # only the nearest are listed, since a data set may have millions
_INSTALLED_SOFTWARE = ("site-packages", "node_modules", "conda-meta", "python_embeded")
_SAVED_BY_JUPYTER = (".ipynb",)


class FileState(NamedTuple):
    """What shows that a file has changed, without reading it."""

    size: int
    changed_ns: int


Listing = dict[str, FileState]


def _is_skipped(folder: os.DirEntry[str], working_folder: str) -> bool:
    """Return whether a folder is left out of a scan: it is hidden, a cache, or installed software."""
    hidden = folder.name.startswith(".") or folder.name in _INSTALLED_SOFTWARE
    return hidden or is_cache(folder.path, working_folder) or Path(folder.path, "pyvenv.cfg").exists()


@dataclass(frozen=True)
class FolderScan:
    """The files of some folders at one time, and the folders that were read whole."""

    files: Listing
    folders: list[str]


def _read_folder(folder: str, files: Listing, most: int) -> list[os.DirEntry[str]] | None:
    """Add a folder's files to `files`, and return its subfolders.

    A folder with more than `most` entries adds nothing, and gives None.
    """
    listed: Listing = {}
    subfolders = []
    with suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            if count >= most:
                return None
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry)
                elif entry.is_file(follow_symlinks=False) and not entry.name.endswith(_SAVED_BY_JUPYTER):
                    status = entry.stat()
                    listed[entry.path] = FileState(status.st_size, status.st_mtime_ns)
    files.update(listed)
    return subfolders


def scan(roots: Iterable[Path], working_folder: Path, ignored: Collection[str]) -> FolderScan:
    """List the files below `roots`, the nearest first, as far as MOST_FILES."""
    files: Listing = {}
    read_folders: dict[str, None] = {}
    waiting, files_left = deque(map(str, roots)), MOST_FILES
    while waiting and files_left > 0:
        if (folder := waiting.popleft()) in read_folders or folder in ignored:
            continue
        before = len(files)
        subfolders = _read_folder(folder, files, files_left)
        if subfolders is None:
            files_left //= 2  # reading that far has taken time too
            continue
        read_folders[folder] = None
        files_left -= len(files) - before + len(subfolders)
        waiting.extend(
            subfolder.path for subfolder in subfolders if not _is_skipped(subfolder, str(working_folder))
        )
    return FolderScan(files, list(read_folders))


@dataclass(frozen=True)
class FolderChanges:
    """The files that were made, changed or deleted by a writer that the undo log did not see."""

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
    """Read the same folders again, once the program has ended, and return what differs.

    The paths that the undo log has, `logged`, are left out, under their other names too.
    """
    now: Listing = {}
    for folder in before.folders:
        _read_folder(folder, now, 2 * MOST_FILES + len(logged))
    logged_paths = set(map(str, logged))
    differing = [
        path
        for path in {**before.files, **now}
        if before.files.get(path) != now.get(path)
        and path not in logged_paths
        and not is_cache(path, str(working_folder))
    ]
    if not differing:
        return FolderChanges([], [])
    open_elsewhere, logged_inodes = _open_elsewhere(), set(filter(None, map(_shared_inode, logged_paths)))
    unexplained = [
        path for path in differing if path not in open_elsewhere and _shared_inode(path) not in logged_inodes
    ]
    return FolderChanges(
        [Path(path) for path in unexplained if path not in before.files],
        [Path(path) for path in unexplained if path in before.files],
    )
