"""Reading folders and settings that may be missing, huge or closed to us. What cannot be read is empty."""

from __future__ import annotations

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocmlab.engine.encoding import file_decoder

_MOST_ENTRIES = 500  # that are looked at in one folder
_MOST_BYTES = 4 << 20  # that are read of one file


def text_of(path: Path) -> str:
    """Return a file's text, in whatever encoding it was saved."""
    with suppress(OSError, ValueError):
        if path.is_file():  # a pipe would never end
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES)
            return file_decoder(data).decode(data, final=True).removeprefix("\ufeff")
    return ""


def json_of(path: Path) -> Any:
    """Return what a JSON file holds, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text_of(path))


def _entries(parent: Path, folders: bool) -> list[Path]:
    with suppress(OSError, ValueError), os.scandir(parent) as entries:
        visible = (entry for entry in itertools.islice(entries, _MOST_ENTRIES) if entry.name[0] not in ".$")
        return sorted(Path(entry) for entry in visible if entry.is_dir() == folders)
    return []


def subfolders(parent: Path) -> list[Path]:
    """Return the visible folders among the first entries of `parent`."""
    return _entries(parent, folders=True)


def files_in(parent: Path) -> list[Path]:
    """Return the visible files among the first entries of `parent`."""
    return _entries(parent, folders=False)
