"""The smallest case that fails in the same way, and the nearest one that passes."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from rocmlab.engine.activity import doing
from rocmlab.engine.pool import CaseOptions, Pool
from rocmlab.engine.search_runner import Experiment, Purpose, Rate, SearchRunner, is_fatal
from rocmlab.engine.stop import Deadline, Stop, Stopped
from rocmlab.engine.sweep import timestamp
from rocmlab.investigation.repro import reducer
from rocmlab.investigation.repro.reproduce import confirm_failure, runner_for, same_failure, untimed_options
from rocmlab.knowledge.gpus import override_refusal
from rocmlab.model.case import Case
from rocmlab.model.defaults import SHRINK_S, TIMEOUT_S
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result, leading_check

# A wrong case stays this many times over its budget. One at the very edge would pass on the next machine.
MARGIN = 2.0
REDUCING_SHARE = 0.85  # of the time; the rest goes to finding a passing neighbour
HANG_PROBES = 12  # each probe of a hang lasts its whole limit, so the limit is cut to let this many fit
MOST_EARLIER = 3  # earlier cases are shrunk too when no more than this many are needed

History = tuple[Case, ...]  # the cases that a worker runs before the one that matters


@dataclass(frozen=True, repr=False)
class Shrunk:
    """What shrinking a finding gave."""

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
        """A run of the smallest case, and then the nearest passing one."""
        results = (self.smallest, *self.passing[:1]) if self.rate else ()
        return RunRecord((self.machine,), results, timestamp(), self.notes)


def _excess(result: Result, target: Result) -> float:
    """Return how many times over its budget `result` is in the check that leads `target`'s failure.

    It is infinite for a failure that has no such measure.
    """
    if target.verdict != "wrong" or not target.checks:
        return math.inf
    name = leading_check(target.checks).name
    return next((check.ratio or math.inf for check in result.checks if check.name == name), math.inf)


class _Shrinker:
    """Probes cases for the reducer, and keeps as `best` the last one that failed as `target` does."""

    def __init__(self, runner: SearchRunner, target: Result, options: CaseOptions) -> None:
        self.runner, self.options = runner, options
        self.target = self.best = target
        self.margin = min(MARGIN, _excess(target, target))
        self.probed: dict[tuple[Case, History], Result] = {}
        self.show_progress: Callable[[str], None] = lambda detail: None
        self.reduce_case = reducer.reduce_optimistic if is_fatal(target) else reducer.reduce

    def stop_with(self, stop: Stop) -> None:
        """Let `stop` end the probes from now on."""
        self.options = replace(self.options, stop=stop)

    def probe(self, case: Case, after: History) -> Result:
        """Return the result of `case` after the cases `after`. Each is asked for only once."""
        if (case, after) not in self.probed:
            self.probed[case, after] = self.runner.probe(Experiment(case, self.options, after))
        return self.probed[case, after]

    def consider(self, case: Case, after: History) -> bool:
        """Adopt the case as the best if it clearly fails as the target does, and return whether it did."""
        result = self.probe(case, after)
        same = same_failure(self.target, result, self.runner.machine)
        if not (same and _excess(result, self.target) >= self.margin):
            return False
        self.best = result
        left, whole = reducer.elements(case), reducer.elements(self.target.case)
        self.show_progress(f"down to {left:,} of {whole:,} elements" if left < whole else "")
        return True

    def reduce(self) -> None:
        """Drop the earlier cases that the failure does not need, then shrink the case and those that stay."""
        self.drop_earlier_cases()
        self.reduce_case(self.best.case, lambda case: self.consider(case, self.best.depends_on))
        if len(self.best.depends_on) <= MOST_EARLIER:
            for index in range(len(self.best.depends_on)):
                self._reduce_earlier_case(index)

    def drop_earlier_cases(self) -> None:
        reducer.reduce_list(self.best.depends_on, lambda fewer: self.consider(self.best.case, fewer))

    def _reduce_earlier_case(self, index: int) -> None:
        case, after = self.best.case, self.best.depends_on
        self.reduce_case(
            after[index], lambda smaller: self.consider(case, (*after[:index], smaller, *after[index + 1 :]))
        )

    def passing(self) -> tuple[Result, ...]:
        """Return the nearest probe that passed, and then the nearest for each other single setting."""
        case = self.best.case
        passed = (result for result in self.probed.values() if result.verdict == "pass")
        by_difference: dict[tuple[str, ...], Result] = {}
        for result in sorted(passed, key=lambda result: reducer.distance(case, result.case)):
            names = tuple(reducer.differences(case, result.case))
            if len(names) <= 1 or not by_difference:
                by_difference.setdefault(names, result)
        return tuple(by_difference.values())

    def find_passing(self) -> None:
        """Probe the best case's neighbours, so that `passing` has one that is near."""
        self._probe_neighbours()
        if self.runner.is_provisional and not is_fatal(self.target) and not self.passing():
            # A worker in which nothing passes may be one that the first failure has broken for good.
            near = {*reducer.halves(self.best.case), *reducer.siblings(self.best.case)}
            self.probed = {key: result for key, result in self.probed.items() if key[0] not in near}
            with self.runner.fresh_probes():
                self._probe_neighbours()

    def _probe_neighbours(self) -> None:
        case, after = self.best.case, self.best.depends_on
        if after:
            self.probe(case, ())
        for smaller in reducer.halves(case):
            if self.probe(smaller, after).verdict == "pass":
                break
        for sibling in reducer.siblings(case):
            if any(len(reducer.differences(case, result.case)) <= 1 for result in self.passing()):
                return
            self.probe(sibling, after)


