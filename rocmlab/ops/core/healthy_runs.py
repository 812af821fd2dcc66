"""The check of a result whose rounding has no formula: healthy runs show how much error rounding explains.

An element's *noise* is the furthest that a healthy run is from the truth there. It may be off by a few
times that, and by a few times the noise of its row, its column and the whole tensor. Those leave out elements
whose noise is far above the usual, so that neither a step that a run has crossed nor a mask's huge value
excuses any other element. docs/reference/compiled-judge.md has the rule in full.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Comparison, first_true_index, slices_of, unit_roundoff
from rocmlab.ops.core.lazy import torch

OWN_NOISES = 4  # that an element may be off by
# Among a billion normal errors the largest is about six deviations.
SHARED_NOISES = 8
ROUGH_NOISES = 2  # of the rough runs, within which an element is passed over
OUTLIER = 200  # times the lower quartile of the noise, which is a third of a deviation
FUNCTION_STEPS = 32  # roundings of float32 arithmetic, in which a kernel's functions may differ from torch's
OVERALL_ERRORS, FEWEST_FOR_OVERALL = 3, 64  # a healthy run's mean errors; and elements, for a mean to count
MASKED = -9_000.0  # an element below this may be one that a mask has hidden, as most can be
SAMPLE, PIECE = 1 << 12, 1 << 23  # elements


def _is_same(these: Any, those: Any) -> Any:
    return (these == those) | (these.isnan() & those.isnan())


def _quantiles(sizes: Any, counts: Any, *shares: float) -> list[Any]:
    """Return these quantiles of a sample of the `sizes` that `counts` marks, or zeros."""
    step = sizes.numel() // SAMPLE | 1  # an odd one does not keep to a few columns
    sample = sizes.flatten()[::step].where(counts.flatten()[::step], math.inf).sort().values
    count = (sample < math.inf).sum().view(1)
    return [sample.gather(0, (count * share).long()).nan_to_num(0, 0)[0] for share in shares]


def _mean_size(sizes: Any, counts: Any, dims: Any = None) -> Any:
    """Return the root mean square of the `sizes` that `counts` marks, which are zero elsewhere."""
    terms = counts.sum(dims, keepdim=dims is not None).clamp(1)
    return torch.linalg.vector_norm(sizes, dim=dims, keepdim=dims is not None) / terms.double().sqrt()


def _shared_noise(noise: Any, counts: Any) -> Any:
    """Return the noise that each element's neighbours have: in its row, in its column, or anywhere."""
    overall = _mean_size(noise, counts)
    if noise.dim() < 2:
        return overall
    rows, columns = (_mean_size(noise, counts, dims) for dims in (-1, tuple(range(noise.dim() - 1))))
    return (rows.clamp(overall) * (columns / overall).nan_to_num(1).clamp(1)).nan_to_num(0, 0)


def _furthest(true: Any, runs: Sequence[Any]) -> Any:
    """Return how far each element gets from the truth. It is infinite where only one of them is finite."""
    furthest = torch.zeros_like(true)
    for run in runs:
        apart = (run - true).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(_is_same(run, true), 0)
        torch.maximum(furthest, apart, out=furthest)
    return furthest


