"""Judging a real call on its real tensors: by a named operator's definition, or else as any ATen call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.model.result import Check, Result
from rocmlab.ops import operators
from rocmlab.ops.aten import chance, judge
from rocmlab.ops.aten import real as any_call
from rocmlab.ops.aten.record import NoCase, case_like
from rocmlab.ops.aten.slicing import Real, narrowed, picked
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core import causes, hardware, spread
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import TOO_LARGE, Aim, Reading, peak
from rocmlab.ops.core.spec import Operator
from rocmlab.ops.core.trial import Trial
from rocmlab.ops.saved import plain
from rocmlab.worker.recorder.values import measure

FIRST, REPEAT = 1 << 17, 1 << 15  # elements of a piece
MOST_SAVED = 1 << 28  # bytes of one call's inputs
_READERS = {name: (op, reader) for op in operators().values() for name, reader in op.reads.items()}


@dataclass(frozen=True)
class Verdict:
    result: Result
    whole: bool = True  # every element was judged
    true_peak: float | None = None  # of the float64 result, if that was asked for


def aims(turn: int, suspect: bool) -> list[Aim]:
    if suspect:
        return [Aim(FIRST, turn, at_peak=True)]
    return [Aim(REPEAT, turn)] if turn else [Aim(FIRST, at_peak=True, thorough=True), Aim(REPEAT)]


class _Remarks:
    """What the judges of a call's pieces allowed for, and what explains a check wherever it failed."""

    def __init__(self) -> None:
        self.allowances: dict[str, None] = {}
        self.causes: dict[str, str] = {}

    def add(self, details: Mapping[str, Any], checks: list[Check]) -> None:
        self.allowances.update(dict.fromkeys(details.get("allowances", ())))
        for name in (check.name for check in checks if not check.passed):
            cause = details.get("explained", {}).get(name, "")
            self.causes[name] = cause if self.causes.get(name, cause) == cause else ""

    def result(self, case: Case, checks: list[Check]) -> Result:
        explained = {name: cause for name, cause in self.causes.items() if cause}
        details = {"allowances": list(self.allowances), "explained": explained}
        result = Result.of_checks(case, sorted(checks, key=lambda check: check.name in explained))
        result = replace(result, details={name: value for name, value in details.items() if value})
        notes = [*map(hardware.NOTES.get, self.allowances), causes.NOTES.get(causes.cause_of(result))]
        return replace(result, notes=tuple(filter(None, notes)))


