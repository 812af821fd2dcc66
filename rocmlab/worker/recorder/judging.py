"""Judging a real call on its real tensors: by a named operator's definition, or else as any ATen call."""

from __future__ import annotations

import _thread
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Callable, NamedTuple, TypeVar

from rocmlab.model.case import Case
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.model.result import Check, Result
from rocmlab.ops import operators
from rocmlab.ops.aten import judge
from rocmlab.ops.aten.judge import judge_random
from rocmlab.ops.aten.real_call import RealCall, lowered_precision_reason, named_tensors, prepare_real_call
from rocmlab.ops.aten.slicing import parts_of, pick_from_lists
from rocmlab.ops.aten.to_case import NoCase, similar_case
from rocmlab.ops.aten.totals import judge_total
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core import hardware
from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.general_judge import reference_inputs
from rocmlab.ops.core.hardware import CAUSE_NOTES, cause_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.real_calls import TOO_LARGE, Named, Reader, Reading, SliceChoice, peak
from rocmlab.ops.core.spec import Operator
from rocmlab.ops.core.tensor_files import write_safetensors
from rocmlab.worker.recorder.input_scale import measure

FIRST, REPEAT = 1 << 17, 1 << 15  # elements of a piece
CLOSING_S = 2.0  # that an interrupted judgement is waited for
MOST_SAVED = 1 << 28  # bytes of one call's inputs
_OPERATORS = operators()  # imported now, while this package is the one that `rocmlab` names
_BAD_ARGUMENTS = (LabError, TypeError, ValueError, IndexError, RuntimeError)  # they are torch's to refuse
T = TypeVar("T")


class JudgeThread:
    """A thread for the judge. In the program's own, autograd is off, and autocast or inference may be on."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        _thread.start_new_thread(self._serve, ())  # `threading` would record it, and list it for the program

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, answers = job
            try:
                answers.put((work(), None))
            except BaseException as error:
                answers.put((None, error))
            del job, work  # they hold the program's tensors

    def run(self, work: Callable[[], T]) -> T:
        """Do some work in the thread, wait for it, and return its value or raise its exception."""
        answers: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        self._jobs.put((work, answers))
        value, error = answers.get()
        if error:
            raise error
        return value

    def close(self) -> None:
        """End the thread, once it has let go of its tensors. Freeing one while Python exits aborts it."""
        is_idle: SimpleQueue[Any] = SimpleQueue()
        self._jobs.put((bool, is_idle))
        self._jobs.put(None)
        with suppress(Empty):
            is_idle.get(timeout=CLOSING_S)


@cache
def readers_of(function: str) -> list[tuple[Operator, Reader]]:
    """Return the named operators that read a function such as `aten.mm.default`, each with its reader."""
    space, name, overload = function.split(".")
    key = name if overload in ("default", "out") else f"{name}.{overload}"
    return [(op, op.reads[key]) for op in _OPERATORS.values() if space == "aten" and key in op.reads]


def read_call(traits: Traits, arguments: Named) -> tuple[Operator, Reading] | None:
    """Return the named operator that a real call belongs to, and its reading of the call, if there is one."""
    for op, reader in readers_of(traits.label):
        complete = {**traits.defaults, **arguments}
        with suppress(*_BAD_ARGUMENTS):
            if reading := reader(
                {name: value for name, value in complete.items() if name not in traits.outs}
            ):
                return op, reading
    return None


def _can_judge(op: Operator, reading: Reading) -> bool:
    """Return whether a named operator's own judge can take a call that it has read."""
    axes = reading.axes
    if reading.pieces and axes["dtype"] in op.axis("dtype").choices and 0 not in axes["shape"]:
        with suppress(*_BAD_ARGUMENTS):
            op.validate(op.case(axes))
            return True
    return False


def slice_choices(turn: int, is_suspect: bool) -> list[SliceChoice]:
    """Return which parts of a distinct call to judge, the `turn`th time that it is judged."""
    if is_suspect:
        return [SliceChoice(FIRST, turn, at_peak=True)]
    if turn:
        return [SliceChoice(REPEAT, turn)]
    return [SliceChoice(FIRST, at_peak=True, thorough=True), SliceChoice(REPEAT)]


