"""Writing a real ATen call down as a case that needs no file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from rocmlab.model.call import ITEM_BYTES, strides_of
from rocmlab.model.case import Case
from rocmlab.ops.aten.arguments import FORMATS, Arguments, Symbol, TensorArgument
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import dtype_of, fits_within, spaced_slices
from rocmlab.ops.core.tensors import DTYPE

MOST_NUMBERS = 2500  # the most that an exact case spells out
MOST_SPELT = 16  # a similar case spells out a tensor of whole numbers that has no more elements than this
MOST_OFFSETS = 1024  # and one that may be offsets, which must keep their order
SAMPLE = 4096  # the elements of a larger tensor that are measured, to draw numbers like them

# Gives the range that a tensor was drawn from, if it is a plain uniform sample.
UniformRange = Callable[[Any], "tuple[float, float] | None"]


class NoCase(Exception):
    """The call cannot be written down."""


def _rounded(value: Any, digits: int) -> Any:
    """Round a number to this many digits. A whole one becomes an int, which is shorter to write."""
    if isinstance(value, complex):
        return complex(_rounded(value.real, digits), _rounded(value.imag, digits))
    if not isinstance(value, float) or not math.isfinite(value):
        return value
    short = float(f"{value:.{digits}g}")
    return int(short) if short.is_integer() and 0 < abs(short) < 1e6 else short


def _exact_numbers(tensor: torch.Tensor) -> list[Any]:
    """Return a tensor's numbers as a flat list, with enough digits to give back the same bits."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    digits = math.ceil(1 - math.log10(torch.finfo(tensor.dtype).eps / 2)) if floating else 0
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).tolist()
    return [int(value) if isinstance(value, bool) else _rounded(value, digits) for value in flat]


def _case_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the strides that a case should give this tensor, or None for contiguous ones.

    It is None too where elements overlap, since a case's tensors are filled by a copy.
    """
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and 0 < step < reach:
            return None
        reach += step * (size - 1)
    usual = tensor.stride() == strides_of(tensor.shape, "contiguous") or not tensor.numel()
    return None if usual else tensor.stride()


def _dense_tensors(arguments: Arguments) -> list[Any]:
    """Return the tensors among the arguments. Raise NoCase if one is not an ordinary dense tensor."""
    tensors = [leaf for leaf in arguments.leaves() if torch.is_tensor(leaf)]
    if any(t.layout != torch.strided or t.is_nested or t.is_meta or t._is_zerotensor() for t in tensors):
        raise NoCase("a tensor is not dense")
    return tensors


def exact_case(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: str,
    device: torch.device,
    range_of: UniformRange,
) -> Case:
    """Return the case of a call with its very numbers, or with the ranges that they were drawn from.

    `dtype` is the case's, if the call has such a tensor. Raise NoCase if the call cannot be written down.
    """
    arguments = Arguments(tuple(args), kwargs)
    tensors = _dense_tensors(arguments)
    # One tensor's numbers may follow from another's, so either all are drawn anew or none is.
    ranges = {id(t): range_of(t) for t in tensors if t.is_floating_point() and t.numel() > 1}
    if not all(ranges.values()):
        ranges = {}
    if sum(t.numel() for t in tensors if id(t) not in ranges) > MOST_NUMBERS:
        raise NoCase("the tensors are too large to spell out")

    def numbers(tensor: Any) -> dict[str, Any]:
        return {"uniform": ranges[id(tensor)]} if id(tensor) in ranges else {"values": _exact_numbers(tensor)}

    return _write_case(function, arguments, dtype, device, numbers)


def _similar_numbers(tensor: Any) -> dict[str, Any]:
    """Return the keywords of `tensor(...)` that draw numbers like these.

    A sample serves, since a case keeps two digits.
    """
    if tensor.numel() <= (1 if tensor.is_floating_point() else MOST_SPELT):
        return {"values": _exact_numbers(tensor)}
    is_short_list = tensor.dtype == torch.int32 and tensor.dim() == 1 and len(tensor) <= MOST_OFFSETS
    if is_short_list and bool((tensor.diff() >= 0).all()):
        return {"values": _exact_numbers(tensor)}
    fits = fits_within(tensor.numel(), tensor.shape, SAMPLE)
    sample = tensor.detach()[tuple(spaced_slices(tensor.shape, [0] * tensor.dim(), fits))].cpu()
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


def similar_case(function: Any, arguments: Arguments, device: torch.device, measured: bool = True) -> Case:
    """Return a case with tensors of the same shapes and, if `measured`, numbers of the same size.

    Raise NoCase if the call cannot be written down.
    """
    dtypes = (dtype_of(tensor) for tensor in _dense_tensors(arguments))
    dtype = next((name for name in dtypes if name in DTYPE.choices), DTYPE.default)
    plain = arguments.map(lambda leaf: None if isinstance(leaf, torch.Generator) else leaf)
    return _write_case(function, plain, dtype, device, _similar_numbers if measured else lambda tensor: {})


def _symbol_for(value: Any) -> Symbol:
    """Return the name of a dtype or a memory format. Raise NoCase for anything else."""
    word = str(value).removeprefix("torch.")
    if word not in (*ITEM_BYTES, *FORMATS):
        raise NoCase(f"an argument is {type(value).__name__}")
    return Symbol(word)


def _write_case(
    function: Any,
    arguments: Arguments,
    dtype: str,
    device: torch.device,
    numbers: Callable[[Any], dict[str, Any]],
) -> Case:
    """Return the case of a call. `numbers` gives the keywords that say how to fill a tensor."""

    def describe(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            its_dtype = _symbol_for(leaf.dtype)
            keywords = numbers(leaf) if leaf.numel() else {}
            return TensorArgument(
                tuple(leaf.shape),
                None if its_dtype == dtype else its_dtype,
                _case_strides(leaf),
                on_cpu=leaf.device.type != device.type,
                **keywords,
            )
        if isinstance(leaf, torch.device):
            return Symbol("device" if leaf.type == device.type else "cpu")
        if leaf is None or type(leaf) in (bool, int, float, complex, str):
            return leaf
        symbol = _symbol_for(leaf)
        return Symbol("dtype") if symbol == dtype else symbol

    text = str(arguments.map(describe))
    return Case("aten", {"function": str(function), "arguments": text, "dtype": dtype})
