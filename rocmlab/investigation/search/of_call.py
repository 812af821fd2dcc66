"""Trying changes on one call, in workers, and keeping those that pass the judge."""

from __future__ import annotations

import re
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

from rocmlab.engine.activity import doing
from rocmlab.engine.plan import vary
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation import override
from rocmlab.investigation.analysis.noise import THREADED_RATIO, Timing, best_case_us, compare_timing
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.repro.repeating import Repeater
from rocmlab.investigation.repro.reproduce import FEW_RUNS, MOST_REPEATS, attempt, same_failure, time_limit
from rocmlab.investigation.search.call_candidates import candidates, caution, read_at_import, setting
from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.knowledge.variables import needs_fresh_interpreter
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.ops.core.remedies import Remedy

BUSY = "Other programs were using the CPU, so the times are rough, and each ratio is of the best calls."
MOST_OTHERS = 6  # further findings of the run that each workaround is tried on
SPEED_TRIES = 3  # timings of a change that looks faster, before the noise is blamed
GONE_MISS = 0.001  # the accepted chance that an intermittent failure is taken to have gone by itself
FEW_CANDIDATES = 3  # hardly any case has fewer, so without fork their workers are started ahead
STARTS = 1 + FEW_CANDIDATES
VOID = "it passed, but afterwards so did the unchanged call"
BEFORE_IMPORT = "# Put this BEFORE `import torch`: it has no effect afterwards.\n"


def _timing(before: Result | None, after: Result, machine: Machine) -> Timing | None:
    """Of whole calls: a workaround's own launches are part of its cost, so kernel time alone will not do."""
    timing = compare_timing(before, after, machine.kind != "cpu") if before else None
    if timing and timing.basis == "kernel time" and before and before.latency and after.latency:
        return Timing(before.latency.median_us, after.latency.median_us, "latency", "same")
    return timing


class _Intermittent(Exception):
    """A failure that one process showed every time is missing in another."""


