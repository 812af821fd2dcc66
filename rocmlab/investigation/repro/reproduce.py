"""Running a failure again, and telling whether two failures are the same one."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from rocmlab.diagnosis.advice import MatchedFailure
from rocmlab.engine.pool import CaseOptions, Pool
from rocmlab.engine.search_runner import Experiment, Purpose, Rate, SearchRunner
from rocmlab.engine.stop import Stop
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result, leading_check
from rocmlab.ops.core.hardware import cause_of, causes_by_check


def known_causes(result: Result, machine: Machine) -> tuple[MatchedFailure, ...]:
    """Return the catalogue's findings for a result's log and message."""
    diagnosis = diagnosis_of(result, machine)
    return diagnosis.findings if diagnosis else ()


def _certain_cause(result: Result, machine: Machine) -> str:
    """Return the id of the first error that the catalogue is sure of, or an empty string."""
    for finding in known_causes(result, machine):
        if finding.confidence == "high" and finding.severity == "error":
            return finding.id
    return ""


def without_figures(message: str) -> str:
    """Return a message without its sizes, addresses and dtypes, which change as a case shrinks."""
    return re.sub(r"0x[0-9a-fA-F]+|\d+(\W+\d+)*|\b(Half|BFloat16|Float|Double)\b", "#", message)


def _fails_same_check(first: Result, second: Result) -> bool:
    """Return whether `second` fails the check that leads `first`, and for the same reason.

    Small inputs often meet a library's known imprecision, which is another failure.
    """
    name = leading_check(first.checks).name
    if name not in second.failed_checks:
        return False
    if first.case == second.case and "explained" not in first.details:
        return True  # the first names no cause that the second could contradict
    return causes_by_check(first).get(name) == causes_by_check(second).get(name) and cause_of(
        first
    ) == cause_of(second)


def same_failure(first: Result, second: Result, machine: Machine) -> bool:
    """Return whether `second` fails as `first` does: by the same check, signal, exception or diagnosis."""
    if first.verdict != second.verdict:
        return False
    if first.verdict == "wrong":
        if first.impact == "serious" and second.impact == "minor":
            return False
        return not first.checks or _fails_same_check(first, second)
    if first.verdict == "timeout":
        return True
    if first.verdict == "crash" and first.message != second.message:
        return False
    if without_figures(first.message) != without_figures(second.message):
        return False
    return _certain_cause(first, machine) == _certain_cause(second, machine)


def time_limit(result: Result, timeout: float) -> float:
    """Return the time limit under which to run `result`'s case again, at most `timeout`.

    A timeout is only the same failure under the limit that it missed.
    """
    if result.verdict == "timeout" and result.limit_s and result.limit_s > 0:
        return min(timeout, result.limit_s)
    return timeout


def untimed_options(result: Result, timeout: float, stop: Stop | None) -> CaseOptions:
    """Return the options for running `result`'s case again. Raise LabError if `timeout` is no time limit."""
    options = CaseOptions(timing=False, timeout=timeout, stop=stop or Stop())
    return replace(options, timeout=time_limit(result, timeout))


def runner_for(pool: Pool, machine: Machine, result: Result, purpose: Purpose) -> SearchRunner:
    """Return the runner for a search about `result`, which tells failures apart as `same_failure` does."""
    return SearchRunner(pool, machine, result, purpose, partial(same_failure, machine=machine))


def confirm_failure(runner: SearchRunner, failure: Result, options: CaseOptions) -> tuple[Result, Rate]:
    """Run a finding again. Return its result here, and how often it fails in the same way."""
    experiment = Experiment(failure.case, options, failure.depends_on)
    return runner.confirm(experiment, lambda result: same_failure(failure, result, runner.machine))
