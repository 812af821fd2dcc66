"""Making a case smaller and plainer while a predicate holds. Nothing here starts a process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any, TypeVar

from rocmlab.engine.plan import vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops import operator
from rocmlab.ops.core.smaller import Knob, knobs_of

T = TypeVar("T")
Holds = Callable[[Case], bool]


def changed(case: Case, **changes: Any) -> Case | None:
    """None if there is no such case, or it is the same one."""
    try:
        other = vary(case, **changes)
    except LabError:
        return None
    return None if other == case else other


def _plainer(case: Case, name: str) -> Case | None:
    if name in case.env:
        return changed(case, env={other: value for other, value in case.env.items() if other != name})
    return changed(case, **{name: operator(case.op).smaller.plainest.get(name)})


def _knobs(case: Case) -> list[Knob]:
    """Saved tensors have one shape."""
    own = [] if case.get("data") else operator(case.op).smaller.knobs(case)
    return [*own, *knobs_of(case, "calls")]


def _lower(case: Case, knob: Knob, holds: Holds) -> Case:
    """The least value first, then halves, which keep any alignment, then a bisection of what is left."""
    low, high = knob.least - 1, knob.value
    number, best, halving = knob.least, case, True
    while low < number < high:
        smaller = changed(case, **knob.changes(number))
        if smaller and holds(smaller):
            best, high = smaller, number
        else:
            halving, low = halving and number == knob.least, number
        number = max(high // 2, low + 1) if halving else (low + high) // 2
    return best


def _simplify(case: Case, names: Sequence[str], holds: Holds) -> Case:
    for name in names:
        if (plainer := _plainer(case, name)) and holds(plainer):
            case = plainer
    return case


def reduce(case: Case, holds: Holds) -> Case:
    """A case for which `holds` is true, and false after any one more step. Each true answer is adopted."""
    op = operator(case.op)
    early = [axis.name for axis in op.axes if axis.name not in (*op.smaller.kept, *op.smaller.last)]
    while True:
        before = case
        case = _simplify(case, (*case.env, *early), holds)
        for at in range(len(_knobs(case))):
            for knob in _knobs(case)[at : at + 1]:  # lowering one changes the others
                case = _lower(case, knob, holds)
        simpler = (
            changed(case, **changes) for changes in ([] if case.get("data") else op.smaller.simpler(case))
        )
        case = next((other for other in simpler if other and holds(other)), case)
        case = _simplify(case, op.smaller.last, holds)
        if case == before:
            return case


def leap(case: Case, holds: Holds) -> Case:
    """As `reduce`, where a true answer is dear, since it kills a worker or outlasts a time limit.

    It takes every step to hold, and tries that way from its far end. One true answer settles all before it.
    """
    known: dict[Case, bool] = {}
    while True:
        way: list[Case] = []
        end = reduce(case, partial(_hope, known, way))
        way = list(takewhile(lambda one: one not in known, dropwhile(known.__contains__, way)))
        if not way:
            return end
        for at in range(len(way) - 1, -1, -math.isqrt(len(way))):
            if holds(way[at]):
                known.update(dict.fromkeys(way[: at + 1], True))
                break
            known[way[at]] = False


def _hope(known: dict[Case, bool], way: list[Case], case: Case) -> bool:
    way.append(case)
    return known.get(case, True)


def reduce_list(items: Sequence[T], holds: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Leave out ever smaller stretches of `items`. Each true answer is adopted."""
    kept, step = tuple(items), len(items)
    while step:
        start = 0
        while start < len(kept):
            fewer = (*kept[:start], *kept[start + step :])
            kept, start = (fewer, start) if holds(fewer) else (kept, start + step)
        step //= 2
    return kept


def halves(case: Case) -> Iterator[Case]:
    """Ever smaller inputs, each with the largest size of the last one halved."""
    while knob := max((knob for knob in _knobs(case) if knob.is_size), key=lambda k: k.value, default=None):
        smaller = changed(case, **knob.changes(knob.value // 2)) if knob.value > 1 else None
        if smaller is None:
            return
        yield (case := smaller)


def siblings(case: Case) -> Iterator[Case]:
    """The cases that differ in one of the main choices, the likeliest to pass first."""
    axes = {axis.name: axis for axis in operator(case.op).axes}
    for name in ("vendor", "backend", "library", "via", "layout", "dtype", "mode", "values"):
        for value in axes[name].choices if name in axes else ():
            if other := changed(case, **{name: value}):
                yield other


def differences(first: Case, second: Case) -> dict[str, tuple[str, str]]:
    names = dict.fromkeys((*first.settings, *second.settings))
    pairs = {name: (first.settings.get(name, "none"), second.settings.get(name, "none")) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def elements(case: Case) -> int:
    return operator(case.op).elements(case)


def distance(first: Case, second: Case) -> float:
    """One for each setting that differs, and one more for each doubling of the input."""
    doublings = abs(math.log2(elements(first) / elements(second)))
    return len(differences(first, second)) + doublings
