"""The ways in which an operator's case can be made smaller or plainer. The search is the lab's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, NamedTuple

from rocmlab.model.case import Case

AxisChanges = dict[str, Any]  # of axes; None resets one


class ShrinkableNumber(NamedTuple):
    """A number that can be lowered."""

    value: int
    least: int
    changes: Callable[[int], AxisChanges]
    is_size: bool = False  # of the input


def _with_number(case: Case, name: str, at: int | None, number: int) -> AxisChanges:
    return {name: number if at is None else (*case[name][:at], number, *case[name][at + 1 :])}


def shrinkable_numbers(case: Case, name: str, least: int = 1) -> list[ShrinkableNumber]:
    """One for each number of an axis, if the case has it."""
    value = case.get(name, ())
    places = enumerate(value) if isinstance(value, tuple) else [(None, value)]
    return [
        ShrinkableNumber(number, least, partial(_with_number, case, name, at), name == "shape")
        for at, number in places
    ]


def with_groups(case: Case, axis: str, now: int, groups: int) -> AxisChanges:
    """`axis` splits the shape's second size into `now` groups. Each that is left keeps its share."""
    batch, split, *rest = case["shape"]
    return {axis: groups, "shape": (batch, split // now * groups, *rest)}


def without_a_dimension(case: Case, first: int = 0, last: int = 0) -> Iterator[AxisChanges]:
    """Without one of size 1, other than the `first` few and the `last` few."""
    shape = case.get("shape", ())
    for at in range(first, len(shape) - last):
        if shape[at] == 1 and len(shape) > 1:
            yield {"shape": (*shape[:at], *shape[at + 1 :])}


@dataclass(frozen=True)
class ShrinkRules:
    knobs: Callable[[Case], list[ShrinkableNumber]] = lambda case: shrinkable_numbers(case, "shape")
    simpler: Callable[[Case], Iterable[AxisChanges]] = without_a_dimension
    plainest: Mapping[str, Any] = field(default_factory=dict)  # axes that are less work than at their default
    # Without these a fault can be so faint that only a large input shows it, so the input shrinks first.
    last: tuple[str, ...] = ()
    kept: tuple[str, ...] = ("shape",)  # never reset to their default


class UnusualFeature(NamedTuple):
    """An operator's own suspect replaces the generic one that has the same `words`."""

    words: str
    present: Callable[[Case], bool]
    without: Mapping[str, Any]  # the axes that remove it; None drops one
    gradients_only: bool = False  # it explains no other symptom


def axis_feature(words: str, name: str, values: tuple[Any, ...], usual: Any) -> UnusualFeature:
    return UnusualFeature(words, lambda case: case.get(name) in values, {name: usual})


def mixed_layouts(*names: str) -> UnusualFeature:
    """`names` are the axes that give another tensor a layout, or `same`."""
    return UnusualFeature(
        "mixed layouts",
        lambda case: any(case.get(name, "same") not in ("same", case.get("layout")) for name in names),
        dict.fromkeys(names, "same"),
    )


CHANNELS_LAST = axis_feature("channels innermost", "layout", ("channels_last",), "contiguous")
# For an operator that works channel by channel: N x C input is channels_last, whatever its layout is called.
CHANNELS_LAST_OR_FLAT = CHANNELS_LAST._replace(
    present=lambda case: CHANNELS_LAST.present(case) or len(case.get("shape", ())) == 2
)
