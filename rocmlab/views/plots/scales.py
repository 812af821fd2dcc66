"""What a plot measures along its width, with ticks that carry their unit and fit a narrow panel."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rocmlab.views.plots.plotly_json import LARGEST, SMALLEST, axis

LETTER = 6.8  # pixels, the width of a letter in a tick's label
MOST_TICKS = 9
LINEAR_SPAN = 12  # values further apart than this factor get a logarithmic scale
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

Ticks = dict[float, str]  # each value with its label, in rising order


@dataclass(frozen=True)
class Scale:
    """A range of values, and several sets of ticks for it. Its axis takes the densest set that fits."""

    low: float
    high: float
    choices: Sequence[Ticks]  # the densest first
    is_log: bool = True

    @property
    def end(self) -> float:
        """The value at the axis's right edge."""
        _, edge = self._edges()
        return 10**edge if self.is_log else edge

    def axis(self, width: float, gap: float, **more: Any) -> dict[str, Any]:
        """Return the axis of a panel that is at least `width` pixels wide, and `gap` from the next."""
        ticks = dict(next((ticks for ticks in self.choices if self._fits(ticks, width)), self.choices[-1]))
        spans = self._label_spans(ticks, width)
        if len(spans) > 2 and spans[-1][1] + LETTER > width + gap + spans[0][0]:
            # The last label would touch the first one of the next panel.
            del ticks[min(ticks) if self.is_log else max(ticks)]
        return axis(
            type="log" if self.is_log else "linear",
            range=list(self._edges()),
            tickvals=list(ticks),
            ticktext=list(ticks.values()),
            tickangle=0,
            tickfont={"size": 11},
            ticklabeloverflow="allow",
            automargin=False,
            **more,
        )

    def _position(self, value: float) -> float:
        return math.log10(value) if self.is_log else value

    def _edges(self) -> tuple[float, float]:
        """Return the positions of both ends of the axis, which leave a margin around the values."""
        low, high = self._position(self.low), self._position(self.high)
        margin = (high - low) * 0.06
        return low - margin, high + margin

    def _label_spans(self, ticks: Ticks, width: float) -> list[tuple[float, float]]:
        """Return where each label begins and ends, in pixels."""
        low, high = self._edges()
        by_middle = {
            width * (self._position(value) - low) / (high - low): label for value, label in ticks.items()
        }
        return [(x - LETTER * len(label) / 2, x + LETTER * len(label) / 2) for x, label in by_middle.items()]

    def _fits(self, ticks: Ticks, width: float) -> bool:
        neighbours = pairwise(self._label_spans(ticks, width))
        are_apart = all(end + LETTER <= start for (_, end), (start, _) in neighbours)
        return are_apart and len(ticks) <= MOST_TICKS


def is_drawable(amount: float) -> bool:
    """Return whether a scale can hold this time or size. A run file may hold any number."""
    return 1e-9 < amount < 1e19


def linear_scale(top: float, label: Callable[[float], str]) -> Scale:
    """Return a scale from zero to `top`. `label` writes a value with its unit."""
    power = 10.0 ** math.floor(math.log10(top))
    choices = []
    for factor in (0.1, 0.2, 0.5, 1, 2, 5):
        step = power * factor
        if step <= top:
            count = int(top / step + 1e-9) + 1
            choices.append({n * step: label(n * step) if n else "0" for n in range(count)})
    return Scale(0, top, choices, is_log=False)


def amount_scale(values: Collection[float], label: Callable[[float], str]) -> Scale:
    """Return a scale for positive amounts, such as times.

    It starts at zero where it can, so that noise does not look like a difference.
    """
    low, high = min(values), max(values)
    if high <= LINEAR_SPAN * low:
        return linear_scale(high, label)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    tick_sets = []
    for digits in ((1, 2, 5), (1, 3)):
        tick_sets.append([digit * 10.0**power for power in range(first, last + 1) for digit in digits])
    for step in (1, 2, 3, last - first):
        tick_sets.append([10.0**power for power in range(math.ceil(math.log10(low)), last + 1, step)])
    choices = [{tick: label(tick) for tick in ticks if low <= tick <= high} for ticks in tick_sets]
    return Scale(low, high, choices)


def error_scale(ratios: Collection[float]) -> Scale:
    """Return a scale for errors over their budgets.

    An infinite one, of a failure that has no size, is drawn at the far end, under the label "fails".
    """
    finite = [clip_error(ratio) for ratio in ratios if ratio < math.inf]
    low, top = min([0.01, *finite]), max([10, *finite])
    powers = range(math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(top) + 1e-9) + 1)
    choices = [
        {10.0**power: _power_of_ten(power) for power in powers if power % step == 0}
        for step in (1, 2, 3, 4, 6, 99)
    ]
    if len(finite) == len(ratios):
        return Scale(low, top, choices)
    high = top * (top / low) ** 0.35
    return Scale(low, high, [{**ticks, high: "fails"} for ticks in choices])


def clip_error(ratio: float) -> float:
    """Return the nearest error that a logarithmic axis shows."""
    return min(max(ratio, SMALLEST), LARGEST)


def error_position(ratio: float, scale: Scale) -> float:
    """Return where an error is drawn on the scale that `error_scale` gave."""
    return scale.high if ratio == math.inf else clip_error(ratio)


def factor_scale(ratios: Collection[float]) -> Scale:
    """Return a scale in powers of two, which reaches as far below 1 as above."""
    reach = max(1, math.ceil(max(abs(math.log2(ratio)) for ratio in ratios)))
    powers = range(-reach, reach + 1)
    choices = [
        {2.0**power: _power_of_two(power) for power in powers if power % step == 0}
        for step in range(1, reach + 2)
    ]
    return Scale(2.0**-reach, 2.0**reach, choices)


def _power_of_ten(power: int) -> str:
    if abs(power) <= 2:
        return f"{10.0**power:g}×"
    return f"10{str(power).translate(_SUPERSCRIPTS)}×"


def _power_of_two(power: int) -> str:
    return f"{2**power}×" if power >= 0 else f"1/{2**-power}"