class Judged:
    """One real call."""

    def __init__(self, real: Real, device: torch.device, in_backward: bool = False) -> None:
        self.real, self.device, self.in_backward, traits = real, device, in_backward, real.traits
        self.op: Operator | None = None
        self.reading: Reading | None = None
        if (
            traits.is_aten
            and traits.name in _READERS
            and traits.overload in ("default", "out")
            and real.whole
        ):
            op, reader = _READERS[traits.name]
            given = {**traits.defaults, **real.before}
            # Bad arguments are torch's to refuse.
            with suppress(LabError, TypeError, ValueError, IndexError, RuntimeError):
                reading = reader({name: value for name, value in given.items() if name not in traits.outs})
                if (
                    reading
                    and reading.axes["dtype"] in op.axis("dtype").choices
                    and 0 not in reading.axes["shape"]
                ):
                    op.validate(op.case(reading.axes))
                    self.op, self.reading = op, reading

    def as_any_call(self, measured: bool = True) -> Case:
        traits = self.real.traits
        try:
            given = traits.unbound(picked(self.real, Aim(FIRST)).before)
            return case_like(traits.function, given, self.device, measured)
        except NoCase:
            return Case("aten", {"function": traits.label})

    def case(self, measured: bool = True) -> Case:
        """A case like it. Without `measured`, no number is read."""
        if not (self.op and self.reading):
            return self.as_any_call(measured)
        x = next(iter(self.reading.tensors.values()))
        values = measure(x, self.reading.by_channel).axes() if measured else {}
        return self.op.case({**self.reading.axes, **values})

    def save(self, path: Path) -> bool:
        """The inputs, under the names that `case` reads."""
        tensors = self.reading.tensors if self.reading else any_call.tensors_of(self.real, self.real.before)
        if (
            not self.real.whole
            or self.real.traits.lists
            or sum(t.nbytes for t in tensors.values()) > MOST_SAVED
        ):
            return False
        plain.write(path, tensors)
        return True

    def _named(
        self, op: Operator, reading: Reading, aim: Aim
    ) -> Iterator[tuple[Trial | None, list[Check], bool]]:
        results = dict(zip(reading.outputs, self.real.results))
        got = {name: tensor.detach() for name, tensor in results.items() if name and tensor is not None}
        got.update({name: self.real.after[argument] for name, argument in reading.written.items()})
        reading = replace(reading, tensors={name: t.detach() for name, t in reading.tensors.items()})
        for piece in reading.pieces(reading, got, aim) if got else ():
            case = op.case({**reading.axes, **piece.axes})
            trial = Trial(case, op.call_of(case), self.device, ExitStack(), piece.tensors)
            trial.backend, trial.in_backward = reading.backend, self.in_backward
            checks = op.judge(trial, piece.got)
            yield trial, [check for check in checks if check.name in piece.got], piece.whole

    def _any(self, aim: Aim) -> Iterator[tuple[Trial | None, list[Check], bool]]:
        part = narrowed(self.real, aim)
        traits = part.traits
        if traits.random:
            yield (
                None,
                chance.judge(traits.stem, {**traits.defaults, **part.before}, part.results),
                part.whole,
            )
            return
        trial = any_call.trial_of(part, self.device)
        trial.in_backward = self.in_backward
        # An input may share its memory with the output, as in x.mul_(x). In the reference it does not.
        left = {**part.before, **{name: part.after[name] for name in traits.writes if name in part.after}}
        got = trial.results_of(part.output, any_call.tensors_of(part, left))
        yield trial, judge.judge(trial, got), part.whole

    def _verdict(self, case: Case, aimed: list[Aim], with_truth: bool) -> Verdict:
        if self.real.traits.unjudged:
            raise Unjudged(self.real.traits.unjudged)
        if (results := tensors_in(self.real.results)) and not any(one.numel() for one in results):
            return Verdict(Result.of_checks(case, [Check("output", True, note="empty")]))
        worst: dict[str, Check] = {}
        whole, true_peak, remarks = False, None, _Remarks()
        for aim in aimed:
            pieces = list(
                self._named(self.op, self.reading, aim) if self.op and self.reading else self._any(aim)
            )
            whole = bool(pieces) and all(is_whole for _, _, is_whole in pieces)
            for check in (check for _, checks, _ in pieces for check in checks):
                check = check if whole else replace(check, at=None, ceiling=None)
                worst[check.name] = max(worst.get(check.name, check), check, key=_severity)
            for trial, checks, _ in pieces:
                remarks.add(trial.details if trial else {}, checks)
            if with_truth and pieces:
                true_peak = _true_peak([trial for trial, _, _ in pieces if trial])
            if whole:
                break
        if not worst:
            raise Unjudged(TOO_LARGE)
        result = remarks.result(case, list(worst.values()))
        if result.is_finding and (why := any_call.lowered(self.real, self.device, bool(self.reading))):
            raise Unjudged(why)
        dtypes = [str(getattr(one, "dtype", "")).removeprefix("torch.") for one in self.real.results]
        details = {"dtypes": dtypes} if result.is_finding and not self.reading else {}
        backend = self.reading.backend if self.reading else "native"
        return Verdict(
            replace(result, backend=backend, details={**result.details, **details}), whole, true_peak
        )

    def verdict(self, aimed: list[Aim], with_truth: bool = False) -> Verdict:
        """Its result's case is a blank. Nothing that goes wrong here reaches the program."""
        blank = Case("aten", {})
        try:
            return self._verdict(blank, aimed, with_truth)
        except Unjudged as reason:
            return Verdict(not_judged(str(reason)))
        except Exception as error:
            if OUT_OF_MEMORY.search(said := one_line(error)) or "ALLOC_FAILED" in said:
                return Verdict(not_judged("there was no memory left to judge it"))
            return Verdict(
                not_judged(f"rocmlab's own error while judging, please report it: {said}", "own error")
            )


def not_judged(reason: str, kind: str = "method") -> Result:
    return Result(Case("aten", {}), "unsupported", message=reason, unjudged=kind)


def _severity(check: Check) -> tuple[bool, bool, float]:
    return not check.passed, not check.minor, check.ratio or (0 if check.passed else math.inf)


def _true_peak(trials: list[Trial]) -> float | None:
    results: list[Any] = [t for trial in trials for t in trial.reference(spread.copies(trial)).values()]
    peaks = [peak(t) for t in results if torch.is_tensor(t) and t.is_floating_point() and t.numel()]
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=None)
