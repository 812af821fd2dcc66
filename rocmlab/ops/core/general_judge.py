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
CAP = 0.1  # an error beyond this share of an element's size is never a pass, however ill-conditioned the call
MOST_DOUBTFUL = 0.01  # the share of an output's elements that may go unjudged
VANISHING = 1e-10  # an output below this share of the inputs' size is zero, but for float64's own rounding
NORMS = 4  # a sum's spread is at least this many roundings of its terms' norm, once it has moved many times
TF32_ROUNDOFF = 2.0**-10  # it keeps 10 bits of a factor, and may cut the rest off
SAME_KERNEL = "on the CPU, with no floating dtype below float64, its reference is the same kernel"

# Takes a result's name and the length of its sums. It returns the further error that the hardware or the
# algorithm may make, relative to the size of the partial sums.
ExtraError = Callable[[PreparedCall, str, float], float]
# A check, and the mask of its doubtful elements or None. An element is doubtful if it is over its budget, but
# one rounding of the inputs moves it as far.
Checked = tuple[Check, Any]


def _is_floating(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _most_terms(inputs: Tensors, true: torch.Tensor) -> float:
    """Return how many terms may be summed into one element: as in a reduction, a scan, or a product."""
    sizes = [*sorted((tensor.numel() for tensor in inputs.values()), reverse=True), 1, 1]
    longest = max((size for tensor in inputs.values() for size in tensor.shape), default=1)
    outputs = max(1, true.numel())
    return max(sizes[0] / outputs, longest, math.sqrt(sizes[0] * sizes[1] / outputs))


def reference_inputs(prepared: PreparedCall) -> Tensors:
    """Return copies of the inputs: contiguous, on the CPU, and where they are floating, in float64."""
    copies = {}
    for name in prepared.tensors:
        tensor = prepared.input_before(name)
        if _is_floating(tensor):
            copies[name] = wide(tensor)
        else:
            copies[name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
    return copies


class _Truth:
    """The true results, and how far each element has moved when the inputs were moved.

    `spread` is for moves by one rounding, and `minor_reach` for moves by as much as a minor error.
    """

    def __init__(self, prepared: PreparedCall, extra_error: ExtraError | None) -> None:
        self.prepared, self.extra_error = prepared, extra_error
        self.roundoffs = {
            name: max(spacing(t.dtype) / 2, TF32_ROUNDOFF if prepared.tf32 else 0)
            for name, t in prepared.tensors.items()
            if _is_floating(t) and name not in prepared.unread
        }
        self.inputs, rng_state = reference_inputs(prepared), torch.get_rng_state()
        try:
            self.results = prepared.reference(self.inputs)
        except Exception as error:
            raise Unjudged(f"in float64 on the CPU it raises {one_line(error)}") from None
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise Unjudged("it draws random numbers")
        shapes = {name: true.shape for name, true in self.results.items() if torch.is_tensor(true)}
        self.spread = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        self.minor_reach = {name: torch.zeros_like(zeros) for name, zeros in self.spread.items()}
        self._seeded = torch.Generator().manual_seed(0)

    def _record_move(self, moved: Tensors, furthest: Tensors) -> None:
        """Run the reference on the `moved` inputs, and raise `furthest` to how far each element moves."""
        with suppress(Exception):  # the move may leave the operator's domain
            for name, other in self.prepared.reference({**self.inputs, **moved}).items():
                if name in furthest and other.shape == furthest[name].shape:
                    true = self.results[name]
                    apart = (other - true).abs() if _is_floating(true) else (other != true).double()
                    torch.maximum(furthest[name], apart.nan_to_num(0, 0), out=furthest[name])

    def _noise(self, name: str) -> torch.Tensor:
        """Return uniform numbers between -0.5 and 0.5, in the shape of an input."""
        return torch.rand(self.inputs[name].shape, generator=self._seeded).double().sub_(0.5)

    def measure_spread(self, times: int) -> None:
        """Move every floating input up or down by one rounding, at random, this many times."""
        if not self.roundoffs:
            return
        for _ in range(times):
            moved = {
                name: self.inputs[name] * self._noise(name).sign_().mul_(roundoff).add_(1)
                for name, roundoff in self.roundoffs.items()
            }
            self._record_move(moved, self.spread)

    def measure_minor_reach(self, times: int, pointwise: bool) -> None:
        """Move every floating input by as much as a minor error may be, this many times.

        A kernel that rounds as it goes can cross a step of the function that lies so near.
        """
        if not self.roundoffs:
            return
        widths = {}
        for name, roundoff in self.roundoffs.items():
            size = self.inputs[name].abs().nan_to_num(0, 0)
            widths[name] = (size + (0 if pointwise else rms(size))) * 4 * MINOR_PLACES * roundoff
        for _ in range(times):
            moved = {name: self.inputs[name] + self._noise(name) * width for name, width in widths.items()}
            self._record_move(moved, self.minor_reach)


def _doubt_note(doubtful: torch.Tensor, name: str) -> str:
    """Return the note for a few elements that cannot be judged. Raise Unjudged if there are many."""
    count = int(doubtful.sum())
    if count > MOST_DOUBTFUL * doubtful.numel():
        raise Unjudged(
            f"{name} differs from float64's, but one rounding of the inputs changes it as much: "
            "it lies at a step or a tie, or is ill-conditioned"
        )
    return f"{count:,} element(s) at a step or a tie were not judged" if count else ""


def _check_exactly(name: str, got: torch.Tensor, truth: _Truth) -> Checked:
    """Check a result of whole numbers or truth values. An element that rounding can change is doubtful."""
    true = truth.results[name]
    apart = got.cpu() != true
    wrong = apart & (truth.spread[name] == 0)
    if not wrong.any():
        return Check(name, True), apart
    at = first_true_index(wrong)
    note, minor = (
        f"{got[at].item()} where {true[at].item()} is right",
        bool(truth.minor_reach[name][wrong].all()),
    )
    return Check(name, False, note=note, minor=minor, at=at), None


def _check_with_budget(name: str, got: torch.Tensor, truth: _Truth, pointwise: bool) -> Checked:
    """Check a floating result against a budget that is made from its spread."""
    true, own_spread, actual = wide(truth.results[name]), truth.spread[name], wide(got)
    comparison = Comparison(name, got.dtype, truth.prepared.eps)
    roundoff = max(truth.roundoffs.values(), default=comparison.limits.eps / 2)
    size = rms(true)
    cap = CAP * (true.abs() + size)
    smooth = own_spread.where(
        own_spread <= cap, 0
    )  # one element's jump at a step says nothing of its neighbours
    row_spread = smooth.square().mean(-1, keepdim=True).sqrt() if own_spread.dim() else 0
    spread = own_spread + row_spread + rms(smooth) + roundoff * size

    terms = 0.0 if pointwise else _most_terms(truth.inputs, true)
    largest = max((rms(truth.inputs[name]) for name in truth.roundoffs), default=0.0)
    # The arithmetic is float32 at the least, so it moves a result far less than one 16-bit rounding does.
    arithmetic = torch.float64 if roundoff < 2.0**-24 else torch.float32
    relative = sum_error(terms, arithmetic, FUNCTION_STEPS)
    allowed = spread * (relative / roundoff)
    if roundoff > 2.0**-24:
        allowed += STORED * (own_spread if pointwise and truth.roundoffs else spread)
    if truth.extra_error and (extra := truth.extra_error(truth.prepared, name, terms)):
        allowed += extra * (true.abs() + spread / (NORMS * roundoff))
    if got.dtype == torch.float16:  # each stored intermediate may underflow
        allowed += comparison.floor * (1 + math.sqrt(terms)) * max(1.0, largest)
    if size <= VANISHING * largest and not pointwise:  # its terms cancel, and their roundings do not
        allowed += (relative + STORED * roundoff) * max(1.0, largest) * largest
        cap += (relative + STORED * roundoff) * largest

    # An element that is over its capped budget, but within its uncapped one, is doubtful and is passed over.
    capped = torch.minimum(allowed, cap)
    budget = comparison.budget(true, capped)
    doubtful = comparison.ratio(actual, true, budget) > 1
    if not doubtful.any():
        return comparison.add(actual, true, capped).check, None
    doubtful &= comparison.ratio(actual, true, comparison.budget(true, allowed)) <= 1
    if doubtful.any():
        actual, comparison.ceiling = actual.where(~doubtful, true), None
    sums_size = size if pointwise else torch.minimum(spread, cap) / roundoff
    harmless = (actual - true).abs() <= budget + truth.minor_reach[name]
    return comparison.add(actual, true, capped, size=sums_size, harmless=harmless).check, doubtful


def _unwanted_outputs(prepared: PreparedCall) -> set[str]:
    """Return the names of the outputs that a backward kernel's mask tells it not to compute."""
    unwanted = set()
    for argument in (*prepared.call.arguments, *prepared.call.keywords.values()):
        if isinstance(argument, list):
            unwanted |= {f"output_{position}" for position, wanted in enumerate(argument) if wanted is False}
    return unwanted


def _check_results(truth: _Truth, got: Tensors, pointwise: bool) -> list[Checked]:
    """Check every result with the spread so far. An input that rightly stays unchanged gets no check."""
    checks: list[Checked] = []
    for name, true in truth.results.items():
        actual: Any = got.get(name)
        may_lack = actual is None and (truth.prepared.is_part or name in _unwanted_outputs(truth.prepared))
        if may_lack or not torch.is_tensor(true):
            continue
        if name in truth.inputs:  # an input that it may write
            before = truth.inputs[name]
            if all(t.shape == before.shape and _is_unchanged(t, before) for t in (actual, true)):
                continue
        dtype = actual.dtype if _is_floating(actual) and _is_floating(true) else true.dtype
        if malformed := malformed_check(name, actual, true.shape, dtype):
            checks.append((malformed, None))
        elif not true.numel():
            checks.append((Check(name, True, note="empty"), None))
        elif _is_floating(true):
            checks.append(_check_with_budget(name, actual, truth, pointwise))
        else:
            checks.append(_check_exactly(name, actual, truth))
    return checks


def _is_unchanged(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    """Return whether a tensor holds the same numbers as `before`. Two NaNs count as the same."""
    tensor = tensor.detach().cpu().to(before.dtype)
    return torch.equal(tensor, before) or bool(((tensor == before) | (tensor.isnan() & before.isnan())).all())


def _is_plainly_right(check: Check, doubtful: Any) -> bool:
    """Return whether a check passes so clearly that it needs no spread. Most do.

    Measuring the spread only adds to the budget.
    """
    return (check.ratio or 0) <= 0.5 and (doubtful is None or not doubtful.any())


def _is_its_own_reference(prepared: PreparedCall, got: Tensors) -> bool:
    """Return whether the reference would run the very kernel that is being judged."""
    if prepared.device.type != "cpu" or prepared.call.definition:
        return False
    tensors = [t for t in (*prepared.tensors.values(), *got.values()) if torch.is_tensor(t)]
    wide_already = (torch.float64, torch.complex128)
    return all(t.is_contiguous() and (t.dtype in wide_already or not _is_floating(t)) for t in tensors)


def _passing_checks(prepared: PreparedCall, checked: list[Checked]) -> list[Check]:
    """Return checks that all passed, with notes on what was not judged. Raise Unjudged if that is much."""
    if not checked:
        schema = getattr(prepared.function, "_schema", None)
        if not (schema and schema.is_mutable):
            raise Unjudged("it returns no numbers")
        return [Check("inputs", True, note="unchanged, as in float64")]  # an optimizer's step that vanishes
    if not prepared.call.definition:
        prepared.notes.append("Judged by the same operator, in float64 on contiguous CPU copies.")
    checks = []
    for check, doubtful in checked:
        note = "" if doubtful is None else _doubt_note(doubtful, check.name)
        checks.append(replace(check, note=note or check.note))
    return checks


def judge(
    prepared: PreparedCall, got: Tensors, pointwise: bool = False, extra_error: ExtraError | None = None
) -> list[Check]:
    """Check the results `got` against float64, measuring no more of their spread than the verdict needs.

    In a `pointwise` call each element depends on one of each input, so it has no sum and shares no error.
    """
    if _is_its_own_reference(prepared, got):
        raise Unjudged(SAME_KERNEL)
    truth = _Truth(prepared, extra_error)
    checked = _check_results(truth, got, pointwise)
    if all(check.passed and _is_plainly_right(check, doubtful) for check, doubtful in checked):
        return _passing_checks(prepared, checked)
    for moves in (FEW_MOVES, MANY_MOVES):
        truth.measure_spread(moves)
        checked = _check_results(truth, got, pointwise)
        if all(check.passed for check, _ in checked):
            return _passing_checks(prepared, checked)
    if not all(check.passed or check.minor for check, _ in checked):
        truth.measure_minor_reach(MANY_MOVES, pointwise)
        checked = _check_results(truth, got, pointwise)
    return [check for check, _ in checked]
