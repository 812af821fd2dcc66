"""The files that buttons write. Nobody chose their names, so they never replace anything."""

from __future__ import annotations

import itertools
from pathlib import Path

from rocmlab.engine import outputs


def free_name(name: str) -> Path:
    """`repro.py` in the working folder, or else `repro-2.py`, and so on."""
    first = Path(name)
    later = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([first], later) if not (path.exists() or path.is_symlink()))


def file(name: str, text: str) -> Path:
    return outputs.replace(free_name(name), text)
