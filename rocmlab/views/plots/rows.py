"""Which setting of a plot's cases makes its panels, which its colours, and what its rows are called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from rocmlab.model.record import name_of
from rocmlab.views.grid_layout import Lineup
from rocmlab.views.labels import urgency
from rocmlab.views.shorten import abridged, two_lines

FEW_ROWS = 12  # up to here each case has a row; beyond, panels and then colours take a setting each
MOST_ROWS = 36  # beyond this, cases share rows
MOST_SPLITS = 3  # of panels, and of colours
FOLD = 0.6  # a setting makes panels or colours only if that leaves at most this share of the rows
LONGEST_SPLIT = 24  # characters, in the name of a panel or a colour
LINE_WIDTH = 46  # characters, of a row's label
VALUE_WIDTHS = (44, 32, 24, 18, 14)  # values are shortened to each in turn, until a label fits
LONGEST_HEAD = 28
# Times are compared best within a panel, so panels take what is expected to change the work.
_PANELS = ("dtype", "mode", "values", "python", "shape")
_COLOURS = ("layout", "vendor", "backend", "python", "mode", "dtype")
_MAIN = ("op", "values", "layout", "mode", "dtype", "shape")  # what groups cases that differ in everything

_Key = tuple[str, ...]


class Split(NamedTuple):
    names: Sequence[str]  # one empty name where nothing is split
    of: Sequence[int]  # for each place


class Label(NamedTuple):
    """Lines in a font of fixed width."""

    lines: Sequence[str]
    repeated: int = 0  # how many of its first characters only repeat the row above


class Rows(NamedTuple):
    of: Sequence[int]  # for each place
    labels: Sequence[Label]
    heading: Sequence[str] = ()


def _keys(lineup: Lineup, names: Sequence[str]) -> list[_Key]:
    return list(dict.fromkeys(place.key(names) for place in lineup.places))


def _telling(lineup: Lineup, names: Sequence[str]) -> list[str]:
    """Without the settings that only follow the earlier ones."""
    counts = [len(_keys(lineup, names[:end])) for end in range(len(names) + 1)]
    return [name for name, (before, after) in zip(names, pairwise(counts)) if after > before]


def _split(lineup: Lineup, free: list[str], preferred: Iterable[str]) -> Split | None:
    """Takes a setting out of `free`, if one suits."""
    for name in preferred:
        if name in free and len(lineup.values[name]) <= MOST_SPLITS:
            phrases = lineup.phrases(name)
            if max(map(len, phrases.values())) <= LONGEST_SPLIT:
                free.remove(name)
                values = list(phrases)
                return Split([*phrases.values()], [values.index(p.key([name])[0]) for p in lineup.places])
    return None


def _named(labels: Sequence[str]) -> Rows:
    """A row for each distinct label."""
    briefs = abridged(labels, 2 * LINE_WIDTH - 8 if len(set(labels)) <= MOST_ROWS else LINE_WIDTH)
    rows = {label: row for row, label in enumerate(briefs)}
    lines = [Label(two_lines(brief, LINE_WIDTH)) for brief in briefs.values()]
    return Rows([rows[label] for label in labels], lines)


def _phrased(lineup: Lineup, names: Sequence[str]) -> list[str]:
    phrases = {name: lineup.phrases(name, VALUE_WIDTHS[-2]) for name in names}
    return [
        " · ".join(phrases[name][place.settings[name]] for name in names if name in place.settings)
        for place in lineup.places
    ]


def _table(lineup: Lineup, names: Sequence[str]) -> Rows:
    """A row for each combination of these settings, and in its label a column for each setting."""
    titles = list(abridged(map(lineup.name, names), LONGEST_HEAD).values())
    for limit in VALUE_WIDTHS:
        briefs = [lineup.briefs(name, limit) for name in names]
        widths = [max(map(len, brief.values())) for brief in briefs]
        heads = [two_lines(t, max(width, 9, len(t) // 2 + 3)) for t, width in zip(titles, widths)]
        widths = [max(width, *map(len, head)) for width, head in zip(widths, heads)]
        if sum(widths) + 2 * (len(names) - 1) <= LINE_WIDTH:
            break
    else:
        return _named(_phrased(lineup, names))

    def line(cells: Sequence[str]) -> str:
        return "  ".join(map(str.ljust, cells, widths))

    keys = lineup.nested(_keys(lineup, names), names)
    labels = []
    for above, key in zip([(), *keys], keys):
        same = next((n for n, (a, b) in enumerate(zip(above, key)) if a != b), 0)
        cells = [brief[value] for brief, value in zip(briefs, key)]
        labels.append(Label([line(cells)], sum(widths[:same]) + 2 * same))
    depth = max(map(len, heads))
    heading = [line(cells) for cells in zip(*([""] * (depth - len(head)) + head for head in heads))]
    rows = {key: row for row, key in enumerate(keys)}
    return Rows([rows[place.key(names)] for place in lineup.places], labels, heading)


def _grouped(lineup: Lineup, free: Sequence[str], preferred: Sequence[str]) -> Rows:
    """By as many of the `preferred` settings as there are rows for."""
    kept: list[str] = []
    for name in preferred:
        if name in free and len(_keys(lineup, [*kept, name])) <= MOST_ROWS:
            kept.append(name)
    if kept:
        return _table(lineup, [name for name in free if name in kept])
    return _table(lineup, _telling(lineup, free) or free)


def _by_function(lineup: Lineup) -> Rows:
    names = [name_of(place.result.case) for place in lineup.places]
    uses = Counter(names)
    if len(uses) > MOST_ROWS:
        ranked = sorted(zip(lineup.places, names), key=lambda p: (urgency(p[0].result)[:3], -uses[p[1]]))
        first = list(dict.fromkeys(name for _, name in ranked))[: MOST_ROWS - 1]
        rest = f"{len(uses) - len(first):,} other functions"
        rows = {name: row for row, name in enumerate(first)}
        return _named([*first, rest])._replace(of=[rows.get(name, len(first)) for name in names])
    return _named(names)


def arrange(lineup: Lineup, coloured: bool) -> tuple[Split, Split, Rows]:
    """The panels, the colours and the rows. Without `coloured`, the plot has its own use for colour."""
    free, whole = list(lineup.values), Split([""], [0] * len(lineup.places))

    def split(preferred: Sequence[str]) -> Split:
        rows = len(_keys(lineup, free))
        if rows <= FEW_ROWS or len(free) == 1 or lineup.unlike:
            return whole
        folding = (name for name in preferred if len(_keys(lineup, [*{*free} - {name}])) <= FOLD * rows)
        return _split(lineup, free, folding) or whole

    panels = split((*_PANELS, *(name for name in free if name not in _COLOURS)))
    uncoloured = list(free)
    colours = split((*_COLOURS, *reversed(free))) if coloured else whole
    few = len(_keys(lineup, free)) <= MOST_ROWS
    if not free or (few and lineup.unlike):
        return whole, whole, _named(lineup.labels())
    if few:
        return panels, colours, _table(lineup, _telling(lineup, free))
    if lineup.crossed:
        return panels, colours, _grouped(lineup, free, sorted(free, key=lambda n: len(lineup.values[n])))
    free = uncoloured  # in a heap of points, only the verdict's colour can be read
    if panels is whole:
        panels = _split(lineup, free, ["dtype"]) or whole
    return panels, whole, _by_function(lineup) if lineup.unlike else _grouped(lineup, free, _MAIN)
