"""Making a case smaller and plainer while a predicate holds. Nothing here starts a process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from rocmlab.engine.plan import vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops import operator

T = TypeVar("T")
Holds = Callable[[Case], bool]

# Less work than the default, and so fewer suspects.
_PLAINEST: dict[str, Any] = dict.fromkeys(("backward", "affine", "running_stats", "bias"), False)
# Without these a fault can be so faint that only a large input shows it, so the input shrinks first.
_LAST = ("affine", "running_stats", "bias")
_LEAST = {"out_channels": 1, "groups": 1, "calls": 1, "kernel": 1, "stride": 1, "dilation": 1, "padding": 0}


def changed(case: Case, **changes: Any) -> Case | None:
    """None if there is no such case, or it is the same one."""
    try:
        other = vary(case, **changes)
    except LabError:
        return None
    return None if other == case else other


def _square(case: Case) -> bool:
    """Whether the last two sizes can only change together."""
    return case.op.startswith("eig")


def _plainer(case: Case, name: str) -> Case | None:
    if name in case.env:
        return changed(case, env={other: value for other, value in case.env.items() if other != name})
    if name == "mode" and case.op == "conv":
        return changed(case, mode="eval")  # the same forward pass, without the backward one
    return changed(case, **{name: _PLAINEST.get(name)})


def _flatter(case: Case) -> Iterator[Case | None]:
    """Without one dimension of size 1."""
    shape = case["shape"]
    for at in range(len(shape) - 2) if _square(case) else range(2, len(shape)):
        if shape[at] == 1:
            per_dimension = {
                name: (*value[: at - 2], *value[at - 1 :])
                for name, value in case.axes.items()
                if isinstance(value, tuple) and name not in ("shape", "strides") and len(value) > 1
            }
            yield changed(case, shape=(*shape[:at], *shape[at + 1 :]), **per_dimension)


def _numbers(case: Case) -> list[tuple[str, int | None]]:
    """Each number that can be lowered: its axis, and its place if the axis holds several."""
    places: list[tuple[str, int | None]] = []
    for name in ("shape", *(name for name in _LEAST if name in case.axes)):
        count = len(case[name]) - (name == "shape" and _square(case)) if isinstance(case[name], tuple) else 0
        places += [(name, at) for at in range(count)] or [(name, None)]
    return places


def _lowered(case: Case, name: str, at: int | None, number: int) -> Case | None:
    if name == "groups":  # each group keeps its channels
        batch, channels, *space = case["shape"]
        out = case.get("out_channels") and case["out_channels"] // case["groups"] * number
        shape = (batch, channels // case["groups"] * number, *space)
        return changed(case, groups=number, shape=shape, out_channels=out)
    if at is None:
        return changed(case, **{name: number})
    width = 2 if name == "shape" and _square(case) and at == len(case[name]) - 2 else 1
    return changed(case, **{name: (*case[name][:at], *[number] * width, *case[name][at + width :])})


def _lower(case: Case, name: str, at: int | None, holds: Holds) -> Case:
    """The least value first, then halves, which keep any alignment, then a bisection of what is left."""
    low, high = _LEAST.get(name, 1) - 1, case[name] if at is None else case[name][at]
    number, best, halving = low + 1, case, True
    while low < number < high:
        smaller = _lowered(case, name, at, number)
        if smaller and holds(smaller):
            best, high = smaller, number
        else:
            halving, low = halving and number == _LEAST.get(name, 1), number
        number = max(high // 2, low + 1) if halving else (low + high) // 2
    return best


def _simplify(case: Case, names: Sequence[str], holds: Holds) -> Case:
    for name in names:
        if (plainer := _plainer(case, name)) and holds(plainer):
            case = plainer
    return case


def reduce(case: Case, holds: Holds) -> Case:
    """A case for which `holds` is true, and false after any one more step. Each true answer is adopted."""
    while True:
        before = case
        early = (axis.name for axis in operator(case.op).axes if axis.name not in ("shape", *_LAST))
        case = _simplify(case, (*case.env, *early), holds)
        if not case.get("data"):  # saved tensors have one shape
            for name, at in _numbers(case):
                case = _lower(case, name, at, holds)
            case = next((flat for flat in _flatter(case) if flat and holds(flat)), case)
        case = _simplify(case, [name for name in _LAST if name in case.axes], holds)
        if case == before:
            return case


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
    while not case.get("data"):
        places = [at for name, at in _numbers(case) if name == "shape" and at is not None]
        at = max(places, key=case["shape"].__getitem__)
        smaller = _lowered(case, "shape", at, case["shape"][at] // 2)
        if smaller is None:
            return
        yield (case := smaller)


def siblings(case: Case) -> Iterator[Case]:
    """The cases that differ in one of the main choices."""
    for axis in operator(case.op).axes:
        if axis.name in ("vendor", "layout", "mode", "dtype", "values", "library", "via"):
            yield from filter(None, (changed(case, **{axis.name: value}) for value in axis.choices))


def differences(first: Case, second: Case) -> dict[str, tuple[str, str]]:
    names = dict.fromkeys((*first.settings, *second.settings))
    pairs = {name: (first.settings.get(name, "none"), second.settings.get(name, "none")) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def distance(first: Case, second: Case) -> float:
    """One for each setting that differs, and one more for each doubling of the input."""
    doublings = abs(math.log2(math.prod(first["shape"]) / math.prod(second["shape"])))
    return len(differences(first, second)) + doublings
