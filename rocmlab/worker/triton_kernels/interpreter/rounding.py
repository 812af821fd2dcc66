"""How each operation's float64 result is rounded, in an exact, a real and a healthy run."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocmlab.worker.triton_kernels.interpreter.formats import (
    FORMATS,
    Array,
    FloatFormat,
    to_digits,
    within_range,
)
from rocmlab.worker.triton_kernels.interpreter.run_state import RunState
from rocmlab.worker.triton_kernels.messages import EXACT, HEALTHY, REAL

LONG_SUM = 24  # additions in a row in 16 bits. A `tl.sum` of the largest block has 20
FLOAT32 = FORMATS["fp32"]
# The digits that `tl.dot` keeps of float32 operands, by its input precision.
_DOT_DIGITS = {"TF32": 10, "TF32x3": 20, "BF16x3": 14, "BF16x6": 21}
_FLOAT8_SUM_ROUNDOFF = 2.0**-14  # an H100 sums float8 products with so few digits
_TERMS_AT_ONCE = 8  # a matrix unit may cut its sum toward zero after every so many products


class Rounder:
    """Rounds the results of one run."""

    def __init__(self, run: RunState) -> None:
        self.run, self.kind = run, run.request.rounding
        pair, is_second = divmod(run.request.seed, 2)  # the two runs of a pair err in opposite ways
        self.multiplier = np.uint64(0x9E3779B97F4A7C15 * (2 * pair + 1) ** 3 % 2**64)
        self.scale = (-1) ** is_second * 2.0**-63
        self.float32_errors = 1 + pair  # later runs reach further, for a result that lies at a step

    def noise(self, values: Array) -> Array:
        """Return numbers between -1 and 1. Equal values get the same, so that they stay equal."""
        bits = values.view(np.uint64)
        return ((bits ^ (bits >> np.uint64(29))) * self.multiplier).view(np.int64) * self.scale

    def _is_real_here(self) -> bool:
        only = self.run.request.only_line
        return self.kind == REAL and only in (None, self.run.line())

    def cast(self, values: Array, form: FloatFormat, direction: Any = np.rint) -> Array:
        """Return values in a format. A float8 saturates in every run, since kernels rely on that."""
        if self.kind != EXACT:
            values = to_digits(values, form, direction)
        if form.size == 1:
            return within_range(values, form)
        overflows = self.kind == REAL and ((np.abs(values) > form.largest) & np.isfinite(values)).any()
        if overflows and self._is_real_here():
            self.run.note_line(self.run.reply.overflows)
            return within_range(values, form)
        return values

    def result(self, values: Array, form: FloatFormat, additions: int = 0) -> Array:
        """Return the result of an operation that hardware rounds once, after so many additions in a row."""
        if additions > LONG_SUM and self._is_real_here():
            self.run.note_line(self.run.reply.long_sums)
        elif additions > LONG_SUM:
            form = FLOAT32
        if self.kind == HEALTHY:  # a GPU may take the same terms in another order
            reach = form.roundoff * (2 * self.float32_errors if form.size >= 4 else 1)
            moved = values * (1 + reach * self.noise(values))
            values = moved if form.size == 8 else np.where(to_digits(values, form) == values, values, moved)
        return self.cast(values, form)

    def atomic_sum(self, old: Array, added: Array, form: FloatFormat) -> Array:
        """Return an atomic addition's result. Even an exact one may be rounded in another order."""
        total = old + added
        if self.kind == HEALTHY:
            sizes = np.nan_to_num(np.abs(old) + np.abs(added), posinf=0) * (old != 0)
            total = total + 2 * form.roundoff * sizes * self.noise(total)
        return self.cast(total, form)

    def approximation(self, values: Array, form: FloatFormat, error: Array, floor: Array = 0.0) -> Array:
        """Return the result of a function that a GPU gets right to `error` roundings, and `floor` of 1.0."""
        if self.kind == HEALTHY:
            reach = np.nan_to_num(error * np.abs(values) + floor, posinf=0) * self.float32_errors
            values = values + reach * min(form.roundoff, FLOAT32.roundoff) * self.noise(values)
        return self.cast(values, form)

    def product(
        self, left: Array, right: Array, start: Array, operands: FloatFormat, precision: str
    ) -> Array:
        """Return `start` plus a matrix product, as a matrix unit makes it, before its last rounding."""
        if self.kind != EXACT and operands == FLOAT32 and precision in _DOT_DIGITS:
            form = FLOAT32._replace(digits=_DOT_DIGITS[precision])
            left, right = to_digits(left, form, np.trunc), to_digits(right, form, np.trunc)
        product = left @ right
        total = product + start
        if self.kind != HEALTHY:
            return total
        roundoff = {1: _FLOAT8_SUM_ROUNDOFF / 4, 8: FORMATS["fp64"].roundoff}.get(
            operands.size, FLOAT32.roundoff
        )
        terms = left.shape[-1]
        sizes = np.linalg.norm(left, axis=-1)[..., None] * np.linalg.norm(right, axis=-2)[..., None, :]
        if (
            operands.size == 1
        ):  # each term is cut at the sum's last digit, which adds up if they have one sign
            total = total - _FLOAT8_SUM_ROUNDOFF / 2 * np.abs(total) * (np.sign(left) @ np.sign(right))
        scatter = np.nan_to_num(sizes, posinf=0) * self.noise(total)
        return total * (1 - roundoff * terms / _TERMS_AT_ONCE) + roundoff * scatter

    def in_narrow_sum(self, total: Array, form: FloatFormat, terms: int) -> Array:
        """Return a matrix product with the further error of a matrix unit that sums it in 16 bits."""
        if self.kind != HEALTHY or form.size > 2:
            return total
        return total * (1 + form.roundoff * terms / _TERMS_AT_ONCE * self.noise(total))
