"""Rounding at random, as other kernels might round. Repeats that do so show how far rounding can reach."""

from __future__ import annotations

import math
import re
from typing import Any

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.budget import unit_roundoff
from rocmlab.ops.core.lazy import torch

FUNCTION_ROUNDINGS = 4  # by which a library's float32 function may be off
TF32_CUT = 2.0**-10  # by which a factor may be off once it is cut to 10 bits
# Each pattern matches whole stems. These pick among their inputs' numbers, and do no arithmetic.
_SELECTS = re.compile(
    r"a?(min|max|minmax)|arg(min|max|sort)|sort|topk|(nan)?median|mode|kthvalue|cum(min|max)|\w*max_pool\w+"
    r"|gather|scatter|take|embedding|_?unique\w*|searchsorted|bucketize|tri[lu]|nonzero\w*|masked_\w+|any|all"
    r"|(select|slice|diagonal|as_strided)_\w+|isin|histc|bincount|count_nonzero|repeat_interleave|\w+_copy"
)
_PRODUCTS = re.compile(r"\w*mm|\w*attention\w*")
_CONVOLUTIONS = re.compile(r"\w*convolution\w*|\w*rnn\w*")


def is_rounded(tensor: Any) -> bool:
    """Return whether a tensor has floating numbers that arithmetic rounds. float8 is only ever cast to."""
    return bool((tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize > 1)


def _computes(traits: Traits) -> bool:
    return not (traits.moves or _SELECTS.fullmatch(traits.stem))


def _uses_tf32(traits: Traits) -> bool:
    """Return whether the program lets a GPU compute this operator on 10 bits of each float32."""
    try:
        if _PRODUCTS.fullmatch(traits.stem):
            return bool(torch.backends.cuda.matmul.allow_tf32)
        return bool(_CONVOLUTIONS.fullmatch(traits.stem) and torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # it was set through `fp32_precision`, and then torch refuses the question
        return True


class RandomRounding:
    """The roundings of one repeat. Their errors are `size` times those of a healthy kernel."""

    def __init__(self, seed: int, size: float) -> None:
        self.seed, self.size = seed, size
        self._generators: dict[Any, Any] = {}

    def _moved(self, values: Any, by: float) -> Any:
        """Return numbers that are each off by a random share of themselves, of at most `by`."""
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self.seed)
        factors = torch.empty_like(values, dtype=values.dtype.to_real())
        return values * factors.uniform_(1 - by, 1 + by, generator=self._generators[values.device])

    def _moved_unless_whole(self, values: Any, by: float) -> Any:
        moved = self._moved(values, by)
        return moved if values.is_complex() else values.where(values == values.round(), moved)

    def summing_error(self, traits: Traits, read: list[Any], results: list[Any]) -> float:
        """Return the share by which the order of a call's sums may move its results."""
        floating = list(filter(is_rounded, read))
        if traits.pointwise or not (_computes(traits) and floating):
            return 0
        most = max(tensor.numel() for tensor in floating) / max(1, min(t.numel() for t in results))
        terms = max(1, most, *(size for tensor in floating for size in tensor.shape))
        return self.size * math.sqrt(terms) * unit_roundoff(floating[0].dtype)

    def term(self, traits: Traits, real: Any, values: Any, summing_error: float) -> Any:
        """Return an input's numbers as a sum in effect takes them, which matters where terms cancel."""
        if not (summing_error and is_rounded(values)):
            return values
        is_cut = real.is_cuda and real.dtype == torch.float32 and _uses_tf32(traits)
        return self._moved_unless_whole(values, summing_error + (self.size * TF32_CUT if is_cut else 0))

    def stored(self, traits: Traits | None, values: Any, dtype: Any, summing_error: float = 0) -> Any:
        """Return a result as a kernel might have stored it. What the dtype holds exactly stays as it is."""
        if not is_rounded(values) or dtype.itemsize == 1:
            return values
        rounding = max(torch.finfo(dtype).eps / 2, FUNCTION_ROUNDINGS * unit_roundoff(dtype))
        by = summing_error + self.size * rounding
        if values.dtype.itemsize > dtype.itemsize:
            return values.where(values == values.to(dtype), self._moved(values, by)).to(dtype)
        if traits and not _computes(traits):
            return values
        # Its exact value is not known, so only a whole number is taken to be exact.
        return self._moved_unless_whole(values.to(torch.promote_types(dtype, torch.float64)), by).to(dtype)

    def reverses_ties(self, traits: Traits, arguments: dict[str, Any]) -> bool:
        """Return whether a sort is to put equal numbers the other way round, as an unstable one may."""
        return bool(self.seed % 2) and traits.stem in ("sort", "topk") and not arguments.get("stable")
