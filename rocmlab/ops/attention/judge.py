"""The judge of attention, a block of queries at a time. docs/reference/verdicts.md derives the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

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

# A result's true value, the square of its walking errors, its shared error, and the square of its terms.
Estimate = tuple[Any, Any, Any, Any]


def _weighted_sum(
    weights: torch.Tensor, error: torch.Tensor, rows: torch.Tensor, shared: Any = 0.0
) -> Estimate:
    squares = rows.square()
    return weights @ rows, error.square() @ squares, shared, weights.square() @ squares


class _QueryBlock:
    """Some queries of some heads, with all their keys. Each `error` bounds a sound kernel's."""

    def __init__(self, dtype: torch.dtype, scale: float, q: Any, k: Any, v: Any, mask: Any) -> None:
        self.q, self.k, self.v, self.scale = q, k, v, scale
        self.stored = (
            narrow_eps(dtype) / 2
        )  # kernels keep the scaled query, the weights and their gradients so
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
        # What the others gain, it loses.
        error = error.maximum(self.weights * error.sum(-1, keepdim=True).clamp_(max=1))
        rounding = self.weights * (self.stored + step) + self.floor
        self.output = _weighted_sum(self.weights, error + rounding, v)
        # The backward pass computes the weights anew, and does not normalise them again.
        self.most = most.clamp_(max=1e30)
        self.error = (most - self.weights).maximum(error).add_(rounding)

    def gradients(self, grad: torch.Tensor) -> Iterator[tuple[str, Estimate]]:
        output, walking = self.output[:2]
        self.vague |= bool((self.error > VAGUE_WEIGHT_ERROR).any())
        pulls = grad @ self.v.mT
        pulls_error = (grad.square() @ self.v.square().mT).sqrt_().add_(pulls.abs()).mul_(self.dot)
        # Fused kernels take each row's mean pull from the stored output.
        mean = (grad * output).sum(-1, keepdim=True)
        stored = (grad.square() * (walking + (self.dot * output).square())).sum(-1, keepdim=True)
        mean_error = WALK_FACTOR * stored.sqrt() + self.dot * mean.abs()
        slopes = self.weights * pulls.sub_(mean)
        error = pulls.abs_().mul_(self.error).addcmul_(self.most, pulls_error.add_(mean_error))
        error.add_(slopes.abs(), alpha=self.stored).add_(self.floor * max(1, 1 / abs(self.scale or 1)))
        keys, queries = self.k * self.scale, self.q * self.scale
        yield "grad_query", _weighted_sum(slopes, error, keys, mean_error * (self.weights @ keys).abs())
        yield "grad_key", _weighted_sum(slopes.mT, error.mT, queries)
        yield "grad_value", _weighted_sum(self.weights.mT, self.error.mT, grad)


def _block_mask(prepared: PreparedCall, batch: int, heads: slice, rows: slice) -> torch.Tensor | None:
    query, keys = prepared.tensors["query"], prepared.tensors["key"].shape[2]
    if prepared.case["causal"]:
        return torch.arange(keys) <= torch.arange(query.shape[2])[rows, None]
    if "mask" not in prepared.tensors:
        return None
    mask: torch.Tensor = prepared.tensors["mask"].expand(*query.shape[:3], keys)[batch, heads, rows]
    return wide(mask) if mask.is_floating_point() else mask.cpu()


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    given = prepared.tensors
    (batches, heads, length, size), (_, shared, keys, value_size) = given["query"].shape, given["value"].shape
    if wrong := first_malformed_check(given, got, (batches, heads, length, value_size)):
        return [wrong]
    dtype, group, scale = (
        given["query"].dtype,
        heads // shared,
        prepared.case.get("softmax_scale", size**-0.5),
    )
    comparisons = {name: Comparison(name, dtype) for name in got}
    masked, vague = prepared.case["causal"] or "mask" in given, False

    def compare(name: str, part: tuple[slice, ...], parts: Estimate, terms: int) -> None:
        if name not in got:
            return
        true, walking, common, squares = (t[None] if torch.is_tensor(t) else t for t in parts)
        seen, size = wide(got[name][part]), true.abs() + squares.sqrt()
        budget = (
            WALK_FACTOR * walking.sqrt()
            + common
            + sum_error(terms, dtype) * size
            + narrow_eps(dtype) * true.abs()
        )
        if masked and name in ("grad_key", "grad_value") and true.isnan().any():
            # A NaN times a masked weight is a product that a kernel may skip.
            seen, comparisons[name].ceiling = seen.masked_fill(true.isnan(), math.nan), None
        comparisons[name].add(seen, true, budget, part, size)

    step = max(1, min(length, PIECE // (keys * group)))
    together = max(1, PIECE // (keys * group * step))  # of the keys' heads
    for one in slices_of(batches, 1):
        for own in slices_of(shared, together):
            batch, served = one.start, slice(own.start * group, own.stop * group)
            k, v = (wide(given[name][batch, own]).repeat_interleave(group, 0) for name in ("key", "value"))
            totals: dict[str, Any] = {}
            for rows in slices_of(length, step):
                q = wide(given["query"][batch, served, rows])
                block = _QueryBlock(dtype, scale, q, k, v, _block_mask(prepared, batch, served, rows))
                compare("output", (one, served, rows), block.output, keys)
                grad = wide(given["grad"][batch, served, rows]) if "grad" in given else None
                for name, parts in () if grad is None else block.gradients(grad):
                    if name == "grad_query":
                        compare(name, (one, served, rows), parts, keys)
                    else:
                        each = torch.stack([parts[at] for at in (0, 1, 3)]).view(
                            3, -1, group, *parts[0].shape[1:]
                        )
                        totals[name] = totals.get(name, 0) + each.sum(2)
                vague |= block.vague
            for name, (true, walking, squares) in totals.items():
                compare(name, (one, own), (true, walking, 0.0, squares), length * group)
    if vague:
        prepared.notes.append(
            "The scores are so large that rounding them decides which key wins. "
            "Such rows were checked only for being finite, and their output for being of the values' size."
        )
    return [comparison.check for comparison in comparisons.values()]
