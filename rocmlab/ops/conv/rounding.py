"""What AMD's libraries lose in a 16-bit convolution by design, beyond one rounding of the result.

MIOpen picks a solver by timing them, and does not say which. So each one that could serve is allowed for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable

from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core import hardware
from rocmlab.ops.core.budget import narrow_eps
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall

# Errors are counted in roundings of the partial sums. n of them walk to within sqrt(n) last places.
COLUMNS = 2  # the GEMM solver stores each kernel position's product before it adds them
WINOGRAD = 36  # about five in the transforms of F(2,3), whose terms are up to three times as large
BLOCK = 16  # the fewest terms that a matrix instruction, or one part of a split sum, adds in float32
MOST_SPLITS, MOST_WEIGHT_SPLITS = 256, 3040  # the latter is ten for each compute unit of an MI300X
BFLOAT16_SPLITS = 128  # twice as many as were reported
SPLITTING = ("gfx908", "gfx90a", "gfx94", "gfx95")
REACH = 2  # how far a Winograd tile carries an error


def weight_roundings(arch: str, dtype: torch.dtype, batch: int, terms: float) -> float:
    """Return how often a weight gradient may be rounded.

    The GEMM solver adds each sample into the gradient, and the implicit ones each part of a split sum.
    """
    split = dtype == torch.float16 and arch.startswith(SPLITTING)
    return batch + math.log2(max(1, terms)) + (min(MOST_WEIGHT_SPLITS, terms / BLOCK) if split else 0)


def _has_winograd(arch: str, dtype: torch.dtype, g: Geometry) -> bool:
    if len(g.kernel) > 2 or max(g.dilation) > 1:
        return False
    return max(g.stride) <= 2 if dtype == torch.float16 else arch == "gfx942" and max(g.stride) == 1


def _roundings(arch: str, dtype: torch.dtype, g: Geometry, name: str) -> float:
    """Return how often a result is rounded by the solver that does so most."""
    winograd: float = WINOGRAD if _has_winograd(arch, dtype, g) else 0
    if name == "grad_weight":
        return max(winograd, weight_roundings(arch, dtype, g.input[0], g.terms[name]))
    taps, half = math.prod(g.kernel), dtype == torch.float16
    blocks = g.terms[name] // taps // BLOCK  # of channels
    if winograd and half and arch.startswith("gfx11") and max(g.kernel) <= 3 and max(g.stride) == 1:
        winograd += blocks * (3 if taps == 9 else 9)  # Fury adds them in float16, enlarged as they are
    split = min(MOST_SPLITS, blocks) if half and arch.startswith(SPLITTING) else 0
    return max(winograd, split, COLUMNS if taps > 1 and _is_backward_to_miopen(g, name) else 0)


def _is_backward_to_miopen(g: Geometry, name: str) -> bool:
    """Return whether MIOpen computes a result as a gradient. It swaps the two for a transposed call."""
    return name == "grad_weight" or (name == "output") == g.transposed


def may_split_bfloat16(prepared: PreparedCall) -> bool:
    """Return whether Composable Kernel may sum the weight gradient's parts in bfloat16.

    AMD takes that for a defect, so it explains a finding, and is not allowed for.
    """
    return (
        prepared.backend == "miopen"
        and prepared.tensors["input"].dtype == torch.bfloat16
        and hardware.arch(prepared.device).startswith(("gfx94", "gfx95"))
    )


@dataclass(frozen=True)
class Rounding:
    """The further error that one result may have on AMD's hardware.

    These errors follow an element's own terms, which the largest channel's do not bound.
    """

    prepared: PreparedCall
    relative: float
    tiled: bool
    cut: bool | None  # whether an MI200 cuts the factors; None on other hardware

    @classmethod
    def of(cls, prepared: PreparedCall, g: Geometry, name: str, split: bool = False) -> Rounding | None:
        """Return a result's rounding, or None if it has none. `split` adds that of `may_split_bfloat16`."""
        dtype, miopen = prepared.tensors["input"].dtype, prepared.backend == "miopen"
        if name == "grad_bias" or not narrow_eps(dtype):  # torch sums that itself
            return None
        arch, cut = hardware.arch(prepared.device), None
        if hardware.is_mi200_float16(prepared, dtype):
            in_backward = not miopen and (name != "output" or prepared.in_backward)
            cut = hardware.cuts_factors(hardware.ROCBLAS_ALT_VARIABLE, in_backward)
            cut = cut or (
                miopen
                and hardware.cuts_factors(hardware.MIOPEN_ALT_VARIABLE, _is_backward_to_miopen(g, name))
            )
        roundings = _roundings(arch, dtype, g, name) if miopen else 0
        if split and name == "grad_weight":
            roundings += min(BFLOAT16_SPLITS, g.terms[name] / BLOCK)
        if not roundings and cut is None:
            return None
        relative = narrow_eps(dtype) * math.sqrt(roundings)
        return cls(prepared, relative, miopen and _has_winograd(arch, dtype, g), cut)

    def sums(self, product: Callable[[Any, Any], Any], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Return the sums that `error` needs. Those of several samples add up."""
        a, b = (factor.nan_to_num(0, 0, 0) for factor in (a, b))
        lost = [hardware.flush_loss(product, a, b)] if self.cut is False else []
        return torch.stack([product(a.square(), b.square()), *lost])

    def error(self, true: torch.Tensor, sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the error allowed, and the size of the partial sums."""
        norm = nearby = sums[0].sqrt()
        if self.tiled:
            pool = getattr(torch.nn.functional, f"max_pool{norm.dim() - 2}d")
            nearby = pool(norm, 2 * REACH + 1, 1, REACH)
        size = true.abs() + nearby
        error = self.relative * size
        if self.relative:
            hardware.note_allowance(self.prepared, "16-bit sums")
        if self.cut is not None:
            error += hardware.mi200_error(self.prepared, self.cut, true.abs() + norm, sums[-1])
        return error, size
