"""Trying changes on one call, in workers, and keeping those that pass the judge."""

from __future__ import annotations

import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

from rocmlab.engine.activity import doing
from rocmlab.engine.plan import vary
from rocmlab.engine.pool import CaseOptions, Pool
from rocmlab.engine.search_runner import Experiment, Purpose
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.analysis.noise import THREADED_RATIO, Timing, best_case_us, compare_timing
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.repro.reproduce import runner_for, same_failure, time_limit
from rocmlab.investigation.search.call_candidates import (
    candidates,
    caution,
    is_read_at_import,
    variables_remedy,
)
from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.knowledge.gpus import dangerous_overrides, override_refusal
from rocmlab.knowledge.variables import needs_fresh_interpreter
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.ops.core.remedies import Remedy

BUSY = "Other programs were using the CPU, so the times are rough, and each ratio is of the best calls."
MOST_OTHERS = 6  # further findings of the run that each workaround is tried on
SPEED_TRIES = 3  # timings of a change that looks faster, before the noise is blamed
VOID = "it passed, but afterwards so did the unchanged call"
BEFORE_IMPORT = "# Put this BEFORE `import torch`: it has no effect afterwards.\n"


class CallSearch:
    """A search that confirms a call's failure here, and then judges and times each candidate's snippet.

    For a result that passed, it looks for the fastest setting that is still correct. A change that also mends
    the `others`, which are validated findings of the same operator, leads. None counts unless the unchanged
    call still fails afterwards. `found` has what is known so far.

    A change is tried `early` if its variables are set before torch is imported.
    """

    def __init__(
        self,
        pool: Pool,
        machine: Machine,
        result: Result,
        options: CaseOptions,
        others: Sequence[Result] = (),
    ) -> None:
        self._machine, self._result, self._options, self._others = machine, result, options, others
        self._runner = runner_for(pool, machine, result, Purpose.WORKAROUND)
        self.found = self._nothing_found = SearchResult(
            machine, result.case, result.verdict == "pass", result
        )

    def workarounds(self, one_by_one: bool = True) -> Generator[Workaround]:
        """Yield each change that works.

        With `one_by_one`, each is confirmed before it is yielded, and the caller may stop there.
        """
        return self._runner.conduct_lazily(lambda: self._search(one_by_one))

    def _search(self, one_by_one: bool) -> Iterator[Workaround]:
        self.found = self._nothing_found
        if names := dangerous_overrides(self._result.case.env, self._machine):
            yield from self._try_without_override(names)
            return
        with doing("Running it without a change"):
            baseline = self._run_unchanged()
            if not self.found.reproduced and not self.found.for_speed:
                return
            self._confirm_others()
        queue = _in_order_of_trial([baseline, *self.found.others], self._machine)
        for done, candidate in enumerate(queue):
            if self.found.stopped_failing or (
                candidate.last_resort and not self._needs_last_resort(one_by_one)
            ):
                continue
            self._runner.foresee(_count_pasted_alike(queue[done:]))
            with doing("Trying a workaround", candidate.change, done, len(queue)):
                workaround = self._consider(candidate)
                if workaround and one_by_one and not self._still_fails():
                    workaround = None
            if workaround:
                yield workaround
        self._still_fails()

    def _try_without_override(self, names: Iterable[str]) -> Iterator[Workaround]:
        """Try only to unset the variables `names`, with which the case could hang the machine."""
        env, unset = self._result.case.env, dict.fromkeys(names)
        self._note(f"The failure was not run again: {override_refusal(env, self._machine)}.")
        self._runner.foresee(1, {**env, **unset})
        if workaround := self._consider(variables_remedy(unset), early=True):
            yield workaround

    def _run_unchanged(self) -> Result:
        """Run the case without a change, keep that as the baseline, and return it."""
        if self._result.verdict == "pass":
            baseline = self._runner.run(self._experiment(timed=True))
            self.found = replace(self.found, baseline=baseline, for_speed=baseline.verdict == "pass")
            if baseline.verdict != "pass":
                self._note(f"The case passed in the run, and here it does not: {baseline.message}")
            return baseline
        baseline, rate = self._runner.confirm(self._experiment(), lambda result: result.verdict != "pass")
        self.found = replace(self.found, baseline=baseline, rate=rate)
        if rate.intermittent:
            self._note(f"It failed in {rate}, so each change had to pass {rate.repeats} times in a row.")
        if rate.failures and not same_failure(self._result, baseline, self._machine):
            self._note(f"It fails differently here than in the run: {baseline.message}")
        if baseline.verdict == "wrong":
            timed = self._time()
            baseline = replace(baseline, latency=timed.latency, kernels=timed.kernels, details=timed.details)
            self.found = replace(self.found, baseline=baseline)
        return baseline

    def _confirm_others(self) -> None:
        """Keep the first few of the run's other findings, if they are safe to run and fail here too."""
        safe = [other for other in self._others if not dangerous_overrides(other.case.env, self._machine)]
        chosen, op = safe[:MOST_OTHERS], self._result.case.op
        if left_out := len(self._others) - len(chosen):
            self._note(f"The changes were not tried on {left_out:,} more finding(s) of {op} in the run.")
        self.found = replace(self.found, others=tuple(filter(self._fails_here, chosen)))

    def _fails_here(self, other: Result) -> bool:
        return self._runner.holds(self._experiment(of=other), lambda result: result.is_finding)

    def _needs_last_resort(self, one_by_one: bool) -> bool:
        """Return whether the most invasive changes are still worth trying."""
        if self.found.for_speed:
            return False
        if one_by_one:
            return True  # the caller would have stopped if it were content
        return all(workaround.before_import or workaround.leaves for workaround in self.found.workarounds)

    def _consider(self, candidate: Remedy, early: bool = False) -> Workaround | None:
        """Try one change, and file it in `found`. Return it if it works."""
        if warning := caution(candidate.snippet, self._machine):
            print(warning, file=sys.stderr, flush=True)
            self._note(warning)
        early = early or is_read_at_import(candidate.env)
        tried = self._try(candidate, early)
        if tried.verdict != "pass" and not early and any(map(needs_fresh_interpreter, candidate.env)):
            early = True  # this build may read the variable during the import
            tried = self._try(candidate, early)
        if tried.verdict != "pass" or (self.found.for_speed and not self._is_faster(tried, candidate)):
            self.found = replace(self.found, failed=(*self.found.failed, tried))
            return None
        leaves = tuple(other.case for other in self.found.others if not self._mends(candidate, early, other))
        ranked = sorted((*self.found.workarounds, replace(tried, leaves=leaves)), key=self._rank)
        self.found = replace(self.found, workarounds=tuple(ranked))
        self._runner.note_success(self._experiment(candidate), can_undo=not early)
        for name in candidate.without:
            self._note_once(
                f"Stop preferring {self._result.case[name]} too: the changes were tried without that."
            )
        return tried

    def _try(self, candidate: Remedy, early: bool) -> Workaround:
        """Judge the case with a change, time it if it passes, and return how that went."""
        if early:
            change = f"{candidate.change} before torch is imported"
            candidate = replace(candidate, change=change, snippet=BEFORE_IMPORT + candidate.snippet)
        # Untimed first: timing a change that fails would only prolong the search.
        result = self._runner.run(self._experiment(candidate, early))
        if result.verdict == "pass":
            result = self._time(candidate, early)
        timing = _compare_whole_calls(self.found.baseline, result, self._machine)
        if timing and timing.basis == "best call":
            self._note_once(BUSY)
        cost = timing.ratio if timing else None
        applied = replace(Change.of_remedy(candidate), cost=cost)
        return Workaround(candidate.change, candidate.snippet, result, cost, early, applied=applied)

    def _is_faster(self, tried: Workaround, candidate: Remedy) -> bool:
        """Return whether a change is faster twice.

        The second time is against a new baseline, so that a passing load cannot crown a change.
        """
        baseline, result, wins = self.found.baseline, tried.result, 0
        for _ in range(SPEED_TRIES + 1):
            timing = _compare_whole_calls(baseline, result, self._machine)
            if timing is None or timing.ratio >= 1 or result.verdict != "pass":
                return False
            if timing.change == "faster":
                wins += 1
            if wins == 2 or (timing.change == "same" and timing.ratio > 1 / THREADED_RATIO):
                break
            baseline = self._time()
            if timing.change != "faster":
                result = min(result, self._time(candidate, tried.before_import), key=best_case_us)
        return wins == 2

    def _mends(self, candidate: Remedy, early: bool, other: Result) -> bool:
        """Return whether a change mends another finding too. Making a serious one minor counts."""

        def is_mended(result: Result) -> bool:
            return result.verdict == "pass" or (other.is_serious and result.is_minor)

        return self._runner.holds(self._experiment(candidate, early, of=other), is_mended)

    def _still_fails(self) -> bool:
        """Return whether the unchanged call still fails. If it does not, withdraw every workaround."""
        found = self.found
        # A case that had passed in the run has no rate, and failed here while it was timed.
        if not found.reproduced or self._runner.still_fails(self._experiment(timed=not found.rate)):
            return True
        withdrawn = (
            replace(tried, result=Result(tried.result.case, "unsupported", message=VOID, unjudged="method"))
            for tried in found.workarounds
        )
        self.found = replace(found, workarounds=(), failed=(*found.failed, *withdrawn), stopped_failing=True)
        return False

    def _rank(self, workaround: Workaround) -> tuple[float, bool]:
        """Return a sort key: the fastest first, or the one that leaves the fewest findings."""
        if self.found.for_speed:
            return workaround.cost or 0, workaround.before_import
        return len(workaround.leaves), workaround.before_import

    def _time(self, candidate: Remedy | None = None, early: bool = False) -> Result:
        return self._runner.time(self._experiment(candidate, early, timed=True))

    def _experiment(
        self,
        candidate: Remedy | None = None,
        early: bool = False,
        *,
        timed: bool = False,
        of: Result | None = None,
    ) -> Experiment:
        """Return the search's own case, or that `of` another finding, with a change or without."""
        result = of or self._result
        case, prelude = result.case, ""
        if candidate:
            env = {**case.env, **candidate.env} if early else None
            case, prelude = vary(case, env, **dict.fromkeys(candidate.without)), candidate.snippet
        # The many calls of a timing must not be mistaken for the hang.
        limit = self._options.timeout if timed else time_limit(result, self._options.timeout)
        options = CaseOptions(timed, limit, prelude, stop=self._options.stop)
        return Experiment(case, options, result.depends_on, amend=partial(_refuse_lucky_pass, case.op))

    def _note(self, text: str) -> None:
        self.found = replace(self.found, notes=(*self.found.notes, text))

    def _note_once(self, text: str) -> None:
        if text not in self.found.notes:
            self._note(text)


