"""The judge of attention, a block of queries at a time. docs/reference/verdicts.md derives the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import (
    Comparison,
    Unjudged,
    first_malformed_check,
    narrow_eps,
    slices_of,
    sum_error,
    wide,
)
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

PIECE = 1 << 18  # scores judged at a time
# Independent errors, each within its bound, add up to less than this many of their root square sums.
WALK_FACTOR = 2
VAGUE_WEIGHT_ERROR = 0.5  # where rounding can move a weight by this much, the output says little


class Estimate(NamedTuple):
    """A result's true value, and what its budget is made from."""

    true: Any
    walking_squares: Any  # the sum of the squares of its independent errors
    shared_error: Any  # the error that its terms have in common
    term_squares: Any  # the sum of the squares of its terms


def _weighted_sum(
    weights: torch.Tensor, error: torch.Tensor, rows: torch.Tensor, shared: Any = 0.0
) -> Estimate:
    """Return the estimate of `weights @ rows`, where each weight may be off by its `error`."""
    squares = rows.square()
    return Estimate(weights @ rows, error.square() @ squares, shared, weights.square() @ squares)


class _QueryBlock:
    """Some queries of some heads with all their keys, in float64.

    Each `error` bounds the error of a sound kernel.
    """

    def __init__(
        self, dtype: torch.dtype, scale: float, q: Any, k: Any, v: Any, mask: Any, kept: Any
    ) -> None:
        """`kept` is dropout's factor for each weight, or 1."""
        self.q, self.k, self.v, self.scale, self.kept = q, k, v, scale, kept
        # Kernels store the scaled query, the weights and their gradients in the input's dtype.
        self.stored = narrow_eps(dtype) / 2
        self.dot = sum_error(max(q.shape[-1], v.shape[-1]), dtype) + self.stored
        self.floor = 2.0**-25 if dtype == torch.float16 else 2.0**-126  # what underflow loses
        step, scores = sum_error(0, dtype), q @ k.mT * scale
        error = (q.square() @ k.square().mT).sqrt_().mul_(abs(scale)).add_(scores.abs())
        if error.nan_to_num(0).max() > torch.finfo(dtype if dtype == torch.float64 else torch.float32).max:
            raise Unjudged("the products of queries and keys overflow the arithmetic that kernels use")
        error *= self.dot
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
        # The exponent is a difference of two scores, and is rounded as the larger one is.
        error += scores.abs().nan_to_num_(0, 0).add_(1).mul_(step)
        self.weights = scores.softmax(-1).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)
        most = (scores + error - (scores - error).logsumexp(-1, keepdim=True)).exp_().nan_to_num_(0)
        error = most.clamp(max=1).sub_(self.weights)
        self.vague = bool((error > VAGUE_WEIGHT_ERROR).any())
        # The weights add up to 1, so each can also lose what the others gain.
        error = error.maximum(self.weights * error.sum(-1, keepdim=True).clamp_(max=1))
        rounding = self.weights * (self.stored + step) + self.floor
        self.output = _weighted_sum(self.weights * kept, (error + rounding) * kept, v)
        # The backward pass computes the weights anew, and does not normalise them again.
        self.most = most.clamp_(max=1e30)
        self.error = (most - self.weights).maximum(error).add_(rounding)

    def gradients(self, grad: torch.Tensor) -> Iterator[tuple[str, Estimate]]:
        """Yield the estimates of the three gradients.

        Those of the keys and the values are only this block's share.
        """
        output, walking = self.output.true, self.output.walking_squares
        self.vague |= bool((self.error > VAGUE_WEIGHT_ERROR).any())
        pulls = grad @ self.v.mT  # the gradient of the weights
        pulls_error = (grad.square() @ self.v.square().mT).sqrt_().add_(pulls.abs()).mul_(self.dot)
        pulls, pulls_error = pulls.mul_(self.kept), pulls_error.mul_(self.kept)
        # Fused kernels take each row's mean pull from the stored output.
        mean = (grad * output).sum(-1, keepdim=True)
        stored = (grad.square() * (walking + (self.dot * output).square())).sum(-1, keepdim=True)
        mean_error = WALK_FACTOR * stored.sqrt() + self.dot * mean.abs()
        slopes = self.weights * pulls.sub_(mean)  # the gradient of the scores
        error = pulls.abs_().mul_(self.error).addcmul_(self.most, pulls_error.add_(mean_error))
        error.add_(slopes.abs(), alpha=self.stored).add_(self.floor * max(1, 1 / abs(self.scale or 1)))
        keys, queries = self.k * self.scale, self.q * self.scale
        yield "grad_query", _weighted_sum(slopes, error, keys, mean_error * (self.weights @ keys).abs())
        yield "grad_key", _weighted_sum(slopes.mT, error.mT, queries)
        yield "grad_value", _weighted_sum((self.weights * self.kept).mT, (self.error * self.kept).mT, grad)


