"""Convolution and its gradients from the definition: one float64 matrix product for each kernel position.

A plain convolution gathers from its input into its output. A transposed one, and the gradient of a plain
one, scatters the other way. Inside, tensors are (group, batch, *space, channel).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core.lazy import torch


def _cut(tensor: torch.Tensor, space: Iterable[slice]) -> torch.Tensor:
    return tensor[(slice(None), slice(None), *space)]


class Taps:
    """One weight as a matrix for each kernel position, or tap, and the convolution with it."""

    def __init__(self, geometry: Geometry, weight: torch.Tensor) -> None:
        self.g = g = geometry
        self.source, self.target = (
            (g.output[2:], g.input[2:]) if g.transposed else (g.input[2:], g.output[2:])
        )
        # (tap, group, target channel, source channel)
        self.weight = torch.unflatten(weight.flatten(2), 0, (g.groups, -1)).movedim(-1, 0).contiguous()

    def output(self, x: torch.Tensor) -> torch.Tensor:
        return self._scatter(x) if self.g.transposed else self._gather(x)

    def grad_input(self, grad: torch.Tensor) -> torch.Tensor:
        return self._gather(grad) if self.g.transposed else self._scatter(grad)

    def grad_weight(self, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        source, target = (grad, x) if self.g.transposed else (x, grad)
        padded, rows = self._padded(source), self._inside(target).flatten(1, -2).mT
        taps = [rows @ window.flatten(1, -2) for window in self._windows(padded)]
        return torch.stack(taps, -1).reshape(self.g.weight)

    def _gather(self, source: torch.Tensor) -> torch.Tensor:
        groups, channels = self.weight.shape[1:3]
        total = source.new_zeros(groups, len(source), *self.target, channels)
        for window, tap in zip(self._windows(self._padded(source)), self.weight):
            total.flatten(1, -2).baddbmm_(window.flatten(1, -2), tap.mT)
        return self._outside(total)

    def _scatter(self, target: torch.Tensor) -> torch.Tensor:
        padded, rows = self._canvas(len(target)), self._inside(target).flatten(1, -2)
        for window, tap in zip(self._windows(padded), self.weight):
            window += (rows @ tap).view(window.shape)
        return self._outside(self._interior(padded))

    def _canvas(self, batch: int) -> torch.Tensor:
        """Return zeros of the padded source's size."""
        space = (size + 2 * padding for size, padding in zip(self.source, self.g.padding))
        return self.weight.new_zeros(self.g.groups, batch, *space, self.weight.shape[-1])

    def _interior(self, padded: torch.Tensor) -> torch.Tensor:
        return _cut(padded, (slice(p, p + n) for n, p in zip(self.source, self.g.padding)))

    def _padded(self, source: torch.Tensor) -> torch.Tensor:
        padded = self._canvas(len(source))
        self._interior(padded).copy_(self._inside(source))
        return padded

    def _windows(self, padded: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield, for each tap, the part of a padded tensor that it touches."""
        for tap in itertools.product(*map(range, self.g.kernel)):
            each = zip(tap, self.g.dilation, self.g.stride, self.target)
            yield _cut(padded, (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in each))

    def _inside(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor as (group, batch, *space, channel)."""
        return tensor.reshape(len(tensor), self.g.groups, -1, *tensor.shape[2:]).movedim((1, 2), (0, -1))

    @staticmethod
    def _outside(tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor in torch's order again."""
        return tensor.movedim((0, -1), (1, 2)).flatten(1, 2).contiguous()
