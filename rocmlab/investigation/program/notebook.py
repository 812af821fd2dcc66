"""Checking a notebook before it runs as a program. `worker/notebook.py` runs it."""

from __future__ import annotations

from pathlib import Path

from rocmlab.model.errors import LabError
from rocmlab.worker.notebook import code_cells, parse_cell

# These change only how a notebook looks or reloads.
_WITHOUT_EFFECT = (
    "%matplotlib",
    "%config",
    "%load_ext",
    "%reload_ext",
    "%autoreload",
    "%%html",
    "%%markdown",
)
_MOST_PLACES = 6


def notebook_notes(path: Path) -> tuple[str, ...]:
    """Return a note on the lines of a notebook that will be left out. Raise LabError if it cannot be run."""
    try:
        cells = code_cells(str(path))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LabError(
            f"{path} is not a notebook of format 4; open it in Jupyter, and save it again"
        ) from None
    if not any(text.strip() for _, text in cells):
        raise LabError(f"{path} has no code")
    places = []
    for name, text in cells:
        try:
            _, left_out = parse_cell(name, text)
        except (SyntaxError, ValueError):  # the run will say so, unless its Python is a newer one
            continue
        places += [f"{name}, line {line}" for line, magic in left_out if magic not in _WITHOUT_EFFECT]
    if len(places) > _MOST_PLACES:
        places[_MOST_PLACES:] = [f"{len(places) - _MOST_PLACES} more"]
    if not places:
        return ()
    return (
        f"The shell lines and magics of {path.name} are left out, so nothing is installed or downloaded "
        f"by them: {'; '.join(places)}. If it needs what they do, run them once yourself.",
    )