@dataclass(frozen=True)
class Judgement:
    """The result of judging a real call, and how much of the call that covers."""

    result: Result
    whole: bool = True  # every element was judged
    true_peak: float | None = None  # of the float64 result, if that was asked for


class _JudgedPiece(NamedTuple):
    prepared: PreparedCall | None
    checks: list[Check]
    whole: bool
    true_peak: float | None = None  # of its float64 result, if it has no `prepared` to compute that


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
        notes = [*map(hardware.ALLOWANCE_NOTES.get, self.allowances), CAUSE_NOTES.get(cause_of(result))]
        return replace(result, notes=tuple(filter(None, notes)))


class Judged:
    """One real call that is being judged. It has an `op` and a `reading` if a named operator takes it."""

    def __init__(self, real: RealCall, device: torch.device, in_backward: bool = False) -> None:
        self.real, self.device, self.in_backward = real, device, in_backward
        self.op: Operator | None = None
        self.reading: Reading | None = None
        named = read_call(real.traits, real.before) if real.whole else None
        if named and _can_judge(*named):
            self.op, self.reading = named

    def as_any_call(self, is_measured: bool = True) -> Case:
        """Return a case of the general ATen operator that is like this call."""
        traits = self.real.traits
        try:
            arguments = traits.as_arguments(pick_from_lists(self.real, SliceChoice(FIRST)).before)
            return similar_case(traits.function, arguments, self.device, is_measured)
        except NoCase:
            return Case("aten", {"function": traits.label})

    def case(self, is_measured: bool = True) -> Case:
        """Return a case like this call. Unless it `is_measured`, no number of a tensor is read."""
        if not (self.op and self.reading):
            return self.as_any_call(is_measured)
        values = measure(self.reading.main_input, self.reading.by_channel).axes() if is_measured else {}
        return self.op.case({**self.reading.axes, **values})

    def save(self, path: Path) -> bool:
        """Save the inputs under the names that `case` reads. Return False if they cannot all be saved."""
        real = self.real
        tensors = self.reading.tensors if self.reading else named_tensors(real, real.before)
        if not real.whole or real.traits.lists or sum(t.nbytes for t in tensors.values()) > MOST_SAVED:
            return False
        write_safetensors(path, tensors)
        return True

    def _judge_as_named(self, op: Operator, reading: Reading, choice: SliceChoice) -> Iterator[_JudgedPiece]:
        results = dict(zip(reading.outputs, self.real.results))
        got = {name: tensor.detach() for name, tensor in results.items() if name and tensor is not None}
        got.update({name: self.real.after[argument] for name, argument in reading.written.items()})
        tensors = {name: tensor.detach() for name, tensor in reading.tensors.items()}
        reading = replace(reading, tensors=tensors, returned=self.real.output)
        if not (got and reading.pieces):
            return
        for piece in reading.pieces(reading, got, choice):
            case = op.case({**reading.axes, **piece.axes})
            prepared = PreparedCall(case, op.call_of(case), self.device, ExitStack(), piece.tensors)
            prepared.backend, prepared.in_backward = reading.backend, self.in_backward
            prepared.tensors.update(piece.further)
            checks = [check for check in op.judge(prepared, piece.got) if check.name in piece.got]
            yield _JudgedPiece(prepared, [*piece.checks, *checks], piece.whole)

    def _judge_as_any_call(self, part: RealCall) -> _JudgedPiece:
        traits = part.traits
        if traits.random:
            checks = judge_random(traits.stem, {**traits.defaults, **part.before}, part.results)
            return _JudgedPiece(None, checks, part.whole)
        prepared = prepare_real_call(part, self.device)
        prepared.in_backward = self.in_backward
        # An input may share its memory with the output, as in x.mul_(x). In the reference it does not.
        left = {**part.before, **{name: part.after[name] for name in traits.writes if name in part.after}}
        got = prepared.results_of(part.output, named_tensors(part, left))
        return _JudgedPiece(prepared, judge.judge(prepared, got), part.whole)

    def _judge_pieces(self, choice: SliceChoice) -> list[_JudgedPiece]:
        if self.op and self.reading:
            return list(self._judge_as_named(self.op, self.reading, choice))
        if total := judge_total(self.real, choice):
            return [_JudgedPiece(None, [total.check], True, abs(total.true))]
        return [self._judge_as_any_call(part) for part in parts_of(self.real, choice)]

    def _verdict(self, case: Case, choices: list[SliceChoice], with_truth: bool) -> Judgement:
        if self.real.traits.unjudged:
            raise Unjudged(self.real.traits.unjudged)
        if (results := tensors_in(self.real.results)) and not any(tensor.numel() for tensor in results):
            return Judgement(Result.of_checks(case, [Check("output", True, note="empty")]))
        worst: dict[str, Check] = {}
        whole, true_peak, remarks = False, None, _Remarks()
        for choice in choices:
            pieces = self._judge_pieces(choice)
            whole = bool(pieces) and all(piece.whole for piece in pieces)
            is_one_piece = whole and (len(pieces) == 1 or self.reading)  # else a place in it means nothing
            for piece in pieces:
                remarks.add(piece.prepared.details if piece.prepared else {}, piece.checks)
                for check in piece.checks:
                    check = check if is_one_piece else replace(check, at=None, ceiling=None)
                    worst[check.name] = max(worst.get(check.name, check), check, key=_badness)
            if with_truth and pieces:
                true_peak = _true_peak(pieces)
            if whole:
                break
        if not worst:
            raise Unjudged(TOO_LARGE)
        result = remarks.result(case, list(worst.values()))
        if result.is_finding and (
            why := lowered_precision_reason(self.real, self.device, bool(self.reading))
        ):
            raise Unjudged(why)
        if result.is_finding and not self.reading:
            dtypes = [
                str(getattr(output, "dtype", "")).removeprefix("torch.") for output in self.real.results
            ]
            result = replace(result, details={**result.details, "dtypes": dtypes})
        backend = self.reading.backend if self.reading else "native"
        return Judgement(replace(result, backend=backend), whole, true_peak)

    def verdict(self, choices: list[SliceChoice], with_truth: bool = False) -> Judgement:
        """Judge these parts of the call. The result's case is a blank, and no error reaches the program."""
        try:
            return self._verdict(Case("aten", {}), choices, with_truth)
        except Exception as error:
            return judgement_after(error)


