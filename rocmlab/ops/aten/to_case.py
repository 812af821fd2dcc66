"""A real ATen call as a case that needs no file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from rocmlab.model.call import ITEM_BYTES, strides_of
from rocmlab.model.case import Case
from rocmlab.ops.aten.arguments import FORMATS, Arguments, Symbol, TensorArgument
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import shrunk, spaced
from rocmlab.ops.core.tensors import DTYPE
from rocmlab.ops.core.watch import dtype_of

MOST_NUMBERS = 2500  # that one case spells out
# Of a program's tensor: whole numbers that are spelt out, and those that are measured.
MOST_SPELT, SAMPLE = 16, 4096

# The range that a tensor was drawn from, if it is a plain uniform sample.
UniformRange = Callable[[Any], "tuple[float, float] | None"]


class NoCase(Exception):
    """The call cannot be written down."""


def _rounded(value: Any, digits: int) -> Any:
    if isinstance(value, complex):
        return complex(_rounded(value.real, digits), _rounded(value.imag, digits))
    if not isinstance(value, float) or not math.isfinite(value):
        return value
    short = float(f"{value:.{digits}g}")
    return int(short) if short.is_integer() and 0 < abs(short) < 1e6 else short


def _exact_numbers(tensor: torch.Tensor) -> list[Any]:
    """With enough digits to give back the same bits."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    digits = math.ceil(1 - math.log10(torch.finfo(tensor.dtype).eps / 2)) if floating else 0
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).tolist()
    return [int(value) if isinstance(value, bool) else _rounded(value, digits) for value in flat]


def _case_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None too where elements overlap, since a case's tensors are filled by a copy."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and 0 < step < reach:
            return None
        reach += step * (size - 1)
    usual = tensor.stride() == strides_of(tensor.shape, "contiguous") or not tensor.numel()
    return None if usual else tensor.stride()


def _dense_tensors(given: Arguments) -> list[Any]:
    tensors = [leaf for leaf in given.leaves() if torch.is_tensor(leaf)]
    if any(t.layout != torch.strided or t.is_nested or t.is_meta or t._is_zerotensor() for t in tensors):
        raise NoCase("a tensor is not dense")
    return tensors


def exact_case(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: str,
    device: torch.device,
    drawn: UniformRange,
) -> Case:
    """With the very numbers. `dtype` is the case's, if the call has such a tensor. Raises NoCase."""
    given = Arguments(tuple(args), kwargs)
    tensors = _dense_tensors(given)
    # One tensor's numbers may follow from another's, so either all are drawn anew or none is.
    ranges = {id(t): drawn(t) for t in tensors if t.is_floating_point() and t.numel() > 1}
    ranges = ranges if all(ranges.values()) else {}
    if sum(t.numel() for t in tensors if id(t) not in ranges) > MOST_NUMBERS:
        raise NoCase("the tensors are too large to spell out")

    def numbers(tensor: Any) -> dict[str, Any]:
        return {"uniform": ranges[id(tensor)]} if id(tensor) in ranges else {"values": _exact_numbers(tensor)}

    return _write_case(function, given, dtype, device, numbers)


def _similar_numbers(tensor: Any) -> dict[str, Any]:
    """How to draw numbers like these. A sample serves, since a case keeps two digits."""
    if tensor.numel() <= (1 if tensor.is_floating_point() else MOST_SPELT):
        return {"values": _exact_numbers(tensor)}
    fits = shrunk(tensor.numel(), tensor.shape, SAMPLE)
    sample = tensor.detach()[tuple(spaced(tensor.shape, [0] * tensor.dim(), fits))].cpu()
    sample = (sample.real if sample.is_complex() else sample).double().flatten()
    sample = sample[sample.abs() < 1e30]
    if not len(sample):
        return {}
    low, high = map(float, sample.aminmax())
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return {"uniform": (int(low), int(high) + 1)} if max(-low, high) < 2**52 else {}
    if low >= 0:  # a root or a logarithm may need that
        return {"uniform": (_rounded(low, 2), _rounded(high, 2))}
    return {"normal": (_rounded(float(sample.mean()), 1), _rounded(float(sample.std(correction=0)), 1))}


def similar_case(function: Any, given: Arguments, device: torch.device, measured: bool = True) -> Case:
    """With tensors of the same sizes and, if `measured`, numbers of the same size. Raises NoCase."""
    dtypes = (dtype_of(tensor) for tensor in _dense_tensors(given))
    dtype = next((one for one in dtypes if one in DTYPE.choices), DTYPE.default)
    plain = given.map(lambda leaf: None if isinstance(leaf, torch.Generator) else leaf)
    return _write_case(function, plain, dtype, device, _similar_numbers if measured else lambda tensor: {})


def _write_case(
    function: Any,
    given: Arguments,
    dtype: str,
    device: torch.device,
    numbers: Callable[[Any], dict[str, Any]],
) -> Case:
    def name(value: Any) -> Symbol:
        word = str(value).removeprefix("torch.")
        if word not in (*ITEM_BYTES, *FORMATS):
            raise NoCase(f"an argument is {type(value).__name__}")
        return Symbol(word)

    def written(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            kind = None if name(leaf.dtype) == dtype else name(leaf.dtype)
            drawn, elsewhere = numbers(leaf) if leaf.numel() else {}, leaf.device.type != device.type
            return TensorArgument(tuple(leaf.shape), kind, _case_strides(leaf), **drawn, on_cpu=elsewhere)
        if isinstance(leaf, torch.device):
            return Symbol("device" if leaf.type == device.type else "cpu")
        if leaf is None or type(leaf) in (bool, int, float, complex, str):
            return leaf
        return Symbol("dtype") if name(leaf) == dtype else name(leaf)

    return Case("aten", {"function": str(function), "arguments": str(given.map(written)), "dtype": dtype})
