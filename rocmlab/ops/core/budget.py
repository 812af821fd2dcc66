"""How much error rounding explains, and the comparison against it. See docs/reference/verdicts.md."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocmlab.model.case import format_value
from rocmlab.model.result import Check
from rocmlab.ops.core.lazy import torch

# The roundings of an n-term sum add up like a random walk, with a deviation of under
# sqrt(n) / 2 units of the partial sums' size. Four times sqrt(n) is eight deviations.
WALK_FACTOR = 4
# The roundings of the few operations around a sum.
SURROUNDING_STEPS = 8
# TF32 cuts each factor to 10 bits. The products' errors walk, so eight of these units cover them.
TF32_ERROR = 8 * 2.0**-11
# An error beyond its budget is minor if the excess is within this many last places of the narrowest dtype.
MINOR_PLACES = 4
# It is also minor if the excess is within this many budgets, and within this share of the output's size.
MINOR_BUDGETS, MINOR_SHARE = 3, 1e-3
# A sample's mean may be off by this many deviations. Chance exceeds that about once in 1e15 samples.
DEVIATIONS = 8

NO_MEMORY = "there was no memory left to judge it"  # a reason for Unjudged

Index = tuple[slice, ...]


class Unjudged(Exception):
    """The call ran, and the judge has no way to tell right from wrong for it."""


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the unit roundoff of a kernel's arithmetic. Kernels compute on 16-bit data in float32."""
    # float64 gets two units, since the reference rounds as much as the kernel does.
    return 2.0**-52 if dtype in (torch.float64, torch.complex128) else 2.0**-24


def narrow_eps(dtype: torch.dtype) -> float:
    """Return one last place of a 16-bit dtype, and zero for any other.

    It allows for an intermediate value that a kernel may store in 16 bits.
    """
    return torch.finfo(dtype).eps if dtype.itemsize == 2 else 0.0


def spacing(dtype: torch.dtype) -> float:
    """Return the relative gap between neighbouring numbers of an input's dtype, but no more than bfloat16's.

    No kernel computes in float8, so such an input excuses no more than a bfloat16 one.
    """
    return min(torch.finfo(dtype).eps, torch.finfo(torch.bfloat16).eps)


def sum_error(terms: float, dtype: torch.dtype, steps: int = SURROUNDING_STEPS) -> float:
    """Return the error allowed in a sum of this many terms, relative to the size of its partial sums."""
    return (WALK_FACTOR * math.sqrt(terms) + steps) * unit_roundoff(dtype)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous float64 copy on the CPU. The device under test takes no part in judging itself."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(dtype, memory_format=torch.contiguous_format, copy=True)


def rms(tensor: torch.Tensor) -> float:
    """Return the root mean square, with NaN and infinity counted as zero."""
    size = tensor.abs().nan_to_num_(0, 0)
    peak = float(size.max()) if size.numel() else 0.0
    if not peak:
        return 0.0
    return peak * float(size.div_(peak).square_().mean().sqrt())  # scaled, so that no square overflows


def malformed_check(name: str, got: object, shape: Sequence[int], dtype: torch.dtype) -> Check | None:
    """Return a failed check if `got` is not a tensor of this shape and dtype, and else None."""
    if isinstance(got, torch.Tensor) and got.shape == tuple(shape) and got.dtype == dtype:
        return None
    actual = f"{got.dtype} {format_value(got.shape)}" if isinstance(got, torch.Tensor) else type(got).__name__
    note = f"{actual} where {dtype} {format_value(tuple(shape))} is expected"
    return Check(name, False, note=note, form=(str(dtype).removeprefix("torch."), *shape))


def first_malformed_check(
    inputs: Mapping[str, Any], got: Mapping[str, Any], output_shape: Sequence[int]
) -> Check | None:
    """Return a failed check for the first result that has the wrong shape or dtype, and else None.

    The output must have the first input's dtype. A gradient must be like its tensor.
    """
    for name, tensor in got.items():
        like = inputs.get(name.removeprefix("grad_"), next(iter(inputs.values())))
        shape = output_shape if name == "output" else like.shape
        if failed := malformed_check(name, tensor, shape, like.dtype):
            return failed
    return None


def scalar_check(name: str, error: float, budget: float, note: str = "") -> Check:
    """Return the check of one error, which is already relative to the size of the result."""
    if not math.isfinite(error):
        return Check(name, False, budget=budget, note="not finite")
    minor = budget < error <= budget + min(MINOR_BUDGETS * budget, MINOR_SHARE)
    return Check(name, error <= budget, error, budget, note if error > budget else "", minor)


def check_mean(name: str, numbers: Any, mean: float, deviation: float, rounding: float) -> Check:
    """Check that numbers from a distribution with this mean and deviation have about that mean."""
    # The second term is for few numbers, or rare ones, whose mean is not yet normal.
    budget = DEVIATIONS * deviation / math.sqrt(len(numbers)) + DEVIATIONS**2 / 2 / len(numbers) + rounding
    actual = float(numbers.mean())
    if not math.isfinite(actual):
        return Check(name, False, note="not finite")
    error = abs(actual - mean)
    if error <= budget:
        return Check(name, True, error, budget)
    return Check(name, False, error, budget, f"{actual:.3g} where {mean:.3g} is right")


