"""The Python that a folder of notebooks tests. `start.py` reads it too, before anything is installed."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocmlab.engine import outputs
from rocmlab.model.words import in_notebook

FILE = ".rocmlab-python.json"
LAB = "ROCMLAB_LAB"  # the folder that `rocmlab lab` serves, for its kernels and terminals


class Remembered(NamedTuple):
    python: str
    chosen: bool  # the user named it; else it was the active environment's, and gives way to the next one


def read(folder: Path) -> Remembered | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads((folder / FILE).read_bytes())
        if isinstance(saved["python"], str) and saved["python"]:
            return Remembered(saved["python"], bool(saved.get("chosen", True)))
    return None


def write(folder: Path, python: str, chosen: bool = True) -> None:
    outputs.replace(folder / FILE, json.dumps(Remembered(python, chosen)._asdict(), indent=1))


def lab_folder() -> Path | None:
    """Where this process's notebooks are. A command in an ordinary terminal has none."""
    if served := os.environ.get(LAB):
        return Path(served)
    return Path.cwd() if in_notebook() else None


def of_this_lab() -> str | None:
    """Read at each call, so that a choice made in one notebook holds in those that are already open."""
    folder = lab_folder()
    found = folder and read(folder)
    return found.python if found else None
