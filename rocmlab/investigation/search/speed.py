"""The search for the fastest setting with which a program still prints the same results."""

from __future__ import annotations

import math
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from rocmlab.engine.log import head_and_tail
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.change import Change, together
from rocmlab.investigation.search.of_program import ChangeSet, find_workaround
from rocmlab.investigation.search.program_candidates import ProgramCandidate, compatible, program_candidates
from rocmlab.investigation.search.proof import GAIN, NOT_TESTED, ROUNDS, prove_faster
from rocmlab.investigation.search.result import SearchResult, completed_result, empty_result, workaround_from
from rocmlab.investigation.search.trials import AS_IT_IS, TrialLog
from rocmlab.model.ending import Ending
from rocmlab.model.result import Result

BASELINE_RUNS = 3
FINALISTS = 3
PATIENCE = 1.5  # a run is ended once it has taken this many times as long as the unchanged program

TOLERANCE = 0.01  # of a number's size; another kernel rounds differently
LAST_LINES = 20  # that are compared, where the middle of the output was not kept
_NUMBER = r"(?<![\w.])[-+]?(?:\d{1,30}\.\d{0,30}|\.\d{1,30}|\d{1,30})(?:e[-+]?\d{1,3})?(?![\d.])"
# Times, rates and sizes are what a change is meant to change.
_MEASURED = re.compile(
    rf"(?i)\d+:\d\d(:\d\d)?(\.\d+)?|{_NUMBER} ?([mun\xb5]?s|sec\w*|min\w*|[kmg]i?b|fps|\w*/(s|it|sec)\w*)\b"
    rf"|(time|took|elapsed|duration|latency|speed|throughput|mem|second)[^\d,;|]{{0,20}}{_NUMBER}"
)

_Key = tuple[str, int]  # a line without its numbers, and how many like it came before


def _parsed_lines(output: str) -> dict[_Key, tuple[str, list[str]]]:
    """Return each line of an output with its numbers, but for times, rates and sizes."""
    head, tail = head_and_tail(output)
    lines, seen = {}, Counter[str]()
    for line in (*head.splitlines(), *tail.splitlines()[-LAST_LINES:]):
        rest = _MEASURED.sub("@", line)
        if form := "".join(re.sub(_NUMBER, "#", rest).split()):
            lines[form, seen[form]] = line.strip()[:200], re.findall(_NUMBER, rest)
            seen[form] += 1
    return lines


