"""Trying changes for real, and keeping those that pass the judge."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rocmlab.engine.plan import vary
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.variables import needs_fresh_interpreter
from rocmlab.investigation import override
from rocmlab.investigation.candidates import Candidate, candidates, read_at_import, setting
from rocmlab.investigation.noise import Timing, compare_timing
from rocmlab.investigation.reproduce import Rate, attempt, same_failure, sample, time_limit
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

BUSY = "Other programs were using the CPU, so the times are rough, and each ratio is of the best calls."
BEFORE_IMPORT = "# Put this BEFORE `import torch`: it has no effect afterwards.\n"


@dataclass(frozen=True)
class Workaround:
    """A change that was tried. `result` is what the judge said with `snippet` in force."""

    change: str
    snippet: str
    result: Result
    cost: float | None = None  # its time over the unchanged call's, if that could be timed
    before_import: bool = False  # it sets a variable that is read too early for a pasted snippet

    @property
    def verdict(self) -> str:
        return self.result.verdict

    @property
    def median_us(self) -> float | None:
        return self.result.latency.median_us if self.result.latency else None

    def to_dict(self) -> dict[str, Any]:
        names = ("change", "snippet", "verdict", "median_us", "cost")
        return {**{name: getattr(self, name) for name in names}, "message": self.result.message}


@dataclass(frozen=True, repr=False)
class Search:
    machine: Machine
    result: Result  # the one that was asked about
    baseline: Result | None = None  # the same case, run here without a change
    rate: Rate | None = None  # how often that failed
    workarounds: tuple[Workaround, ...] = ()  # least invasive first; for a passing case, fastest first
    failed: tuple[Workaround, ...] = ()  # for a passing case, also those that were no faster
    notes: tuple[str, ...] = ()
    stopped: bool = False

    @property
    def for_speed(self) -> bool:
        return self.result.verdict == "pass" and not self.reproduced

    @property
    def reproduced(self) -> bool:
        return self.baseline is not None and self.baseline.verdict != "pass"

    @property
    def finding(self) -> bool:
        """Also when the failure could not be run again: it is not known to be gone."""
        return (self.baseline or self.result).is_finding

    def to_dict(self) -> dict[str, Any]:
        return {
            "workarounds": [w.to_dict() for w in self.workarounds if not w.before_import],
            "before_import": [w.to_dict() for w in self.workarounds if w.before_import],
            "failed": [w.to_dict() for w in self.failed],
            "case": self.result.case.to_json(),
            "reproduced": self.reproduced,
            "notes": list(self.notes),
        }


def _timing(before: Result | None, after: Result, machine: Machine) -> Timing | None:
    """Of whole calls: a workaround's own launches are part of its cost, so kernel time alone will not do."""
    timing = compare_timing(before, after, machine.kind != "cpu") if before else None
    if timing and timing.basis == "kernel time" and before and before.latency and after.latency:
        return Timing(before.latency.median_us, after.latency.median_us, "latency", "same")
    return timing