class _NumberCheck:
    """The check of one floating result, a piece at a time."""

    def __init__(self, name: str, dtype: Any, is_sampled: bool) -> None:
        self.name, self.is_sampled, self.comparison = name, is_sampled, Comparison(name, dtype)
        self.arithmetic = FUNCTION_STEPS * unit_roundoff(dtype)
        self.failed: Check | None = None  # for a reason that the comparison does not know

    def add(self, part: tuple[slice, ...], got: Any, true: Any, healthy: list[Any], rough: list[Any]) -> None:
        """Compare a piece. All are in float64."""
        noise, size = _furthest(true, healthy), true.abs().nan_to_num_(0, 0)
        in_use = ((size > 0) | (noise > 0)) & ~(true < MASKED)
        is_usual = in_use & (noise <= OUTLIER * _quantiles(noise, in_use, 0.25)[0]) & (noise < math.inf)
        usual_noise = noise.where(is_usual, 0)
        small, large = _quantiles(size, in_use & (size > 0), 0.25, 0.9)
        typical = 3 * small
        allowed = OWN_NOISES * noise + SHARED_NOISES * _shared_noise(usual_noise, is_usual)
        allowed += self.arithmetic * (size + typical)
        if not self.is_sampled:  # a run or two may be lucky at any one element, and no more can be had
            allowed += OWN_NOISES * usual_noise.max() + self.comparison.limits.eps * typical
        is_excused = noise == math.inf  # it overflows, or not, by how it is rounded
        if rough:
            is_excused |= (got - true).abs().nan_to_num_(math.inf, math.inf) <= ROUGH_NOISES * _furthest(
                true, rough
            )
        # Where a formula cancels, a tiny element loses digits. That is minor beside the large ones.
        beside = large.where((got - true).abs() < size / 2, typical).clamp(typical)
        self.comparison.add(got.where(~is_excused, true), true, allowed, part, size=beside)
        other_kind = ~(is_excused | true.isfinite() | got.isfinite() | _is_same(got, true))
        if healthy and other_kind.any():
            at = first_true_index(other_kind)
            self.failed = Check(self.name, False, note=f"{got[at].item()} where {true[at].item()} is right")
        elif self.is_sampled and healthy and true.numel() >= FEWEST_FOR_OVERALL:
            self._check_overall(got, true, healthy, is_usual & (noise > 0), size)

    def _check_overall(self, got: Any, true: Any, healthy: list[Any], counts: Any, size: Any) -> None:
        """Check the mean error. A fault that moves every element a little shows only there."""
        errors = [
            _mean_size((run - true).nan_to_num_(0, 0, 0).where(counts, 0), counts) for run in (got, *healthy)
        ]
        scale, count = _mean_size(size.where(counts, 0), counts), counts.sum().double()
        scale, count, error, *healthy_errors = torch.stack([scale, count, *errors]).tolist()
        limits = self.comparison.limits
        budget = (
            OVERALL_ERRORS * max(healthy_errors)
            + (self.arithmetic + limits.eps / 2) * scale
            + self.comparison.floor
        )
        if count >= FEWEST_FOR_OVERALL and error > budget:
            note = f"its elements are off by {error / (scale or 1):.2g} of their size, on the whole"
            is_minor = error <= min(4 * budget, budget + 1e-3 * scale)
            self.failed = self.failed or Check(self.name, False, error, budget, note, is_minor)

    @property
    def check(self) -> Check:
        """The worst of what was found."""
        found = filter(None, (self.comparison.check, self.failed))
        return replace(min(found, key=lambda check: (check.passed, check.minor)), ceiling=None)


def _check_exactly(name: str, got: Any, true: Any, others: Sequence[Any]) -> Check:
    """Check whole numbers or truth values. An element that differs in another run is passed over."""
    wrong = got != true
    for other in others:
        wrong &= other == true
    if not wrong.any():
        return Check(name, True)
    at = first_true_index(wrong)
    return Check(name, False, note=f"{got[at].item()} where {true[at].item()} is right", at=at)


def check_tensor(
    name: str,
    got: Any,
    true: Any,
    healthy: Sequence[Any],
    rough: Sequence[Any] = (),
    is_sampled: bool = False,
) -> Check:
    """Check a result against the truth, by the errors of healthy runs. All have one shape.

    `is_sampled` says that there are, or can be, several healthy runs. `rough` ones have larger errors.
    """

    def plain(tensor: Any) -> Any:
        tensor = tensor.detach().to(true.device)
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    got, true, healthy, rough = plain(got), plain(true), [*map(plain, healthy)], [*map(plain, rough)]
    if not true.is_floating_point():
        return _check_exactly(name, got, true, (*healthy, *rough))
    check = _NumberCheck(name, got.dtype, is_sampled)
    rows = max(1, PIECE * len(true) // true.numel()) if true.dim() else 0
    for part in [(cut,) for cut in slices_of(len(true), rows)] if rows else [()]:
        runs = ([run[part].double() for run in group] for group in (healthy, rough))
        with torch._C.DisableTorchFunction():  # such as the program's default device
            check.add(part, got[part].double(), true[part].double(), next(runs), next(runs))
    return check.check
