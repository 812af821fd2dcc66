"""The check of a result whose rounding has no formula: healthy runs show how much error rounding explains.

An element's *noise* is the furthest that a healthy run is from the truth there. It may be off by a few
times that, and by a few times the noise of its row, its column and the whole tensor. Those leave out elements
whose noise is far above the usual, so that neither a step that a run has crossed nor a mask's huge value
excuses any other element. docs/reference/compiled-judge.md has the rule in full.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Comparison, Index, first_true_index, slices_of, unit_roundoff
from rocmlab.ops.core.lazy import torch

OWN_NOISES = 4  # that an element may be off by
# Among a billion normal errors the largest is about six deviations.
SHARED_NOISES = 8
ROUGH_NOISES = 2  # of the rough runs, within which an element is passed over
OUTLIER = 200  # times the lower quartile of the noise, which is a third of a deviation
FUNCTION_STEPS = 32  # roundings of float32 arithmetic, in which a kernel's functions may differ from torch's
OVERALL_ERRORS, FEWEST_FOR_OVERALL = 3, 64  # a healthy run's mean errors; and elements, for a mean to count
MASKED = -9_000.0  # an element below this may be one that a mask has hidden, as most can be
SAMPLE, LINE_SAMPLE = 1 << 12, 16  # elements: of a piece, and of a row or a column
PIECES = {"cpu": 1 << 17, "cuda": 1 << 23}  # elements that are compared at once; a CPU's stay in its cache


def _is_same(these: Any, those: Any) -> Any:
    return (these == those) | (these.isnan() & those.isnan())


def _quantiles(sizes: Any, counts: Any, *shares: float) -> list[float]:
    """Return these quantiles of a sample of the `sizes` that `counts` marks, or zeros."""
    step = sizes.numel() // SAMPLE | 1  # an odd one does not keep to a few columns
    sample = sizes.flatten()[::step].cpu()[counts.flatten()[::step].cpu()]
    sample = sample[sample < math.inf]
    return [float(sample.kthvalue(1 + int(len(sample) * share))[0]) if len(sample) else 0 for share in shares]


def _line_quartiles(noise: Any, dim: int) -> Any:
    """Return the lower quartile of each row's or column's noise, or zero if it is too short to tell."""
    if noise.shape[dim] < LINE_SAMPLE:
        return noise.new_zeros(())
    sample = noise.movedim(dim, 0)[:: noise.shape[dim] // LINE_SAMPLE][:LINE_SAMPLE]
    return sample.kthvalue(LINE_SAMPLE // 4, 0)[0].unsqueeze(dim)


def _row_length(shape: Sequence[int]) -> int:
    """Return how many elements count as one row. Short last dimensions, such as a filter's, go together."""
    lengths = [math.prod(shape[at:]) for at in range(len(shape) - 1, 0, -1)] or [math.prod(shape)]
    return next((length for length in lengths if length >= LINE_SAMPLE), lengths[-1])


def _mean_size(sizes: Any, counts: Any, dim: int | None = None) -> Any:
    """Return the root mean square of the `sizes` whose `counts` are 1. The others are zero."""
    keeps = dim is not None
    return (sizes.square().sum(dim, keepdim=keeps) / counts.sum(dim, keepdim=keeps).clamp(1)).sqrt()


def _distance(run: Any, true: Any, dtype: Any) -> Any:
    """Return how far each element is from the truth. It is infinite where only one of them is finite."""
    apart = (run.to(true.dtype) - true).to(dtype).abs_()
    if not math.isfinite(apart.sum()):
        apart.nan_to_num_(math.inf, math.inf).masked_fill_(_is_same(run, true), 0)
    return apart


class _Noise:
    """The noise of one piece of a result, as a matrix in `dtype`."""

    def __init__(self, true: Any, healthy: list[Any], dtype: Any) -> None:
        self.size = true.to(dtype).abs().nan_to_num_(0, 0)
        self.runs = [_distance(run, true, dtype) for run in healthy]
        self.own = functools.reduce(torch.maximum, self.runs) if healthy else torch.zeros_like(self.size)
        in_use = (self.size + self.own > 0) & ~(true < MASKED)
        small, self.large = _quantiles(self.size, in_use & (self.size > 0), 0.25, 0.9)
        self.typical, [quartile] = 3 * small, _quantiles(self.own, in_use, 0.25)

        unit = quartile or self.typical or 1.0  # in which squares neither overflow nor vanish
        noise, limit = self.own.nan_to_num(0, 0).mul_(in_use).div_(unit), OUTLIER * quartile / unit
        anywhere = ((noise > 0) & (noise <= limit)).to(dtype)
        # A whole row or column may be far larger than the rest, as a label's gradient is.
        limits = (OUTLIER * torch.maximum(_line_quartiles(noise, 0), _line_quartiles(noise, 1))).clamp_(limit)
        self._is_usual = ((noise > 0) & (noise <= limits)).to(dtype)
        noise *= self._is_usual
        self.largest = noise.max() * unit
        rows = _mean_size(noise, self._is_usual, 1).clamp(_mean_size(noise * anywhere, anywhere)).clamp(1e-9)
        columns = _mean_size(noise.div_(rows), self._is_usual, 0).clamp(1) if len(noise) > 1 else 1
        self.shared = rows.nan_to_num(0, 0) * unit * columns  # that each element's neighbours have

    def means(self, *sizes: Any) -> list[float]:
        """Return how many elements have a usual noise, and each size's mean over those, in shared noises."""
        weights = (self._is_usual / self.shared).nan_to_num_(0, 0)
        means = (_mean_size((size * weights).nan_to_num_(0, 0), self._is_usual) for size in sizes)
        return list(torch.stack([self._is_usual.sum(), *means]).tolist())


