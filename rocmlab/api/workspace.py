"""The user's own copy of the notebooks, and the Python that they test."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from rocmlab.engine import outputs, remembered
from rocmlab.model.resources import NOTEBOOKS

_LEDGER = ".rocmlab-copies.json"  # the digest of each notebook as it was copied


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def copy_notebooks(folder: Path) -> list[str]:
    """Bring `folder` up to date. Returns the notebooks that were left alone because the user changed them."""
    folder.mkdir(parents=True, exist_ok=True)
    copied: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        copied.update(json.loads((folder / _LEDGER).read_bytes()))
    kept = []
    for source in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = folder / source.name
        if target.exists() and _digest(target) not in (copied.get(source.name), _digest(source)):
            kept.append(source.name)
        else:
            outputs.replace(target, source.read_bytes())
            copied[source.name] = _digest(source)
    outputs.replace(folder / _LEDGER, json.dumps(copied, indent=1))
    return kept


def remember_python(folder: Path, python: str) -> None:
    """From now on, the notebooks in `folder` test `python` unless they are told otherwise."""
    remembered.write(folder, python)


def remembered_python(folder: Path) -> str | None:
    """It may be gone since."""
    found = remembered.read(folder)
    return found.python if found else None
