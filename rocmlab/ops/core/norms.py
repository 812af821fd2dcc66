"""The judge of every normalisation: its definition, and a budget carried through the formulas."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Comparison, Index, first_malformed_check, slices_of, sum_error, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

# Ill-conditioned input excuses error only up to half a deviation; without a cap, a large constant input
# would excuse any output at all. It cannot be much lower: on a constant of 1000, each float32 rounding of
# the mean moves the output by 0.02, and a GPU merges its partial means about ten levels deep.
CAP = 0.5
# Elements judged at a time: this bounds memory, and float64 pieces of this size stay in the cache.
PIECE = 1 << 18
# The kernels that normalise one sample sum in trees, or in blocks of no more than this many terms.
BLOCK = 4096
# A slice of a program's normalisation may be this many times larger than a slice of any other call.
LIVE_PIECE_FACTOR = 4

# A result's name, its arithmetic budget, and for a sum the size of its partial sums.
Budgets = Iterator[tuple[str, Any, Any]]


class Moments:
    """The mean and the variance of `x` over `dims`, with the error that a sound kernel may make in them."""

    def __init__(
        self,
        x: torch.Tensor,
        dims: Sequence[int],
        eps: float | torch.Tensor,
        dtype: torch.dtype,
        centred: bool = True,
        block: float = math.inf,
    ) -> None:
        """Compute them in the dtype of `x`, for a kernel that is given `dtype`.

        RMS norm is not `centred`: its mean counts as zero. `block` is the most terms that a kernel may add in
        a row, where they share a large mean.
        """
        self.count = math.prod(x.shape[dim] for dim in dims)
        relative, blocked = sum_error(self.count, dtype), sum_error(min(self.count, block), dtype)
        self.mean = x.mean(tuple(dims), keepdim=True) * centred
        self.centred = x - self.mean if centred else x
        self.variance = self.centred.square().mean(tuple(dims), keepdim=True)
        self.invstd = (self.variance + eps).rsqrt()
        deviation, size = self.variance.sqrt(), self.mean.abs()
        # A sum's partial sums are as large as its total plus the wander of its terms. A running
        # mean's own roundings are as large as the first terms, which the square root covers too.
        error = torch.minimum(
            blocked * size + relative * deviation / math.sqrt(self.count), CAP / self.invstd
        )
        self.mean_error = error * centred
        # A stable algorithm (two passes, or Welford's) loses mean * deviation; E[x^2] - mean^2 loses mean^2.
        lost = relative * self.variance + blocked * size * deviation + self.mean_error.square()
        self.variance_error = torch.minimum(lost, CAP * (self.variance + eps))
        self.invstd_error = self.variance_error * self.invstd.square() / 2 + sum_error(0, dtype)  # relative


@dataclass(frozen=True)
class Normalised:
    """The input after normalising. `shift` and `stretch` bound its absolute and its relative error."""

    values: torch.Tensor
    invstd: torch.Tensor
    shift: torch.Tensor
    stretch: torch.Tensor
    dims: Sequence[int]  # over which the statistics were taken; none if they were given

    @classmethod
    def of(cls, moments: Moments, dims: Sequence[int], dtype: torch.dtype, stored: float) -> Normalised:
        """Normalise by these moments.

        `stored` is one last place of the statistics, if the kernel keeps them in 16 bits. That error is not
        capped.
        """
        offset = moments.mean.abs() * moments.invstd
        shift = (moments.mean_error * moments.invstd + sum_error(0, dtype) * offset).clamp_(max=CAP)
        values, stretch = moments.centred * moments.invstd, moments.invstd_error + 2 * stored
        return cls(values, moments.invstd, shift + stored * offset, stretch, dims)

    @property
    def slack(self) -> torch.Tensor:
        """The error allowed in each normalised value."""
        return self.values.abs().mul_(self.stretch).add_(self.shift)


def _partial_sums_size(terms: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the size of the partial sums, when `terms` are summed to this shape."""
    return terms.sum_to_size(*shape).abs() + terms.square().sum_to_size(*shape).sqrt()


def output_budget(normal: Normalised, weight: torch.Tensor, bias: torch.Tensor, step: float) -> Budgets:
    """Yield the budget of the output. `step` is the relative error of adding the bias."""
    yield "output", normal.slack.mul_(weight.abs()).add_(step * bias.abs()), None


