"""What two runs say of a program's compiled functions: a watched one judges them, and another times them.

The judge is the recorder's, and the timer is `worker/compile_timer.py`.
"""

from __future__ import annotations

from dataclasses import replace

from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.model.result import Check, Result
from rocmlab.model.work_kinds import COMPILED

TIMER = Change(code="observer.start_compile_timer()")  # every run's launcher has an `observer`
NOTHING_COMPILED = "it ran nothing that torch.compile compiled"
FAILED_IN_REPEATS = "The program itself had ended. This came as its compiled functions were called again."
MOST_CHECKS = 24


def _name(call: Result) -> str:
    return call.details["function"] + (", backward" if call.details["backward"] else "")


def _badness(check: Check) -> tuple[bool, bool, float]:
    return not (check.passed or check.minor), not check.passed, check.ratio or 0


def _worst_checks(calls: list[Result]) -> list[Check]:
    """Return the worst check of each compiled function, forward and backward, the worst first."""
    checks = [(call, check) for call in calls for check in call.checks]
    worst: dict[str, Check] = {}
    for call, check in sorted(checks, key=lambda pair: _badness(pair[1]), reverse=True):
        name, note = _name(call), check.note or " ".join(call.notes)
        worst.setdefault(name, replace(check, name=f"{name}: {check.name}", note=note))
    return list(worst.values())[:MOST_CHECKS]


def with_compiled_verdict(ending: Result, watched: ProgramRun) -> Result:
    """Return a watched run's result with the verdict on its compiled functions.

    `ending` is its result as any program's. It passes only if every compiled call was judged, and was right.
    """
    calls = [call for call in watched.summary.results if call.details.get("work") == COMPILED]
    checks = _worst_checks(calls)
    result = replace(ending, checks=(*ending.checks, *checks))
    judged = Result.of_checks(result.case, checks)
    is_wrong = judged.is_serious and ending.verdict in ("pass", "wrong")
    if is_wrong or (ending.verdict == "pass" and judged.is_finding):
        details = {**result.details, "failures": 1}
        return replace(result, verdict="wrong", message=judged.message, impact=judged.impact, details=details)
    if ending.verdict != "pass":
        return result
    if unjudged := next((call for call in calls if call.is_unjudged), None):
        message = f"{_name(unjudged)}: {unjudged.message}"
        return replace(result, verdict="unsupported", unjudged=unjudged.unjudged, message=message)
    unseen = watched.summary.unseen
    if missed := unseen.get(COMPILED) or unseen.get("eager"):
        return replace(result, verdict="unsupported", unjudged="method", message=f"it has {missed}, unseen")
    if not calls:
        return replace(result, verdict="unsupported", unjudged="method", message=NOTHING_COMPILED)
    return result


def with_times(result: Result, timed: ProgramRun) -> Result:
    """Return a result with what the timer has reported in a run."""
    reported = timed.reports["compiled_function"]
    masked = timed.program.secrets.masked
    notes = [masked(f"{name} has no time for a warm call: {why}.") for name, _, why in reported if why]
    if timed.end.failure and timed.reports["compiler"]:
        notes.append(FAILED_IN_REPEATS)
    details = {**result.details, "functions": {name: times for name, times, _ in reported}}
    for facts in timed.reports["compiler"][:1]:
        details |= facts
    return replace(result, notes=(*result.notes, *dict.fromkeys(notes)), details=details)
