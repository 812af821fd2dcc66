"""The smallest case that fails in the same way, and the nearest one that passes."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from rocmlab.engine.activity import Task, doing
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.stop import Deadline, Stop, Stopped
from rocmlab.engine.sweep import now
from rocmlab.investigation import override
from rocmlab.investigation.repro import reducer
from rocmlab.investigation.repro.repeating import Repeater, is_fatal
from rocmlab.investigation.repro.reproduce import Rate, attempt, same_failure, time_limit
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result, leading

SECONDS = 60.0
# A wrong case stays this many times over its budget. One at the very edge would pass on the next machine.
MARGIN = 2.0
REDUCING = 0.85  # of the time; the rest goes to finding a passing neighbour
HANG_PROBES = 12  # each probe of a hang lasts its whole limit, so the limit is cut to let this many fit
MOST_EARLIER = 3  # earlier cases are shrunk too when no more than this many are needed
LAST_STARTS = 2  # without fork, the fresh workers for the smallest case and for the passing ones
STARTS = 1 + LAST_STARTS

History = tuple[Case, ...]


@dataclass(frozen=True, repr=False)
class Shrunk:
    machine: Machine
    original: Result
    smallest: Result  # the original's case, if it could not be shrunk or does not fail here
    rate: Rate | None = None  # of `smallest`; None if it was stopped before anything ran
    passing: tuple[Result, ...] = ()  # the nearest first; any others differ from `smallest` in one setting
    steps: tuple[Result, ...] = ()  # every probe, in order
    notes: tuple[str, ...] = ()
    searched: bool = False  # the search for a passing case ran to its end

    @property
    def reproduced(self) -> bool:
        return bool(self.rate and self.rate.failures)

    @property
    def nearest(self) -> Result | None:
        return self.passing[0] if self.passing else None

    @property
    def record(self) -> RunRecord:
        """The smallest case, then the nearest passing one."""
        results = (self.smallest, *self.passing[:1]) if self.rate else ()
        return RunRecord((self.machine,), results, now(), self.notes)


def _excess(result: Result, target: Result) -> float:
    """How far over its budget the check is that `target` is told by."""
    name = leading(target.checks).name if target.verdict == "wrong" and target.checks else ""
    return next((check.ratio or math.inf for check in result.checks if check.name == name), math.inf)


class Prober:
    """Runs cases for the reducer, and keeps the last that failed as `target` does."""

    def __init__(self, repeater: Repeater, target: Result, options: Options, repeats: int) -> None:
        self.repeater, self.machine, self.options, self.repeats = repeater, repeater.machine, options, repeats
        self.target = self.best = target
        self.margin = min(MARGIN, _excess(target, target))
        self.seen: dict[tuple[Case, History], Result] = {}
        self.used = repeater.reusing  # whether the steps share a worker
        self.task = Task("")  # the caller may put one here that is shown
        self.reducer = reducer.leap if is_fatal(target) else reducer.reduce

    def _attempt(self, case: Case, after: History, used: bool) -> Result:
        return attempt(self.repeater.pool, self.machine, case, self.options, after, used)

    def run(self, case: Case, after: History) -> Result:
        if (case, after) not in self.seen:
            self.repeater.env = self.best.case.env
            for _ in range(self.repeats):
                self.repeater.expect(LAST_STARTS + (is_fatal(self.target) if self.used else STARTS))
                result = self._attempt(case, after, self.used)
                if result.verdict != "pass":
                    break
            self.seen[case, after] = result
        return self.seen[case, after]

    def holds(self, case: Case, after: History) -> bool:
        result = self.run(case, after)
        same = same_failure(self.target, result, self.machine)
        if same and _excess(result, self.target) >= self.margin:
            self.best, left, whole = result, reducer.elements(case), reducer.elements(self.target.case)
            self.task.detail = f"down to {left:,} of {whole:,} elements" if left < whole else ""
            return True
        return False

    def reduce_history(self) -> None:
        reducer.reduce_list(self.best.depends_on, lambda fewer: self.holds(self.best.case, fewer))

    def reduce(self) -> None:
        self.reduce_history()
        self.reducer(self.best.case, lambda case: self.holds(case, self.best.depends_on))
        for at in range(len(self.best.depends_on)) if len(self.best.depends_on) <= MOST_EARLIER else ():
            self._reduce_earlier(at)

    def _reduce_earlier(self, at: int) -> None:
        case, after = self.best.case, self.best.depends_on
        self.reducer(after[at], lambda one: self.holds(case, (*after[:at], one, *after[at + 1 :])))

    def passing(self) -> tuple[Result, ...]:
        """The nearest passing case, then the nearest for each other single setting."""
        case = self.best.case
        passed = (result for result in self.seen.values() if result.verdict == "pass")
        each: dict[tuple[str, ...], Result] = {}
        for result in sorted(passed, key=lambda result: reducer.distance(case, result.case)):
            names = tuple(reducer.differences(case, result.case))
            if len(names) <= 1 or not each:
                each.setdefault(names, result)
        return tuple(each.values())

    def find_passing(self) -> None:
        if self.best.depends_on:
            self.run(self.best.case, ())
        for smaller in reducer.halves(self.best.case):
            if self.run(smaller, self.best.depends_on).verdict == "pass":
                break
        for sibling in reducer.siblings(self.best.case):
            if any(len(reducer.differences(self.best.case, r.case)) <= 1 for r in self.passing()):
                return
            self.run(sibling, self.best.depends_on)

    def look_afresh(self) -> None:
        """A worker in which nothing passes may be one that the first failure has broken for good."""
        near = {*reducer.halves(self.best.case), *reducer.siblings(self.best.case)}
        self.seen = {key: result for key, result in self.seen.items() if key[0] not in near}
        self.used = False
        try:
            self.find_passing()
        finally:
            self.used = True

    def still_fails(self) -> bool:
        """In the shared worker. If not, it has healed or broken, and its later answers were worthless."""
        return same_failure(self.target, self._attempt(self.best.case, (), used=True), self.machine)

    def still_pass(self) -> bool:
        """In a worker that has seen no failure."""
        again = (self._attempt(one.case, (), used=at > 0) for at, one in enumerate(self.passing()))
        return all(result.verdict == "pass" for result in again)


def _search(repeater: Repeater, first: Result, rate: Rate, options: Options, seconds: float) -> Shrunk | None:
    """From a failure that is confirmed. None if the steps shared a worker, and that has misled them."""
    stop = options.stop
    limit = min(options.timeout, seconds / HANG_PROBES) if first.verdict == "timeout" else options.timeout
    reducing, whole = Deadline(stop, seconds * REDUCING), Deadline(stop, seconds)
    prober = Prober(repeater, first, replace(options, timeout=limit, stop=reducing), rate.repeats)
    notes = []
    try:
        with doing("Trying smaller cases") as prober.task:
            prober.reduce()
    except Stopped:
        why = "It was stopped" if stop.requested else f"The {seconds:g} s ran out"
        notes.append(f"{why}, so a smaller case may exist.")
    prober.options = replace(prober.options, stop=whole)
    searched = False
    with suppress(Stopped), doing("Looking for a case nearby that passes"):
        prober.find_passing()
        if prober.used and not is_fatal(first) and not prober.passing():
            prober.look_afresh()
        searched = True
    prober.options = replace(prober.options, stop=stop)
    try:
        with doing("Confirming the smallest case"):
            if prober.used and not prober.still_fails():
                return None
            if prober.used or prober.best is not first:
                again, later = repeater.confirm(prober.best, first, options, later=1)
                if prober.used and later.failures < later.runs:
                    return None
                if not later.failures:
                    notes.append(f"{prober.best.case.label()} failed once and not again, so it was not kept.")
                prober.best, rate = (again, later) if later.failures else (first, rate)
            if prober.used and not prober.still_pass():
                return None
    except Stopped:
        if prober.used and prober.best is not first:
            notes.append("It was stopped before the smaller case had been run in a fresh process.")
    if rate.intermittent:
        notes.append(f"The failure is intermittent: {rate} failed.")
    if prober.best.case.get("data"):
        notes.append("It needs the saved tensors, so it keeps their shape.")
    steps = tuple(prober.seen.values())
    return Shrunk(repeater.machine, first, prober.best, rate, prober.passing(), steps, tuple(notes), searched)


def shrink(
    pool: Pool,
    machine: Machine,
    result: Result,
    *,
    seconds: float = SECONDS,
    timeout: float = TIMEOUT_S,
    stop: Stop | None = None,
) -> Shrunk:
    """`seconds` bounds a search, not the confirmations around it. A stop returns the best so far."""
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds > 0:
        raise LabError(f"seconds must be a positive number, not {seconds!r}")
    if not result.is_finding:
        raise LabError(f"only a finding can be shrunk, and this case's verdict is {result.verdict}")
    if refusal := override.refusal(result.case.env, machine):
        raise LabError(refusal)
    stop = stop or Stop()
    options = Options(False, timeout, stop=stop)
    options = replace(options, timeout=time_limit(result, timeout))

    with Repeater(pool, machine, result) as repeater:
        while True:
            try:
                with doing("Confirming the failure"):
                    first, rate = repeater.confirm(result, result, options, later=LAST_STARTS)
            except Stopped:
                return Shrunk(
                    machine, result, result, notes=("It was stopped before the failure had been confirmed.",)
                )
            if not rate.failures:
                return Shrunk(machine, result, first, rate)
            if shrunk := _search(repeater, first, rate, options, seconds):
                return replace(shrunk, original=result)
            repeater.reusing = False


def fewest_earlier(repeater: Repeater, result: Result, options: Options, rate: Rate) -> Result:
    """`result`, which fails here, after only the earlier cases that it needs."""
    prober = Prober(repeater, result, replace(options, stop=Deadline(options.stop, SECONDS)), rate.repeats)
    with suppress(Stopped):
        prober.reduce_history()
    return prober.best
