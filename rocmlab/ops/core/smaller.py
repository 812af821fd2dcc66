"""The ways in which an operator's case can be made smaller or plainer. The search is the lab's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, NamedTuple

from rocmlab.model.case import Case

Changes = dict[str, Any]  # of axes; None resets one


class Knob(NamedTuple):
    """A number that can be lowered."""

    value: int
    least: int
    changes: Callable[[int], Changes]
    is_size: bool = False  # of the input


def _with(case: Case, name: str, at: int | None, number: int) -> Changes:
    return {name: number if at is None else (*case[name][:at], number, *case[name][at + 1 :])}


def knobs_of(case: Case, name: str, least: int = 1) -> list[Knob]:
    """One for each number of an axis, if the case has it."""
    value = case.get(name, ())
    places = enumerate(value) if isinstance(value, tuple) else [(None, value)]
    return [Knob(number, least, partial(_with, case, name, at), name == "shape") for at, number in places]


def with_groups(case: Case, axis: str, now: int, groups: int) -> Changes:
    """`axis` splits the shape's second size into `now` groups. Each that is left keeps its share."""
    batch, split, *rest = case["shape"]
    return {axis: groups, "shape": (batch, split // now * groups, *rest)}


def without_a_dimension(case: Case, first: int = 0, last: int = 0) -> Iterator[Changes]:
    """Without one of size 1, other than the `first` few and the `last` few."""
    shape = case.get("shape", ())
    for at in range(first, len(shape) - last):
        if shape[at] == 1 and len(shape) > 1:
            yield {"shape": (*shape[:at], *shape[at + 1 :])}


@dataclass(frozen=True)
class Smaller:
    knobs: Callable[[Case], list[Knob]] = lambda case: knobs_of(case, "shape")
    simpler: Callable[[Case], Iterable[Changes]] = without_a_dimension
    plainest: Mapping[str, Any] = field(default_factory=dict)  # axes that are less work than at their default
    # Without these a fault can be so faint that only a large input shows it, so the input shrinks first.
    last: tuple[str, ...] = ()
    kept: tuple[str, ...] = ("shape",)  # never reset to their default
