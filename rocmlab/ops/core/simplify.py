"""What can be taken out of an operator's case: sizes that shrinking lowers, and unusual features.

The searches that try these changes are in the lab.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, NamedTuple

from rocmlab.model.case import Case

AxisChanges = dict[str, Any]  # new values by axis; None resets an axis to its default


class ShrinkableNumber(NamedTuple):
    """A number in a case that shrinking may lower, down to `least`."""

    value: int
    least: int
    changes: Callable[[int], AxisChanges]  # gives the changes that set it to another value
    is_size: bool = False  # it is one of the input's sizes


def _with_number(case: Case, name: str, position: int | None, number: int) -> AxisChanges:
    """Return the change that puts `number` at a position in an axis's value, or with None in its place."""
    if position is None:
        return {name: number}
    return {name: (*case[name][:position], number, *case[name][position + 1 :])}


def shrinkable_numbers(case: Case, name: str, least: int = 1) -> list[ShrinkableNumber]:
    """Return each number of an axis, ready to be lowered. There is none if the case lacks the axis."""
    value = case.get(name, ())
    positions = enumerate(value) if isinstance(value, tuple) else [(None, value)]
    return [
        ShrinkableNumber(number, least, partial(_with_number, case, name, position), name == "shape")
        for position, number in positions
    ]


def with_groups(case: Case, axis: str, now: int, groups: int) -> AxisChanges:
    """Return the changes that leave `groups` of the `now` groups that `axis` splits the second size into.

    Each group that is left keeps its share of that size.
    """
    batch, split, *rest = case["shape"]
    return {axis: groups, "shape": (batch, split // now * groups, *rest)}


def without_a_dimension(case: Case, first: int = 0, last: int = 0) -> Iterator[AxisChanges]:
    """Yield the shape without each dimension of size 1, but for the `first` few and the `last` few."""
    shape = case.get("shape", ())
    for at in range(first, len(shape) - last):
        if shape[at] == 1 and len(shape) > 1:
            yield {"shape": (*shape[:at], *shape[at + 1 :])}


@dataclass(frozen=True)
class ShrinkRules:
    """How an operator's case may be made smaller or plainer."""

    numbers: Callable[[Case], list[ShrinkableNumber]] = lambda case: shrinkable_numbers(case, "shape")
    simpler: Callable[[Case], Iterable[AxisChanges]] = without_a_dimension
    plainest: Mapping[str, Any] = field(default_factory=dict)  # values that are less work than the default
    # These axes are simplified last. Without them a fault can be so faint that only a large input shows it.
    last: tuple[str, ...] = ()
    kept: tuple[str, ...] = ("shape",)  # the axes that are never reset to their default


class UnusualFeature(NamedTuple):
    """Something about a case that gives it a code path of its own. Findings are grouped by these.

    An operator's own feature replaces the generic one that has the same `words`.
    """

    words: str
    is_present: Callable[[Case], bool]
    without: Mapping[str, Any]  # the axes that remove it; None drops one
    gradients_only: bool = False  # it can explain only wrong gradients


def axis_feature(words: str, name: str, values: tuple[Any, ...], usual: Any) -> UnusualFeature:
    """Return the feature that an axis has one of `values`. Setting the axis to `usual` removes it."""
    return UnusualFeature(words, lambda case: case.get(name) in values, {name: usual})


def mixed_layouts(*names: str) -> UnusualFeature:
    """Return the feature that some tensor has another layout than the input.

    `names` are the axes that give such a tensor its layout, or `same`.
    """
    return UnusualFeature(
        "mixed layouts",
        lambda case: any(case.get(name, "same") not in ("same", case.get("layout")) for name in names),
        dict.fromkeys(names, "same"),
    )


CHANNELS_LAST = axis_feature("channels innermost", "layout", ("channels_last",), "contiguous")
# For an operator that works channel by channel: N x C input is channels_last, whatever its layout is called.
CHANNELS_LAST_OR_FLAT = CHANNELS_LAST._replace(
    is_present=lambda case: CHANNELS_LAST.is_present(case) or len(case.get("shape", ())) == 2
)
