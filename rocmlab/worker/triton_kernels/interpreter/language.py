"""`triton.language` for this process: the interpreter's, with its slow and its unchecked parts replaced."""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, Callable

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from rocmlab.worker.triton_kernels.interpreter.builder import install_builder
from rocmlab.worker.triton_kernels.interpreter.formats import Array
from rocmlab.worker.triton_kernels.interpreter.libdevice import install_libdevice

builder, semantic = install_builder(), interpreter.interpreter_semantic
_AMD_WITH_TF32 = ("gfx942", "gfx950")
_PRECISIONS = ("ieee", "tf32x3", "bf16x3", "bf16x6")


class _BranchOnBlock(Exception):
    """An `if` has met a block, as it does in a combining function that was written for single elements."""


def plain(value: Any) -> Any:
    """Return a constant's own value, and anything else as it is."""
    return value.value if isinstance(value, tl.constexpr) else value


def _like(model: Any, data: Array) -> Any:
    """Return a tensor of these elements, with the dtype and the history of another."""
    handle = TensorHandle(np.atleast_1d(data), model.dtype, dict(model.handle.attr))
    return tl.tensor(handle, tl.block_type(model.dtype, list(data.shape)) if data.ndim else model.dtype)


def _truth_value(tensor: Any) -> bool:
    builder.run.spend(0)
    if tensor.handle.data.size == 1:
        return bool(tensor.handle.data.item())
    if sys._getframe(1).f_code in builder.run.sources:
        raise _BranchOnBlock
    return True  # Triton's own code asks whether it was given a mask


def _combined(combine: Any, left: list[Any], right: list[Any]) -> list[Any]:
    """Return what a combining function makes of whole blocks at once."""
    results = plain(combine)(*left, *right)
    results = results if isinstance(results, (tuple, tl.tuple)) else (results,)
    return [tl.broadcast_to(semantic.to_tensor(one), left[0].shape) for one in results]


def _reduce(blocks: list[Any], axis: int | None, combine: Any, keep_dims: bool) -> list[Any]:
    """Reduce by pairs, as a GPU does. Triton's interpreter goes by element, or leaves it to numpy."""
    shape = blocks[0].handle.data.shape
    along = range(len(shape)) if axis is None else [axis % len(shape)]
    kept = [1 if at in along else size for at, size in enumerate(shape) if keep_dims or at not in along]
    datas = (block.handle.data for block in blocks)
    datas = (data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0) for data in datas)
    blocks = list(map(_like, blocks, datas))
    first = builder.run.request.seed % 2  # of two equal elements, a GPU may take either
    while len(blocks[0].handle.data) > 1:
        left, right = ([_like(one, one.handle.data[at::2]) for one in blocks] for at in (first, 1 - first))
        blocks = _combined(combine, left, right)
    return [_like(block, block.handle.data.reshape(kept)) for block in blocks]


def _scan(blocks: list[Any], axis: int, combine: Any, reverse: bool) -> list[Any]:
    """Scan in steps that double, as a GPU does."""
    order = slice(None, None, -1 if reverse else 1)
    blocks = [_like(block, np.moveaxis(block.handle.data, axis, 0)[order]) for block in blocks]
    step = 1
    while step < len(blocks[0].handle.data):
        earlier = [_like(block, np.roll(block.handle.data, step, 0)) for block in blocks]
        pairs = zip(blocks, _combined(combine, earlier, blocks))
        blocks = [
            _like(new, np.concatenate([old.handle.data[:step], new.handle.data[step:]])) for old, new in pairs
        ]
        step *= 2
    return [_like(block, np.moveaxis(block.handle.data[order], 0, axis)) for block in blocks]


def _whole_blocks_first(fast: Callable[..., list[Any]], slow: Any, option: str) -> Callable[..., Any]:
    """Return `tl.reduce` or `tl.associative_scan`. Triton's `slow` one takes what the `fast` one cannot."""

    def operation(input: Any, axis: Any, combine_fn: Any, flag: Any = False, **named: Any) -> Any:
        is_several, flag = isinstance(input, (tuple, tl.tuple)), plain(named.get(option, flag))
        blocks = list(input) if is_several else [input]
        try:
            results = fast(blocks, plain(axis), combine_fn, flag)
        except _BranchOnBlock:
            results = slow(plain(axis), types.SimpleNamespace(fn=combine_fn), flag).apply(tuple(blocks))
        return tuple(results) if is_several else results[0]

    return operation


def loop(*bounds: Any, step: Any = None, **_: Any) -> Iterator[Any]:
    """Yield a loop's counter as the tensor that it is on a GPU. Triton's interpreter yields an int."""
    given = [semantic.to_tensor(bound) for bound in (*bounds, step) if bound is not None]
    dtype = reduce(semantic.integer_promote_impl, (bound.dtype for bound in given), tl.int32)
    for counter in range(*[0] * (len(bounds) == 1), *given):
        builder.run.spend(0)
        yield tl.tensor(builder.constant(counter, dtype), dtype)


def _checked_hint(holds: Callable[[Array, int], Any]) -> Callable[[Any, Any], Any]:
    """Return a hint such as `tl.multiple_of`, which notes where it is untrue along the last axis."""

    def hint(input: Any, values: Any) -> Any:
        value = plain(values[-1] if isinstance(values, (list, tuple, tl.tuple)) else values)
        if isinstance(input, tl.tensor) and not holds(input.handle.data.astype(np.int64), int(value)):
            builder.run.note_line(builder.run.reply.false_hints)
        return input

    return hint


def _is_contiguous(values: Array, length: int) -> Any:
    steps = np.diff(values.reshape(-1, min(length, values.shape[-1])))
    return not steps.size or (steps == steps.flat[0]).all()


def _with_constant_texts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of Triton's that takes plain texts, where it expects the compiler's constants."""

    def constant(value: Any) -> Any:
        return tl.constexpr(value) if isinstance(value, str) else value

    return lambda *args, **named: function(*map(constant, args), **{n: constant(v) for n, v in named.items()})


def use_target(target: tuple[str, Any, int] | None) -> None:
    """Answer the kernel's questions about the GPU as the program's Triton does, without touching a GPU."""
    answer = target and triton.backends.compiler.GPUTarget(*target)
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: answer))
    has_tf32 = bool(target and (target[0] != "hip" or target[1] in _AMD_WITH_TF32))
    builder.options = dataclasses.replace(
        builder.options,
        sanitize_overflow=False,
        default_dot_input_precision="tf32" if has_tf32 else "ieee",
        allowed_dot_input_precisions=(*_PRECISIONS, *["tf32"] * (has_tf32 or not target)),
    )


def install_language() -> None:
    """Patch `triton.language` once. Triton's interpreter would patch it anew at each call of a function."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: None
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())  # Triton 3.6's fails with numpy 2.5
    tl.tensor.__bool__ = _truth_value
    for owner in (tl, tl.core, tl.tensor):
        owner.reduce = _whole_blocks_first(_reduce, interpreter.ReduceOps, "keep_dims")
        owner.associative_scan = _whole_blocks_first(_scan, interpreter.ScanOps, "reverse")
    tl.range = tl.core.range = loop
    tl.dot_scaled = _with_constant_texts(tl.dot_scaled)
    tl.condition = lambda condition, **_: condition
    tl.static_print = lambda *_, **__: None
    tl.multiple_of = _checked_hint(lambda values, factor: not values.flat[0] % factor)
    tl.max_contiguous = _checked_hint(_is_contiguous)
    with suppress(AttributeError):  # these only order one launch after another
        tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    install_libdevice(builder, semantic)
