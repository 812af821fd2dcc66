"""A real ATen call as a case that needs no file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from rocmlab.model.call import ITEM_BYTES, strides_of
from rocmlab.model.case import Case
from rocmlab.ops.aten.arguments import FORMATS, Arguments, Name, Tensor
from rocmlab.ops.core.lazy import torch

MOST_NUMBERS = 2500  # that one case spells out

# The range that a tensor was drawn from, if it is a plain uniform sample.
Drawn = Callable[[Any], "tuple[float, float] | None"]


class NoCase(Exception):
    """The call cannot be written down."""


def _number(value: Any, digits: int) -> Any:
    if isinstance(value, complex):
        return complex(_number(value.real, digits), _number(value.imag, digits))
    if not isinstance(value, float) or not math.isfinite(value):
        return value
    short = float(f"{value:.{digits}g}")
    return int(short) if short.is_integer() and 0 < abs(short) < 1e6 else short


def _numbers(tensor: torch.Tensor) -> list[Any]:
    """With enough digits to give back the same bits."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    digits = math.ceil(1 - math.log10(torch.finfo(tensor.dtype).eps / 2)) if floating else 0
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).tolist()
    return [int(value) if isinstance(value, bool) else _number(value, digits) for value in flat]


def _strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None too where elements overlap, since a case's tensors are filled by a copy."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and 0 < step < reach:
            return None
        reach += step * (size - 1)
    usual = tensor.stride() == strides_of(tensor.shape, "contiguous") or not tensor.numel()
    return None if usual else tensor.stride()


def case_of(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: str,
    device: torch.device,
    drawn: Drawn,
) -> Case:
    """`dtype` is the case's, if the call has such a tensor. Raises NoCase."""
    given = Arguments(tuple(args), kwargs)
    tensors = [leaf for leaf in given.leaves() if torch.is_tensor(leaf)]
    if any(t.layout != torch.strided or t.is_nested or t.is_meta or t._is_zerotensor() for t in tensors):
        raise NoCase("a tensor is not dense")
    # One tensor's numbers may follow from another's, so either all are drawn anew or none is.
    ranges = {id(t): drawn(t) for t in tensors if t.is_floating_point() and t.numel() > 1}
    ranges = ranges if all(ranges.values()) else {}
    if sum(t.numel() for t in tensors if id(t) not in ranges) > MOST_NUMBERS:
        raise NoCase("the tensors are too large to spell out")

    def name(value: Any) -> Name:
        word = str(value).removeprefix("torch.")
        if word not in (*ITEM_BYTES, *FORMATS):
            raise NoCase(f"an argument is {type(value).__name__}")
        return Name(word)

    def written(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            own, uniform = name(leaf.dtype), ranges.get(id(leaf))
            values = None if uniform or not leaf.numel() else _numbers(leaf)
            elsewhere = leaf.device.type != device.type
            kind = None if own == dtype else own
            return Tensor(tuple(leaf.shape), kind, _strides(leaf), uniform, None, values, elsewhere)
        if isinstance(leaf, torch.device):
            return Name("device" if leaf.type == device.type else "cpu")
        if leaf is None or type(leaf) in (bool, int, float, complex, str):
            return leaf
        return Name("dtype") if name(leaf) == dtype else name(leaf)

    return Case("aten", {"function": str(function), "arguments": str(given.map(written)), "dtype": dtype})