def _refuse_lucky_pass(op: str, result: Result) -> Result:
    """Return a pass as an error if the library complained of the call in its log."""
    complaint = operator(op).errors.lucky_pass
    if result.verdict == "pass" and complaint and (line := re.search(f".*(?:{complaint}).*", result.log)):
        return replace(result, verdict="error", message=f"it passed only by luck: {line[0].strip()}")
    return result


def _compare_whole_calls(before: Result | None, after: Result, machine: Machine) -> Timing | None:
    """Compare two timings. A workaround's own launches are part of its cost, so kernel time will not do."""
    if before is None:
        return None
    timing = compare_timing(before, after, machine.kind != "cpu")
    if timing and timing.basis == "kernel time" and before.latency and after.latency:
        return Timing(before.latency.median_us, after.latency.median_us, "latency", "same")
    return timing


def _in_order_of_trial(failures: Sequence[Result], machine: Machine) -> list[Remedy]:
    """Return each candidate of any of the `failures` once, with the last resorts at the end."""
    by_words: dict[str, Remedy] = {}
    for failure in failures:
        for candidate in candidates(failure, machine):
            by_words.setdefault(candidate.change, candidate)
    return sorted(by_words.values(), key=lambda candidate: candidate.last_resort)


def _count_pasted_alike(queue: Sequence[Remedy]) -> int:
    """Return how many changes of the first one's rank are pasted after the import of torch."""
    alike = [candidate for candidate in queue if candidate.last_resort == queue[0].last_resort]
    return len([candidate for candidate in alike if not is_read_at_import(candidate.env)])


def related_findings(run: RunRecord, result: Result) -> list[Result]:
    """Return the run's other findings that one snippet could mend too.

    Minor ones are left out for a serious finding, so that they do not rank its workarounds.
    """
    if not result.is_finding:
        return []

    def kind(finding: Result) -> tuple[object, ...]:
        return finding.case.op, finding.case.get("function"), finding.case.env, finding.machine

    others = (other for other in run.findings if other.case != result.case and kind(other) == kind(result))
    return [other for other in others if other.is_serious or not result.is_serious]


def search_call(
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
    call_search = CallSearch(pool, machine, result, CaseOptions(timeout=timeout, stop=stop or Stop()), others)
    try:
        with closing(call_search.workarounds(one_by_one=first_only)) as workarounds:
            list(islice(workarounds, 1 if first_only else None))
    except Stopped:
        return replace(call_search.found, stopped=True)
    return call_search.found