def _block_mask(prepared: PreparedCall, batch: int, heads: slice, rows: slice) -> torch.Tensor | None:
    """Return a block's part of the mask, causal or given, on the CPU. It is None if there is no mask."""
    query, keys = prepared.tensors["query"], prepared.tensors["key"].shape[2]
    if prepared.case["causal"]:
        return torch.arange(keys) <= torch.arange(query.shape[2])[rows, None]
    if "mask" not in prepared.tensors:
        return None
    mask: torch.Tensor = prepared.tensors["mask"].expand(*query.shape[:3], keys)[batch, heads, rows]
    return wide(mask) if mask.is_floating_point() else mask.cpu()


class _AttentionJudge:
    """The comparisons of one call's results, which take them a block at a time."""

    def __init__(self, prepared: PreparedCall, got: Tensors) -> None:
        self.prepared, self.got, self.inputs = prepared, got, prepared.tensors
        query = self.inputs["query"]
        _, heads, self.length, size = query.shape
        _, kv_heads, self.keys, _ = self.inputs["value"].shape
        self.dtype = query.dtype
        self.group = heads // kv_heads  # the heads that share one head of keys and values
        self.scale = prepared.case.get("softmax_scale", size**-0.5)
        self.is_masked = prepared.case["causal"] or "mask" in self.inputs
        self.block_rows = max(1, min(self.length, PIECE // (self.keys * self.group)))
        self.block_kv_heads = max(1, PIECE // (self.keys * self.group * self.block_rows))
        self.comparisons = {name: Comparison(name, self.dtype) for name in got}
        self.vague = False

    def _compare(self, name: str, part: tuple[slice, ...], estimate: Estimate, terms: int) -> None:
        """Compare one part of a result, each element of which is a sum of this many terms."""
        if name not in self.got:
            return
        true, walking, shared, squares = (t[None] if torch.is_tensor(t) else t for t in estimate)
        actual, size = wide(self.got[name][part]), true.abs() + squares.sqrt()
        budget = (
            WALK_FACTOR * walking.sqrt()
            + shared
            + sum_error(terms, self.dtype) * size
            + narrow_eps(self.dtype) * true.abs()
        )
        if self.is_masked and name in ("grad_key", "grad_value") and true.isnan().any():
            # A NaN times a masked weight is a product that a kernel may skip.
            actual = actual.masked_fill(true.isnan(), math.nan)
            self.comparisons[name].ceiling = None
        self.comparisons[name].add(actual, true, budget, part, size)

    def _sum_over_groups(self, estimate: Estimate) -> torch.Tensor:
        """Stack the parts of an estimate that add up, and sum each over the heads that share their keys."""
        stacked = torch.stack([estimate.true, estimate.walking_squares, estimate.term_squares])
        return stacked.view(3, -1, self.group, *estimate.true.shape[1:]).sum(2)

    def compare_heads(self, sample: slice, kv_heads: slice) -> None:
        """Compare all that belongs to one sample and to some heads of its keys and values."""
        batch = sample.start
        heads = slice(kv_heads.start * self.group, kv_heads.stop * self.group)
        k = wide(self.inputs["key"][batch, kv_heads]).repeat_interleave(self.group, 0)
        v = wide(self.inputs["value"][batch, kv_heads]).repeat_interleave(self.group, 0)
        totals: dict[str, Any] = {}  # the gradients of the keys and the values are sums over all the queries
        for rows in slices_of(self.length, self.block_rows):
            q = wide(self.inputs["query"][batch, heads, rows])
            mask = _block_mask(self.prepared, batch, heads, rows)
            kept = self.inputs["kept"][batch, heads, rows] if "kept" in self.inputs else 1.0
            block = _QueryBlock(self.dtype, self.scale, q, k, v, mask, kept)
            self._compare("output", (sample, heads, rows), block.output, self.keys)
            if "grad" in self.inputs:
                for name, estimate in block.gradients(wide(self.inputs["grad"][batch, heads, rows])):
                    if name == "grad_query":
                        self._compare(name, (sample, heads, rows), estimate, self.keys)
                    else:
                        totals[name] = totals.get(name, 0) + self._sum_over_groups(estimate)
            self.vague |= block.vague
        for name, (true, walking, squares) in totals.items():
            total = Estimate(true, walking, 0.0, squares)
            self._compare(name, (sample, kv_heads), total, self.length * self.group)


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Check attention's output and gradients against float64."""
    batches, heads, length, _ = prepared.tensors["query"].shape
    _, kv_heads, _, value_size = prepared.tensors["value"].shape
    if malformed := first_malformed_check(prepared.tensors, got, (batches, heads, length, value_size)):
        return [malformed]
    blocks = _AttentionJudge(prepared, got)
    for sample in slices_of(batches, 1):
        for some_heads in slices_of(kv_heads, blocks.block_kv_heads):
            blocks.compare_heads(sample, some_heads)
    if blocks.vague:
        prepared.notes.append(
            "The scores are so large that rounding them decides which key wins. "
            "Such rows were checked only for being finite, and their output for being of the values' size."
        )
    return [comparison.check for comparison in blocks.comparisons.values()]
