"""What two runs say of a program's compiled functions: a watched one judges them, and another times them.

The judge is the recorder's, and the timer is `worker/compile_timer.py`.
"""

from __future__ import annotations

from dataclasses import replace

from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.model.result import Check, Result
from rocmlab.model.work_kinds import COMPILED
from rocmlab.worker.work_sources import UNCOMPILED

TIMER = Change(code="observer.start_compile_timer()")  # every run's launcher has an `observer`
FAILED_IN_REPEATS = "The program itself had ended. This came as its compiled functions were called again."
BUSY = "Other programs kept the processor busy while it was timed, so its times may be too long."
MOST_WAITING = 0.25  # its threads' wait for a core, as a share of the time that the timing took
MOST_CHECKS = 24


def _name(call: Result) -> str:
    return str(call.details["function"]) + (", backward" if call.details["backward"] else "")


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


def _why_not_judged(calls: list[Result], watched: ProgramRun) -> str:
    """Return why a run's compiled calls do not speak for all of its compiled code, or nothing if they do."""
    unseen = watched.summary.unseen
    if UNCOMPILED in unseen:
        return "this torch cannot compile while it is watched"
    if COMPILED in unseen:
        return f"it ran {unseen[COMPILED]}, which could not be watched"
    return "" if calls else "it ran nothing that torch.compile compiled"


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
    if why := _why_not_judged(calls, watched):
        return replace(result, verdict="unsupported", unjudged="method", message=why)
    return result


def with_times(result: Result, timed: ProgramRun) -> Result:
    """Return a result with what the timer has reported in a run."""
    reported = timed.reports["compiled_function"]
    masked = timed.program.secrets.masked
    notes = [masked(f"{name} has no time for a warm call: {why}.") for name, _, why in reported if why]
    # The timer reports `compiler` before its repeats, and `waited_for_cores` after them.
    if any(share > MOST_WAITING for share in timed.reports["waited_for_cores"]):
        notes.append(BUSY)
    if timed.end.failure and timed.reports["compiler"] and not timed.reports["waited_for_cores"]:
        notes.append(FAILED_IN_REPEATS)
    details = {**result.details, "functions": {name: times for name, times, _ in reported}}
    for facts in timed.reports["compiler"][:1]:
        details |= facts
    return replace(result, notes=(*result.notes, *dict.fromkeys(notes)), details=details)