class _Searcher:
    def __init__(self, pool: Pool, machine: Machine, result: Result, options: Options) -> None:
        self.pool, self.machine, self.result, self.options = pool, machine, result, options
        self.case = result.case
        self.found = Search(machine, result)

    def note(self, text: str) -> None:
        self.found = replace(self.found, notes=(*self.found.notes, text))

    def run(self, timing: bool, candidate: Candidate | None = None, early: bool = False) -> Result:
        case = self.case
        if candidate and early:
            case = vary(case, {**case.env, **candidate.env})
        # The many calls of a timing must not be mistaken for the hang.
        limit = self.options.timeout if timing else time_limit(self.result, self.options.timeout)
        options = Options(timing, limit, candidate.snippet if candidate else "", stop=self.options.stop)
        return attempt(self.pool, self.machine, case, options, self.result.depends_on)

    def confirm(self) -> Result:
        if self.result.verdict == "pass":
            baseline = self.run(timing=True)
            self.found = replace(self.found, baseline=baseline)
            if baseline.verdict != "pass":
                self.note(f"The case passed in the run, and here it does not: {baseline.message}")
            return baseline
        baseline, rate = sample(lambda: self.run(timing=False), lambda result: result.verdict != "pass")
        self.found = replace(self.found, baseline=baseline, rate=rate)
        if rate.intermittent:
            self.note(f"It failed in {rate}, so each change had to pass {rate.repeats} times in a row.")
        if rate.failures and not same_failure(self.result, baseline, self.machine):
            self.note(f"It fails differently here than in the run: {baseline.message}")
        if baseline.verdict == "wrong":
            timed = self.run(timing=True)
            baseline = replace(baseline, latency=timed.latency, kernels=timed.kernels, details=timed.details)
            self.found = replace(self.found, baseline=baseline)
        return baseline

    def trial(self, candidate: Candidate, early: bool = False) -> Workaround:
        if early:
            change = f"{candidate.change} before torch is imported"
            candidate = replace(candidate, change=change, snippet=BEFORE_IMPORT + candidate.snippet)
        # Untimed first: timing a change that fails would only prolong the search.
        for _ in range(self.found.rate.repeats if self.found.rate else 1):
            result = self.run(False, candidate, early)
            if result.verdict != "pass":
                break
        else:
            result = self.run(True, candidate, early)
        timing = _timing(self.found.baseline, result, self.machine)
        if timing and timing.basis == "best call" and BUSY not in self.found.notes:
            self.note(BUSY)
        return Workaround(
            candidate.change, candidate.snippet, result, timing.ratio if timing else None, early
        )

    def beats(self, baseline: Result, tried: Workaround) -> bool:
        timing = _timing(baseline, tried.result, self.machine)
        return timing is not None and timing.change == "faster"

    def consider(self, candidate: Candidate, early: bool = False) -> None:
        early = early or read_at_import(candidate.env)
        tried = self.trial(candidate, early)
        if tried.verdict != "pass" and not early and any(map(needs_fresh_interpreter, candidate.env)):
            tried = self.trial(candidate, early=True)  # this build may read it during the import
        good = tried.verdict == "pass"
        if good and self.found.for_speed and self.found.baseline:
            # The baseline is timed again, so that a passing load on the machine cannot crown a change.
            good = self.beats(self.found.baseline, tried) and self.beats(self.run(True), tried)
        if good:
            ranked = sorted((*self.found.workarounds, tried), key=self.rank)
            self.found = replace(self.found, workarounds=tuple(ranked))
        else:
            self.found = replace(self.found, failed=(*self.found.failed, tried))

    def rank(self, workaround: Workaround) -> float:
        return (workaround.cost or 0) if self.found.for_speed else workaround.before_import

    def search(self) -> None:
        env = self.case.env
        if names := override.dangerous(env, self.machine):
            self.note(f"The failure was not run again: {override.refusal(env, self.machine)}.")
            self.consider(setting(dict.fromkeys(names)), early=True)
            return
        baseline = self.confirm()
        if not self.found.reproduced and not self.found.for_speed:
            return
        if baseline.verdict == "unsupported" and self.case.get("library", "default") != "default":
            # A build refuses the preference for a library that it lacks, before any solver runs.
            self.note(f"Stop preferring {self.case['library']} too: the changes were tried without that.")
            self.case = vary(self.case, library=None)
        for candidate in candidates(baseline, self.machine):
            solved = any(not workaround.before_import for workaround in self.found.workarounds)
            if not (candidate.last_resort and (solved or self.found.for_speed)):
                self.consider(candidate)


def search(
    pool: Pool, machine: Machine, result: Result, *, timeout: float = TIMEOUT_S, stop: Stop | None = None
) -> Search:
    """Confirm the failure here, then judge and time each candidate's snippet in a fresh worker.

    For a result that passed, look for the fastest setting that is still correct. A stop returns
    what has been found so far.
    """
    searcher = _Searcher(pool, machine, result, Options(timeout=timeout, stop=stop or Stop()))
    with suppress(Stopped):
        searcher.search()
        return searcher.found
    return replace(searcher.found, stopped=True)
