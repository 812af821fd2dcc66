"""The judge of a large call that reduces to one number: a loss, a sum or a mean.

No slice of it is a call by itself, so its terms are added up in float64, a piece at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rocmlab.model.result import Check
from rocmlab.ops.aten.real_call import RealCall
from rocmlab.ops.aten.slicing import ELEMENT_LOSSES, MEAN
from rocmlab.ops.core.budget import Comparison, Unjudged, narrow_eps, sum_error, unit_roundoff, wide
from rocmlab.ops.core.general_judge import FUNCTION_STEPS, SAME_KERNEL, STORED
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import TOO_LARGE, Named, SliceChoice

PIECE = 1 << 20  # terms that are computed at a time
MOST_TERMS = 1 << 27
WHOLE_PIECES = 8  # a call that is no larger than this many pieces goes to the general judge
_LABEL_LOSS = r"nll_loss(2d)?_forward"


class Total(NamedTuple):
    """The check of a call's one number, and the true number."""

    check: Check
    true: float


class _Terms(NamedTuple):
    values: Any
    weight: float  # what they add to the divisor of a mean
    steps: float = 0.0  # the summed sizes of the numbers that each is a difference of


def _pieces(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    """Yield like pieces of tensors of one shape."""
    first = tensors[0]
    if first.numel() <= PIECE:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    step = max(1, PIECE * first.shape[dim] // first.numel())
    for parts in zip(*(tensor.split(step, dim) for tensor in tensors)):
        yield from _pieces(*parts)


def _label_terms(arguments: Named) -> Iterator[_Terms]:
    """Yield the terms of a loss that looks up each label's score, and reads no other."""
    scores, target, weight = arguments["self"].detach(), arguments["target"].long(), arguments["weight"]
    counts = target != arguments["ignore_index"]
    labels, dim = target.where(counts, 0), min(1, scores.dim() - 1)
    picked = scores.gather(dim, labels.unsqueeze(dim)).squeeze(dim)
    for score, label, is_counted in _pieces(picked, labels, counts):
        score, label = wide(score)[is_counted.cpu()], label.cpu()[is_counted.cpu()]
        weights = torch.ones_like(score) if weight is None else wide(weight)[label]
        yield _Terms(-score * weights, float(weights.sum()))


def _element_terms(real: RealCall, arguments: Named) -> Iterator[_Terms]:
    """Yield the terms of a loss that has one for each element, by the same operator without its reduction."""
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]
    broadcast: Any = torch.broadcast_tensors
    for parts in _pieces(*broadcast(*(arguments[name].detach() for name in names))):
        given = {**arguments, **dict(zip(names, map(wide, parts))), "reduction": 0}
        terms = real.traits.function(*given.values())
        # These take the logarithm of one plus a small number, or the difference of a score and its like.
        has_logarithm = re.search("entropy|margin", real.traits.stem)
        yield _Terms(terms, terms.numel(), float(given["self"].abs().add(1).sum()) if has_logarithm else 0.0)


def judge_total(real: RealCall, choice: SliceChoice) -> Total | None:
    """Judge a large call that reduces all of its input to one number. Return None for any other call."""
    traits, output = real.traits, next(iter(real.results), None)
    is_loss = re.fullmatch(f"{_LABEL_LOSS}|{ELEMENT_LOSSES}", traits.stem)
    if not (is_loss or traits.stem in ("sum", "mean")) or traits.outs or not torch.is_tensor(output):
        return None
    arguments: Named = {name: real.before.get(name, traits.defaults.get(name)) for name in traits.names}
    x = arguments["self"]
    is_real = x.is_floating_point() and output.is_floating_point()
    if output.numel() != 1 or x.numel() <= WHOLE_PIECES * choice.most or not is_real:
        return None
    if x.is_cpu and x.dtype == torch.float64:
        raise Unjudged(SAME_KERNEL)
    if re.fullmatch(_LABEL_LOSS, traits.stem):
        pieces, count = _label_terms(arguments), arguments["target"].numel()
    elif is_loss:
        pieces, count = _element_terms(real, arguments), x.numel()
    else:
        pieces, count = (_Terms(wide(part), part.numel()) for (part,) in _pieces(x)), x.numel()
    if count > MOST_TERMS:
        raise Unjudged(TOO_LARGE)
    sums = [[float(t.values.sum()), float(t.values.norm()) ** 2, t.weight, t.steps] for t in pieces]
    total, squares, weight, steps = torch.tensor(sums, dtype=torch.float64).sum(0)
    divisor = weight if traits.stem == "mean" or arguments.get("reduction") == MEAN else 1.0
    true, size = total / divisor, (total.abs() + squares.sqrt()) / abs(divisor)
    stored = max(narrow_eps(x.dtype), narrow_eps(output.dtype))
    budget = (sum_error(count, output.dtype, FUNCTION_STEPS) + STORED * stored) * size
    budget += (unit_roundoff(x.dtype) + stored / 2) * steps / abs(divisor)
    comparison = Comparison("output_0", output.dtype, stored)
    if torch.float16 in (x.dtype, output.dtype):  # each stored term may underflow
        budget += 2.0**-25 * count / abs(divisor)
    return Total(comparison.add(wide(output).reshape(()), true, budget, size=size).check, float(true))