def _shrink(runner: SearchRunner, original: Result, options: CaseOptions, seconds: float) -> Shrunk:
    """Confirm the failure, reduce it, look for a passing neighbour, and confirm what came out."""
    machine, stop, notes = runner.machine, options.stop, []
    try:
        with doing("Confirming the failure"):
            first, rate = confirm_failure(runner, original, options)
    except Stopped:
        return Shrunk(
            machine, original, original, notes=("It was stopped before the failure had been confirmed.",)
        )
    if not rate.failures:
        return Shrunk(machine, original, first, rate)

    limit = min(options.timeout, seconds / HANG_PROBES) if first.verdict == "timeout" else options.timeout
    shrinker = _Shrinker(runner, first, replace(options, timeout=limit))
    reducing_ends, probing_ends = Deadline(stop, seconds * REDUCING_SHARE), Deadline(stop, seconds)

    shrinker.stop_with(reducing_ends)
    try:
        with doing("Trying smaller cases") as task:
            shrinker.show_progress = partial(setattr, task, "detail")
            shrinker.reduce()
    except Stopped:
        why = "It was stopped" if stop.requested else f"The {seconds:g} s ran out"
        notes.append(f"{why}, so a smaller case may exist.")

    shrinker.stop_with(probing_ends)
    searched = False
    with suppress(Stopped), doing("Looking for a case nearby that passes"):
        shrinker.find_passing()
        searched = True

    shrinker.stop_with(stop)
    try:
        with doing("Confirming the smallest case"):
            best = shrinker.best
            again, new_rate = runner.confirm_again(Experiment(best.case, shrinker.options, best.depends_on))
            if new_rate.failures:
                shrinker.best, rate = again, new_rate
            else:
                notes.append(f"{best.case.label()} failed once and not again, so it was not kept.")
                shrinker.best = first
            runner.confirm_passes(Experiment(result.case, shrinker.options) for result in shrinker.passing())
    except Stopped:
        if runner.is_provisional and shrinker.best is not first:
            notes.append("It was stopped before the smaller case had been run in a fresh process.")

    if rate.intermittent:
        notes.append(f"The failure is intermittent: {rate} failed.")
    if shrinker.best.case.get("data"):
        notes.append("It needs the saved tensors, so it keeps their shape.")
    steps = tuple(shrinker.probed.values())
    return Shrunk(machine, original, shrinker.best, rate, shrinker.passing(), steps, tuple(notes), searched)


def shrink(
    pool: Pool,
    machine: Machine,
    result: Result,
    *,
    seconds: float = SHRINK_S,
    timeout: float = TIMEOUT_S,
    stop: Stop | None = None,
) -> Shrunk:
    """Return the smallest case that fails as `result` does, with the nearest cases that pass.

    `seconds` bounds the search, not the confirmations around it. A stop returns the best so far.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds > 0:
        raise LabError(f"seconds must be a positive number, not {seconds!r}")
    if not result.is_finding:
        raise LabError(f"only a finding can be shrunk, and this case's verdict is {result.verdict}")
    if refusal := override_refusal(result.case.env, machine):
        raise LabError(refusal)
    options = untimed_options(result, timeout, stop)
    runner = runner_for(pool, machine, result, Purpose.SHRINK)
    shrunk = runner.conduct(lambda: _shrink(runner, result, options, seconds))
    return replace(shrunk, notes=(*shrunk.notes, *pool.hooks.refusals))


def with_fewest_earlier_cases(runner: SearchRunner, failure: Result, options: CaseOptions) -> Result:
    """Return a failure that `runner` has confirmed, after only the earlier cases that it needs."""
    shrinker = _Shrinker(runner, failure, replace(options, stop=Deadline(options.stop, SHRINK_S)))
    with suppress(Stopped):
        shrinker.drop_earlier_cases()
    return shrinker.best
