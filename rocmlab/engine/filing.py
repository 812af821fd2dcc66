"""The files that buttons write. Nobody chose their names, so they never replace anything."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from rocmlab.engine import outputs
from rocmlab.engine.saving import Output
from rocmlab.model.record import RunRecord


def free_name(first: Path, reusable: Callable[[Path], bool] = lambda path: False) -> Path:
    """Return `repro.py`, or else `repro-2.py`, and so on: the first that does not exist, or is `reusable`."""
    later = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
    return next(
        path for path in itertools.chain([first], later) if not os.path.lexists(path) or reusable(path)
    )


def file(name: str, text: str) -> Path:
    return outputs.replace(free_name(Path(name)), text)


def file_run(name: str, run: RunRecord) -> Path:
    Output(path := free_name(Path(name))).save(run)
    return path
