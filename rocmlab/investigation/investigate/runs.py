"""The watched runs of one investigation: how long each goes on, and when one is repeated to see more."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from rocmlab.engine import activity
from rocmlab.engine.child import Listener
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.investigate.monitor import RunMonitor, ServerUser, WorkToRepeat
from rocmlab.investigation.investigate.request import FrontEnd
from rocmlab.investigation.program import debug_agent
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import ProgramRun, Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits
from rocmlab.investigation.recording.run_end import USER
from rocmlab.ops.aten.judge import LIBRARY_FAILURE
from rocmlab.worker.recorder.journal import JUDGING

TO_FINISH_S = 120.0  # how much longer than a first run that was cut short a changed program gets to finish
LEAST_CALL_S = 10.0  # the shortest limit on a call, however soon the user has taken one for hung
_SERIALISED = Change(switches={"serialize": "on"})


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
        user = ServerUser(self.front_end.show_address, self.any_request, self.needs_person)
        monitor = RunMonitor(doing, to_repeat, 0 if brief else enough_s, user)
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
