"""Keeping what one trial tunes from the next trial, and from the user's own work.

MIOpen stores the result of each kernel search, and takes a stored one whatever its variables then say. So
after one trial that avoids a crashing solver, every later trial would pass too.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from rocmlab.model.case import Env

MIOPEN_DB_VARIABLE = "MIOPEN_USER_DB_PATH"
TUNABLEOP_FILE_VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"
_MIOPEN_DEFAULT = "~/.miopen/db" if sys.platform == "win32" else "~/.config/miopen"
MOST_BYTES = 256 << 20  # no database is as large


def _can_write(folder: Path) -> bool:
    """Return whether a folder can be written, or could be made."""
    nearest = next((path for path in (folder, *folder.parents) if os.access(path, os.F_OK)), folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _copy_database(folder: Path, copy: Path) -> None:
    copy.mkdir()
    for file in folder.glob("*.*db*"):  # the variable may name a folder of other things, such as /tmp
        with suppress(OSError):
            if file.is_file() and file.stat().st_size < MOST_BYTES:
                shutil.copy2(file, copy)


def private_databases(env: Env, scratch: Path, cwd: Path, inherited: Env | None = None) -> dict[str, str]:
    """Return the variables that give a program with `env` its own copy of MIOpen's database, in `scratch`.

    A folder that the case names, or that cannot be written, may be the very fault, and is left in place.
    `inherited` has the variables that count as the user's own, besides the lab's.
    """
    changes, usual = {}, {**os.environ, **(inherited or {})}
    named = None if MIOPEN_DB_VARIABLE in env else usual.get(MIOPEN_DB_VARIABLE)
    users_folder = cwd / os.path.expanduser(named or _MIOPEN_DEFAULT)  # noqa: PTH111
    if not env.get(MIOPEN_DB_VARIABLE) and _can_write(users_folder):
        copy = scratch / "miopen"
        if not copy.exists():
            _copy_database(users_folder, copy)
        changes[MIOPEN_DB_VARIABLE] = str(copy)
    tunes = "PYTORCH_TUNABLEOP_ENABLED"
    if env.get(tunes) == "1" and usual.get(tunes) != "1" and TUNABLEOP_FILE_VARIABLE not in env:
        changes[TUNABLEOP_FILE_VARIABLE] = str(scratch / "tunableop.csv")
    return changes


class DatabaseCopies:
    """Private databases, each kept under a key until it is dropped."""

    def __init__(self, inherited: Env | None = None) -> None:
        self._inherited = inherited
        self._folders: dict[Hashable, tempfile.TemporaryDirectory[str]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._folders

    def variables_for(self, key: Hashable, env: Env) -> dict[str, str]:
        """Return the variables that lead to this key's databases, which are copied on the first call."""
        with self._lock:
            if key not in self._folders:
                self._folders[key] = tempfile.TemporaryDirectory(
                    prefix="rocmlab-", ignore_cleanup_errors=True
                )
            return private_databases(env, Path(self._folders[key].name), Path(), self._inherited)

    def drop(self, key: Hashable) -> None:
        if folder := self._folders.pop(key, None):
            folder.cleanup()

    def close(self) -> None:
        for key in list(self._folders):
            self.drop(key)
