"""The watched runs of one investigation: how long each goes on, and when one is repeated to see more."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rocmlab.engine import activity
from rocmlab.engine.child import Listener
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.investigate.request import FrontEnd
from rocmlab.investigation.program import printed
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import ProgramRun, Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import SETTLE_S, USER, Limits, Supervision
from rocmlab.investigation.recording.culprits import Culprit, at_large, reached_a_result
from rocmlab.investigation.recording.journals import Journals
from rocmlab.ops.aten.judge import LIBRARY
from rocmlab.worker.miopen_search import PATIENCE
from rocmlab.worker.recorder import journal as j

AFTER_FAULT_S = 20.0  # that a program may go on for, once a fault has shown
TO_FINISH_S = 120.0  # that a changed program gets to finish in, beyond the time of a first run that was cut
# A server has finished a request once it has been idle this long: if the request's work is known, and if not.
QUIET_S, QUIET_UNKNOWN_S = 3.0, 10.0
LEAST_CALL_S = 10.0  # however soon the user has taken a call for hung
_SERIALISED = Change(switches={"serialize": "on"})


@dataclass(frozen=True)
class Goal:
    """What a later run has to get through: all that a failing run did, and its faulty call."""

    run: ProgramRun
    culprit: Culprit | None = None

    @property
    def broke_off(self) -> bool:
        """Whether the failure cut the work short, so that there is more of it than that run has shown."""
        return self.run.end.failure in ("crash", "timeout", "error")

    def reaches_culprit(self, journals: Journals) -> bool:
        culprit = self.culprit
        return not culprit or journals.passes(culprit.site, culprit.backward) >= culprit.passes

    def is_met(self, journals: Journals) -> bool:
        """Return whether a run that has not ended has come far enough."""
        before = self.run
        if not (self.reaches_culprit(journals) and journals.covers(before.journals)):
            return False
        # After a failure in the middle of a request's calls, making those calls shows that the request has
        # come.
        return not self.broke_off or before.has_served or journals.work > before.journals.work


def _faulty_functions(journals: Journals) -> set[str]:
    """Return the operators that have been wrong, or have made a NaN that has reached a result."""
    wrong = [pair for pair in journals.events("judged") if pair[1]["judged"] == "wrong"]
    spoilt = [pair for pair in at_large(journals, cut=True) if reached_a_result(*pair)]
    return {process.steps[event["at"]]["function"] for process, event in (*wrong, *spoilt)}


class _Until:
    """Tells how far a run has come, and ends one that has nothing more to show.

    A run that has met its `goal` is ended once it has lasted `enough_s`.
    """

    def __init__(self, control: FrontEnd, doing: str, goal: Goal | None, enough_s: float) -> None:
        self.control, self.doing, self.goal, self.enough_s = control, doing, goal, enough_s
        self.faulty_since = math.inf

    def _server(self, goal: Goal, run: Supervision, faulty: bool) -> str:
        """Return why a server's run should end now, or nothing.

        A request is never cut short, so that its user sees how it turns out.
        """
        if run.idle_seconds < SETTLE_S:
            return ""
        failed = faulty or any(printed.caught_error_in(stream.errors) for stream in run.streams)
        if goal.is_met(run.journals) and run.idle_seconds >= (QUIET_UNKNOWN_S if goal.broke_off else QUIET_S):
            return "was stopped once it had finished the same work"
        if failed and goal.is_met(run.journals):
            return "was stopped once it had failed"
        waited = PATIENCE * run.limits.call_seconds
        return f"was stopped after {waited:g} s without a request" if run.idle_seconds > waited else ""

    def __call__(self, run: Supervision) -> str:
        goal, functions = self.goal, _faulty_functions(run.journals)
        self.faulty_since = min(self.faulty_since, run.now) if functions else math.inf
        judged = sum(len(process.events["judged"]) for process in run.journals)
        detail = f"{run.journals.calls:,} calls, {judged:,} judged" + (", a fault found" if functions else "")
        if not run.serves:
            activity.step(self.doing, detail)
        elif goal:
            activity.step(f"{self.doing}. Make it do the same again; it ends once that is done", detail)
            return self._server(goal, run, bool(functions))
        else:
            activity.step(f"{self.doing}. Make it do what failed, then press Stop or Ctrl-C", detail)
            return ""
        same_fault = bool(goal and goal.culprit and goal.culprit.function in functions)
        wait_s = SETTLE_S if same_fault else AFTER_FAULT_S
        if run.now > self.faulty_since + wait_s and (not goal or same_fault or goal.is_met(run.journals)):
            return f"was stopped {wait_s:g} s after a fault had shown"
        if goal and run.seconds >= self.enough_s and goal.is_met(run.journals):
            return "was stopped once it had come as far as before"
        return ""


class Runs:
    """Makes the watched runs. `pool` has the workers, which give way to the program."""

    def __init__(
        self, program: Program, session: Session, pool: Pool, limits: Limits, watch: Watch, control: FrontEnd
    ) -> None:
        self.program, self.session, self.pool, self.control = program, session, pool, control
        self.limits, self.recorder = limits, watch
        self.first: ProgramRun | None = None

    def _extent(self, goal: Goal | None) -> tuple[Limits, float]:
        """Return a run's limits, and from what time it may be ended once it has met its goal."""
        limits, first = self.limits, self.first
        if not (goal and first and goal.run.was_cut):
            return limits, math.inf
        if limits.calls or first.end.stopped_by == USER:
            return replace(limits, calls=None, seconds=None), 0.0
        if limits.seconds:  # a workaround may be slower
            return replace(limits, seconds=4 * limits.seconds), limits.seconds
        return limits, math.inf if self.program.check else first.seconds + TO_FINISH_S

    def _once(
        self, doing: str, change: Change, recorder: Watch, goal: Goal | None, stop: Stop, brief: bool
    ) -> ProgramRun:
        control, first = self.control, self.first
        self.pool.rest()  # the program may need all of the GPU's memory
        self.session.require_permission(self.program.python, stop)
        limits, enough_s = self._extent(goal)
        recorder = replace(recorder, until=_Until(control, doing, goal, 0 if brief else enough_s))
        shown = [control.show_output] * 2 if first is None or first.serves else []
        control.program_is_running = True
        try:
            activity.step(doing)
            run = run_program(self.program, change, limits, recorder, self.session, stop, shown)
        finally:
            control.program_is_running = False
        self.first = first or run
        if run.end.failure == "timeout" and run.end.stopped_by == USER:
            waited = max(LEAST_CALL_S, *(run.end.time - busy.since for busy in run.end.in_flight))
            self.limits = replace(self.limits, call_seconds=min(self.limits.call_seconds, math.ceil(waited)))
        if (
            goal
            and run.end.stopped_by == USER
            and not (run.serves and (run.failed or goal.is_met(run.journals)))
        ):
            control.stop.request()  # it was not waiting for the user, who has had enough
        return run

    def watch(
        self,
        doing: str,
        change: Change,
        goal: Goal | None = None,
        stop: Stop | None = None,
        brief: bool = False,
    ) -> ProgramRun:
        """Make a watched run, and repeat it with other settings if it leaves its failure's place in doubt.

        A `brief` run is ended as soon as it has met its goal.
        """
        stop = stop or self.control.stop
        run = self._once(doing, change, self.recorder, goal, stop, brief)
        try:
            run = self._without_judging(run, goal, stop)
            return self._waiting_for_each_kernel(run, goal, stop)
        except Stopped:
            return run

    def _without_judging(self, run: ProgramRun, goal: Goal | None, stop: Stop) -> ProgramRun:
        if not any(busy.doing == j.JUDGING for busy in run.end.in_flight[:1]):
            return run
        self.recorder = replace(self.recorder, judges=False)
        again = self._once("Watching again, without judging", run.change, self.recorder, goal, stop, False)
        note = "The program died while a call was being judged, so it was run again with nothing judged."
        return replace(again, notes=(note,))

    def _waiting_for_each_kernel(self, run: ProgramRun, goal: Goal | None, stop: Stop) -> ProgramRun:
        """Return a new run that waits for each kernel, if `run` may name the wrong call. Else return `run`.

        A GPU's fault is raised by whatever next waits for it, which need not be a call.
        """
        vague = (
            run.end.failure in ("crash", "timeout")
            or LIBRARY.search(run.end.exception)
            or any(one.how in ("unseen", "error", "misuse") for one in run.culprits[:1])
        )
        if not (run.ran_ahead and vague):
            return run
        own = Goal(run, next(iter(run.culprits), None))
        doing, waiting = "Watching again, and waiting for each kernel", replace(self.recorder, waits=True)
        again = self._once(doing, run.change.plus(_SERIALISED), waiting, goal or own, stop, False)
        if again.failed or (not run.end.failure and own.reaches_culprit(again.journals)):
            return replace(again, change=run.change)
        if again.was_cut:
            return run
        note = "It passes when each kernel is waited for: suspect a race. The call named may be innocent."
        return replace(run, notes=(*run.notes, note))


class Control(FrontEnd):  # TEMPORARY: use FrontEnd, and activity.listening for progress
    def __init__(
        self, say: Callable[[str, str], None] = lambda doing, detail: None, show: Listener = lambda data: None
    ) -> None:
        super().__init__(show)
        self.say, self.press = say, self.press_stop
