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
from rocmlab.investigation.program import debug_agent
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import ProgramRun, Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import SETTLE_S, Limits, Supervision
from rocmlab.investigation.recording.culprits import Culprit, reached_a_result, unabsorbed_origins
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.run_end import USER
from rocmlab.investigation.serving.server import REST_UNKNOWN_S
from rocmlab.ops.aten.judge import LIBRARY_FAILURE
from rocmlab.worker.miopen_search import PATIENCE
from rocmlab.worker.recorder.journal import JUDGING

AFTER_FAULT_S = 20.0  # how long a program may go on, once a fault has shown
TO_FINISH_S = 120.0  # how much longer than a first run that was cut short a changed program gets to finish
LEAST_CALL_S = 10.0  # the shortest limit on a call, however soon the user has taken one for hung
_SERIALISED = Change(switches={"serialize": "on"})


@dataclass(frozen=True)
class WorkToRepeat:
    """What a later run has to get through: all that an earlier `run` did, and its faulty call."""

    run: ProgramRun
    culprit: Culprit | None = None

    @property
    def broke_off(self) -> bool:
        """True if a failure cut the work short, so that there is more of it than that run has shown."""
        return self.run.end.failure in ("crash", "timeout", "error")

    def reaches_culprit(self, journals: Journals) -> bool:
        """Return whether a run has passed the culprit's line as often as it took for the fault to show."""
        culprit = self.culprit
        return not culprit or journals.passes(culprit.site, culprit.backward) >= culprit.passes

    def is_done_in(self, journals: Journals) -> bool:
        """Return whether a run that has not ended has come far enough."""
        earlier = self.run
        if not (self.reaches_culprit(journals) and journals.covers(earlier.journals)):
            return False
        # A run must get beyond a failure that broke the work off. A server need not: if it failed amid a
        # request's calls, then making those calls shows that the request has come.
        return not self.broke_off or earlier.has_served or journals.work > earlier.journals.work


def _faulty_functions(journals: Journals) -> set[str]:
    """Return the operators that have been wrong, or have made a NaN that has reached a result."""
    wrong = [(process, event) for process, event in journals.events("judged") if event["judged"] == "wrong"]
    nonfinite = [origin for origin in unabsorbed_origins(journals, cut=True) if reached_a_result(*origin)]
    return {process.steps[event["at"]]["function"] for process, event in (*wrong, *nonfinite)}


class _RunMonitor:
    """Reports how far a run has come, and ends one that has nothing more to show.

    A run that has done the work `to_repeat` is ended once it has lasted `enough_s`. Before that is known, a
    server is ended once a request has failed, or with `runs.any_request` once it has finished one.
    """

    def __init__(
        self, runs: WatchedRuns, doing: str, to_repeat: WorkToRepeat | None, enough_s: float
    ) -> None:
        self.runs, self.doing, self.to_repeat, self.enough_s = runs, doing, to_repeat, enough_s
        self.faulty_since = math.inf
        self._shown_address = ""
        self._last_look = 0.0  # the server's last activity when its result was last looked at

    def __call__(self, run: Supervision) -> str:
        """Report the run's progress, and return why it should end now, or nothing."""
        faulty = _faulty_functions(run.journals)
        self.faulty_since = min(self.faulty_since, run.now) if faulty else math.inf
        judged = sum(len(process.events["judged"]) for process in run.journals)
        detail = f"{run.journals.calls:,} calls, {judged:,} judged" + (", a fault found" if faulty else "")
        if not run.serves:
            activity.step(self.doing, detail)
            return self._why_end_script(run, faulty)
        if not run.server.needs_person:  # it is given its requests, and ends with them
            activity.step(self.doing, detail)
            return ""
        if not self.to_repeat or self.runs.needs_person:
            self.show_address("" if run.server.workload.work_requests else run.server.url)
        activity.step(f"{self.doing}. {self._what_user_should_do(run)}", detail)
        return self._why_end_server(run, bool(faulty))

    def show_address(self, address: str) -> None:
        """Tell the front end where the server waits for its user, or with nothing that it no longer does."""
        if address != self._shown_address:
            self._shown_address = address
            self.runs.front_end.show_address(address)

    def _what_user_should_do(self, run: Supervision) -> str:
        at = f" at {run.server.url}" if run.server.url else ""
        if self.runs.needs_person:
            return f"Its requests could not be recorded, so make it do the same again{at}"
        if self.to_repeat:
            return "It has started"
        if self._last_look:
            return "Nothing has failed so far. Make it do what failed, or else press Stop or Ctrl-C"
        if run.server.workload.work_requests:
            return "It is working on your request"
        return f"Make it do {'its work' if self.runs.any_request else 'what failed'} once{at}"

    def _why_end_script(self, run: Supervision, faulty_functions: set[str]) -> str:
        to_repeat = self.to_repeat
        same_fault = bool(to_repeat and to_repeat.culprit and to_repeat.culprit.function in faulty_functions)
        wait_s = SETTLE_S if same_fault else AFTER_FAULT_S
        has_waited = run.now > self.faulty_since + wait_s
        if has_waited and (not to_repeat or same_fault or to_repeat.is_done_in(run.journals)):
            return f"was stopped {wait_s:g} s after a fault had shown"
        if to_repeat and run.seconds >= self.enough_s and to_repeat.is_done_in(run.journals):
            return "was stopped once it had come as far as before"
        return ""

    def _why_end_server(self, run: Supervision, has_fault: bool) -> str:
        """Return why a server that waits for a person has nothing more to show. No request is cut short."""
        server, to_repeat = run.server, self.to_repeat
        has_worked = run.journals.calls > run.calls_before_serving
        # Work that no recorded request has asked for ends with a long rest.
        is_over = server.is_done or (not server.owes_work and run.idle_seconds >= REST_UNKNOWN_S)
        if not is_over:
            return ""
        if to_repeat and to_repeat.is_done_in(run.journals):
            return "was stopped once it had finished the same work"
        if (has_worked or server.is_done) and server.last_activity > self._last_look:
            self._last_look = server.last_activity
            is_enough = self.runs.any_request and has_worked and not to_repeat
            if is_enough or has_fault or _has_failed(run):
                return "finished its request"
        patience_s = run.limits.call_seconds * (PATIENCE if self.runs.needs_person else 1)
        if to_repeat and run.idle_seconds > patience_s:
            return f"was stopped after {patience_s:g} s without a request"
        return ""


