"""The scale of a real input, as the axes that draw one like it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from rocmlab.ops.core.lazy import torch

SAMPLE = 2048  # elements of a channel: they give its deviation to 2%, and a case keeps one digit
OFF_CENTRE = 8.0  # deviations from zero; nearer than this, no way of summing loses even two digits
ORDINARY = (0.1, 10.0)  # sizes that a plain normal sample stands for
HUGE = 1e15  # from here a channel's sum of squares can overflow float32
REACH = 10.0  # deviations that a drawn value stays within, though the scale is rounded up
FLOOR = 3e-3  # about the root of batch norm's usual eps, which hides any smaller deviation


@dataclass(frozen=True)
class InputScale:
    """The mean and the deviation of an input.

    `kind` is finite, huge or nan. Each kind is a case of its own, since one would hide another's fault.
    """

    kind: str
    mean: float = 0.0
    deviation: float = 1.0

    @property
    def size(self) -> float:
        """The magnitude of a typical value."""
        return abs(self.mean) + self.deviation

    @property
    def offset(self) -> float:
        """How many deviations the mean is from zero, or 0 if that is too few to matter."""
        ratio = abs(self.mean) / (self.deviation + FLOOR)
        return ratio if ratio >= OFF_CENTRE else 0.0

    def is_harder_than(self, other: InputScale) -> bool:
        """Return whether this input is further off centre, or else larger.

        It must be so by a clear margin, so that noise does not keep replacing the saved tensors.
        """
        if self.offset or other.offset:
            return self.offset > 2 * other.offset
        return self.size > 2 * other.size

    def axes(self) -> dict[str, Any]:
        """Return the axes that draw such an input, rounded so that two captures give the same cases."""
        if self.kind == "nan":
            return {"values": "nan"}
        if not self.size or (not self.offset and ORDINARY[0] <= self.size <= ORDINARY[1]):
            return {}
        shift = {"shift": float(f"{self.mean:.2g}")} if abs(self.mean) > self.deviation else {}
        return {"scale": float(f"{self.deviation:.1g}"), **shift}


def _sample(x: torch.Tensor, most: int) -> torch.Tensor:
    """Return float64 rows of about `most` elements, evenly spread. Dimension 0 numbers the rows."""
    while math.prod(x.shape[1:]) > most:
        longest = max(range(1, x.dim()), key=x.size)
        x = x[(*[slice(None)] * longest, slice(None, None, 2))]
    return x.double().flatten(1)


def measure(x: torch.Tensor, by_channel: bool) -> InputScale:
    """Return the scale of a tensor's values.

    With `by_channel`, the hardest channel speaks for all: one is enough to make a result wrong.
    """
    x = x.detach()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    is_float8 = x.element_size() == 1  # torch has no reductions for it
    if not x.is_floating_point() or is_float8 or x.dim() < 2 or not x.numel():
        return InputScale("finite")
    peak = float(torch.maximum(x.amax(), -x.amin()))
    if not math.isfinite(peak):
        return InputScale("nan")
    rows = _sample(x.transpose(0, 1), SAMPLE) if by_channel else _sample(x[None], 8 * SAMPLE)
    unit = peak if peak > HUGE else 1.0  # float64 input can overflow its own squares
    rows = rows / unit
    mean = rows.mean(1, keepdim=True)
    deviation = (rows - mean).square_().mean(1, keepdim=True).sqrt_()
    offset, size = mean.abs() / (deviation + FLOOR), mean.abs() + deviation
    hardest = (offset if peak <= HUGE and offset.max() >= OFF_CENTRE else size).argmax()
    centre, spread = (float(statistic[hardest]) * unit for statistic in (mean, deviation))
    if peak > HUGE:  # the sample may have missed the few huge values
        spread = max(spread, peak / REACH)
    spread = min(spread, (torch.finfo(x.dtype).max - abs(centre)) / REACH)
    return InputScale("huge" if peak > HUGE else "finite", centre, spread)
