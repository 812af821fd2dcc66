"""The verdict grid: one cell for each case, with the varying axes along its sides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from markupsafe import Markup

from rocmlab.model.case import phrase
from rocmlab.model.record import settings, unlike, varying
from rocmlab.model.result import Result
from rocmlab.views.labels import MARKS, short_labels, urgency
from rocmlab.views.summary import micros
from rocmlab.views.view import render

MOST_COLUMNS = 6
MOST_CELLS = 600  # a browser lays these out at once; the rest are in the run's frame
_ACROSS = ("layout", "dtype", "vendor", "mode", "values")  # short words, which suit column heads


def verdict_grid(results: Sequence[Result], selected: int | None = None) -> Markup:
    axes = varying(results)
    across: list[str] = []
    for name in (*_ACROSS, *axes):
        fits = name in axes and len(axes[name]) * math.prod(len(axes[n]) for n in across) <= MOST_COLUMNS
        if fits and name not in across and (not across or (name in _ACROSS and len(axes) > len(across) + 1)):
            across.append(name)
    across = [name for name in axes if name in across]
    down = [name for name in axes if name not in across]
    cells: dict[tuple[str, ...], dict[tuple[str, ...], list[tuple[int, Result]]]] = {}
    columns: dict[tuple[str, ...], None] = {}
    for index, result in enumerate(results):
        row = settings(result)
        column = tuple(phrase(name, row.get(name, "-")) for name in across)
        columns[column] = None
        cells.setdefault(tuple(row.get(name, "-") for name in down), {}).setdefault(column, []).append(
            (index, result)
        )
    rows = list(cells.items())
    listed = unlike(results) or len(down) > 4 or len(cells) * len(columns) > 2 * len(results)
    if listed:
        # Not a product, as from a capture: a list reads better than a table of gaps.
        down, columns = ["case"], {(): None}
        rows = [((label,), {(): [pair]}) for label, pair in zip(short_labels(results), enumerate(results))]
    most = MOST_CELLS // max(1, len(columns))
    if listed or len(rows) > most:
        rows.sort(key=lambda row: min(urgency(r) for cell in row[1].values() for _, r in cell))
    return render(
        "grid.html.j2",
        down=down,
        columns=list(columns),
        rows=rows[:most],
        hidden=max(0, len(rows) - most),
        marks=MARKS,
        micros=micros,
        selected=selected,
    )
