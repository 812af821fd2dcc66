"""The judge of a call that has no budget of its own. docs/reference/verdicts.md derives the rule.

The truth is the call itself in float64 on the CPU. An element's spread is how far the truth moves when each
input is moved by one rounding.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable

from rocmlab.model.errors import one_line
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import (
    MINOR_PLACES,
    Comparison,
    Unjudged,
    first_true_index,
    malformed_check,
    rms,
    spacing,
    sum_error,
    wide,
)
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

# Two random moves can cancel, so a call that is over its budget gets many more before it is called wrong.
FEW_MOVES, MANY_MOVES = 2, 16
FUNCTION_STEPS = 32  # the roundings of a library's special functions, and of the operations around a sum
STORED = 2  # spreads, for the intermediates that a kernel stores in 16 bits
CAP = 0.1  # of an element's size. An error beyond it is never a pass, however ill-conditioned the call
MOST_DOUBTFUL = 0.01  # of an output's elements
VANISHING = 1e-10  # of the inputs' size: such an output is zero but for float64's own rounding
NORMS = 4  # a sum's spread is at least this many roundings of its terms' norm, once it has moved many times

# For a result's name and its sums' length: an error that the hardware adds, over the partial sums' size.
Roughness = Callable[[PreparedCall, str, float], float]


def _is_floating(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _most_terms(inputs: Tensors, true: torch.Tensor) -> float:
    """How many terms may be summed into one element: as in a reduction, a scan, or a product of two."""
    sizes = [*sorted((tensor.numel() for tensor in inputs.values()), reverse=True), 1, 1]
    longest = max((size for tensor in inputs.values() for size in tensor.shape), default=1)
    outputs = max(1, true.numel())
    return max(sizes[0] / outputs, longest, math.sqrt(sizes[0] * sizes[1] / outputs))


def reference_inputs(prepared: PreparedCall) -> Tensors:
    """Of the inputs: contiguous, on the CPU, and where they are floating, in float64."""
    given = {name: prepared.given(name) for name in prepared.tensors}
    return {
        name: wide(t) if _is_floating(t) else t.cpu().clone(memory_format=torch.contiguous_format)
        for name, t in given.items()
    }


class _Truth:
    """The true results, and how far each has moved."""

    def __init__(self, prepared: PreparedCall, roughness: Roughness | None) -> None:
        self.prepared, self.roughness = prepared, roughness
        self.roundoffs = {
            name: spacing(t.dtype) / 2 for name, t in prepared.tensors.items() if _is_floating(t)
        }
        self.inputs, random = reference_inputs(prepared), torch.get_rng_state()
        try:
            self.results = prepared.reference(self.inputs)
        except Exception as error:
            raise Unjudged(f"in float64 on the CPU it raises {one_line(error)}") from None
        if not torch.equal(random, torch.get_rng_state()):
            raise Unjudged("it draws random numbers")
        shapes = {name: true.shape for name, true in self.results.items() if torch.is_tensor(true)}
        self.moves, self.reach = (
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
            for _ in range(2)
        )
        self._seeded = torch.Generator().manual_seed(0)

    def _follow(self, moved: Tensors, furthest: Tensors) -> None:
        with suppress(Exception):  # the move may leave the operator's domain
            for name, other in self.prepared.reference({**self.inputs, **moved}).items():
                if name in furthest and other.shape == furthest[name].shape:
                    true = self.results[name]
                    apart = (other - true).abs() if _is_floating(true) else (other != true).double()
                    torch.maximum(furthest[name], apart.nan_to_num(0, 0), out=furthest[name])

    def _noise(self, name: str) -> torch.Tensor:
        return torch.rand(self.inputs[name].shape, generator=self._seeded).double().sub_(0.5)

    def move(self, times: int) -> None:
        """By one rounding."""
        for _ in range(times if self.roundoffs else 0):
            factors = {
                name: self._noise(name).sign_().mul_(by).add_(1) for name, by in self.roundoffs.items()
            }
            self._follow({name: self.inputs[name] * factor for name, factor in factors.items()}, self.moves)

    def stretch(self, times: int, pointwise: bool) -> None:
        """By as much as a minor error may be. A kernel that rounds as it goes can cross a step so near."""
        sizes = {name: self.inputs[name].abs().nan_to_num(0, 0) for name in self.roundoffs}
        widths = {
            name: (size + (0 if pointwise else rms(size))) * 4 * MINOR_PLACES * self.roundoffs[name]
            for name, size in sizes.items()
        }
        for _ in range(times if widths else 0):
            moved = {name: self.inputs[name] + self._noise(name) * width for name, width in widths.items()}
            self._follow(moved, self.reach)


def _doubt_note(doubtful: torch.Tensor, name: str) -> str:
    """A few elements that cannot be judged are a note. More leave the whole call unjudged."""
    count = int(doubtful.sum())
    if count > MOST_DOUBTFUL * doubtful.numel():
        raise Unjudged(
            f"{name} differs from float64's, but one rounding of the inputs changes it as much: "
            "it lies at a step or a tie, or is ill-conditioned"
        )
    return f"{count:,} element(s) at a step or a tie were not judged" if count else ""


def _check_exactly(name: str, got: torch.Tensor, truth: _Truth) -> tuple[Check, Any]:
    true = truth.results[name]
    apart = got.cpu() != true
    wrong = apart & (truth.moves[name] == 0)
    if not wrong.any():
        return Check(name, True), apart
    at = first_true_index(wrong)
    note, minor = f"{got[at].item()} where {true[at].item()} is right", bool(truth.reach[name][wrong].all())
    return Check(name, False, note=note, minor=minor, at=at), None


def _check_with_budget(name: str, got: torch.Tensor, truth: _Truth, pointwise: bool) -> tuple[Check, Any]:
    true, own, seen = wide(truth.results[name]), truth.moves[name], wide(got)
    comparison = Comparison(name, got.dtype, truth.prepared.eps)
    roundoff = max(truth.roundoffs.values(), default=comparison.limits.eps / 2)
    size = rms(true)
    cap = CAP * (true.abs() + size)
    smooth = own.where(own <= cap, 0)  # one element's jump at a step says nothing of its neighbours
    row = smooth.square().mean(-1, keepdim=True).sqrt() if own.dim() else 0
    spread = own + row + rms(smooth) + roundoff * size
    terms = 0.0 if pointwise else _most_terms(truth.inputs, true)
    largest = max((rms(t) for t in truth.inputs.values() if _is_floating(t)), default=0.0)
    # The arithmetic is float32 at the least, so it moves a result far less than one 16-bit rounding does.
    arithmetic = torch.float64 if roundoff < 2.0**-24 else torch.float32
    relative = sum_error(terms, arithmetic, FUNCTION_STEPS)
    allowed = spread * (relative / roundoff)
    if roundoff > 2.0**-24:
        allowed += STORED * (own if pointwise and truth.roundoffs else spread)
    if truth.roughness and (rough := truth.roughness(truth.prepared, name, terms)):
        allowed += rough * (true.abs() + spread / (NORMS * roundoff))
    if got.dtype == torch.float16:  # each stored intermediate may underflow
        allowed += comparison.floor * (1 + math.sqrt(terms)) * max(1.0, largest)
    if size <= VANISHING * largest and not pointwise:  # its terms cancel, and their roundings do not
        allowed += (relative + STORED * roundoff) * max(1.0, largest) * largest
        cap += (relative + STORED * roundoff) * largest
    capped = torch.minimum(allowed, cap)
    budget = comparison.budget(true, capped)
    doubtful = comparison.ratio(seen, true, budget) > 1
    if not doubtful.any():
        return comparison.add(seen, true, capped).check, None
    doubtful &= comparison.ratio(seen, true, comparison.budget(true, allowed)) <= 1
    if doubtful.any():
        seen, comparison.ceiling = seen.where(~doubtful, true), None
    partial = size if pointwise else torch.minimum(spread, cap) / roundoff
    harmless = (seen - true).abs() <= budget + truth.reach[name]
    return comparison.add(seen, true, capped, size=partial, harmless=harmless).check, doubtful


def _unwanted_outputs(prepared: PreparedCall) -> set[str]:
    """A backward kernel takes a list that says which outputs it need compute."""
    masks = (
        one for one in (*prepared.call.arguments, *prepared.call.keywords.values()) if isinstance(one, list)
    )
    return {f"output_{at}" for mask in masks for at, wanted in enumerate(mask) if wanted is False}


def _check_results(truth: _Truth, got: Tensors, pointwise: bool) -> list[tuple[Check, Any]]:
    """Each check, with its doubtful elements."""
    checks: list[tuple[Check, Any]] = []
    for name, true in truth.results.items():
        seen: Any = got.get(name)
        if not torch.is_tensor(true) or (seen is None and name in _unwanted_outputs(truth.prepared)):
            continue
        if name in truth.inputs:  # an input that it may write
            before = truth.inputs[name]
            if all(t.shape == before.shape and _is_unchanged(t, before) for t in (seen, true)):
                continue
        dtype = seen.dtype if _is_floating(seen) and _is_floating(true) else true.dtype
        if wrong := malformed_check(name, seen, true.shape, dtype):
            checks.append((wrong, None))
        elif not true.numel():
            checks.append((Check(name, True, note="empty"), None))
        elif _is_floating(true):
            checks.append(_check_with_budget(name, seen, truth, pointwise))
        else:
            checks.append(_check_exactly(name, seen, truth))
    return checks


def _is_unchanged(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    tensor = tensor.detach().cpu().to(before.dtype)
    return torch.equal(tensor, before) or bool(((tensor == before) | (tensor.isnan() & before.isnan())).all())


def _is_plainly_right(check: Check, doubtful: Any) -> bool:
    """Moves only add to the budget, so most calls need none."""
    return (check.ratio or 0) <= 0.5 and (doubtful is None or not doubtful.any())


def judge(
    prepared: PreparedCall, got: Tensors, pointwise: bool = False, roughness: Roughness | None = None
) -> list[Check]:
    """`pointwise`: each element depends on one of each input, so it has no sum and shares no error."""
    if prepared.device.type == "cpu" and not prepared.call.definition:
        tensors = [t for t in (*prepared.tensors.values(), *got.values()) if torch.is_tensor(t)]
        wide_already = (torch.float64, torch.complex128)
        if all(t.is_contiguous() and (t.dtype in wide_already or not _is_floating(t)) for t in tensors):
            raise Unjudged(
                "on the CPU, with no floating dtype below float64, its reference is the same kernel"
            )
    truth = _Truth(prepared, roughness)
    for moves in (0, FEW_MOVES, MANY_MOVES):
        truth.move(moves)
        compared = _check_results(truth, got, pointwise)
        if all(check.passed and (moves or _is_plainly_right(check, doubts)) for check, doubts in compared):
            break
    else:
        if not all(check.passed or check.minor for check, _ in compared):
            truth.stretch(MANY_MOVES, pointwise)
            compared = _check_results(truth, got, pointwise)
        return [check for check, _ in compared]
    if not compared:
        schema = getattr(prepared.function, "_schema", None)
        if not (schema and schema.is_mutable):
            raise Unjudged("it returns no numbers")
        return [Check("inputs", True, note="unchanged, as in float64")]  # an optimizer's step that vanishes
    if not prepared.call.definition:
        prepared.notes.append("Judged by the same operator, in float64 on contiguous CPU copies.")
    return [
        check if doubtful is None else replace(check, note=_doubt_note(doubtful, check.name) or check.note)
        for check, doubtful in compared
    ]
