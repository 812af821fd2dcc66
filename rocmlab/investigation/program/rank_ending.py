"""What the ranks' wait says of how a run ended: whether it hung, and which rank is the cause."""

from __future__ import annotations

import re
from dataclasses import replace

from rocmlab.investigation.program.ranks import HOPELESS
from rocmlab.investigation.program.supervision import Supervision
from rocmlab.investigation.recording import rank_wait, run_end
from rocmlab.investigation.recording.rank_wait import RankWait
from rocmlab.investigation.recording.ranks import PEER_ERROR
from rocmlab.investigation.recording.run_end import RunEnd
from rocmlab.worker.recorder.flight_recorder import QUIET_S

_WATCHDOG = "Watchdog caught collective operation timeout"  # torch then aborts the rank that waits
# Gloo aborts a rank that is sent more than it expects, before that rank can say where it is.
_TOO_MUCH_DATA = re.compile(
    r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected size"
)
_IN_COLLECTIVE = re.compile(r'distributed_c10d\.py", line \d+ in (\w+)')  # in the stack that a crash prints


def _failed_processes(supervision: Supervision) -> set[int]:
    """Return the processes that have crashed, exited with an error, or had one from a kernel."""
    reports, raised = supervision.reports, supervision.journals.events("raised")
    exited = (reports.pythons.get(pid, pid) for pid, status in reports["child_ended"] if status > 0)
    had_errors = (process.pid for process, event in raised if event["blame"] == "kernel")
    return {*reports.dead_children, *exited, *had_errors}


def _had_hung_when_stopped(wait: RankWait, supervision: Supervision) -> bool:
    """Return whether a wait that the user has cut short would not have ended. A rank at work may yet come."""
    waited, stuck_s = supervision.ranks.waited_seconds, supervision.ranks.stuck_s
    if wait.kind in (rank_wait.MISMATCH, rank_wait.SKIPPED):
        return waited >= QUIET_S
    if wait.kind == rank_wait.TOGETHER:
        return waited >= stuck_s
    is_idle = supervision.now - supervision.active >= stuck_s
    return wait.kind in (*HOPELESS, rank_wait.ELSEWHERE, rank_wait.STUCK) and is_idle and waited >= stuck_s


def _blaming_missing_rank(end: RunEnd, wait: RankWait, supervision: Supervision) -> RunEnd:
    """Return a hang, or a failure for lack of another rank, with that rank's error or call as its cause."""
    missing = [wait.ranks[rank] for rank in wait.missing]
    # The workers of a server wait in a collective whenever it has nothing for them to do.
    if wait.is_programs_own and not (supervision.serves and wait.kind == rank_wait.ELSEWHERE):
        failure = "timeout" if end.failure == "crash" else end.failure
        message = "timed out in a collective" if end.failure == "crash" else end.message
        return replace(end, in_flight=()).failed(failure, message, cause=run_end.COLLECTIVE)
    errors = [state.error for state in missing if state.error and not PEER_ERROR.search(state.error)]
    if wait.kind == rank_wait.FAILED and errors:
        return replace(end, exception=errors[0], in_flight=()).failed(
            "error", f"raised {errors[0]}", errors[0]
        )
    if wait.kind == rank_wait.TOGETHER and wait.collective and end.failure == "timeout":
        return end.failed(
            "timeout", f"{end.message}, with every rank in one {wait.collective.backend.upper()} collective"
        )
    pids = {state.pid for state in missing}
    calls = tuple(busy for busy in supervision.journals.busy_threads if busy.process.pid in pids)
    if wait.kind == rank_wait.STUCK and (calls or end.failure == "timeout"):
        message = end.message if end.failure == "timeout" else "hung until a collective timed out"
        return replace(end, exception="", in_flight=calls).failed("timeout", message)
    return end


def _as_mismatch_of_sizes(end: RunEnd, wait: RankWait | None, supervision: Supervision) -> RunEnd:
    """Return the ending of a program in which Gloo has aborted a rank, as that program's own error."""
    aborted = supervision.ranks.ranks_of(supervision.reports.dead_children)
    who = f"rank {aborted[0]}" if aborted else "a rank"
    collective = "".join(_IN_COLLECTIVE.findall(end.log)[:1]) or "a collective"
    message = f"lost {who}, to which another rank sent more data in {collective} than it expected"
    mismatch = wait if wait and wait.kind == rank_wait.MISMATCH else None
    end = replace(end, exception="", in_flight=(), ranks=mismatch)
    return end.failed("error", message, cause=run_end.COLLECTIVE)


def with_ranks(end: RunEnd, supervision: Supervision) -> RunEnd:
    """Return the ending with what its ranks waited for, where that bears on it."""
    wait = supervision.ranks.settle(_failed_processes(supervision))
    if end.failure in ("crash", "error") and _TOO_MUCH_DATA.search(end.log):
        return _as_mismatch_of_sizes(end, wait, supervision)
    if not wait:
        return end
    if end.stopped_by in (run_end.USER, run_end.LIMIT) and not (end.finished or end.failure):
        waited = supervision.ranks.waited_seconds
        if not _had_hung_when_stopped(wait, supervision):
            return replace(end, ranks=wait) if waited >= QUIET_S else end
        end = end.failed("timeout", f"had hung for {waited:.0f} s when it was stopped")
    lost_a_rank = PEER_ERROR.search(end.exception) or (end.failure == "crash" and _WATCHDOG in end.log)
    if end.failure == "timeout" or (end.failure and lost_a_rank):
        return replace(_blaming_missing_rank(end, wait, supervision), ranks=wait)
    return replace(end, ranks=wait) if end.failure and wait.kind == rank_wait.FAILED else end
