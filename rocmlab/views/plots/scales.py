"""What a plot measures along its width, with ticks that carry their unit and fit a narrow panel."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rocmlab.views.plots.common import LARGEST, SMALLEST, axis

LETTER = 6.8  # pixels, of a tick's label
MOST_TICKS = 9
LINEAR_SPAN = 12  # values further apart than this factor get a logarithmic scale
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

Ticks = dict[float, str]  # in rising order


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    choices: Sequence[Ticks]  # the densest first
    log: bool = True

    def _at(self, value: float) -> float:
        return math.log10(value) if self.log else value

    def _limits(self) -> tuple[float, float]:
        low, high = self._at(self.low), self._at(self.high)
        return low - (high - low) * 0.06, high + (high - low) * 0.06

    @property
    def end(self) -> float:
        return 10 ** self._limits()[1] if self.log else self._limits()[1]

    def _spans(self, ticks: Ticks, width: float) -> list[tuple[float, float]]:
        """Where each label begins and ends, in pixels."""
        low, high = self._limits()
        middles = {width * (self._at(value) - low) / (high - low): label for value, label in ticks.items()}
        return [(x - LETTER * len(label) / 2, x + LETTER * len(label) / 2) for x, label in middles.items()]

    def _fit(self, ticks: Ticks, width: float) -> bool:
        apart = all(end + LETTER <= start for (_, end), (start, _) in pairwise(self._spans(ticks, width)))
        return apart and len(ticks) <= MOST_TICKS

    def axis(self, width: float, gap: float, **more: Any) -> dict[str, Any]:
        """For a panel that is at least `width` pixels wide, and `gap` from the next."""
        ticks = dict(next((ticks for ticks in self.choices if self._fit(ticks, width)), self.choices[-1]))
        spans = self._spans(ticks, width)
        if spans[2:] and spans[-1][1] + LETTER > width + gap + spans[0][0]:
            del ticks[min(ticks) if self.log else max(ticks)]
        return axis(
            type="log" if self.log else "linear",
            range=list(self._limits()),
            tickvals=list(ticks),
            ticktext=list(ticks.values()),
            tickangle=0,
            tickfont={"size": 11},
            ticklabeloverflow="allow",
            automargin=False,
            **more,
        )


def drawable(amount: float) -> bool:
    """A run file may hold any number."""
    return 1e-9 < amount < 1e19


def from_zero(top: float, label: Callable[[float], str]) -> Scale:
    power = 10.0 ** math.floor(math.log10(top))
    steps = (power * step for step in (0.1, 0.2, 0.5, 1, 2, 5) if power * step <= top)
    choices = [
        {n * step: label(n * step) if n else "0" for n in range(int(top / step + 1e-9) + 1)} for step in steps
    ]
    return Scale(0, top, choices, log=False)


def amounts(values: Collection[float], label: Callable[[float], str]) -> Scale:
    """For positive values. It starts at zero where it can, so that noise does not look like a difference."""
    low, high = min(values), max(values)
    if high <= LINEAR_SPAN * low:
        return from_zero(high, label)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    sets = [
        [m * 10.0**power for power in range(first, last + 1) for m in some] for some in ((1, 2, 5), (1, 3))
    ]
    steps = (1, 2, 3, last - first)
    sets += [[10.0**power for power in range(math.ceil(math.log10(low)), last + 1, step)] for step in steps]
    return Scale(low, high, [{x: label(x) for x in some if low <= x <= high} for some in sets])


def _times(power: int) -> str:
    return f"{10.0**power:g}×" if abs(power) <= 2 else f"10{str(power).translate(_RAISED)}×"


def errors(ratios: Collection[float]) -> Scale:
    """For errors over their budgets. An infinite one, of a failure that has no size, belongs at `high`."""
    sized = [min(max(ratio, SMALLEST), LARGEST) for ratio in ratios if ratio < math.inf]
    low, top = min([0.01, *sized]), max([10, *sized])
    powers = range(math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(top) + 1e-9) + 1)
    choices = [{10.0**p: _times(p) for p in powers if p % step == 0} for step in (1, 2, 3, 4, 6, 99)]
    if len(sized) == len(ratios):
        return Scale(low, top, choices)
    high = top * (top / low) ** 0.35
    return Scale(low, high, [{**ticks, high: "fails"} for ticks in choices])


def clipped(ratio: float, scale: Scale) -> float:
    """Where an error is drawn on the scale that `errors` gave."""
    return scale.high if ratio == math.inf else min(max(ratio, SMALLEST), LARGEST)


def factors(ratios: Collection[float]) -> Scale:
    """As far below 1 as above."""
    reach = max(1, math.ceil(max(abs(math.log2(ratio)) for ratio in ratios)))
    powers = range(-reach, reach + 1)
    choices = [
        {2.0**p: f"{2**p}×" if p >= 0 else f"1/{2**-p}" for p in powers if p % step == 0}
        for step in range(1, reach + 2)
    ]
    return Scale(2.0**-reach, 2.0**reach, choices)
