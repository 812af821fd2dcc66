"""The judge of an operator that draws random numbers: they must look like their distribution."""

from __future__ import annotations

import math
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Comparison, Unjudged, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Named

DEVIATIONS = 8  # of a sample's mean. Chance exceeds that about once in 1e15 samples
LEAST = 256  # numbers, for their spread to be judged


def _mean_is(name: str, numbers: Any, mean: float, deviation: float, rounding: float) -> Check:
    # The second term is for few numbers, or rare ones, whose mean is not yet normal.
    budget = DEVIATIONS * deviation / math.sqrt(len(numbers)) + DEVIATIONS**2 / 2 / len(numbers) + rounding
    seen = float(numbers.mean())
    if not math.isfinite(seen):
        return Check(name, False, note="not finite")
    passed = abs(seen - mean) <= budget
    return Check(
        name, passed, abs(seen - mean), budget, "" if passed else f"{seen:.3g} where {mean:.3g} is right"
    )


def _coins(numbers: Any, p: float) -> Check:
    return _mean_is("share of ones", numbers.flatten(), p, math.sqrt(p * (1 - p)), 2.0**-8)


def _dropout(given: Named, results: list[Any]) -> list[Check]:
    output, kept = results[0], results[1].cpu()
    p = given["p"] if given["train"] is not False else 0.0
    true = wide(given["input"]) * kept * (1 / (1 - p) if p < 1 else 0)
    comparison = Comparison("output", output.dtype)
    return [
        comparison.add(wide(output), true, comparison.limits.eps * true.abs()).check,
        _coins(kept.double(), 1 - p),
    ]


def _integers(drawn: Any, low: int, high: int) -> list[Check]:
    shares = (drawn.cpu().double().flatten() - low + 0.5) / (high - low)
    inside = bool(shares.min() >= 0 and shares.max() <= 1)
    return [_in_range(inside), _mean_is("mean", shares, 0.5, 1 / math.sqrt(12), 0)]


def _in_range(inside: bool) -> Check:
    return Check("range", inside, note="" if inside else "a number lies outside its distribution")


def judge(stem: str, given: Named, results: list[Any]) -> list[Check]:
    """`given` has every argument by name."""
    if stem == "native_dropout":
        return _dropout(given, results)
    kind, drawn = stem.removesuffix("_like"), results[0]
    if kind == "bernoulli" and isinstance(given.get("p"), float):
        return [_coins(wide(drawn), given["p"])]
    if kind in ("uniform", "rand"):
        start, width = given.get("from", 0.0), given.get("to", 1.0) - given.get("from", 0.0)
        mean, deviation, fourth, reach = start + width / 2, width / math.sqrt(12), 1.8, math.sqrt(3)
    elif kind == "randint":
        return _integers(drawn, given.get("low", 0), given["high"])
    elif kind == "random" and given.get("to") is not None:
        return _integers(drawn, given.get("from", 0), given["to"])
    elif kind in ("normal", "randn"):
        mean, deviation, fourth, reach = given.get("mean", 0.0), given.get("std", 1.0), 3.0, DEVIATIONS
    else:
        raise Unjudged("it draws random numbers")
    if torch.is_tensor(mean) or torch.is_tensor(deviation) or not deviation or not drawn.is_floating_point():
        raise Unjudged("it draws random numbers")
    limits, numbers = torch.finfo(drawn.dtype), (wide(drawn).flatten() - mean) / deviation
    rounding = 2 * limits.eps * (abs(mean) + reach * deviation + limits.tiny) / deviation
    checks = [_in_range(bool(numbers.abs().max() <= reach + rounding))]
    checks.append(_mean_is("mean", numbers, 0, 1, rounding))
    if len(numbers) >= LEAST:
        checks.append(
            _mean_is("variance", numbers.square(), 1, math.sqrt(fourth - 1), rounding * (2 + rounding))
        )
    return checks
