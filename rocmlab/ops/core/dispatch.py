"""What torch's dispatch looks at in a call: the facts that the rules in data/dispatch.toml test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Callable, Union

from rocmlab.model.call import strides_of
from rocmlab.model.case import UNSET, Case
from rocmlab.model.result import Result

Value = Union[bool, int, str]
Facts = Mapping[str, Value]
Legal = Mapping[str, tuple[Value, ...]]

EITHER = (True, False)
FLOATS = ("float16", "bfloat16", "float32", "float64")
# The facts of the operators that MIOpen takes in two layouts.
MIOPEN_FACTS: Legal = {
    "vendor": EITHER,
    "dtype": FLOATS,
    "mode": ("train", "eval"),
    "suggested": ("contiguous", "channels_last"),  # by the strides of the input, or of a weight
    "switch": ("0", "1", UNSET),  # the operator's own channels_last variable
    "switch_ignored": EITHER,  # that variable is set to something else
}


@dataclass(frozen=True)
class Dispatch:
    """What an operator tells the rules that predict its backend."""

    legal: Legal  # the values that a rule may ask of each fact; those without a comment are axes
    facts: Callable[[Case], Facts]  # works out the facts that are not axes
    switch: str = ""  # the variable that lets MIOpen take channels_last
    compiles: str = ""  # the id of the doctor's check in which MIOpen must compile a kernel with hipRTC
    # Reads the `backend` and the `layout` from a result, where only the operator knows how.
    observed: Callable[[Result, Case], Mapping[str, str]] = lambda result, case: {}


def input_strides(case: Case) -> tuple[int, ...]:
    """Return the strides of a case's input, whether it gives them or names a layout."""
    return tuple(case.get("strides") or strides_of(case["shape"], case["layout"]))


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether `Tensor.suggest_memory_format` would say channels_last.

    That is not the same as `is_contiguous`: it allows gaps, and breaks ties.
    """
    if len(shape) not in (4, 5) or not strides[1]:
        return False
    least = 0
    for dimension in (1, *range(len(shape) - 1, 1, -1)):
        if strides[dimension] < least:
            return False
        least = strides[dimension] * shape[dimension]
    return strides[0] >= least != strides[1]
