"""The fastest setting with which a program's results stay right."""

from __future__ import annotations

import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.change import Change, together
from rocmlab.investigation.search import summary
from rocmlab.investigation.search.of_program import Set, mend
from rocmlab.investigation.search.outputs import TOLERANCE, Expected
from rocmlab.investigation.search.program_candidates import ProgramCandidate, candidates, compatible
from rocmlab.investigation.search.proof import GAIN, NOT_TESTED, ROUNDS, prove_faster
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.trials import AS_IT_IS, TrialLog
from rocmlab.model.ending import Ending
from rocmlab.model.result import Result

BASELINE_RUNS = 3
FINALISTS = 3
PATIENCE = 1.5  # a run is ended once it has taken this many times as long as the unchanged program


def seconds_of(run: Result) -> float:
    """Return a run's time, or infinity if it failed."""
    return (Ending.of(run).seconds or 0) if run.verdict == "pass" else math.inf


class _SpeedSearch:
    def __init__(self, log: TrialLog, folder: Path) -> None:
        self.log, self.folder = log, folder
        self.expected = Expected([Ending.of(run).stdout for run in log.runs()])
        self.limit = math.ceil(PATIENCE * max(map(seconds_of, log.runs())))
        self.tuned: dict[str, Path] = {}
        self.best: Set = ()

    def time(self, doing: str, change: Change) -> float:
        """Run the program with a change, and return its time. That is infinite if its results differ."""
        log, changed = self.log, bool(change.words)
        if change.learns and change.key not in self.tuned:
            self.tuned[change.key] = Path(tempfile.mkdtemp(dir=self.folder))
            log.attempt(f"Letting it tune ({change.price.rstrip('.')})", change, tuned=self.tuned[change.key])
        result = log.attempt(doing, change, self.limit if changed else math.inf, self.tuned.get(change.key))
        compared = changed and result.verdict == "pass" and not log.trials.program.check
        if compared and (complaint := self.expected.complaint(Ending.of(result).stdout)):
            result = replace(result, verdict="wrong", impact="serious", message=complaint, latency=None)
        elif changed and result.verdict == "timeout":
            message = f"it was slower, and was ended after {self.limit} s"
            result = replace(result, verdict="unsupported", message=message, notes=())
        return seconds_of(log.add(change, result))

    def finalists(self) -> list[Set]:
        log, usual = self.log, statistics.median(map(seconds_of, self.log.runs()))

        def has_time() -> bool:
            return log.seconds - log.used_s > 2 * (ROUNDS + 1) * usual

        times: dict[ProgramCandidate, float] = {}
        for change in candidates(log.runs()[0], log.trials.machine, log.operators(), "speed"):
            if times and not has_time():
                log.notes.append("There was no time to try every change.")
                break
            if change.applies and (seconds := self.time("Timing", change)) < GAIN * usual:
                times[change] = seconds
                self.best = [min(times, key=times.__getitem__)]
        winners, fastest = sorted(times, key=times.__getitem__), min(times.values(), default=0)
        for change in winners[1:]:
            more = compatible([*self.best, change])
            if (
                change in more
                and has_time()
                and (seconds := self.time("Timing", together(more))) < GAIN * fastest
            ):
                self.best, fastest = more, seconds
        return [*([self.best] if self.best[1:] else []), *([change] for change in winners)][:FINALISTS]

    def checked(self) -> str:
        """Return what shows that the results stay right, or nothing."""
        program = self.log.trials.program
        if program.check:
            return "Your check passed each time."
        if self.expected.numbers:
            return f"It printed the same, with {self.expected.numbers:,} number(s) within {TOLERANCE:.0%}."
        return (
            "No line matched your failure pattern; nothing else was checked." if program.fail_pattern else ""
        )

    def fastest(self, found: SearchResult) -> SearchResult:
        log = self.log
        for finalist in self.finalists():
            self.best, change = finalist, together(finalist)
            proof = prove_faster(self.time, change)
            if proof.verdict == NOT_TESTED:
                log.notes.append("It also failed without any change, so its times prove nothing.")
            if not proof.holds:
                log.notes.append(f"It looked faster once, and not in the proof: {change.words}.")
                continue
            proof = replace(proof, finished=bool(self.checked()))
            tried = (summary.workaround(log, change, proof, f"{proof.evidence} {self.checked()}".strip()),)
            if proof.proven:
                return replace(found, workarounds=tried)
            log.notes.append(
                "Nothing shows that its results stay right: it prints no number that is the same in each "
                f"run. Seed it and print a result, or set {log.trials.program.option('check')}."
            )
            return replace(found, unproven=tried)
        return found


def speed_up(log: TrialLog) -> SearchResult:
    """Search the switches for speed. A program that fails is mended instead. A stop returns what is known."""
    found, search = summary.nothing_yet(log, for_speed=True), None
    try:
        for _ in range(BASELINE_RUNS):
            if log.run(AS_IT_IS).verdict != "pass":
                log.notes.append("It fails, so the search was for what mends it, and not for speed.")
                return mend(log)
        with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
            search = _SpeedSearch(log, Path(folder))
            return summary.with_all_runs(log, search.fastest(found))
    except (Stopped, KeyboardInterrupt):
        found = replace(found, stopped=True)
        if search and search.best and not log.rate(best := together(search.best)).failures:
            lead = summary.workaround(log, best, evidence="It looked faster, in too few runs to be sure.")
            found = replace(found, unproven=(lead,))
        return summary.with_all_runs(log, found)
