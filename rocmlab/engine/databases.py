"""Keeping what one trial tunes from the next trial, and from the user's own work.

MIOpen stores the outcome of each kernel search, and takes a stored one whatever its variables then say. So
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

MIOPEN, TUNED = "MIOPEN_USER_DB_PATH", "PYTORCH_TUNABLEOP_FILENAME"
_MIOPEN_DEFAULT = "~/.miopen/db" if sys.platform == "win32" else "~/.config/miopen"
MOST_BYTES = 256 << 20  # no database is as large


def _writable(folder: Path) -> bool:
    nearest = next((path for path in (folder, *folder.parents) if os.access(path, os.F_OK)), folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def private_databases(env: Env, scratch: Path, cwd: Path) -> dict[str, str]:
    """The variables that give a program with `env` its own copy of MIOpen's database, in `scratch`.

    A folder that the case names, or that cannot be written, may be the very fault, and is left in place.
    """
    changes = {}
    own = cwd / os.path.expanduser((MIOPEN not in env and os.environ.get(MIOPEN)) or _MIOPEN_DEFAULT)  # noqa: PTH111
    if not env.get(MIOPEN) and _writable(own):
        copy = scratch / "miopen"
        if not copy.exists():
            copy.mkdir()
            for file in own.glob("*.*db*"):  # the variable may name a folder of other things, such as /tmp
                with suppress(OSError):
                    if file.is_file() and file.stat().st_size < MOST_BYTES:
                        shutil.copy2(file, copy)
        changes[MIOPEN] = str(copy)
    turned_on = env.get("PYTORCH_TUNABLEOP_ENABLED") == "1" != os.environ.get("PYTORCH_TUNABLEOP_ENABLED")
    if turned_on and TUNED not in env:
        changes[TUNED] = str(scratch / "tunableop.csv")
    return changes


class Copies:
    """Private databases, each kept under a key until it is dropped."""

    def __init__(self) -> None:
        self._folders: dict[Hashable, tempfile.TemporaryDirectory[str]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._folders

    def of(self, key: Hashable, env: Env) -> dict[str, str]:
        """The variables that lead to this key's."""
        with self._lock:
            if key not in self._folders:
                self._folders[key] = tempfile.TemporaryDirectory(
                    prefix="rocmlab-", ignore_cleanup_errors=True
                )
            return private_databases(env, Path(self._folders[key].name), Path())

    def drop(self, key: Hashable) -> None:
        if folder := self._folders.pop(key, None):
            folder.cleanup()

    def close(self) -> None:
        for key in list(self._folders):
            self.drop(key)
