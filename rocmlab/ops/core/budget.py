"""How much error rounding explains, and the comparison against it. docs/verdicts.md derives the rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rocmlab.model.case import show
from rocmlab.model.result import Check
from rocmlab.ops.core.lazy import torch

# The roundings of an n-term sum add up like a random walk, with a deviation of under
# sqrt(n) / 2 units of the partial sums' size. Four times sqrt(n) is eight deviations.
WALK = 4
# The roundings of the few operations around a sum.
STEPS = 8


def unit(dtype: torch.dtype) -> float:
    """The unit roundoff of the arithmetic: kernels compute on 16-bit data in float32."""
    # float64 gets two units, since the reference rounds as much as the kernel does.
    return 2.0**-52 if dtype == torch.float64 else 2.0**-24


def sum_error(terms: int, dtype: torch.dtype, steps: int = STEPS) -> float:
    """The error allowed in a sum, relative to the size of its partial sums."""
    return (WALK * math.sqrt(terms) + steps) * unit(dtype)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """A float64 copy on the CPU. The device under test takes no part in judging itself."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(dtype, memory_format=torch.contiguous_format, copy=True)


def malformed(name: str, got: object, shape: Sequence[int], dtype: torch.dtype) -> Check | None:
    """A failed check if `got` is not even the right kind of tensor."""
    if isinstance(got, torch.Tensor) and got.shape == tuple(shape) and got.dtype == dtype:
        return None
    seen = f"{got.dtype} {show(got.shape)}" if isinstance(got, torch.Tensor) else type(got).__name__
    return Check(name, False, note=f"{seen} where {dtype} {show(tuple(shape))} is expected")


class Comparison:
    """Takes one output a piece at a time, and keeps the element that is furthest over its budget."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.limits = torch.finfo(dtype)
        # Hardware may flush subnormal numbers to zero, but float16's are ordinary float32 numbers.
        self.floor = self.limits.tiny * (self.limits.eps if dtype == torch.float16 else 1)
        self.check = Check(name, True, note="no true value is finite in this dtype")
        self.worst = -1.0

    def add(self, got: torch.Tensor, true: torch.Tensor, arithmetic: torch.Tensor | float) -> Comparison:
        """The budget is one unit in the last place of the output, plus the `arithmetic` error."""
        budget = true.abs().mul_(self.limits.eps).add_(arithmetic).add_(self.floor)
        ratio = (got - true).abs_().div_(budget)
        worst = ratio.max().item()
        if not worst <= 1:
            fits = true.abs() + budget <= self.limits.max
            ratio = torch.where(fits, ratio.nan_to_num(math.inf, math.inf), -1.0)
            ratio[true.isnan() & got.isfinite()] = math.inf
            worst = ratio.max().item()
        if worst > self.worst:
            self.worst = worst
            at = int(ratio.argmax())
            seen, wanted, allowed = (t.reshape(-1)[at].item() for t in (got, true, budget))
            note = f"{seen:.8g} where {wanted:.8g} is right" if worst > 1 else ""
            error, limit = (abs(seen - wanted), allowed) if math.isfinite(worst) else (None, None)
            self.check = Check(self.check.name, worst <= 1, error, limit, note)
        return self
