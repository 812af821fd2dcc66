"""The fastest setting with which a program's results stay right."""

from __future__ import annotations

import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.changes import Change, changes_for, compatible
from rocmlab.investigation.program.mend import AS_IT_IS, Set, mend
from rocmlab.investigation.program.outputs import TOLERANCE, Expected
from rocmlab.investigation.program.search import Ledger, Mending, in_words
from rocmlab.model.ending import Ending
from rocmlab.model.result import Result

BASELINE_RUNS = 3
GAIN = 0.9  # a change must take at most this share of the time
ROUNDS = 4  # of both, by turns. Luck makes every changed run beat every unchanged one 1 time in 70
FINALISTS = 3
PATIENCE = 1.5  # a run is ended once it has taken this many times as long as the unchanged program


def _seconds(runs: Sequence[Result]) -> list[float]:
    return [Ending.of(run).seconds or 0 if run.verdict == "pass" else math.inf for run in runs]


class _Racer:
    def __init__(self, ledger: Ledger, folder: Path) -> None:
        self.ledger, self.folder = ledger, folder
        self.expected = Expected([Ending.of(run).stdout for run in ledger.runs()])
        self.limit = math.ceil(PATIENCE * max(_seconds(ledger.runs())))
        self.tuned: dict[frozenset[Change], Path] = {}
        self.best: Set = ()

    def time(self, doing: str, changes: Set) -> float:
        """Infinite if it failed."""
        ledger, key = self.ledger, frozenset(changes)
        if any(change.learns for change in changes) and key not in self.tuned:
            self.tuned[key] = Path(tempfile.mkdtemp(dir=self.folder))
            warning = " ".join(change.price for change in changes if change.learns)
            ledger.attempt(f"Letting it tune ({warning.rstrip('.')})", changes, keep=self.tuned[key])
        result = ledger.attempt(doing, changes, self.limit if changes else None, keep=self.tuned.get(key))
        compared = changes and result.verdict == "pass" and not ledger.trials.program.check
        if compared and (complaint := self.expected.complaint(Ending.of(result).stdout)):
            result = replace(result, verdict="wrong", impact="serious", message=complaint, latency=None)
        elif changes and result.verdict == "timeout":
            message = f"it was slower, and was ended after {self.limit} s"
            result = replace(result, verdict="unsupported", message=message, notes=())
        return _seconds([ledger.add(changes, result)])[0]

    def finalists(self) -> list[Set]:
        ledger = self.ledger
        changes = changes_for(ledger.runs()[0], ledger.machine, ledger.survey(), "speed")
        usual = statistics.median(_seconds(ledger.runs()))
        times: dict[Change, float] = {}
        for change in changes:
            left = ledger.seconds - ledger.used_s
            if times and left < 2 * (ROUNDS + 1) * usual:
                ledger.notes.append("There was no time to try every change.")
                break
            if change.applies and (seconds := self.time("Timing", [change])) < GAIN * usual:
                times[change] = seconds
                self.best = [min(times, key=times.__getitem__)]
        winners, fastest = sorted(times, key=times.__getitem__), min(times.values(), default=0)
        for change in winners[1:]:
            more = compatible([*self.best, change])
            time_left = ledger.seconds - ledger.used_s > 2 * (ROUNDS + 1) * usual
            if change in more and time_left and (seconds := self.time("Timing", more)) < GAIN * fastest:
                self.best, fastest = more, seconds
        return [*([self.best] if self.best[1:] else []), *([change] for change in winners)][:FINALISTS]

    def race(self, changes: Set) -> tuple[float, float] | None:
        """Both medians, if it wins. The runs that chose it may have been lucky, so these are new."""
        new, old = [], []
        for _ in range(ROUNDS):
            new.append(self.time("Proving", changes))
            old.append(self.time(f"{AS_IT_IS} again", ()))
            if math.inf in old:
                self.ledger.notes.append("It also failed without any change, so its times prove nothing.")
            if max(new) >= min(old) or math.inf in old:
                return None
        medians = statistics.median(new), statistics.median(old)
        return medians if medians[0] <= GAIN * medians[1] else None

    def checked(self) -> str:
        program = self.ledger.trials.program
        if program.check:
            return "Your check passed each time."
        if self.expected.numbers:
            return f"It printed the same, with {self.expected.numbers:,} number(s) within {TOLERANCE:.0%}."
        return (
            "No line matched your failure pattern; nothing else was checked." if program.fail_pattern else ""
        )


def _fastest(racer: _Racer, found: Mending) -> Mending:
    ledger = racer.ledger
    for changes in racer.finalists():
        racer.best = changes
        if medians := racer.race(racer.best):
            new, old = medians
            said = f"It took {new:.3g} s with this and {old:.3g} s without, and won all {ROUNDS} rounds."
            tried = (ledger.outcome(racer.best, f"{said} {racer.checked()}".strip(), new / old),)
            if racer.checked():
                return replace(found, workarounds=tried)
            ledger.notes.append(
                "Nothing shows that its results stay right: it prints no number that is the same in each "
                f"run. Seed it and print a result, or set {ledger.trials.program.option('check')}."
            )
            return replace(found, unproven=tried)
        ledger.notes.append(f"It looked faster once, and not in the proof: {in_words(racer.best)}.")
    return found


def speed_up(ledger: Ledger) -> Mending:
    """A program that fails after all is mended instead. A stop returns what is known so far."""
    found, racer = Mending(ledger.machine, ledger.case, for_speed=True), None
    try:
        for _ in range(BASELINE_RUNS):
            if ledger.run(AS_IT_IS).verdict != "pass":
                ledger.notes.append("It fails, so the search was for what mends it, and not for speed.")
                return mend(ledger)
        with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
            racer = _Racer(ledger, Path(folder))
            return ledger.close(_fastest(racer, found))
    except (Stopped, KeyboardInterrupt):
        best = racer.best if racer and not ledger.rate(racer.best).failures else ()
        leads = (ledger.outcome(best, "It looked faster, in too few runs to be sure."),) if best else ()
        return ledger.close(replace(found, stopped=True, unproven=leads))