class _NumberCheck:
    """The check of one floating result, a piece at a time."""

    def __init__(self, name: str, dtype: Any, is_sampled: bool) -> None:
        self.name, self.is_sampled, self.comparison = name, is_sampled, Comparison(name, dtype)
        self.arithmetic = FUNCTION_STEPS * unit_roundoff(dtype)
        self.dtype = torch.promote_types(torch.float32, dtype) if dtype.itemsize > 1 else torch.float32
        self.others: list[Check] = []  # that the comparison has not made

    def add(self, part: Index, got: Any, true: Any, healthy: list[Any], rough: list[Any]) -> None:
        """Compare a piece, which lies at `part`."""
        shape, limits = true.shape, self.comparison.limits
        got, true, *others = (t.reshape(-1, _row_length(shape)) for t in (got, true, *healthy, *rough))
        true, healthy, rough = true.double(), others[: len(healthy)], others[len(healthy) :]
        noise, error = _Noise(true, healthy, self.dtype), _distance(got, true, self.dtype)
        allowed = (noise.size + noise.typical).mul_(self.arithmetic).add_(noise.own, alpha=OWN_NOISES)
        allowed.add_(noise.shared, alpha=SHARED_NOISES)
        if not self.is_sampled:  # a run or two may be lucky at any one element, and no more can be had
            allowed += OWN_NOISES * noise.largest + limits.eps * noise.typical
        elif healthy and true.numel() >= FEWEST_FOR_OVERALL:
            self._check_overall(noise, error)
        budget = allowed.add(noise.size, alpha=limits.eps).add_(self.comparison.floor)
        worst, at = (error / budget).flatten().max(0)
        if worst <= 1:
            apart, most = (float(t.flatten()[at]) for t in (error, budget))
            self.others.append(Check(self.name, True, apart, most if most < math.inf else None))
            return
        is_excused = noise.own == math.inf  # it overflows, or not, by how it is rounded
        for run in rough:
            is_excused |= error <= ROUGH_NOISES * _distance(run, true, self.dtype)
        got = got.double().where(~is_excused, true)
        # Where a formula cancels, a tiny element loses digits. That is minor beside the large ones.
        beside = torch.where(error < noise.size / 2, max(noise.large, noise.typical), noise.typical)
        got, true, allowed, beside = (t.reshape(shape) for t in (got, true, allowed, beside))
        self.comparison.add(got, true, allowed, part, size=beside)
        if healthy and (other_kind := ~(true.isfinite() | got.isfinite() | _is_same(got, true))).any():
            at = first_true_index(other_kind)
            self.others.append(
                Check(self.name, False, note=f"{got[at].item()} where {true[at].item()} is right")
            )

    def _check_overall(self, noise: _Noise, error: Any) -> None:
        """Check the mean error. A fault that moves every element a little shows only there."""
        rounding = noise.size * (self.arithmetic + self.comparison.limits.eps / 2) + self.comparison.floor
        count, size, last, mean, *healthy = noise.means(noise.size, rounding, error, *noise.runs)
        budget = OVERALL_ERRORS * max(healthy) + last
        if count >= FEWEST_FOR_OVERALL and size and mean > budget:
            note = f"its mean error is {mean / size:.2g} of its size; rounding explains {budget / size:.2g}"
            is_minor = mean <= min(4 * budget, budget + 1e-3 * size)
            self.others.append(Check(self.name, False, note=note, minor=is_minor))

    @property
    def check(self) -> Check:
        """The worst of what was found. An element's failure comes before the mean's."""

        def rank(check: Check) -> tuple[bool, bool, float]:
            return check.passed, check.minor, -(check.ratio or 0) if check.passed else 0

        passed = [check for check in self.others if check.passed]
        return replace(min([*passed, self.comparison.check, *self.others], key=rank), ceiling=None)


def _check_exactly(name: str, got: Any, true: Any, others: Sequence[Any]) -> Check:
    """Check whole numbers or truth values. An element that differs in another run is passed over."""
    wrong = got != true
    for other in others:
        wrong &= other == true
    if not wrong.any():
        return Check(name, True)
    at = first_true_index(wrong)
    return Check(name, False, note=f"{got[at].item()} where {true[at].item()} is right", at=at)


def _pieces(shape: Sequence[int], most: int) -> Iterator[Index]:
    """Yield the parts of a tensor that have about `most` elements each. A long vector is cut, but no row."""
    inner = math.prod(shape[1:])
    if not shape:
        yield ()
    elif inner <= most or len(shape) == 2:
        yield from ((cut,) for cut in slices_of(shape[0], max(LINE_SAMPLE, most // inner)))
    else:
        yield from ((cut, *rest) for cut in slices_of(shape[0], 1) for rest in _pieces(shape[1:], most))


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
    with torch._C.DisableTorchFunction():  # such as the program's default device
        for part in _pieces(true.shape, PIECES.get(true.device.type, PIECES["cuda"])):
            runs = ([run[part] for run in group] for group in (healthy, rough))
            check.add(part, got[part], true[part], next(runs), next(runs))
    return check.check