class _Searcher:
    """Each change gets a fresh worker, which without fork also times it and tries it on the other findings.

    What a library has read or chosen on its first call outlasts a change, so no other change follows there.
    """

    def __init__(self, repeater: Repeater, result: Result, options: Options, one_by_one: bool) -> None:
        self.repeater, self.machine, self.result, self.options = repeater, repeater.machine, result, options
        self.one_by_one = one_by_one
        self.confirmed = 0  # how many of the workarounds the failure has been seen to outlast
        self.assumed = False  # the failure counts as steady on the word of one process
        self.ahead = STARTS  # how many fresh workers the rest of the search takes
        self.case = result.case
        self.found = SearchResult(self.machine, result.case, result.verdict == "pass", result)

    def note(self, text: str) -> None:
        self.found = replace(self.found, notes=(*self.found.notes, text))

    def run(
        self, timing: bool, candidate: Remedy | None = None, early: bool = False, used: bool = False
    ) -> Result:
        return self.run_as(self.result, timing, candidate, early, used)

    def timed(self, candidate: Remedy | None = None, early: bool = False) -> Result:
        """Of a call that has been judged already. Without fork, in the same worker."""
        if self.machine.kind != "cpu" and self.machine.profiles:
            self.repeater.expect(self.ahead)  # the profiler takes one more
        return self.run(True, candidate, early, self.repeater.reusing)

    def run_as(
        self,
        result: Result,
        timing: bool,
        candidate: Remedy | None,
        early: bool,
        used: bool,
        undo: bool = False,
    ) -> Result:
        case = result.case
        if candidate:
            env = {**case.env, **candidate.env} if early else None
            case = vary(case, env, **dict.fromkeys(candidate.without))
        # The many calls of a timing must not be mistaken for the hang.
        limit = self.options.timeout if timing else time_limit(result, self.options.timeout)
        prelude = candidate.snippet if candidate else ""
        options = Options(timing, limit, prelude, stop=self.options.stop, undo=undo)
        ran = attempt(self.repeater.pool, self.machine, case, options, result.depends_on, used)
        complaint = operator(case.op).complaint
        if ran.verdict == "pass" and complaint and (said := re.search(f".*(?:{complaint}).*", ran.log)):
            return replace(ran, verdict="error", message=f"it passed only by luck: {said[0].strip()}")
        return ran

    def confirm(self) -> Result:
        if self.result.verdict == "pass":
            baseline = self.run(timing=True)
            self.found = replace(self.found, baseline=baseline, for_speed=baseline.verdict == "pass")
            if baseline.verdict != "pass":
                self.note(f"The case passed in the run, and here it does not: {baseline.message}")
            return baseline
        baseline, rate = self.repeater.sample(
            lambda used: self.run(False, used=used), lambda one: one.verdict != "pass", later=FEW_CANDIDATES
        )
        self.found, self.assumed = replace(self.found, baseline=baseline, rate=rate), self.repeater.reusing
        if rate.intermittent:
            self.note(f"It failed in {rate}, so each change had to pass {rate.repeats} times in a row.")
        if rate.failures and not same_failure(self.result, baseline, self.machine):
            self.note(f"It fails differently here than in the run: {baseline.message}")
        if baseline.verdict == "wrong":
            timed = self.timed()
            baseline = replace(baseline, latency=timed.latency, kernels=timed.kernels, details=timed.details)
            self.found = replace(self.found, baseline=baseline)
        return baseline

    def trial(self, candidate: Remedy, early: bool = False) -> Workaround:
        if early:
            change = f"{candidate.change} before torch is imported"
            candidate = replace(candidate, change=change, snippet=BEFORE_IMPORT + candidate.snippet)
        # Untimed first: timing a change that fails would only prolong the search.
        for left in range(self.found.rate.repeats if self.found.rate else 1, 0, -1):
            self.repeater.expect(self.ahead + left - 1)
            result = self.run(False, candidate, early)
            if result.verdict != "pass":
                break
        else:
            result = self.timed(candidate, early)
        timing = _timing(self.found.baseline, result, self.machine)
        if timing and timing.basis == "best call" and BUSY not in self.found.notes:
            self.note(BUSY)
        cost = timing.ratio if timing else None
        applied = replace(Change.of_remedy(candidate), cost=cost)
        return Workaround(candidate.change, candidate.snippet, result, cost, early, applied=applied)

    def is_faster(self, tried: Workaround, candidate: Remedy) -> bool:
        """Twice, the second time against a new baseline, so that a passing load cannot crown a change."""
        baseline, result, wins = self.found.baseline, tried.result, 0
        for _ in range(SPEED_TRIES + 1):
            timing = _timing(baseline, result, self.machine)
            if timing is None or timing.ratio >= 1 or result.verdict != "pass":
                return False
            wins += timing.change == "faster"
            if wins == 2 or (timing.change == "same" and timing.ratio > 1 / THREADED_RATIO):
                break
            baseline = self.timed()
            if timing.change != "faster":
                result = min(result, self.timed(candidate, tried.before_import), key=best_case_us)
        return wins == 2

    def mends(self, other: Result, candidate: Remedy, early: bool) -> bool:
        def mended(after: Result) -> bool:
            return after.verdict == "pass" or (other.is_serious and after.is_finding and not after.is_serious)

        return mended(self.repeater.as_expected(partial(self.run_as, other, False, candidate, early), mended))

    def returns(self, candidate: Remedy) -> bool:
        """Whether the failure is back once the change is undone, in the process in which that passed."""
        again = self.run_as(self.result, False, candidate, early=False, used=True, undo=True)
        return same_failure(self.found.baseline or self.result, again, self.machine)

    def still_fails(self) -> bool:
        """Trials also fill the caches of compiled kernels, after which any change would seem to work."""
        found, rate = self.found, self.found.rate
        if not found.reproduced or len(found.workarounds) <= self.confirmed:
            return True
        runs = rate.runs_to_show(GONE_MISS) if rate and rate.intermittent else FEW_RUNS
        failures = []
        with doing("Checking that it still fails without a change"):
            for left in range(min(runs, 2 * MOST_REPEATS), 0, -1):
                self.repeater.expect(left if self.assumed else 1)
                failures.append(self.run(not rate).verdict != "pass")
                if any(failures) and not self.assumed:
                    break
        if self.assumed and any(failures) and not all(failures):
            raise _Intermittent
        self.assumed = False
        if any(failures):
            self.confirmed = len(found.workarounds)
            return True
        void = (
            replace(one, result=Result(one.result.case, "unsupported", message=VOID, unjudged="method"))
            for one in found.workarounds
        )
        self.found = replace(found, workarounds=(), failed=(*found.failed, *void), faded=True)
        return False

    def consider(self, candidate: Remedy, early: bool = False) -> Iterator[Workaround]:
        """Try one change, and yield it if it works."""
        if warning := caution(candidate.snippet, self.machine):
            print(warning, file=sys.stderr, flush=True)
            self.note(warning)
        early = early or read_at_import(candidate.env)
        tried = self.trial(candidate, early)
        if tried.verdict != "pass" and not early and any(map(needs_fresh_interpreter, candidate.env)):
            tried = self.trial(candidate, early=True)  # this build may read it during the import
        if tried.verdict != "pass" or (self.found.for_speed and not self.is_faster(tried, candidate)):
            self.found = replace(self.found, failed=(*self.found.failed, tried))
            return
        left = (one.case for one in self.found.others if not self.mends(one, candidate, tried.before_import))
        ranked = sorted((*self.found.workarounds, replace(tried, leaves=tuple(left))), key=self.rank)
        self.found = replace(self.found, workarounds=tuple(ranked))
        in_turn = self.assumed and self.confirmed == len(ranked) - 1
        if in_turn and not tried.before_import and self.returns(candidate):
            self.confirmed += 1
        for name in candidate.without:
            advice = f"Stop preferring {self.case[name]} too: the changes were tried without that."
            if advice not in self.found.notes:
                self.note(advice)
        if not self.one_by_one or self.still_fails():
            yield tried

    def rank(self, workaround: Workaround) -> tuple[float, bool]:
        first = (workaround.cost or 0) if self.found.for_speed else len(workaround.leaves)
        return first, workaround.before_import

    def fails(self, other: Result) -> bool:
        run = partial(self.run_as, other, False, None, False)
        return self.repeater.as_expected(run, lambda result: result.is_finding).is_finding

    def confirm_others(self, others: Sequence[Result]) -> None:
        safe = [one for one in others if not override.dangerous(one.case.env, self.machine)]
        if left_out := len(others) - len(safe[:MOST_OTHERS]):
            self.note(
                f"The changes were not tried on {left_out:,} more finding(s) of {self.case.op} in the run."
            )
        failing = (one for one in safe[:MOST_OTHERS] if self.fails(one))
        self.found = replace(self.found, others=tuple(failing))

    def search(self, others: Sequence[Result]) -> Iterator[Workaround]:
        env = self.case.env
        if names := override.dangerous(env, self.machine):
            self.note(f"The failure was not run again: {override.refusal(env, self.machine)}.")
            self.repeater.env, self.ahead = {**env, **dict.fromkeys(names)}, 1
            yield from self.consider(setting(dict.fromkeys(names)), early=True)
            return
        with doing("Running it without a change"):
            baseline = self.confirm()
            if not self.found.reproduced and not self.found.for_speed:
                return
            self.confirm_others(others)
        found = [
            one for failure in (baseline, *self.found.others) for one in candidates(failure, self.machine)
        ]
        unique = {candidate.change: candidate for candidate in reversed(found)}
        ordered = (unique[change] for change in dict.fromkeys(candidate.change for candidate in found))
        queue = sorted(ordered, key=lambda candidate: candidate.last_resort)
        for done, candidate in enumerate(queue):
            due = (one for one in queue[done:] if one.last_resort == candidate.last_resort)
            last = self.found.reproduced and not self.assumed  # for `still_fails`
            self.ahead = last + sum(not read_at_import(one.env) for one in due)
            solved = any(not (one.before_import or one.leaves) for one in self.found.workarounds)
            solved = solved and not self.one_by_one  # the caller has the last word
            if self.found.faded or (candidate.last_resort and (solved or self.found.for_speed)):
                continue
            with doing("Trying a workaround", candidate.change, done, len(unique)):
                works = list(self.consider(candidate))
            yield from works
        self.still_fails()


