"""Following the ranks of a running program: who waits for whom, and whether that is a hang."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.rank_wait import (
    BUSY,
    DEADLOCK,
    ELSEWHERE,
    FAILED,
    MISMATCH,
    SILENT,
    SKIPPED,
    STUCK,
    TOGETHER,
    RankWait,
    SeenFromOutside,
    find_wait,
    unrecorded_wait,
)
from rocmlab.investigation.recording.ranks import RankFiles, RankState
from rocmlab.worker.recorder import flight_recorder, journal

ANSWER_S = 3.0  # for the ranks to say where they are
IDLE_SHARE = 0.005  # of one core, that the threads of an idle rank's process group use
HOPELESS = (FAILED, MISMATCH, SKIPPED, DEADLOCK)  # no time helps these waits


class RankMonitor:
    """Follows the ranks of one run. A call or a wait that has lasted `stuck_s` is taken to be stuck."""

    def __init__(self, journals: Journals, stuck_s: float) -> None:
        self._journals, self.stuck_s = journals, stuck_s
        self._files = RankFiles(journals.folder)
        self._last_calls: dict[
            int, tuple[float, float]
        ] = {}  # by process: its count of calls, and since when
        self._now, self._monotonic_now = time.time(), time.monotonic()  # of the last look at the program
        self._has_asked = False
        self.wait: RankWait | None = None

    @property
    def _states(self) -> list[RankState]:
        return [state for ranks in self._files.jobs for state in ranks]

    def ranks_of(self, pids: Collection[int]) -> list[int]:
        """Return the ranks that these processes are."""
        return [state.rank for state in self._states if state.pid in pids]

    def _seen_from_outside(self, failed: Collection[int]) -> SeenFromOutside:
        long_calls = [
            busy
            for busy in self._journals.busy_threads
            if busy.doing != journal.JUDGING and self._monotonic_now - busy.since >= self.stuck_s
        ]
        # A rank is at work if it has made a call in the later half of the others' wait.
        began = min((call.time for state in self._states if (call := state.waits_in)), default=self._now)
        recently = max((began + self._now) / 2, self._now - self.stuck_s)
        return SeenFromOutside(
            failed=failed,
            calling={pid for pid, (_, since) in self._last_calls.items() if since > recently},
            stuck={busy.process.pid for busy in long_calls},
            stuck_on_cpu={busy.process.pid for busy in long_calls if not (busy.on_gpu or busy.is_collective)},
        )

    def read(self) -> None:
        """Take in what the ranks of the running program have written, and work out their `wait`."""
        self._now, self._monotonic_now = time.time(), time.monotonic()
        self._files.read()
        if not (jobs := self._files.jobs):
            return
        for process in self._journals:
            calls = process.header[journal.CALLS]
            if calls != self._last_calls.get(process.pid, (None,))[0]:
                self._last_calls[process.pid] = calls, self._now
        self.wait = find_wait(jobs, self._seen_from_outside(()))

    def ask(self) -> None:
        """Have every living rank say where it is, before the program is stopped. Nothing later is read."""
        self._has_asked, deadline = True, time.monotonic() + ANSWER_S
        self._files.read()
        if not self._states:
            return
        with suppress(OSError):  # the disk is full
            (self._journals.folder / flight_recorder.QUESTION).touch()
        while time.monotonic() < deadline and any(map(_owes_answer, self._states)):
            time.sleep(flight_recorder.POLL_S / 5)
            self._files.read()

    def settle(self, failed: Collection[int]) -> RankWait | None:
        """Return the wait of a run that is over. `failed` has the processes that crashed or had errors."""
        if not self._has_asked:
            self._files.read()
        jobs = self._files.jobs
        self.wait = find_wait(jobs, self._seen_from_outside(failed)) or unrecorded_wait(jobs)
        return self.wait

    @property
    def waited_seconds(self) -> float:
        """How long the collective of `wait` has been waited in."""
        return self._now - self.wait.collective.time if self.wait and self.wait.collective else 0.0

    @property
    def held_up(self) -> set[int]:
        """The processes whose calls cannot return before another rank on this machine has come.

        Those calls are not what hangs, and the processor that they keep spinning does no work.
        """
        wait = self.wait
        if not (wait and wait.missing and all(wait.ranks[rank].pid for rank in wait.missing)):
            return set()
        at_fault = wait.missing if wait.kind in (STUCK, BUSY, ELSEWHERE, SILENT) else ()
        return {
            state.pid
            for state in wait.ranks
            if state.waits_in and state.in_torch and state.rank not in at_fault
        }

    @property
    def idle_share(self) -> float:
        """The share of one core that the ranks use when they do nothing, without those that are held up."""
        return IDLE_SHARE * (len(self._states) - len(self.held_up))

    def hang_seconds(self, idle_s: float, without_calls_s: float, limit_s: float) -> float:
        """Return how long the ranks have waited, if it is time to stop them. Else return 0.

        The program has shown no sign of life for `idle_s`, and has made no call for `without_calls_s`.
        """
        wait, waited = self.wait, self.waited_seconds
        if not wait or wait.kind not in (*HOPELESS, TOGETHER):
            return 0.0
        # A rank that is not inside torch may never wait for a collective that it has started.
        is_hopeless = wait.kind in HOPELESS and any(wait.ranks[rank].in_torch for rank in wait.waiting)
        if is_hopeless and min(waited, idle_s) > self.stuck_s:
            return waited
        return waited if min(waited, without_calls_s) > limit_s else 0.0


def _owes_answer(state: RankState) -> bool:
    return bool(state.pid) and not (state.has_answered or state.has_ended) and psutil.pid_exists(state.pid)
