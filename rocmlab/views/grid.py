"""The verdict grid: one cell for each case, with the settings that differ along its sides.

It has three forms. A sweep is "crossed": some settings make the columns, and the others the rows. Cases that
would leave such a grid mostly empty are "listed". Many calls of different functions are "summed", by function
and dtype.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, groupby
from typing import NamedTuple

from markupsafe import Markup

from rocmlab.model.function_times import total_times
from rocmlab.model.record import RunRecord, name_of, tally
from rocmlab.model.result import Result
from rocmlab.views.against_eager import speed_against_eager, warm_time
from rocmlab.views.grid_layout import LONGEST_VALUE, NOT_RUN, Combination, GridLayout, GridPlace
from rocmlab.views.labels import MARKS, urgency
from rocmlab.views.phrases import duration
from rocmlab.views.program_figures import failure_rate, wall_time
from rocmlab.views.view import render

MOST_COLUMNS, MOST_SIDES = 6, 6
WIDTH = 655  # pixels: what a notebook has in a small window
MOST_CELLS = 600  # a browser lays these out at once; the rest are in the run's frame
MOST_ROOMY = 12  # with more rows than this, a cell has one line
MOST_LISTED = 60  # more calls of any function than this are shown by function and dtype
MAIN_DTYPES = 3  # so many dtypes get a column of their own there
_SHORT_WORDED = ("build", "layout", "dtype", "vendor", "mode", "values")  # their values suit column heads


class _GridHead(NamedTuple):
    """The title of a row or a column."""

    text: str
    full: str = ""  # what the text is short for, if anything


class _GridCell(NamedTuple):
    number: int | None  # as in GridPlace
    result: Result
    about: str = ""  # what ran
    time: str = ""


class _GridRow(NamedTuple):
    heads: Sequence[_GridHead]
    cells: dict[Combination, list[_GridCell]]  # by column

    @property
    def urgency(self) -> tuple[bool, ...]:
        """A sort key that puts rows with findings first, and leaves the others in their order."""
        return min(urgency(cell.result)[:3] for cells in self.cells.values() for cell in cells)


class _VerdictGrid(NamedTuple):
    form: str  # crossed, listed or summed
    sides: Sequence[_GridHead]  # the titles above the rows' heads
    columns: dict[Combination, tuple[_GridHead, ...]]
    rows: list[_GridRow]


def run_grid(run: RunRecord, selected: int | None = None) -> Markup:
    """Return a run's grid as HTML. With `selected`, the index of a result, its cells can be clicked."""
    layout = GridLayout.of(run)
    unknown = max(0, run.missing - len(run.pending))  # cases that were planned, and that no file names
    if not layout.places:
        return render("grid.html.j2", rows=(), unknown=unknown)
    grid = _grid_of(layout)
    most_rows = MOST_CELLS // len(grid.columns)
    has_own_order = grid.form == "crossed" or layout.is_planned
    by_urgency = len(grid.rows) > most_rows or not has_own_order
    if by_urgency:
        grid.rows.sort(key=lambda row: row.urgency)
    return render(
        "grid.html.j2",
        sides=grid.sides,
        tiers=_heading_lines(list(grid.columns.values())),
        columns=grid.columns,
        rows=grid.rows[:most_rows],
        kind=grid.form,
        dense=len(grid.rows) > MOST_ROOMY and grid.form != "summed",
        ruled=len(grid.sides) > 1 and not by_urgency,
        key={name: short for name, short in layout.short_names.items() if name != "vendor"},
        hidden=max(0, len(grid.rows) - most_rows),
        unknown=unknown,
        marks=MARKS,
        selected=selected,
    )


def _grid_of(layout: GridLayout) -> _VerdictGrid:
    """Return the grid in the form that suits its cases."""
    if not layout.has_unlike_calls:
        return _crossed_grid(layout) or _listed_grid(layout)
    if len(layout.places) > MOST_LISTED:
        return _summed_grid(layout)
    return _listed_grid(layout)


def _cell_of(place: GridPlace) -> _GridCell:
    result = place.result
    if result.case.is_against_eager:
        time = ", ".join(filter(None, (warm_time(result), speed_against_eager(total_times(result)))))
        return _GridCell(place.number, result, *filter(None, (failure_rate(result), time)))
    if result.case.is_script:
        return _GridCell(place.number, result, failure_rate(result), wall_time(result))
    time = duration(result.latency.median_us) if result.latency else ""
    return _GridCell(place.number, result, result.backend, time)


def _column_count(layout: GridLayout, across: Sequence[str]) -> int:
    return math.prod(len(layout.varying[name]) for name in across)


def _least_width(layout: GridLayout, across: Sequence[str]) -> float:
    """Return the pixels that the grid needs with these settings across."""
    sides = 0
    for name in layout.varying.keys() - across:
        words = (*layout.short_values(name).values(), *layout.short_name(name).split("_"))
        sides += 12 + 8 * max(map(len, words))
    longest = max((len(text) for name in across for text in layout.phrases(name).values()), default=0)
    return sides + _column_count(layout, across) * max(78, 6.6 * longest)


