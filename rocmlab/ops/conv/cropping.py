"""Cropping a convolution to a window of its output, or of its input's gradient, in every spatial dimension.

As in taps.py, the *source* is a plain convolution's input and the *target* its output. A transposed one has
them the other way round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core.lazy import torch

LEAST = 8  # elements along each dimension of a window


class _CropDimension(NamedTuple):
    """One dimension of a crop. Either range may reach beyond its tensor, which is taken for zero there."""

    source: range
    target: range
    padding: int
    output_padding: int


def _crop_dimension(g: Geometry, dim: int, window: range, is_source: bool) -> _CropDimension:
    """Return what a window of the source or of the target needs of the other, along one dimension."""
    stride, reach = g.stride[dim], g.dilation[dim] * (g.kernel[dim] - 1)
    if not is_source:
        first = window.start * stride - g.padding[dim]
        return _CropDimension(range(first, first + (len(window) - 1) * stride + reach + 1), window, 0, 0)
    first = (window.start + g.padding[dim] - reach) // stride  # of the targets that touch the window
    padding = window.start + g.padding[dim] - first * stride
    steps, left_over = divmod(len(window) + 2 * padding - reach - 1, stride)
    return _CropDimension(window, range(first, first + steps + 1), padding, left_over)


@dataclass(frozen=True)
class Crop:
    """A smaller convolution, one of whose results is a window of that result of a larger one."""

    whole: Geometry
    dimensions: Sequence[_CropDimension]

    @classmethod
    def around(cls, g: Geometry, result: str, at: Sequence[int], most: int) -> Crop | None:
        """Return the crop around an element of a result, which reads about `most` elements.

        Return None if it needs no crop, or sums over all positions.
        """
        if result not in ("output", "grad_input"):
            return None
        own, read = (g.output, g.input) if result == "output" else (g.input, g.output)
        elements = max(math.prod(read[1:]) // g.groups, math.prod(own[2:]))  # for one channel of one sample
        if elements <= 2 * most:
            return None
        sizes = list(own[2:])
        while max(sizes) >= 2 * LEAST and elements * math.prod(sizes) > most * math.prod(own[2:]):
            sizes[sizes.index(max(sizes))] //= 2
        starts = (min(max(0, middle - n // 2), length - n) for middle, n, length in zip(at, sizes, own[2:]))
        is_source = (result == "output") == g.transposed
        windows = (range(start, start + size) for start, size in zip(starts, sizes))
        return cls(g, [_crop_dimension(g, dim, window, is_source) for dim, window in enumerate(windows)])

    def _ranges(self, name: str) -> list[range]:
        is_source = name.endswith("input") != self.whole.transposed
        return [each.source if is_source else each.target for each in self.dimensions]

    @property
    def axes(self) -> dict[str, Any]:
        """The axes in which its case differs from the whole one's, but for the shape."""
        left_over = tuple(each.output_padding if self.whole.transposed else 0 for each in self.dimensions)
        return {"padding": tuple(each.padding for each in self.dimensions), "output_padding": left_over}

    @property
    def geometry(self) -> Geometry:
        """The sizes of the cropped convolution. It keeps all of the samples and channels."""
        g = self.whole
        shapes: dict[str, Any] = {
            name: (*getattr(g, name)[:2], *map(len, self._ranges(name))) for name in ("input", "output")
        }
        return replace(g, **shapes, **self.axes)

    def inside(self, name: str, tensor: Any) -> Any:
        """Return a view of the part of a tensor that lies in the crop."""
        if name.endswith(("weight", "bias")):
            return tensor
        return tensor[(..., *(slice(max(0, part.start), max(0, part.stop)) for part in self._ranges(name)))]

    def padded(self, name: str, inside: Any) -> Any:
        """Return that part on the CPU, with zeros where the crop reaches beyond the tensor."""
        if name.endswith(("weight", "bias")):
            return inside
        ranges = self._ranges(name)
        full: Any = torch.zeros(*inside.shape[:2], *map(len, ranges), dtype=inside.dtype)
        starts = (max(0, -part.start) for part in ranges)
        full[(..., *(slice(start, start + size) for start, size in zip(starts, inside.shape[2:])))] = (
            inside.cpu()
        )
        return full
