"""The sizes of a convolution case, with one number for each spatial dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError

Sizes = tuple[int, ...]


def shortest_form(sizes: Sequence[int]) -> Sizes:
    """Return the sizes as an axis holds them: only the first, if all are the same."""
    return tuple(sizes[:1] if len(set(sizes)) == 1 else sizes)


def _per_dimension(case: Case, name: str) -> Sizes:
    """Return an axis's sizes, one for each spatial dimension."""
    given: Sizes = case[name]
    dimensions = len(case["shape"]) - 2
    if len(given) not in (1, dimensions):
        raise LabError(
            f"{name} {format_value(given)} does not fit shape {format_value(case['shape'])}: "
            f"give 1 or {dimensions} sizes"
        )
    return given * (dimensions // len(given))


@dataclass(frozen=True)
class Geometry:
    """The shapes of a convolution's tensors, and its settings."""

    input: Sizes
    weight: Sizes
    output: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    output_padding: Sizes
    groups: int
    transposed: bool

    @classmethod
    def of(cls, case: Case) -> Geometry:
        """Return a case's geometry, or raise LabError if no such convolution exists."""
        batch, channels, *spatial = case["shape"]
        out, groups, transposed = case.get("out_channels", channels), case["groups"], case["transposed"]
        spatial_axes = [
            _per_dimension(case, name)
            for name in ("kernel", "stride", "padding", "dilation", "output_padding")
        ]
        kernel, stride, padding, dilation, extra = spatial_axes
        if channels % groups or out % groups:
            raise LabError(f"groups {groups} must divide the channels in ({channels}) and out ({out})")
        if any(extra) and (not transposed or any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation))):
            raise LabError("output_padding needs transposed on, and must be less than the stride or dilation")
        result = [
            (n - 1) * s - 2 * p + d * (k - 1) + e + 1
            if transposed
            else (n + 2 * p - d * (k - 1) - 1) // s + 1
            for n, k, s, p, d, e in zip(spatial, *spatial_axes)
        ]
        if min(result) < 1:
            raise LabError(
                f"kernel {format_value(kernel)} with padding {format_value(padding)} "
                f"leaves no output for shape {format_value(case['shape'])}"
            )
        weight = (channels, out // groups) if transposed else (out, channels // groups)
        shapes = (case["shape"], (*weight, *kernel), (batch, out, *result))
        return cls(*shapes, kernel, stride, padding, dilation, extra, groups, transposed)

    @property
    def terms(self) -> dict[str, int]:
        """How many products are summed into one element of each result."""
        taps = math.prod(self.kernel)
        narrow = self.input if self.transposed else self.output
        return {
            "output": self.input[1] // self.groups * taps,
            "grad_input": self.output[1] // self.groups * taps,
            "grad_weight": math.prod(narrow) // narrow[1],
            "grad_bias": math.prod(self.output) // self.output[1],
        }
