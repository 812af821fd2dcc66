"""The interpreter's operations on floats and on memory, in the place of Triton's own.

A float keeps its dtype's name, so the kernel takes the branches that it takes on the GPU. But its data is
float64, and the run says how to round it. Triton's own interpreter computes on a bfloat16's bits as if they
were a whole number, and reads and writes this process's real memory.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, Callable

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from rocmlab.worker.triton_kernels.interpreter.accesses import AccessLog
from rocmlab.worker.triton_kernels.interpreter.formats import (
    FORMATS,
    Array,
    FloatFormat,
    decode,
    encode,
)
from rocmlab.worker.triton_kernels.interpreter.memory import LaunchMemory
from rocmlab.worker.triton_kernels.interpreter.rounding import Rounder
from rocmlab.worker.triton_kernels.interpreter.run_state import CannotInterpret, RunState
from rocmlab.worker.triton_kernels.messages import REAL

Handle = Any  # the interpreter's array with its dtype
_ADDITIONS = "additions"  # a handle's attribute: how many in 16 bits it has been through, one after another
_ALL = np.ones(1, bool)
_FLOAT4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).reshape(-1)  # by their four bits
_SELECTIONS = (np.fmin, np.fmax, np.minimum, np.maximum)
_ATOMICS: dict[str, Any] = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda old, new: new,
}
_EXPONENTIALS, _NEAR_ZERO = (np.exp, np.exp2), (np.log, np.log2, np.sin, np.cos)
_EXACT_FUNCTIONS = (np.abs, np.negative, np.floor, np.ceil, np.trunc, np.rint, np.copysign)
FUNCTION_ERROR = 4  # roundings, of a GPU's division, roots and other functions
HUGE = 1e20  # no model has such a number, but memory from `torch.empty` may. A mask's is negative
ANY_ORDER = "it lets the compiler put a block's elements in any order"
_declared_dtype = interpreter._get_np_dtype


@cache
def _array_dtype_of(name: str) -> Any:
    return np.dtype(np.float64) if tl.dtype(name).is_floating() else _declared_dtype(tl.dtype(name))


def array_dtype(dtype: Any) -> Any:
    """Return the numpy dtype that holds one of Triton's here."""
    return _array_dtype_of("uint64" if dtype.scalar.is_ptr() else dtype.scalar.name)


def format_of(dtype: Any) -> FloatFormat:
    """Return the format of a floating dtype."""
    if dtype.scalar.name not in FORMATS:
        raise CannotInterpret(f"it computes in {dtype.scalar.name}")
    return FORMATS[dtype.scalar.name]


