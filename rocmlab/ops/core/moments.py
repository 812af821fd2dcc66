"""Each channel's mean and variance in float64, with the error that a sound kernel may make in them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rocmlab.model.case import Case
from rocmlab.ops.core.budget import sum_error, wide
from rocmlab.ops.core.lazy import torch

# Ill-conditioned input excuses error only up to half a deviation; without a cap, a large constant input
# would excuse any output at all. It cannot be much lower: on a constant of 1000, each float32 rounding of
# the mean moves the output by 0.02, and a GPU merges its partial means about ten levels deep.
CAP = 0.5
# Elements judged at a time: this bounds memory, and float64 pieces of this size stay in the cache.
PIECE = 1 << 18


def channel_size(case: Case) -> int:
    return int(math.prod(case["shape"]) // case["shape"][1])


def channel_pieces(shape: Sequence[int]) -> Iterator[slice]:
    step = max(1, PIECE * shape[1] // math.prod(shape))
    return (slice(start, start + step) for start in range(0, shape[1], step))


def rows(tensor: torch.Tensor, channels: slice) -> torch.Tensor:
    """These channels in float64, one to a row."""
    if tensor.dim() == 1:
        return wide(tensor[channels])[:, None]
    return wide(tensor.detach()[:, channels].transpose(0, 1)).flatten(1)


class Moments:
    """Of `x`, one channel to a row, which is left centred."""

    def __init__(self, x: torch.Tensor, eps: float, dtype: torch.dtype) -> None:
        count = x.shape[1]
        relative = sum_error(count, dtype)
        self.mean = x.mean(1, keepdim=True)
        self.variance = x.sub_(self.mean).square().mean(1, keepdim=True)
        self.invstd = (self.variance + eps).rsqrt()
        deviation, size = self.variance.sqrt(), self.mean.abs()
        # A sum's partial sums are as large as its total plus the wander of its terms. A running
        # mean's own roundings are as large as the first terms, which the square root covers too.
        self.mean_error = torch.minimum(relative * (size + deviation / math.sqrt(count)), CAP / self.invstd)
        # A stable algorithm (two passes, or Welford's) loses mean * deviation; E[x^2] - mean^2 loses mean^2.
        lost = relative * (self.variance + size * deviation) + self.mean_error.square()
        self.variance_error = torch.minimum(lost, CAP * (self.variance + eps))
        self.invstd_error = self.variance_error * self.invstd.square() / 2 + sum_error(0, dtype)  # relative
