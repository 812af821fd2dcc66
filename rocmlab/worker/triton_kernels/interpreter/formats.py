"""Triton's floating formats, held in float64 arrays. numpy has no bfloat16 or float8 of its own."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

Array = Any


class FloatFormat(NamedTuple):
    """The numbers that a floating dtype holds."""

    size: int  # bytes
    digits: int  # bits after the point
    least_exponent: int  # of a normal number
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -(self.digits + 1)


FORMATS = {
    "fp64": FloatFormat(8, 52, -1022, float(np.finfo(np.float64).max)),
    "fp32": FloatFormat(4, 23, -126, float(np.finfo(np.float32).max)),
    "fp16": FloatFormat(2, 10, -14, 65504.0),
    "bf16": FloatFormat(2, 7, -126, (2 - 2.0**-7) * 2.0**127),
    "fp8e4nv": FloatFormat(1, 3, -6, 448.0),
    "fp8e5": FloatFormat(1, 2, -14, 57344.0),
    "fp8e4b8": FloatFormat(1, 3, -7, 240.0),
    "fp8e5b16": FloatFormat(1, 2, -15, 57344.0),
}
_NO_NEGATIVE_ZERO = ("fp8e4b8", "fp8e5b16")  # AMD's formats, in which those bits are the NaN
_EXPONENT_BITS = np.uint64(0x7FF << 52)


def to_digits(values: Array, form: FloatFormat, direction: Any = np.rint) -> Array:
    """Round to the format's digits. Small numbers underflow, but large ones stay finite."""
    if form.size == 8:
        return values
    power = (values.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
    step = np.minimum(np.maximum(power, 2.0**form.least_exponent), 2.0**1023) * 2.0**-form.digits
    return direction(values / step) * step


def within_range(values: Array, form: FloatFormat) -> Array:
    """Make infinite what is too large for the format. A cast to float8 gives its largest number instead."""
    if form.size == 1:
        return np.clip(values, -form.largest, form.largest)
    return np.where(np.abs(values) > form.largest, values * np.inf, values)


@cache
def _float8_values(name: str) -> Array:
    """Return the number for each of the 256 bytes."""
    form, codes = FORMATS[name], np.arange(128)
    exponent, fraction = codes >> form.digits, (codes % 2**form.digits) / 2**form.digits
    sizes = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 1 + form.least_exponent)
    sizes[sizes > form.largest] = np.nan
    if name == "fp8e5":
        sizes[0x7C] = np.inf
    values = np.concatenate([sizes, -sizes])
    if name in _NO_NEGATIVE_ZERO:
        values[0x80] = np.nan
    return values


def decode(bits: Array, name: str) -> Array:
    """Return the numbers that these bits, which are signed whole numbers of its size, mean in a format."""
    size = FORMATS[name].size
    if size == 1:
        return _float8_values(name)[bits.view(np.uint8)]
    if name == "bf16":
        bits, size = bits.astype(np.int32) << 16, 4
    return bits.view(f"f{size}").astype(np.float64)


def encode(values: Array, name: str) -> Array:
    """Return the bits of the nearest numbers in a format, as signed whole numbers of its size."""
    form = FORMATS[name]
    if name == "bf16":
        return (to_digits(values, form).astype(np.float32).view(np.int32) >> 16).astype(np.int16)
    if form.size > 1:
        return values.astype(f"f{form.size}").view(f"i{form.size}")
    values, sizes = within_range(to_digits(values, form), form), _float8_values(name)[:128]
    codes = np.searchsorted(sizes[np.isfinite(sizes)], np.abs(values))
    has_one_zero = name in _NO_NEGATIVE_ZERO
    codes = codes + 128 * (values < 0 if has_one_zero else np.signbit(values))
    return np.where(np.isnan(values), 0x80 if has_one_zero else 0x7F, codes).astype(np.uint8).view(np.int8)