def _settings_across(layout: GridLayout) -> Sequence[str]:
    """Return the settings that make the columns: as many columns as fit, of short words if there are any."""
    short_worded = [name for name in layout.varying if name in _SHORT_WORDED]
    choices: list[tuple[str, ...]] = []
    if len(layout.varying) > 2:  # a pair must leave a setting for the rows
        choices += combinations(short_worded, 2)
    choices += combinations(layout.varying, 1)
    choices = [names for names in choices if _column_count(layout, names) <= MOST_COLUMNS]

    def preference(names: Sequence[str]) -> tuple[bool, bool, int]:
        return names[0] not in short_worded, "build" not in names, -_column_count(layout, names)

    choices.sort(key=preference)
    choices.append(())
    # This takes the first choice that fits, or the narrowest if none does.
    return min(choices, key=lambda names: max(WIDTH, _least_width(layout, names)))


def _crossed_grid(layout: GridLayout) -> _VerdictGrid | None:
    """Return a grid with settings along both sides, or None if it would be mostly holes or mostly labels."""
    across = _settings_across(layout)
    down = [name for name in layout.varying if name not in across]
    cells: defaultdict[Combination, dict[Combination, list[_GridCell]]] = defaultdict(dict)
    for place in layout.places:
        cells[place.combination(down)].setdefault(place.combination(across), []).append(_cell_of(place))
    columns = layout.in_order(layout.combinations(across), across)
    is_sparse = len(cells) * len(columns) > 2 * len(layout.places)
    if is_sparse or len(down) > MOST_SIDES or not (across or layout.is_crossed):
        return None
    rows = layout.in_order(cells, down) if layout.is_crossed else list(cells)

    limit = 2 * LONGEST_VALUE if len(layout.varying) == 1 else LONGEST_VALUE
    texts = {name: layout.phrases(name) for name in across}
    texts |= {name: layout.short_values(name, limit) for name in down}

    def head(name: str, value: str) -> _GridHead:
        text, full = texts[name][value], f"{name}={value}"
        return _GridHead(text, "" if text in (value, full) else full)

    return _VerdictGrid(
        "crossed",
        [_GridHead(layout.short_name(name), name if name in layout.short_names else "") for name in down],
        {column: tuple(map(head, across, column)) for column in columns},
        [_GridRow(tuple(map(head, down, row)), cells[row]) for row in rows],
    )


def _listed_grid(layout: GridLayout) -> _VerdictGrid:
    """Return a grid of one column, with a row for each case."""
    rows = [
        _GridRow([_GridHead(label)], {(): [_cell_of(place)]})
        for label, place in zip(layout.labels(), layout.places)
    ]
    return _VerdictGrid("listed", [_GridHead("case")], {(): ()}, rows)


def _summed_grid(layout: GridLayout) -> _VerdictGrid:
    """Return a grid with a row for each function, and a column for each of the commonest dtypes."""
    dtypes = [place.settings.get("dtype", "-") for place in layout.places]
    commonest = [dtype for dtype, _ in Counter(dtypes).most_common(MAIN_DTYPES)]
    groups = defaultdict(list)
    for place, dtype in zip(layout.places, dtypes):
        groups[name_of(place.result.case), dtype if dtype in commonest else "others"].append(place)
    cells: defaultdict[str, dict[Combination, list[_GridCell]]] = defaultdict(dict)
    columns: dict[Combination, tuple[_GridHead, ...]] = {}
    for (function, dtype), places in groups.items():
        cells[function][dtype,] = [_summed_cell(places)]
        columns[dtype,] = (_GridHead(dtype),)
    rows = [_GridRow([_GridHead(function)], by_column) for function, by_column in cells.items()]
    return _VerdictGrid("summed", [_GridHead("function")], columns, rows)


def _summed_cell(places: Sequence[GridPlace]) -> _GridCell:
    """Return one cell for many cases. It counts their verdicts, and shows the most urgent."""
    worst = min(places, key=lambda place: urgency(place.result))
    counts = [tally([place.result for place in places])]
    if not_run := sum(place.number is None for place in places):
        counts.append(f"{not_run:,} {NOT_RUN}")
    return _GridCell(worst.number, worst.result, ", ".join(filter(None, counts)))


def _heading_lines(columns: Sequence[Sequence[_GridHead]]) -> list[list[tuple[_GridHead, int]]]:
    """Return the lines above the columns: each head in them, with the number of columns below it."""
    if not columns[0]:
        return [[(_GridHead("verdict"), 1)]]
    lines = []
    for depth in range(len(columns[0])):
        groups = groupby(column[: depth + 1] for column in columns)
        lines.append([(heads[-1], len(list(below))) for heads, below in groups])
    return lines