class Comparison:
    """The comparison of one output with its true values, a piece at a time.

    It keeps the element that is furthest over its budget.
    """

    def __init__(self, name: str, dtype: torch.dtype, narrowest: float = 0.0) -> None:
        """Start with no elements. `narrowest` is the spacing of the call's narrowest dtype."""
        self.limits = torch.finfo(dtype)
        self.narrowest = max(narrowest, self.limits.eps)
        # Hardware may flush subnormal numbers to zero, but float16's are ordinary float32 numbers.
        self.floor = self.limits.tiny * (self.limits.eps if self.limits.tiny > 1e-30 else 1)
        # An error this small is underflow, of stored float16 numbers or of each product in a long sum.
        self.vanishing = self.limits.tiny * (1 if self.limits.tiny > 1e-30 else 2**24)
        # The largest budget so far, less its last place. It is None once some elements have been passed over.
        self.ceiling: float | None = 0.0
        self._check = Check(name, True, note="no true value is finite in this dtype")
        self._worst, self._serious = -1.0, False

    @property
    def check(self) -> Check:
        """The check of all the pieces that were added so far."""
        ceiling = self.ceiling and float(f"{1.05 * self.ceiling:.2g}")  # rounded up
        minor = not self._check.passed and not self._serious
        return replace(self._check, minor=minor, ceiling=ceiling or None)

    def budget(self, true: torch.Tensor, arithmetic: Any) -> torch.Tensor:
        """Return each element's budget: one last place of the output, plus the `arithmetic` error."""
        return true.abs().mul_(self.limits.eps).add_(arithmetic).add_(self.floor)

    def ratio(self, got: torch.Tensor, true: torch.Tensor, budget: torch.Tensor) -> torch.Tensor:
        """Return each element's error over its budget.

        Where the true value is NaN or does not fit the dtype, NaN or infinity is right, and gets -1.
        """
        ratio = (got - true).abs().div_(budget)
        if not ratio.max() <= 1:
            fits = true.abs() + budget.nan_to_num(0, 0) <= self.limits.max
            ratio = torch.where(fits | got.isfinite(), ratio.nan_to_num(math.inf, math.inf), -1.0)
        return ratio

    def add(
        self,
        got: torch.Tensor,
        true: torch.Tensor,
        arithmetic: Any,
        part: Index = (),
        size: Any = None,
        harmless: Any = None,
    ) -> Comparison:
        """Compare one more piece, and return this comparison.

        `part` is where the piece lies in the output. `size` is that of the partial sums, if it is known.
        `harmless` marks the elements whose failure is minor, however large.
        """
        if not true.numel():
            return self
        arithmetic = torch.as_tensor(arithmetic, dtype=torch.float64).nan_to_num(0, 0)
        budget = self.budget(true, arithmetic)
        ratio = self.ratio(got, true, budget)
        worst = ratio.max().item()
        if self.ceiling is not None:
            self.ceiling = max(self.ceiling, float(arithmetic.max()) + self.floor)
        if worst > 1 and not self._serious:
            size = true.abs() + (rms(true) if size is None else size)
            serious = (ratio > 1) & ~((got - true).abs() / self._minor_limit(budget, size) <= 1)
            self._serious = bool((serious if harmless is None else serious & ~harmless).any())
        if worst > self._worst:
            self._worst, flat = worst, int(ratio.argmax())
            actual, expected, allowed = (t.reshape(-1)[flat].item() for t in (got, true, budget))
            error = abs(actual - expected) if math.isfinite(worst) else None
            self._check = Check(self._check.name, worst <= 1, error, allowed if allowed < math.inf else None)
            if worst > 1:
                note = f"{actual:.8g} where {expected:.8g} is right"
                self._check = replace(self._check, note=note, at=_element_index(flat, true.shape, part))
        return self

    def _minor_limit(self, budget: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        """Return the largest error of each element that is still minor."""
        in_budgets = torch.minimum(MINOR_BUDGETS * budget, MINOR_SHARE * size)
        in_last_places = MINOR_PLACES * self.narrowest * size
        return budget + torch.maximum(in_last_places, in_budgets).clamp(self.vanishing)


def _element_index(flat: int, shape: Sequence[int], part: Index = ()) -> tuple[int, ...]:
    """Return the index in a whole tensor of element number `flat` of a part that has this shape."""
    starts = [*(cut.start or 0 for cut in part), *[0] * len(shape)]
    return tuple(starts[d] + flat // math.prod(shape[d + 1 :]) % size for d, size in enumerate(shape))


def first_true_index(mask: torch.Tensor) -> tuple[int, ...]:
    """Return the index of the first True element, in row order."""
    return _element_index(int(mask.flatten().byte().argmax()), mask.shape)


def slices_of(length: int, step: int) -> list[slice]:
    """Return the slices that cover a length in pieces of `step`."""
    return [slice(start, start + step) for start in range(0, length, step)]
