"""The user's own copy of the notebooks, and the Python that they test."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from rocmlab.engine import interpreter, outputs
from rocmlab.model.errors import LabError
from rocmlab.model.resources import NOTEBOOKS

_DIGESTS = ".rocmlab-copies.json"  # the digest of each notebook as it was copied


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def copy_notebooks(folder: Path) -> list[str]:
    """Bring `folder` up to date. Return the notebooks that were left alone because the user changed them."""
    folder.mkdir(parents=True, exist_ok=True)
    digests: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        digests.update(json.loads((folder / _DIGESTS).read_bytes()))
    changed_by_user = []
    for source in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = folder / source.name
        if target.exists() and _digest(target) not in (digests.get(source.name), _digest(source)):
            changed_by_user.append(source.name)
        else:
            outputs.write_whole(target, source.read_bytes())
            digests[source.name] = _digest(source)
    outputs.write_whole(folder / _DIGESTS, json.dumps(digests, indent=1))
    return changed_by_user


def _is_python_named(option: str | None) -> bool:
    """Return whether the user has named a Python for this command, by its option or by the variable."""
    return bool(option or os.environ.get(interpreter.PYTHON_VARIABLE))


def _announce_remembered(folder: Path, python: str) -> str:
    """Return a line that says which Python the folder remembers. Raise LabError if that one is gone."""
    if not Path(python).is_file():
        raise LabError(
            f"the Python that {folder} remembers, {python}, is gone;"
            " name another with --python, or choose one in start_here"
        )
    return f"Testing {python}, which {folder} remembers; --python chooses another."


def prepare_lab(folder: Path, option: str | None) -> str:
    """Settle the Python that the kernels of this lab test, and return what to say of it, if anything.

    `option` is the value of --python. One that is named now comes first, then one that the user chose
    earlier, and then the default.
    """
    os.environ.pop(interpreter.LAB_VARIABLE, None)  # another lab's, if this one is started in its terminal
    earlier, is_named = interpreter.read_remembered_python(folder), _is_python_named(option)
    keeps_earlier_choice = earlier is not None and earlier.chosen and not is_named
    python = sys.executable if keeps_earlier_choice else interpreter.find_python(option)
    os.environ.pop(interpreter.PYTHON_VARIABLE, None)  # it would outweigh a choice made in start_here
    os.environ[interpreter.LAB_VARIABLE] = str(folder.resolve())
    if is_named or python != sys.executable:
        interpreter.remember_python(folder, python, chosen=bool(option))
        return f"Testing {python}; {folder} remembers it." if is_named else ""
    if not earlier:
        return ""
    try:
        return _announce_remembered(folder, earlier.python)
    except LabError as error:  # the lab still opens, since another can be chosen there
        return f"Warning: {error}."


def prepare_run(notebook: Path, option: str | None) -> str:
    """Settle the Python that one run of `notebook` tests, and return what to say of it, if anything."""
    folder = notebook.absolute().parent
    python, message = option, ""
    if not _is_python_named(option) and (earlier := interpreter.read_remembered_python(folder)):
        python = earlier.python
        message = _announce_remembered(folder, python)
    os.environ[interpreter.PYTHON_VARIABLE] = interpreter.find_python(
        python
    )  # else the kernel would test its own
    return message
