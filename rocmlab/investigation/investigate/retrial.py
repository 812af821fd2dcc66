"""Running a watched program again with a change, and telling whether one fault is gone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocmlab.engine import activity
from rocmlab.engine.stop import Stop
from rocmlab.investigation.investigate.runs import Goal, Runs
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import plain_verdict, result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.program.supervision import USER
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.repro.reproduce import wording
from rocmlab.investigation.search.trials import UNCHANGED, TrialLog
from rocmlab.model.machine import Machine
from rocmlab.model.result import UNFINISHED, UNTESTED, Result


def visible_failure(run: ProgramRun) -> tuple[str, bool]:
    """Return what its user could see of a run: how it failed, and whether it had NaN."""
    end = run.end
    failure = end.failure and wording(end.exception or end.message)
    return failure, any(one.growth for one in run.culprits)


class Retrial:
    """The trials for one fault of a run: its `culprit`, or with none its ending.

    A trial passes if it gets past that fault's place without the fault. With `allows_others`, a fault that
    only shows then does not count against it, unless the change may have caused it.
    """

    def __init__(
        self, runs: Runs, machine: Machine, before: ProgramRun, culprit: Culprit | None, allows_others: bool
    ) -> None:
        self.runs, self.machine, self.allows_others = runs, machine, allows_others
        self.goal = Goal(before, culprit)
        self.last_run: dict[str, ProgramRun] = {}  # by a change's key
        self._new_failures: dict[tuple[str, bool], str] = {}  # each with the first change that led to it

    @property
    def program(self) -> Program:
        return self.runs.program

    @property
    def start(self) -> Change:
        return replace(self.goal.run.change, words="", price="")

    def operators(self, stop: Stop) -> Sequence[str]:
        return self.goal.run.seen.operators

    def new_log(self, seconds: float = math.inf) -> TrialLog:
        """Return a log of these trials, which begins with the run that showed the fault."""
        title = "" if math.isinf(seconds) else "Searching the switches. "
        log = TrialLog(self, self.runs.control.stop, seconds=seconds, title=title)
        log.add(UNCHANGED, self._as_result(self.goal.run))
        return log

    def run_with(self, whole: Change) -> ProgramRun:
        """Return the last run that passed with this change, of which the starting one is a part."""
        return next(run for run in self.last_run.values() if run.change.key == whole.key)

    def _as_result(self, run: ProgramRun) -> Result:
        return replace(result_with_faults(run), machine=self.machine.name)

    def _shows_fault(self, run: ProgramRun) -> bool:
        culprit = self.goal.culprit
        if culprit is None or culprit.how == "compile":
            return bool(run.end.failure)
        if culprit.how == "slow":
            return run.failed
        if culprit.how == "overflow":  # if it has only moved, a larger part must be widened
            return any(one.how in ("overflow", "unseen") or one.site == culprit.site for one in run.culprits)
        if culprit.how == "underflow":
            return any(one.site == culprit.site for one in run.culprits)
        # A healthy library's known method stays when another fault of that operator is mended.
        return any(one.op == culprit.op for one in run.culprits if culprit.cause or not one.cause)

    def _is_another_fault(self, run: ProgramRun, change: Change) -> bool:
        """Return whether what is left of a failure is no doing of the change."""
        before, failure, culprit = self.goal.run, visible_failure(run), self.goal.culprit
        ended_before = culprit is not None and culprit.how in ("crash", "timeout", "error", "memory")
        old_ending = not run.end.failure or (failure[0] == visible_failure(before)[0] and not ended_before)
        known = {(one.op, one.how) for one in before.culprits}
        if not self.allows_others:
            return old_ending and all((one.op, one.how) in known for one in run.culprits)
        if old_ending or (run.culprits and run.culprits[0].outcome in ("kernel", "overflow")):
            return True
        outside_torch = (
            run.end.failure == "error" and not run.culprits and "sitecustomize.py" not in run.end.log
        )
        if "dtype" in run.end.exception:
            return False
        return outside_torch or self._new_failures.setdefault(failure, change.key) != change.key

    def _why_untested(self, run: ProgramRun) -> str:
        goal, culprit = self.goal, self.goal.culprit
        if run.end.stopped_by == USER and not run.end.finished:
            return "it was stopped"
        if run.end.status is None and not run.end.failure:
            return "" if goal.is_met(run.journals) else "it did not come as far as the failure"
        if goal.reaches_culprit(run.journals):
            return ""
        # A program that is right may well take fewer steps, as a language model does that now ends its
        # sentence.
        shorter = run.end.status == 0 and culprit and run.journals.passes(culprit.site, culprit.backward)
        steered = any(one.how == "wrong" or one.growth for one in goal.run.culprits)
        return "" if shorter and steered else "it did not reach the call that had failed"

    def _verdict(self, run: ProgramRun, change: Change) -> Result:
        result = self._as_result(run)
        if (refusal := plain_verdict(run, result.case)).verdict == "unsupported" and not refusal.is_unjudged:
            return replace(refusal, machine=result.machine, details={**result.details, **refusal.details})
        if self._shows_fault(run) or (
            run.failed and change.words and not self._is_another_fault(run, change)
        ):
            return result
        if why := self._why_untested(run):
            return replace(result, verdict="unsupported", impact="", message=why, details={UNTESTED: True})
        unfinished = run.failed or not run.end.finished or bool(run.end.unchecked) or run.left_running > 0
        return replace(
            result,
            verdict="pass",
            impact="",
            details={**result.details, "failures": 0, UNFINISHED: unfinished},
        )

    def run(self, change: Change, stop: Stop, limit: float = math.inf, tuned: Path | None = None) -> Result:
        """Run the program with a change. Only the first run of one that does not finish is given time to."""
        earlier = self.last_run.get(change.key)
        brief = bool(earlier and earlier.was_cut) or not change.words
        run = self.runs.watch(
            activity.current().doing,
            self.start.plus(change),
            self.goal,
            stop,
            brief and self.goal.run.was_cut,
        )
        result = self._verdict(run, change)
        if result.verdict == "pass" or not earlier:
            self.last_run[change.key] = run
        if result.details.get(UNTESTED) and run.serves:
            stop.request()  # nobody is making its requests
        return result