def _size(dtype: Any) -> int:
    return 8 if dtype.is_ptr() else max(1, int(dtype.primitive_bitwidth) // 8)


def _to_bits(values: Array, dtype: Any) -> Array:
    if dtype.is_floating():
        format_of(dtype)
        return encode(values, dtype.name)
    return values.astype(f"i{_size(dtype)}")


def _from_bits(bits: Array, dtype: Any) -> Array:
    if dtype.is_floating():
        format_of(dtype)
        return decode(bits, dtype.name)
    return bits.astype(array_dtype(dtype))


def _lanes(handle: Handle, pointers: Handle) -> Array:
    """Return a handle's data with one element for each pointer."""
    return np.broadcast_to(handle.data, pointers.data.shape).reshape(-1)


def _scaled(values: Array, scales: Handle, form: str, is_packed_inside: bool) -> Array:
    """Return an operand of `tl.dot_scaled` as plain numbers. Its last axis is the one that is summed."""
    if form == "E2M1":  # two numbers in each byte, the low half first
        axis = -1 if is_packed_inside else -2
        halves = np.stack([values & 15, values >> 4], axis)
        shape = [size * (2 if at == axis % values.ndim else 1) for at, size in enumerate(values.shape)]
        values = _FLOAT4[halves].reshape(shape)
    if scales is None:
        return values
    factors = scales.data
    if not scales.dtype.is_floating():  # powers of two
        powers = factors.astype(np.uint8)
        factors = np.where(powers == 255, np.nan, 2.0 ** (powers - 127.0))
    return values * factors.repeat(values.shape[-1] // factors.shape[-1], -1)


class JudgeBuilder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    """Does each operation of a kernel. Arguments that only concern a GPU's caches are passed over."""

    def begin(self, run: RunState, memory: LaunchMemory) -> None:
        """Start a run on this memory."""
        self.run, self.memory = run, memory
        self.rounder, self.log = Rounder(run), AccessLog(run)

    # Constants and casts.

    def constant(self, value: float, dtype: Any) -> Handle:
        """Return a number as the compiler rounds it. It is the same in every run."""
        return TensorHandle(_from_bits(_to_bits(np.array([value], array_dtype(dtype)), dtype), dtype), dtype)

    def get_fp16(self, value: float) -> Handle:
        return self.constant(value, tl.float16)

    def get_bf16(self, value: float) -> Handle:
        return self.constant(value, tl.bfloat16)

    def get_fp32(self, value: float) -> Handle:
        return self.constant(value, tl.float32)

    def cast_impl(self, source: Handle, dtype: Any, direction: Any = np.rint) -> Handle:
        self.run.spend(source.data.size)
        values, dtype = source.data, dtype.scalar
        if dtype.is_floating():
            values = self.rounder.cast(values.astype(np.float64, copy=False), format_of(dtype), direction)
            return TensorHandle(values, dtype)
        if source.dtype.scalar.is_floating():
            limits, values = np.iinfo(array_dtype(dtype)), np.trunc(values)
            if not ((values >= limits.min) & (values <= limits.max)).all():
                self.run.doubt(f"it casts a float that does not fit to {dtype.name}, which is undefined")
                values = np.nan_to_num(values).clip(limits.min, limits.max)
        return TensorHandle(values.astype(array_dtype(dtype)), dtype)

    def create_fp_to_fp(self, source: Handle, dtype: Any, rounding: Any) -> Handle:
        return self.cast_impl(source, dtype, np.trunc if getattr(rounding, "name", "") == "RTZ" else np.rint)

    def create_bitcast(self, source: Handle, dtype: Any) -> Handle:
        bits = _to_bits(source.data, source.dtype.scalar)
        return TensorHandle(_from_bits(bits, dtype.scalar), dtype.scalar)

    create_int_to_ptr = create_bitcast

    def create_ptr_to_int(self, source: Handle, dtype: Any) -> Handle:
        self.run.doubt("it computes with its tensors' addresses, which are others in the interpreter")
        return self.create_bitcast(source, dtype)

    # Arithmetic.

    def _rounded(self, values: Array, dtype: Any, operands: tuple[Handle, ...], is_addition: bool) -> Handle:
        form = format_of(dtype)
        additions = max(one.attr.get(_ADDITIONS, 0) for one in operands) + is_addition if form.size < 4 else 0
        return TensorHandle(self.rounder.result(values, form, additions), dtype, {_ADDITIONS: additions})

    def function(self, function: Callable[..., Array], *arguments: Handle, error: float = 0) -> Handle:
        """Return a function of floats, which a GPU gets right to about `error` more roundings than most."""
        self.run.spend(2 * arguments[0].data.size)
        dtype, first = arguments[0].dtype.scalar, arguments[0].data
        values = function(*(argument.data for argument in arguments))
        if values.dtype == bool:
            return TensorHandle(values, tl.int1)
        if function in _EXACT_FUNCTIONS or not dtype.is_floating():
            return TensorHandle(values, dtype)
        errors = FUNCTION_ERROR + error + (np.abs(first) if function in _EXPONENTIALS else 0)
        floor = FUNCTION_ERROR if function in _NEAR_ZERO else 0
        return TensorHandle(self.rounder.approximation(values, format_of(dtype), errors, floor), dtype)

    def binary_op(self, left: Handle, right: Handle, operation: Any) -> Handle:
        if operation is np.divide:
            return self.function(operation, left, right)
        self.run.spend(left.data.size)
        dtype = left.dtype.scalar
        if operation is np.fmod and not (dtype.is_floating() or right.data.all()):
            self.run.doubt("it divides a whole number by zero, which is undefined")
        if operation in (np.left_shift, np.right_shift) and right.data.max() >= dtype.primitive_bitwidth:
            self.run.doubt("it shifts a number by more bits than it has, which is undefined")
        if dtype.is_bool() and operation in (np.add, np.subtract):
            operation = np.logical_xor
        values = operation(left.data, right.data)
        if values.dtype == bool:
            return TensorHandle(values, tl.int1)
        if not dtype.is_floating() or operation in _SELECTIONS:
            return TensorHandle(values.astype(array_dtype(dtype), copy=False), dtype)
        return self._rounded(values, dtype, (left, right), operation in (np.add, np.subtract))

    def unary_op(self, argument: Handle, operation: Any) -> Handle:
        return self.function(operation, argument)

    def create_fabs(self, argument: Handle) -> Handle:
        return self.function(np.abs, argument)

    def create_erf(self, argument: Handle) -> Handle:
        return self.function(np.vectorize(math.erf, otypes=[float]), argument)

    def create_rsqrt(self, argument: Handle) -> Handle:
        return self.function(lambda values: 1 / np.sqrt(values), argument)

    def create_fma(self, left: Handle, right: Handle, added: Handle) -> Handle:
        values = left.data * right.data + added.data
        return self._rounded(values, added.dtype.scalar, (left, right, added), is_addition=True)

    def create_minnumf(self, left: Handle, right: Handle) -> Handle:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Handle, right: Handle) -> Handle:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, value: Handle, low: Handle, high: Handle, keeps_nan: Any) -> Handle:
        larger, smaller = (np.fmax, np.fmin) if keeps_nan.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(value, low, larger), high, smaller)

    def create_idiv(self, left: Handle, right: Handle) -> Handle:
        whole = left.data - self.binary_op(left, right, np.fmod).data  # a GPU rounds toward zero
        return TensorHandle(whole // right.data, left.dtype.scalar)

    def create_umulhi(self, left: Handle, right: Handle) -> Handle:
        unsigned = (TensorHandle(one.data.view(f"u{one.data.itemsize}"), one.dtype) for one in (left, right))
        return TensorHandle(super().create_umulhi(*unsigned).data.view(left.data.dtype), left.dtype.scalar)

    def create_histogram(self, values: Handle, bins: int, mask: Handle = None) -> Handle:
        counted = values.data if mask is None else values.data[mask.data]
        if ((counted < 0) | (counted >= bins)).any():
            self.run.doubt("it counts a value that has no bin, which some versions of Triton drop")
        counts = np.bincount(counted[(counted >= 0) & (counted < bins)].astype(int), minlength=bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    def create_reshape(self, values: Handle, shape: Any, may_reorder: bool) -> Handle:
        if may_reorder:
            self.run.doubt(ANY_ORDER)
        return super().create_reshape(values, shape, may_reorder)

    def create_cat(self, left: Handle, right: Handle) -> Handle:
        self.run.doubt(ANY_ORDER)
        return super().create_cat(left, right)

    def create_dot(self, left: Handle, right: Handle, start: Handle, precision: Any, *_: Any) -> Handle:
        self.run.spend(start.data.size * (2 + left.data.shape[-1] / 64))
        dtype = start.dtype.scalar
        if not dtype.is_floating():  # float64 holds these sums exactly, and is faster
            product = (left.data.astype(float) @ right.data.astype(float)).astype(np.int64)
            return TensorHandle((product + start.data).astype(start.data.dtype), dtype)
        total = self.rounder.product(left.data, right.data, start.data, format_of(left.dtype), precision.name)
        total = self.rounder.in_narrow_sum(total, format_of(dtype), left.data.shape[-1])
        return self._rounded(total, dtype, (start,), is_addition=True)

    def create_dot_scaled(self, *operands: Any) -> Handle:
        left, left_scale, left_format, right, right_scale, right_format, _, *is_packed_inside, start = (
            operands
        )
        left = _scaled(left.data, left_scale, left_format.name, is_packed_inside[0])
        right = _scaled(right.data.swapaxes(-1, -2), right_scale, right_format.name, is_packed_inside[1])
        self.run.spend(start.data.size * (2 + left.shape[-1] / 64) + left.size + right.size)
        total = self.rounder.product(left, right.swapaxes(-1, -2), start.data, FORMATS["fp8e4nv"], "")
        return self._rounded(total, start.dtype.scalar, (start,), is_addition=True)

    def create_inline_asm(self, *_: Any) -> Handle:
        raise CannotInterpret("it has inline assembly")

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *_: Any) -> Handle:
        raise CannotInterpret(f"it calls {symbol}, which the interpreter lacks")

    def create_assume(self, condition: Handle) -> None:
        if not condition.data.all():
            self.run.note_line(self.run.reply.false_hints)

    def create_print(self, *_: Any) -> None:
        pass

    def create_barrier(self, *_: Any) -> None:
        self.log.add_barrier()

    # Memory.

    def create_masked_load(self, pointers: Handle, mask: Handle, other: Handle, *_: Any, **__: Any) -> Handle:
        dtype, is_on = pointers.dtype.scalar.element_ty, np.asarray(mask.data)
        if other is None and not is_on.all():  # those lanes are undefined, though most GPUs give zero
            line = self.run.reply.undefined_loads[self.run.note_line(self.run.reply.undefined_loads)]
            other = self.constant(line == self.run.request.ones_at, dtype)
        values = np.where(is_on, self.run.request.outside_value, 0 if other is None else other.data)
        values = np.broadcast_to(values, pointers.data.shape).astype(array_dtype(dtype)).reshape(-1)
        for storage, lanes, places in self.memory.locate(self.run, pointers.data, is_on, _size(dtype), False):
            values[lanes] = _from_bits(storage.read(places, _size(dtype)), dtype)
            self.log.add_load(storage, places, _size(dtype))
        self.run.reply.reads_whole_numbers |= not dtype.is_floating()
        if self.run.request.rounding == REAL:
            self.run.reply.reads_huge_numbers |= bool(((values > HUGE) & (values < np.inf)).any())
        return TensorHandle(values.reshape(pointers.data.shape), dtype)

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Handle, *_: Any) -> None:
        dtype, is_on = pointers.dtype.scalar.element_ty, np.asarray(mask.data)
        for storage, lanes, places in self.memory.locate(self.run, pointers.data, is_on, _size(dtype), True):
            values = _lanes(value, pointers)[lanes]
            storage.write(places, bits := _to_bits(values, dtype))
            self.log.add_store(storage, dtype.name, places, bits, values, is_atomic=False)

    def _update(self, pointers: Handle, is_on: Array, new_of: Callable[[Array, Array], Array]) -> Handle:
        """Do an atomic operation, one lane after another where they share an element. Return the old values.

        `new_of` takes some old values and their lanes.
        """
        dtype = pointers.dtype.scalar.element_ty
        olds = np.zeros(pointers.data.size, array_dtype(dtype))
        for storage, lanes, places in self.memory.locate(self.run, pointers.data, is_on, _size(dtype), True):
            self.run.reply.read.add(storage.number)
            while lanes.size:
                self.run.spend(8 * lanes.size)
                at, firsts = np.unique(places, return_index=True)
                olds[lanes[firsts]] = old = _from_bits(storage.read(at, _size(dtype)), dtype)
                values = new_of(old, lanes[firsts])
                storage.write(at, bits := _to_bits(values, dtype))
                self.log.add_store(storage, dtype.name, at, bits, values, is_atomic=True)
                lanes, places = np.delete(lanes, firsts), np.delete(places, firsts)
        return TensorHandle(olds.reshape(pointers.data.shape), dtype)

    def create_atomic_rmw(self, kind: Any, pointers: Handle, value: Handle, mask: Handle, *_: Any) -> Handle:
        values, combine = _lanes(value, pointers), _ATOMICS[kind.name]
        if kind.name == "FADD":
            combine = partial(self.rounder.atomic_sum, form=format_of(value.dtype))
        return self._update(pointers, mask.data, lambda old, lanes: combine(old, values[lanes]))

    def create_atomic_cas(self, pointers: Handle, expected: Handle, value: Handle, *_: Any) -> Handle:
        wanted, values = _lanes(expected, pointers), _lanes(value, pointers)
        return self._update(
            pointers, _ALL, lambda old, lanes: np.where(old == wanted[lanes], values[lanes], old)
        )

    def create_atomic_poll(self, *_: Any) -> Handle:
        raise CannotInterpret("its programs wait for each other")


def install_builder() -> JudgeBuilder:
    """Make the interpreter's one builder a `JudgeBuilder`, and all its floats float64. Return it."""
    interpreter._get_np_dtype = array_dtype
    interpreter._validate_np_data_size = lambda array, dtype: True
    builder: JudgeBuilder = interpreter.interpreter_builder
    builder.__class__ = JudgeBuilder
    return builder
