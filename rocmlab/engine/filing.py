"""The files that buttons write. Nobody chose their names, so they never replace anything."""

from __future__ import annotations

import itertools
from pathlib import Path

from rocmlab.engine import outputs
from rocmlab.engine.saving import Output
from rocmlab.model.record import RunRecord


def _free(name: str) -> Path:
    """`repro.py` in the working folder, or else `repro-2.py`, and so on."""
    first = Path(name)
    later = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([first], later) if not (path.exists() or path.is_symlink()))


def file(name: str, text: str) -> Path:
    return outputs.replace(_free(name), text)


def file_run(name: str, run: RunRecord) -> Path:
    Output(path := _free(name)).save(run)
    return path