def judgement_after(error: Exception) -> Judgement:
    """Return the judgement of a call whose judge has raised this error: not judged, and why."""
    if isinstance(error, Unjudged):
        return Judgement(not_judged(str(error)))
    message = one_line(error)
    if OUT_OF_MEMORY.search(message) or "ALLOC_FAILED" in message:
        return Judgement(not_judged(NO_MEMORY))
    own = f"rocmlab's own error while judging, please report it: {message}"
    return Judgement(not_judged(own, "own error"))


def not_judged(reason: str, kind: str = "method") -> Result:
    """Return the result of a call that could not be judged, for this reason."""
    return Result(Case("aten", {}), "unsupported", message=reason, unjudged=kind)


def _badness(check: Check) -> tuple[bool, bool, float]:
    return not check.passed, not check.minor, check.ratio or (0 if check.passed else math.inf)


def _true_peak(pieces: list[_JudgedPiece]) -> float | None:
    """Return the largest magnitude among the pieces' float64 results, or NaN if they hold one."""
    trials = (piece.prepared for piece in pieces if piece.prepared)
    results: list[Any] = [
        t for prepared in trials for t in prepared.reference(reference_inputs(prepared)).values()
    ]
    peaks = [peak(t) for t in results if torch.is_tensor(t) and t.is_floating_point() and t.numel()]
    peaks += [piece.true_peak for piece in pieces if piece.true_peak is not None]
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=None)
