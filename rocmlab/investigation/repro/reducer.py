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
from rocmlab.ops.core.simplify import ShrinkableNumber, shrinkable_numbers

T = TypeVar("T")
Holds = Callable[[Case], bool]


def varied(case: Case, **changes: Any) -> Case | None:
    """Return `case` with these changes, or None if there is no such case or it is the same one."""
    try:
        other = vary(case, **changes)
    except LabError:
        return None
    return None if other == case else other


def _with_plainest(case: Case, name: str) -> Case | None:
    """Return `case` without the variable `name`, or with the plainest value of the axis `name`."""
    if name in case.env:
        return varied(case, env={other: value for other, value in case.env.items() if other != name})
    return varied(case, **{name: operator(case.op).shrink_rules.plainest.get(name)})


def _knobs(case: Case) -> list[ShrinkableNumber]:
    """Return the numbers of a case that can be lowered."""
    if case.get("data"):  # saved tensors have one shape
        return list(shrinkable_numbers(case, "calls"))
    return [*operator(case.op).shrink_rules.numbers(case), *shrinkable_numbers(case, "calls")]


def _lower(case: Case, knob: ShrinkableNumber, holds: Holds) -> Case:
    """Return the case with the least value of one knob for which `holds` is true.

    It tries the least value first, then halves, which keep any alignment, and then bisects what is left.
    """
    low, high = knob.least - 1, knob.value
    number, best, halving = knob.least, case, True
    while low < number < high:
        smaller = varied(case, **knob.changes(number))
        if smaller and holds(smaller):
            best, high = smaller, number
        else:
            halving, low = halving and number == knob.least, number
        number = max(high // 2, low + 1) if halving else (low + high) // 2
    return best


def _simplify(case: Case, names: Sequence[str], holds: Holds) -> Case:
    """Give each of the settings `names` its plainest value, where `holds` stays true."""
    for name in names:
        if (plainer := _with_plainest(case, name)) and holds(plainer):
            case = plainer
    return case


def _first_simpler(case: Case, holds: Holds) -> Case:
    """Return the first of the operator's own simplifications for which `holds` is true, or else `case`."""
    if case.get("data"):  # saved tensors have one shape
        return case
    for changes in operator(case.op).shrink_rules.simpler(case):
        if (simpler := varied(case, **changes)) and holds(simpler):
            return simpler
    return case


def reduce(case: Case, holds: Holds) -> Case:
    """Return a case for which `holds` is true, and false after any one more step.

    Each case for which it answers true is adopted.
    """
    op = operator(case.op)
    early = [axis.name for axis in op.axes if axis.name not in (*op.shrink_rules.kept, *op.shrink_rules.last)]
    while True:
        before = case
        case = _simplify(case, (*case.env, *early), holds)
        for index in range(len(_knobs(case))):
            knobs = _knobs(case)  # lowering one changes the others
            if index < len(knobs):
                case = _lower(case, knobs[index], holds)
        case = _first_simpler(case, holds)
        case = _simplify(case, op.shrink_rules.last, holds)
        if case == before:
            return case


def reduce_optimistic(case: Case, holds: Holds) -> Case:
    """Return what `reduce` would, with fewer true answers, which are dear if they end a worker or a time
    limit.

    It takes every step to hold, and then tries that path from its far end. One true answer settles all the
    steps before it.
    """
    known: dict[Case, bool] = {}
    while True:
        path: list[Case] = []
        end = reduce(case, partial(_assume_true, known, path))
        path = list(takewhile(lambda step: step not in known, dropwhile(known.__contains__, path)))
        if not path:
            return end
        for index in range(len(path) - 1, -1, -math.isqrt(len(path))):
            if holds(path[index]):
                known.update(dict.fromkeys(path[: index + 1], True))
                break
            known[path[index]] = False


def _assume_true(known: dict[Case, bool], path: list[Case], case: Case) -> bool:
    """Add `case` to the `path`, and answer true unless it is known to be false."""
    path.append(case)
    return known.get(case, True)


def reduce_list(items: Sequence[T], holds: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Return as few of `items` as `holds` needs, by leaving out ever smaller stretches.

    Each list for which it answers true is adopted.
    """
    kept, step = tuple(items), len(items)
    while step:
        start = 0
        while start < len(kept):
            fewer = (*kept[:start], *kept[start + step :])
            if holds(fewer):
                kept = fewer
            else:
                start += step
        if step == 1:
            break
        step = math.ceil(min(step, len(kept)) / 2)
    return kept


def halves(case: Case) -> Iterator[Case]:
    """Yield ever smaller inputs, each with the largest size of the last one halved."""
    while sizes := [knob for knob in _knobs(case) if knob.is_size]:
        largest = max(sizes, key=lambda knob: knob.value)
        smaller = varied(case, **largest.changes(largest.value // 2)) if largest.value > 1 else None
        if smaller is None:
            return
        case = smaller
        yield case


def siblings(case: Case) -> Iterator[Case]:
    """Yield the cases that differ in one of the main choices, the likeliest to pass first."""
    choices = {axis.name: axis.choices for axis in operator(case.op).axes}
    for name in ("vendor", "backend", "library", "via", "layout", "dtype", "mode", "values"):
        for value in choices.get(name, ()):
            if other := varied(case, **{name: value}):
                yield other


def differences(first: Case, second: Case) -> dict[str, tuple[str, str]]:
    """Return the settings in which two cases differ, each with both values as text."""
    names = dict.fromkeys((*first.settings, *second.settings))
    pairs = {name: (first.settings.get(name, "none"), second.settings.get(name, "none")) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def elements(case: Case) -> int:
    """Return the number of elements in a case's input."""
    return operator(case.op).elements(case)


def distance(first: Case, second: Case) -> float:
    """Return how far apart two cases are: one for each setting that differs, and for each doubling of the
    input.
    """
    doublings = abs(math.log2(elements(first) / elements(second)))
    return len(differences(first, second)) + doublings
