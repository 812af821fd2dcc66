"""The verdict grid: one cell for each case, with the settings that differ along its sides."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, groupby
from typing import NamedTuple

from markupsafe import Markup

from rocmlab.model.record import RunRecord, name_of, tally
from rocmlab.model.result import Result
from rocmlab.views import program
from rocmlab.views.grid_layout import LONGEST_VALUE, NOT_RUN, Lineup, Place
from rocmlab.views.labels import MARKS, urgency
from rocmlab.views.summary import micros
from rocmlab.views.view import render

MOST_COLUMNS, MOST_SIDES = 6, 6
WIDTH = 655  # pixels: what a notebook has in a small window
MOST_CELLS = 600  # a browser lays these out at once; the rest are in the run's frame
MOST_ROOMY = 12  # with more rows than this, a cell has one line
MOST_LISTED = 60  # more calls of any function than this are shown by function and dtype
MAIN_DTYPES = 3  # that get a column of their own there
_ACROSS = ("python", "layout", "dtype", "vendor", "mode", "values")  # short words, which suit column heads

_Key = tuple[str, ...]


class _Head(NamedTuple):
    text: str
    full: str = ""  # where the text is short for it


class _Cell(NamedTuple):
    number: int | None
    result: Result
    about: str = ""  # what ran
    time: str = ""


class _Grid(NamedTuple):
    sides: Sequence[_Head]
    columns: dict[_Key, tuple[_Head, ...]]
    rows: list[tuple[Sequence[_Head], dict[_Key, list[_Cell]]]]


def _cell(place: Place) -> _Cell:
    number, result, _ = place
    if result.case.is_script:
        return _Cell(number, result, program.rate(result), program.wall(result))
    return _Cell(number, result, result.backend, micros(result.latency.median_us) if result.latency else "")


def _width(lineup: Lineup, across: Sequence[str]) -> float:
    """The least that the grid takes with these settings across, in pixels."""
    sides = 0
    for name in lineup.values.keys() - across:
        words = (*lineup.briefs(name).values(), *lineup.name(name).split("_"))
        sides += 12 + 8 * max(map(len, words))
    longest = max((len(text) for name in across for text in lineup.phrases(name).values()), default=0)
    return sides + _columns(lineup, across) * max(78, 6.6 * longest)


def _columns(lineup: Lineup, across: Sequence[str]) -> int:
    return math.prod(len(lineup.values[name]) for name in across)


def _across(lineup: Lineup) -> Sequence[str]:
    """The settings that make the columns: as many columns as fit, of short words if there are any."""
    worded = [name for name in lineup.values if name in _ACROSS]
    choices = [*(combinations(worded, 2) if len(lineup.values) > 2 else ()), *combinations(lineup.values, 1)]
    choices = [names for names in choices if _columns(lineup, names) <= MOST_COLUMNS]
    choices.sort(key=lambda names: (names[0] not in worded, "python" not in names, -_columns(lineup, names)))
    return min((*choices, ()), key=lambda names: max(WIDTH, _width(lineup, names)))


def _crossed(lineup: Lineup) -> _Grid | None:
    """None where it would be mostly holes, or mostly labels."""
    across = _across(lineup)
    down = [name for name in lineup.values if name not in across]
    cells: defaultdict[_Key, dict[_Key, list[_Cell]]] = defaultdict(dict)
    for place in lineup.places:
        cells[place.key(down)].setdefault(place.key(across), []).append(_cell(place))
    columns = lineup.nested({column for row in cells.values() for column in row}, across)
    sparse = len(cells) * len(columns) > 2 * len(lineup.places)
    if sparse or len(down) > MOST_SIDES or not (across or lineup.crossed):
        return None
    limit = 2 * LONGEST_VALUE if len(lineup.values) == 1 else LONGEST_VALUE
    texts = {n: lineup.phrases(n) if n in across else lineup.briefs(n, limit) for n in lineup.values}

    rows = lineup.nested(cells, down) if lineup.crossed else list(cells)

    def head(name: str, value: str) -> _Head:
        text = texts[name][value]
        return _Head(text, "" if text in (value, f"{name}={value}") else f"{name}={value}")

    def heads(names: Sequence[str], key: _Key) -> tuple[_Head, ...]:
        return tuple(map(head, names, key))

    return _Grid(
        [_Head(lineup.name(name), name if name in lineup.short else "") for name in down],
        {column: heads(across, column) for column in columns},
        [(heads(down, key), cells[key]) for key in rows],
    )


def _list(lineup: Lineup) -> _Grid:
    labelled = zip(lineup.labels(), lineup.places)
    return _Grid([_Head("case")], {(): ()}, [([_Head(label)], {(): [_cell(one)]}) for label, one in labelled])


def _by_function(lineup: Lineup) -> _Grid:
    """Each cell stands for many cases, and shows the most urgent."""
    groups = defaultdict(list)
    dtypes = [place.settings.get("dtype", "-") for place in lineup.places]
    main = [dtype for dtype, _ in Counter(dtypes).most_common(MAIN_DTYPES)]
    for place, dtype in zip(lineup.places, dtypes):
        groups[name_of(place.result.case), dtype if dtype in main else "others"].append(place)
    cells: defaultdict[str, dict[_Key, list[_Cell]]] = defaultdict(dict)
    for (row, column), some in groups.items():
        worst, left = min(some, key=lambda place: urgency(place.result)), sum(p.number is None for p in some)
        counts = (tally([place.result for place in some]), f"{left:,} {NOT_RUN}" if left else "")
        cells[row][column,] = [_Cell(worst.number, worst.result, ", ".join(filter(None, counts)))]
    columns: dict[_Key, tuple[_Head, ...]] = {(column,): (_Head(column),) for _, column in groups}
    return _Grid([_Head("function")], columns, [([_Head(name)], row) for name, row in cells.items()])


def _tiers(columns: Sequence[Sequence[_Head]]) -> list[list[tuple[_Head, int]]]:
    """The lines of the heading: each head, with the number of columns below it."""
    return [
        [(heads[-1], len(list(same))) for heads, same in groupby(column[: depth + 1] for column in columns)]
        for depth in range(len(columns[0]))
    ] or [[(_Head("verdict"), 1)]]


def run_grid(run: RunRecord, selected: int | None = None) -> Markup:
    lineup, unknown = Lineup.of(run), max(0, run.missing - len(run.pending))
    if not lineup.places:
        return render("grid.html.j2", rows=(), unknown=unknown)
    crossed = None if lineup.unlike else _crossed(lineup)
    summed = lineup.unlike and len(lineup.places) > MOST_LISTED
    grid = crossed or (_by_function if summed else _list)(lineup)
    most = MOST_CELLS // len(grid.columns)
    by_urgency = len(grid.rows) > most or not (crossed or lineup.planned)
    if by_urgency:
        grid.rows.sort(key=lambda row: min(urgency(c.result)[:3] for cells in row[1].values() for c in cells))
    return render(
        "grid.html.j2",
        sides=grid.sides,
        tiers=_tiers(list(grid.columns.values())),
        columns=grid.columns,
        rows=grid.rows[:most],
        kind="summed" if summed else "crossed" if crossed else "listed",
        dense=len(grid.rows) > MOST_ROOMY and not summed,
        ruled=len(grid.sides) > 1 and not by_urgency,
        key={name: short for name, short in lineup.short.items() if name != "vendor"},
        hidden=max(0, len(grid.rows) - most),
        unknown=unknown,
        marks=MARKS,
        selected=selected,
    )