def gradient_budgets(
    normal: Normalised, weight: torch.Tensor, grad: torch.Tensor, dtype: torch.dtype, terms: int
) -> Budgets:
    """Yield the budgets of the gradients of the bias, the weight and the input.

    `terms` is how many are summed into each element of a parameter's gradient, over all the pieces.
    """
    products, long_sum = grad * normal.values, sum_error(terms, dtype)
    bias_size, weight_size = (
        _partial_sums_size(grad, weight.shape),
        _partial_sums_size(products, weight.shape),
    )
    # Elements with the same statistics share their error. Those of different statistics walk.
    shared = torch.broadcast_shapes(weight.shape, normal.shift.shape)  # type: ignore[no-untyped-call]
    sizes = (bias_size, weight_size)
    if shared != weight.shape:
        sizes = (_partial_sums_size(grad, shared), _partial_sums_size(products, shared))
    carried = normal.shift * sizes[0] + normal.stretch * sizes[1]
    walk = 2 * carried.square().sum_to_size(weight.shape).sqrt()
    yield "grad_bias", long_sum * bias_size, bias_size
    yield "grad_weight", long_sum * weight_size + carried.sum_to_size(weight.shape).minimum(walk), weight_size

    grad, products, statistics_shape = grad * weight, products.mul_(weight), normal.shift.shape
    error = grad.abs().mul_(normal.stretch)
    if normal.dims:  # the gradient flows through the statistics too
        count = math.prod(grad.shape[dim] for dim in normal.dims)
        relative, grad_size, products_size = (
            sum_error(count, dtype),
            _partial_sums_size(grad, statistics_shape),
            _partial_sums_size(products, statistics_shape),
        )
        slope_error = (relative + normal.stretch) * products_size + normal.shift * grad_size
        error += (relative + normal.stretch) * grad_size / count
        error.addcmul_(normal.slack, 2 * products_size / count).addcmul_(
            normal.values.abs(), slope_error / count
        )
    yield "grad_input", error.mul_(normal.invstd), None


def piece_slices(length: int, elements: int, together: int = 1) -> list[slice]:
    """Return slices of a dimension of this length, so that each takes about PIECE of the `elements`.

    Runs of `together` places are never parted.
    """
    return slices_of(length, max(1, PIECE * length // elements // together) * together)


def judge_in_pieces(
    prepared: PreparedCall,
    got: Tensors,
    along: Mapping[str, int],
    budgets: Callable[[Tensors], Budgets],
    together: int = 1,
    truth_of_piece: Callable[..., Any] | None = None,
) -> list[Check]:
    """Check a normalisation's results against its definition, a piece at a time.

    `along` has the dimension in which a tensor or a result is cut. Any other input goes whole into each
    piece, and any other result is the sum over the pieces. `budgets` takes the float64 copies of a piece.
    """
    if malformed := first_malformed_check(prepared.tensors, got, prepared.tensors["input"].shape):
        return [malformed]
    comparisons = {name: Comparison(name, tensor.dtype, prepared.eps) for name, tensor in got.items()}
    # For a result that is summed over the pieces: its true value, its squared budget and its squared size.
    sums: dict[str, list[Any]] = {name: [0, 0, 0] for name in got if name not in along}
    x = prepared.input_before("input")

    def part(name: str, cut: slice) -> Index:
        return (*[slice(None)] * along[name], cut) if name in along else ()

    for cut in piece_slices(x.shape[along["input"]], x.numel(), together):
        copies = {name: wide(prepared.input_before(name)[part(name, cut)]) for name in prepared.tensors}
        truth = prepared.reference(copies, truth_of_piece)
        for name, budget, size in budgets(copies):
            if name not in got:
                continue
            true, where = truth[name], part(name, cut)
            budget, size = (t.reshape(true.shape) if torch.is_tensor(t) else t for t in (budget, size))
            if name in sums:
                sums[name] = [old + new for old, new in zip(sums[name], (true, budget**2, size**2))]
            else:
                comparisons[name].add(wide(got[name].detach()[where]), true, budget, where, size)
    for name, (true, budget, size) in sums.items():
        total = sum_error(x.numel() / true.numel(), x.dtype) * true.abs()
        comparisons[name].add(wide(got[name]), true, budget.sqrt() + total, size=size.sqrt())
    return [comparison.check for comparison in comparisons.values()]


def infer_eps(x: torch.Tensor, invstd: torch.Tensor, centred: bool) -> float:
    """Return the eps with which `invstd` was computed, since a backward kernel is given only that.

    The row that varies least shows the eps best.
    """
    rows, invstd = wide(x).view(invstd.numel(), -1), wide(invstd).flatten()
    row = int(invstd.nan_to_num(0, 0).argmax())
    variance = (rows[row] - rows[row].mean() * centred).square().mean()
    return float((invstd[row] ** -2 - variance).nan_to_num(0, 0).clamp(min=1e-30))


def bytes_moved(prepared: PreparedCall) -> int:
    """Return the least that a call reads and writes: the input's size twice, and in training five times."""
    return int(prepared.tensors["input"].nbytes * (5 if "grad" in prepared.tensors else 2))
