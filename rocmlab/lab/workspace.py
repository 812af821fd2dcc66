"""The user's own copy of the notebooks, and the Python that they test."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from rocmlab.engine import interpreter, outputs, remembered
from rocmlab.model.errors import LabError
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


def _is_told(given: str | None) -> bool:
    return bool(given or os.environ.get(interpreter.VARIABLE))


def _recalled(folder: Path, python: str) -> str:
    if not Path(python).is_file():
        raise LabError(
            f"the Python that {folder} remembers, {python}, is gone;"
            " name another with --python, or choose one in start_here"
        )
    return f"Testing {python}, which {folder} remembers; --python chooses another."


def prepare_lab(folder: Path, given: str | None) -> str:
    """Settle the Python that the kernels of this lab test. Returns what to say of it."""
    os.environ.pop(remembered.LAB, None)  # another lab's, if this one is started in its terminal
    known, told = remembered.read(folder), _is_told(given)
    found = interpreter.find_python(given) if told or not (known and known.chosen) else sys.executable
    os.environ.pop(interpreter.VARIABLE, None)  # it would outweigh a choice made in start_here
    os.environ[remembered.LAB] = str(folder.resolve())
    if told or found != sys.executable:
        remembered.write(folder, found, chosen=bool(given))
        return f"Testing {found}; {folder} remembers it." if told else ""
    try:
        return _recalled(folder, known.python) if known else ""
    except LabError as error:  # the lab still opens, since another can be chosen there
        return f"Warning: {error}."


def prepare_run(notebook: Path, given: str | None) -> str:
    """Settle the Python that one run of `notebook` tests. Returns what to say of it."""
    folder = notebook.absolute().parent
    python = None if _is_told(given) else remembered_python(folder)
    said = _recalled(folder, python) if python else ""
    # A kernel's default is its own.
    os.environ[interpreter.VARIABLE] = interpreter.find_python(python or given)
    return said
