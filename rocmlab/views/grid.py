"""The verdict grid: one cell for each case, with the varying axes along its sides."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from rocmlab.model.case import Case, phrase
from rocmlab.model.record import RunRecord, name_of, settings, tally, unlike, varying
from rocmlab.model.result import Result
from rocmlab.views import program
from rocmlab.views.labels import MARKS, short_labels, urgency
from rocmlab.views.summary import micros
from rocmlab.views.view import render

MOST_COLUMNS = 6
MOST_CELLS = 600  # a browser lays these out at once; the rest are in the run's frame
MOST_LISTED = 60  # more calls of any function than this are shown by function and dtype
MAIN_DTYPES = 3  # that get a column of their own there
_ACROSS = ("python", "layout", "dtype", "vendor", "mode", "values")  # short words, which suit column heads

_Head = tuple[str, ...]


class _Cell(NamedTuple):
    number: int  # of the result in its run
    result: Result
    note: str


class _Grid(NamedTuple):
    down: Sequence[str]
    columns: Sequence[_Head]
    rows: list[tuple[_Head, dict[_Head, list[_Cell]]]]


def _cell(number: int, result: Result) -> _Cell:
    if result.case.is_script:
        return _Cell(number, result, " · ".join(filter(None, (program.rate(result), program.wall(result)))))
    time = micros(result.latency.median_us) if result.latency else ""
    return _Cell(number, result, " · ".join(filter(None, (result.backend, time))))


def _product(results: Sequence[Result]) -> _Grid | None:
    """None where the cases are no product of their axes, as a capture's are not."""
    axes = varying(results)
    across: list[str] = []
    for name in (*_ACROSS, *axes):
        fits = name in axes and len(axes[name]) * math.prod(len(axes[n]) for n in across) <= MOST_COLUMNS
        if fits and name not in across and (not across or (name in _ACROSS and len(axes) > len(across) + 1)):
            across.append(name)
    across = [name for name in axes if name in across]
    down = [name for name in axes if name not in across]
    cells: defaultdict[_Head, dict[_Head, list[_Cell]]] = defaultdict(dict)
    columns: dict[_Head, None] = {}
    for number, result in enumerate(results):
        row = settings(result)
        column = tuple(phrase(name, row.get(name, "-")) for name in across)
        columns[column] = None
        cells[tuple(row.get(name, "-") for name in down)].setdefault(column, []).append(_cell(number, result))
    if len(down) > 4 or len(cells) * len(columns) > 2 * len(results):
        return None
    return _Grid(down, list(columns), list(cells.items()))


def _list(results: Sequence[Result]) -> _Grid:
    labelled = enumerate(zip(short_labels(results), results))
    return _Grid(["case"], [()], [((label,), {(): [_cell(n, result)]}) for n, (label, result) in labelled])


def _by_function(results: Sequence[Result]) -> _Grid:
    """Each cell stands for many cases, and shows the most urgent."""
    numbers = defaultdict(list)
    dtypes = [result.case.settings.get("dtype", "-") for result in results]
    main = [dtype for dtype, _ in Counter(dtypes).most_common(MAIN_DTYPES)]
    for number, result in enumerate(results):
        numbers[(name_of(result.case),), (dtypes[number] if dtypes[number] in main else "others",)].append(
            number
        )
    cells: defaultdict[_Head, dict[_Head, list[_Cell]]] = defaultdict(dict)
    for (row, column), some in numbers.items():
        worst = min(some, key=lambda number: urgency(results[number]))
        cells[row][column] = [_Cell(worst, results[worst], tally([results[number] for number in some]))]
    return _Grid(["function"], list(dict.fromkeys(column for _, column in numbers)), list(cells.items()))


def run_grid(run: RunRecord, selected: int | None = None) -> Markup:
    return verdict_grid(
        run.results, selected, run.pending, run.plan, [machine.name for machine in run.machines]
    )


def verdict_grid(
    results: Sequence[Result],
    selected: int | None = None,
    pending: Sequence[Case] = (),
    plan: Sequence[Case] = (),
    machines: Sequence[str] = (),
) -> Markup:
    taken = {(result.case, result.machine) for result in results}
    every = list(enumerate(results))
    for case in pending:
        machine = next((name for name in machines if (case, name) not in taken), "")
        taken.add((case, machine))
        every.append((-1, Result(case, "not run", machine=machine)))
    order, ranks = {case: n for n, case in enumerate(plan)}, {name: n for n, name in enumerate(machines)}
    if plan:
        every.sort(key=lambda one: (order.get(one[1].case, -1), ranks.get(one[1].machine, 0)))
    results = [result for _, result in every]
    product = None if unlike(results) else _product(results)
    grid = product or (_by_function if unlike(results) and len(results) > MOST_LISTED else _list)(results)
    for _, row in grid.rows:
        for cells in row.values():
            cells[:] = [cell._replace(number=every[cell.number][0]) for cell in cells]
    most = MOST_CELLS // max(1, len(grid.columns))
    if not product or len(grid.rows) > most:
        grid.rows.sort(key=lambda row: min(urgency(c.result) for cells in row[1].values() for c in cells))
    return render(
        "grid.html.j2",
        down=grid.down,
        columns=grid.columns,
        rows=grid.rows[:most],
        hidden=max(0, len(grid.rows) - most),
        marks=MARKS,
        selected=selected,
    )