def _has_failed(run: Supervision) -> bool:
    """Return whether a server has printed an error, replied with one, or drawn a black picture."""
    if any(stream.caught_error for stream in run.streams) or run.journals.first_kernel_error():
        return True
    picture = run.picture()
    return bool(run.server.workload.failed_reply() or (picture and picture.is_black))


class WatchedRuns:
    """Runs the program under the recorder. `pool` has the workers, which give way to the program."""

    def __init__(
        self,
        program: Program,
        session: Session,
        pool: Pool,
        limits: Limits,
        recorder: Watch,
        front_end: FrontEnd,
        any_request: bool = False,
    ) -> None:
        self.any_request = any_request  # a server's first run need not fail to be ended
        self.program, self.session, self.pool, self.front_end = program, session, pool, front_end
        self.limits, self.recorder = limits, recorder
        self.first_run: ProgramRun | None = None
        self._side_pools: dict[str, Pool] = {}
        self._has_looked_for_agent = False

    def pool_for(self, run: ProgramRun) -> Pool:
        """Return the workers that have the same packages as a run had. They ask after a GPU hang."""
        pool = self.pool
        if side := run.change.packages:
            if side.folder not in self._side_pools:
                self._side_pools[side.folder] = Pool(self.pool.python, side, self.program.env)
            pool = self._side_pools[side.folder]
        return pool if self.session.may_hang_freely else with_permission(pool, self.session, self.stop)

    def close_idle_workers(self) -> None:
        """End the workers that hold GPU memory."""
        for pool in (self.pool, *self._side_pools.values()):
            pool.close_idle_workers()

    def close(self) -> None:
        """End the workers of the side environments."""
        for pool in self._side_pools.values():
            pool.close()

    @property
    def stop(self) -> Stop:
        """The stop of the whole investigation."""
        return self.front_end.stop

    @property
    def ends_by_itself(self) -> bool:
        """Whether an unwatched run ends: the program is no server, or its requests are made for it."""
        serves = self.first_run is not None and self.first_run.serves
        return not serves or bool(self.program.request or self.session.recording)

    @property
    def needs_person(self) -> bool:
        """Whether its user must give a server its work in each run, since that could not be recorded."""
        has_served = self.first_run is not None and self.first_run.has_served
        return has_served and not self.ends_by_itself and self.session.missed_requests

    def watch(
        self,
        doing: str,
        change: Change,
        to_repeat: WorkToRepeat | None = None,
        stop: Stop | None = None,
        brief: bool = False,
    ) -> ProgramRun:
        """Make a watched run, and repeat it with other settings if it leaves its failure's place in doubt.

        `doing` is shown as its progress. A `brief` run is ended as soon as it has done the work `to_repeat`.
        """
        stop = stop or self.stop
        run = self._run_once(doing, change, self.recorder, to_repeat, stop, brief)
        try:
            run = self._repeat_without_judging(run, to_repeat, stop)
            return self._repeat_waiting_for_kernels(run, to_repeat, stop)
        except Stopped:
            return run

    def _limits_for(self, to_repeat: WorkToRepeat | None) -> tuple[Limits, float]:
        """Return a run's limits, and from what time it may be ended once it has done the work `to_repeat`."""
        limits, first = self.limits, self.first_run
        if not (to_repeat and first and to_repeat.run.was_cut):
            return limits, math.inf
        if limits.calls or first.end.stopped_by == USER:
            return replace(limits, calls=None, seconds=None), 0.0
        if limits.seconds:  # a workaround may be slower
            return replace(limits, seconds=4 * limits.seconds), limits.seconds
        if self.program.check:  # it is run only once the program has ended
            return limits, math.inf
        return limits, first.seconds + TO_FINISH_S

    def _run_once(
        self,
        doing: str,
        change: Change,
        recorder: Watch,
        to_repeat: WorkToRepeat | None,
        stop: Stop,
        brief: bool = False,
    ) -> ProgramRun:
        self.close_idle_workers()  # the program may need all of the GPU's memory
        self.session.require_permission(self.program.python, stop)
        limits, enough_s = self._limits_for(to_repeat)
        monitor = _RunMonitor(self, doing, to_repeat, 0 if brief else enough_s)
        recorder = replace(recorder, until=monitor)
        outputs: tuple[Listener, ...] = ()
        if self.first_run is None or self.needs_person:  # its user must see when it is up
            outputs = (self.front_end.show_output, self.front_end.show_output)
        self.front_end.program_is_running = True
        try:
            activity.step(doing)
            run = run_program(self.program, change, limits, recorder, self.session, stop, outputs)
        finally:
            self.front_end.program_is_running = False
            monitor.show_address("")
        self.first_run = self.first_run or run
        if run.end.stopped_by == USER:
            self._heed_users_stop(run, to_repeat)
        return run

    def _heed_users_stop(self, run: ProgramRun, to_repeat: WorkToRepeat | None) -> None:
        """Wait no longer for a hung call than the user did, and end the investigation if they meant that."""
        if run.end.failure == "timeout":
            waited = max([LEAST_CALL_S, *(run.end.time - call.since for call in run.end.in_flight)])
            self.limits = replace(self.limits, call_seconds=min(self.limits.call_seconds, math.ceil(waited)))
        if to_repeat:
            waited_for_user = self.needs_person and (run.failed or to_repeat.is_done_in(run.journals))
            if not waited_for_user:
                self.stop.request()

    def _repeat_without_judging(
        self, run: ProgramRun, to_repeat: WorkToRepeat | None, stop: Stop
    ) -> ProgramRun:
        """Return a new run that judges nothing, if `run` died inside the judge. Else return `run`."""
        if not run.end.in_flight or run.end.in_flight[0].doing != JUDGING:
            return run
        self.recorder = replace(self.recorder, judges=False)
        again = self._run_once("Watching again, without judging", run.change, self.recorder, to_repeat, stop)
        note = "The program died while a call was being judged, so it was run again with nothing judged."
        return replace(again, notes=(note,))

    def _repeat_waiting_for_kernels(
        self, run: ProgramRun, to_repeat: WorkToRepeat | None, stop: Stop
    ) -> ProgramRun:
        """Return a new run that waits for each kernel, if `run` may name the wrong call. Else return `run`.

        A GPU's fault is raised by whatever next waits for it, which need not be a call.
        """
        culprit = run.culprits[0] if run.culprits else None
        place_in_doubt = (
            run.end.failure in ("crash", "timeout")
            or LIBRARY_FAILURE.search(run.end.exception)
            or (culprit and culprit.how in ("unseen", "error", "misuse"))
        )
        same_work, waiting = WorkToRepeat(run, culprit), replace(self.recorder, waits=True)

        def run_again(doing: str, change: Change) -> ProgramRun:
            return self._run_once(doing, run.change.plus(change), waiting, to_repeat or same_work, stop)

        run, again = self._repeat_under_debug_agent(run, run_again)
        if not (run.ran_ahead and place_in_doubt) or run.end.is_ranks_mistake:
            return run
        again = again or run_again("Watching again, and waiting for each kernel", _SERIALISED)
        again = replace(again, end=replace(again.end, kernel=run.end.kernel))
        if again.failed or (not run.end.failure and same_work.reaches_culprit(again.journals)):
            return replace(again, change=run.change)
        if again.was_cut:
            return run
        note = "It passes when each kernel is waited for: suspect a race. The call named may be innocent."
        return replace(run, notes=(*run.notes, note))

    def _repeat_under_debug_agent(
        self, run: ProgramRun, run_again: Callable[[str, Change], ProgramRun]
    ) -> tuple[ProgramRun, ProgramRun | None]:
        """Repeat the first run that has a GPU memory fault under AMD's debug agent, if that is installed.

        Return `run` with the kernel's name, and the new run unless the agent may have spoilt that.
        """
        if self._has_looked_for_agent or not (
            run.end.failure and debug_agent.shows_memory_fault(run.end.log)
        ):
            return run, None
        self._has_looked_for_agent = True
        env = {**self.program.env, **run.change.variables}
        if not (agent := debug_agent.find_agent(self.program.python, run.change.packages, env)):
            return run, None
        with debug_agent.output_folder(self.session.files.temporary) as folder:
            again = run_again(
                "Watching again, under AMD's debug agent", _SERIALISED.plus(agent.change(folder))
            )
            kernel = agent.kernel_in(folder)
        # Any other failure may be the agent's own doing.
        is_usable = not again.end.failure or debug_agent.shows_memory_fault(again.end.log)
        return replace(run, end=replace(run.end, kernel=kernel)), again if is_usable else None
