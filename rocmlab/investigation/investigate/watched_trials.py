"""Running a watched program again with a change, and telling whether one fault is gone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rocmlab.engine import activity
from rocmlab.engine.stop import Stop
from rocmlab.investigation.investigate.compiled_trials import has_region_fault, region_of
from rocmlab.investigation.investigate.monitor import WorkToRepeat
from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import plain_verdict, result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.recording.run_end import USER
from rocmlab.investigation.repro.reproduce import without_figures
from rocmlab.investigation.search.trials import UNCHANGED, TrialLog
from rocmlab.knowledge.switches import owner_of
from rocmlab.model.machine import Machine
from rocmlab.model.result import UNFINISHED, UNTESTED, Result
from rocmlab.model.words import spell_option

LEAST_SHARE = 0.5  # of the calls that a server made before its failure


class VisibleFailure(NamedTuple):
    """What a program's user could see of a run's failure, without rocmlab."""

    ending: str  # how it failed, in words that are the same from run to run; empty if it ended well
    has_nan: bool


def visible_failure(run: ProgramRun) -> VisibleFailure:
    ending = without_figures(run.end.exception or run.end.message) if run.end.failure else ""
    return VisibleFailure(ending, any(culprit.growth for culprit in run.culprits))


class WatchedTrials:
    """The trials for one fault of a failing run: its `culprit`, or if it has none, its ending.

    A trial passes if it gets past that fault's place without the fault. With `allows_others`, a fault that
    only shows then does not count against it, unless the change may have caused it.
    """

    def __init__(
        self,
        runs: WatchedRuns,
        machine: Machine,
        failing_run: ProgramRun,
        culprit: Culprit | None,
        allows_others: bool,
    ) -> None:
        self.runs, self.machine, self.allows_others = runs, machine, allows_others
        self.failing_run, self.culprit = failing_run, culprit
        self.last_run: dict[
            str, ProgramRun
        ] = {}  # by a change's key: the last that passed, or else the first
        self._new_failures: dict[
            VisibleFailure, str
        ] = {}  # each with the key of the first change that met it

    @property
    def program(self) -> Program:
        return self.runs.program

    @property
    def start(self) -> Change:
        """The changes that the failing run already had."""
        return replace(self.failing_run.change, words="", price="")

    def operators(self, stop: Stop) -> Sequence[str]:
        return self.failing_run.summary.operators

    def new_log(self, search_seconds: float = math.inf) -> TrialLog:
        """Return a log of these trials, which begins with the failing run. A switch search is timed."""
        title = "" if math.isinf(search_seconds) else "Searching the switches. "
        log = TrialLog(self, self.runs.stop, seconds=search_seconds, title=title)
        log.add(UNCHANGED, self._as_result(self.failing_run))
        return log

    def run_with(self, whole_change: Change) -> ProgramRun:
        """Return the last run that passed with this change, of which `start` is a part."""
        return next(run for run in self.last_run.values() if run.change.key == whole_change.key)

    def run(self, change: Change, stop: Stop, limit: float = math.inf, tuned: Path | None = None) -> Result:
        """Run the program with a change, and return whether this fault is gone as a result's verdict.

        If the program does not finish by itself, only a change's first run is given the time to try.
        """
        earlier = self.last_run.get(change.key)
        had_its_time = bool(earlier and earlier.was_cut) or not change.words
        brief = had_its_time and self.failing_run.was_cut
        doing = activity.current().doing  # as the log has just announced it
        run = self.runs.watch(doing, self.start.plus(change), self._work_for(change), stop, brief)
        result = self._judge(run, change)
        if result.verdict == "pass" or not earlier:
            self.last_run[change.key] = run
        if result.details.get(UNTESTED) and run.serves and (self.runs.needs_person or not run.has_served):
            if (self.program.request or self.runs.session.recording) and run.end.stopped_by != USER:
                why = run.end.unchecked or "it did no work for them"
                self.runs.session.halted = (
                    f"Its requests were made again, but {why}. With {spell_option('request')}, "
                    "name a command that makes it do what failed."
                )
            self.runs.stop.request()  # no other run would get its work either
        return result

    def _work_for(self, change: Change) -> WorkToRepeat:
        """Return what a trial must get through. With an application's setting, other calls may do that."""
        is_applications = any(map(owner_of, change.active_switches))
        return (
            WorkToRepeat(self.failing_run)
            if is_applications
            else WorkToRepeat(self.failing_run, self.culprit)
        )

    def _as_result(self, run: ProgramRun) -> Result:
        return replace(result_with_faults(run), machine=self.machine.name)

    def _judge(self, run: ProgramRun, change: Change) -> Result:
        """Return a run's result as a trial: the change was refused, failed, went untested, or passed."""
        result = self._as_result(run)
        plain = plain_verdict(run, result.case)
        if plain.verdict == "unsupported" and not plain.is_unjudged:
            return replace(plain, machine=result.machine, details={**result.details, **plain.details})
        if self._shows_same_fault(run):
            return result
        if run.failed and change.words and not self._is_another_fault(run, change):
            return result
        if why := self._why_untested(run, self._work_for(change)):
            return replace(result, verdict="unsupported", impact="", message=why, details={UNTESTED: True})
        unfinished = run.failed or not run.end.finished or bool(run.end.unchecked) or run.left_running > 0
        details = {**result.details, "failures": 0, UNFINISHED: unfinished}
        return replace(result, verdict="pass", impact="", details=details)

    def _shows_same_fault(self, run: ProgramRun) -> bool:
        culprit = self.culprit
        if culprit is None:
            return bool(run.end.failure)
        if culprit.how in ("slow", "compile"):
            return run.failed
        if culprit.how == "overflow":  # if it has only moved, a larger part must be widened
            return any(new.how in ("overflow", "unseen") or new.site == culprit.site for new in run.culprits)
        if culprit.how == "underflow":
            return any(new.site == culprit.site for new in run.culprits)
        if region := region_of(culprit):
            return has_region_fault(run, region, self.failing_run)
        # A healthy library's known method, which has a cause, stays when another fault of that operator goes.
        return any(new.op == culprit.op for new in run.culprits if culprit.cause or not new.cause)

    def _is_another_fault(self, run: ProgramRun, change: Change) -> bool:
        """Return whether what is left of a failure is no doing of the change."""
        failure, culprit = visible_failure(run), self.culprit
        culprit_ended_it = culprit is not None and culprit.how in ("crash", "timeout", "error", "memory")
        ends_as_before = failure.ending == visible_failure(self.failing_run).ending and not culprit_ended_it
        no_new_ending = not run.end.failure or ends_as_before
        if not self.allows_others:
            old_culprits = {(old.op, old.how) for old in self.failing_run.culprits}
            return no_new_ending and all((new.op, new.how) in old_culprits for new in run.culprits)
        if no_new_ending or (run.culprits and run.culprits[0].outcome in ("kernel", "overflow")):
            return True
        if "dtype" in run.end.exception:  # a change that widens one part may not suit the next
            return False
        raised_by_change = "sitecustomize.py" in run.end.log  # the file that holds its code
        if run.end.failure == "error" and not run.culprits and not raised_by_change:
            return True
        # A new failure that two different changes lead to is the doing of neither.
        return self._new_failures.setdefault(failure, change.key) != change.key

    def _has_blinded_the_judge(self, run: ProgramRun) -> bool:
        """Return whether more work of the wrong culprit's kind went unjudged than in the failing run."""
        culprit = self.culprit
        if not (culprit and culprit.work and culprit.how == "wrong"):
            return False
        return run.summary.unjudged_work(culprit.work) > self.failing_run.summary.unjudged_work(culprit.work)

    def _why_untested(self, run: ProgramRun, to_repeat: WorkToRepeat) -> str:
        """Return why a run without the fault says nothing of the change, or nothing if it does count."""
        if run.end.stopped_by == USER and not run.end.finished:
            return "it was stopped"
        if self._has_blinded_the_judge(run):
            return "with it, the work that had been wrong could not be judged"
        if run.end.status is None and not run.end.failure:
            if to_repeat.is_done_in(run.journals, run.serves):
                return ""
            if not (run.end.finished and run.has_served):
                return (run.serves and run.end.unchecked) or "it did not come as far as the failure"
            # Another setting may do the same work in fewer calls, but not all of it in so few.
            if to_repeat.broke_off and run.journals.work < LEAST_SHARE * self.failing_run.journals.work:
                return "it did only a part of the work that came before the failure"
        if to_repeat.reaches_culprit(run.journals):
            return ""
        # With right numbers a program may well take fewer steps, as a language model does that now ends its
        # sentence.
        ended_sooner = run.end.finished and to_repeat.passes_in(run.journals)
        had_wrong_numbers = any(old.how == "wrong" or old.growth for old in self.failing_run.culprits)
        if ended_sooner and had_wrong_numbers:
            return ""
        return "it did not reach the call that had failed"