def _is_whole(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def _slack(number: str) -> float:
    """Return how far a printed number may move. A fraction's last digit may be rounded the other way."""
    slack = TOLERANCE * abs(float(number))
    if _is_whole(number):
        return slack
    last_digit = 10.0 ** min(0, int(Decimal(number).as_tuple().exponent))
    return max(slack, 1.001 * last_digit)


class ExpectedOutput:
    """The lines that every one of several runs printed, and the numbers in them on which those agree."""

    def __init__(self, outputs: Sequence[str]) -> None:
        first, *rest = map(_parsed_lines, outputs)
        self._lines = {key: line for key, (line, _) in first.items() if all(key in other for other in rest)}
        self._numbers: dict[_Key, dict[int, str]] = {key: {} for key in self._lines}
        unsteady = len(first) - len(self._lines)
        for key, kept in self._numbers.items():
            for at, (number, *others) in enumerate(zip(*(lines[key][1] for lines in (first, *rest)))):
                if all(abs(float(other) - float(number)) <= _slack(number) / 2 for other in others):
                    kept[at] = number
                else:
                    unsteady += 1
        steady = [number for kept in self._numbers.values() for number in kept.values()]
        # Beside a loss that differs from run to run, whole numbers only count the steps.
        self.steady_numbers = 0 if unsteady and all(map(_is_whole, steady)) else len(steady)

    def first_difference(self, output: str) -> str:
        """Return in words how an output differs from the expected one, or nothing if it agrees."""
        lines = _parsed_lines(output)
        for key, expected in self._lines.items():
            if key not in lines:
                return f"it no longer prints {expected!r}"
            line, numbers = lines[key]
            if any(
                abs(float(numbers[at]) - float(old)) > _slack(old) for at, old in self._numbers[key].items()
            ):
                return f"it printed {line!r} in place of {expected!r}"
        return ""


def seconds_of(run: Result) -> float:
    """Return a run's time, or infinity if it failed."""
    return (Ending.of(run).seconds or 0) if run.verdict == "pass" else math.inf


class _SpeedSearch:
    """Times each change once, combines the winners, and races the best against the unchanged program."""

    def __init__(self, log: TrialLog, folder: Path) -> None:
        self.log, self.folder = log, folder
        self.expected = ExpectedOutput([Ending.of(run).stdout for run in log.runs()])
        self.limit = math.ceil(PATIENCE * max(map(seconds_of, log.runs())))
        self.tuned: dict[str, Path] = {}
        self.best: ChangeSet = ()

    def time_run(self, doing: str, change: Change) -> float:
        """Run the program with a change, and return its time. That is infinite if its results differ."""
        log, changed = self.log, bool(change.words)
        if change.learns and change.key not in self.tuned:
            self.tuned[change.key] = Path(tempfile.mkdtemp(dir=self.folder))
            log.attempt(f"Letting it tune ({change.price.rstrip('.')})", change, tuned=self.tuned[change.key])
        result = log.attempt(doing, change, self.limit if changed else math.inf, self.tuned.get(change.key))
        compared = changed and result.verdict == "pass" and not log.trials.program.check
        if compared and (difference := self.expected.first_difference(Ending.of(result).stdout)):
            result = replace(result, verdict="wrong", impact="serious", message=difference, latency=None)
        elif changed and result.verdict == "timeout":
            message = f"it was slower, and was ended after {self.limit} s"
            result = replace(result, verdict="unsupported", message=message, notes=())
        return seconds_of(log.add(change, result))

    def finalists(self) -> list[ChangeSet]:
        """Time each change, and return the sets that are worth a proof, the fastest first."""
        log, usual = self.log, statistics.median(map(seconds_of, self.log.runs()))

        def has_time() -> bool:
            return log.seconds - log.used_s > 2 * (ROUNDS + 1) * usual

        times: dict[ProgramCandidate, float] = {}
        machine, program = log.trials.machine, log.trials.program
        for change in program_candidates(log.runs()[0], machine, log.operators(), "speed", program):
            if times and not has_time():
                log.notes.append("There was no time to try every change.")
                break
            if change.applies and (seconds := self.time_run("Timing", change)) < GAIN * usual:
                times[change] = seconds
                self.best = [min(times, key=times.__getitem__)]
        winners, fastest_seconds = sorted(times, key=times.__getitem__), min(times.values(), default=0)
        for change in winners[1:]:
            more = compatible([*self.best, change])
            if change in more and has_time():
                seconds = self.time_run("Timing", together(more))
                if seconds < GAIN * fastest_seconds:
                    self.best, fastest_seconds = more, seconds
        finalists: list[ChangeSet] = [[change] for change in winners]
        if len(self.best) > 1:
            finalists.insert(0, self.best)
        return finalists[:FINALISTS]

    def evidence_of_rightness(self) -> str:
        """Return what shows that the results stay right, or nothing."""
        program = self.log.trials.program
        if program.check:
            return "Your check passed each time."
        if numbers := self.expected.steady_numbers:
            return f"It printed the same, with {numbers:,} number(s) within {TOLERANCE:.0%}."
        if program.fail_pattern:
            return "No line matched your failure pattern; nothing else was checked."
        return ""

    def find_fastest(self, so_far: SearchResult) -> SearchResult:
        """Return the result with the first finalist that wins its race, if one does."""
        log = self.log
        for finalist in self.finalists():
            self.best, change = finalist, together(finalist)
            proof = prove_faster(self.time_run, change)
            if proof.verdict == NOT_TESTED:
                log.notes.append("It also failed without any change, so its times prove nothing.")
            if not proof.holds:
                log.notes.append(f"It looked faster once, and not in the proof: {change.words}.")
                continue
            rightness = self.evidence_of_rightness()
            proof = replace(proof, finished=bool(rightness))
            tried = (workaround_from(log, change, proof, f"{proof.evidence} {rightness}".strip()),)
            if proof.proven:
                return replace(so_far, workarounds=tried)
            log.notes.append(
                "Nothing shows that its results stay right: it prints no number that is the same in each "
                f"run. Seed it and print a result, or set {log.trials.program.option('check')}."
            )
            return replace(so_far, unproven=tried)
        return so_far


def speed_up(log: TrialLog) -> SearchResult:
    """Search the switches for speed, and return what is known, also after a stop.

    A program that fails gets the search for a workaround instead.
    """
    so_far, search = empty_result(log, for_speed=True), None
    try:
        for _ in range(BASELINE_RUNS):
            if log.run(AS_IT_IS).verdict != "pass":
                log.notes.append("It fails, so the search was for what mends it, and not for speed.")
                return find_workaround(log)
        with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
            search = _SpeedSearch(log, Path(folder))
            return completed_result(log, search.find_fastest(so_far))
    except (Stopped, KeyboardInterrupt):
        so_far = replace(so_far, stopped=True)
        if search and search.best and not log.rate(best := together(search.best)).failures:
            lead = workaround_from(log, best, evidence="It looked faster, in too few runs to be sure.")
            so_far = replace(so_far, unproven=(lead,))
        return completed_result(log, so_far)