def akin(run: RunRecord, result: Result) -> list[Result]:
    """The run's other findings that one snippet could mend too. Minor ones do not rank a serious one's."""
    if not result.is_finding:
        return []

    def kind(one: Result) -> tuple[object, ...]:
        return one.case.op, one.case.get("function"), one.case.env, one.machine

    others = (one for one in run.findings if one.case != result.case and kind(one) == kind(result))
    return [one for one in others if one.is_serious or not result.is_serious]


class CallSearch:
    """Confirm a call's failure here, then judge and time each candidate's snippet in a fresh worker.

    For a result that passed, look for the fastest setting that is still correct. A change that also mends the
    `others`, which are validated findings of the same operator, leads. None counts unless the unchanged call
    still fails afterwards. `found` has what is known so far.
    """

    def __init__(
        self, pool: Pool, machine: Machine, result: Result, options: Options, others: Sequence[Result] = ()
    ) -> None:
        self._repeater, self._result = Repeater(pool, machine, result), result
        self._options, self._others = options, others
        self._searcher = _Searcher(self._repeater, result, options, False)

    @property
    def found(self) -> SearchResult:
        return self._searcher.found

    def workarounds(self, one_by_one: bool = True) -> Generator[Workaround]:
        """Yield each change that works.

        `one_by_one`, each is confirmed at once, and the caller may stop there.
        """
        with self._repeater:
            while True:
                self._searcher = _Searcher(self._repeater, self._result, self._options, one_by_one)
                try:
                    yield from self._searcher.search(self._others)
                    return
                except _Intermittent:
                    self._repeater.reusing = False


def search(
    pool: Pool,
    machine: Machine,
    result: Result,
    *,
    others: Sequence[Result] = (),
    timeout: float = TIMEOUT_S,
    stop: Stop | None = None,
    first_only: bool = False,
) -> SearchResult:
    """Return every change that a `CallSearch` finds, or only the first.

    A stop returns what has been found.
    """
    searching = CallSearch(pool, machine, result, Options(timeout=timeout, stop=stop or Stop()), others)
    try:
        with closing(searching.workarounds(one_by_one=first_only)) as workarounds:
            list(islice(workarounds, 1 if first_only else None))
    except Stopped:
        return replace(searching.found, stopped=True)
    return searching.found
