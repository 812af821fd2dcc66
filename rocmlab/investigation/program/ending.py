"""How a run ended: the one place that sorts an ending into error, crash, timeout and wrong."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from rocmlab.engine.child import Child
from rocmlab.engine.exits import has_crashed, how_it_ended
from rocmlab.investigation.program import printed
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.program.supervision import Halt, Supervision
from rocmlab.investigation.recording import run_end
from rocmlab.investigation.recording.run_end import RunEnd
from rocmlab.model.errors import exception_line
from rocmlab.model.words import last_line
from rocmlab.worker.recorder import journal

_FROM_A_LAUNCHER = re.compile(
    r"(CalledProcessError|ChildFailedError|Process(Exited|Raised)Exception|BrokenProcessPool|EngineDeadError"
    r"|Ray(Task|Actor)Error|WorkerCrashedError)\b"
    r"|.*(Engine core initialization failed|DataLoader worker .* (exited|is killed))"
)
_ENDS_A_SERVER = (run_end.USER, run_end.CALLER, run_end.SERVED)
_NO_KEYBOARD = "asked for input, and had no keyboard"


def _as_hang(end: RunEnd, supervision: Supervision, message: str) -> RunEnd:
    """Return the ending as a timeout, with the calls that were still running."""
    end = replace(end, in_flight=tuple(supervision.journals.live_calls))
    return end.failed("timeout", message)


def _with_crashed_calls(end: RunEnd, supervision: Supervision, pids: set[int]) -> RunEnd:
    """Return the ending with the calls that these processes were making when they crashed.

    Where the log names the thread that crashed, the calls of the other threads are left out.
    """
    threads = printed.crashed_threads(end.log)
    calls = [busy for busy in supervision.journals.busy_threads if busy.process.pid in pids]
    suspects = [
        busy for busy in calls if not threads or busy.thread in threads or busy.doing == journal.JUDGING
    ]
    in_own_thread = bool(suspects) and suspects[0].thread in threads
    return replace(end, in_flight=tuple(suspects), in_own_thread=in_own_thread)


def _as_own_crash(end: RunEnd, supervision: Supervision, how: str) -> RunEnd:
    """Return the ending as a crash of the program's first process."""
    end = _with_crashed_calls(end, supervision, {supervision.reports.main})
    return end.failed("crash", how, f"the process {how}")


def _lost_child(end: RunEnd, supervision: Supervision) -> RunEnd | None:
    """Return the failure if a child Python has crashed, whatever the program made of that."""
    dead, reports = supervision.reports.dead_children, supervision.reports
    # Windows prints a "fatal exception" also where a library handles it, so there only a status counts.
    seen_in_log = printed.CRASH.search(end.log) or (end.status and "Windows fatal exception" in end.log)
    if not (dead or seen_in_log):
        return None
    ended = {process.pid for process in supervision.journals} - reports.ended_on_purpose - {reports.main}
    how = how_it_ended(next(iter(dead.values()))) if dead else "crashed"
    message = f"lost a process, which {how}"
    end = replace(_with_crashed_calls(end, supervision, set(dead) or ended), exception="")
    return end.failed("crash", message, f"a process of its own {how}", run_end.CHILD)


def _childs_exception(end: RunEnd, reports: Reports) -> str:
    """Return the exception of the child whose failure a launcher has passed on, or nothing."""
    if reported := reports["child_exception"]:
        return exception_line(*reported[0])
    return next((text for text in printed.exceptions_in(end.log) if not _FROM_A_LAUNCHER.match(text)), "")


def _exited_badly(end: RunEnd, supervision: Supervision) -> RunEnd:
    """Return the failure of a program that ended by itself with a status other than 0."""
    assert end.status is not None
    how = "aborted" if end.status == 3 and has_crashed(3, end.log) else how_it_ended(end.status)
    was_in_a_call = any(
        busy.process.pid == supervision.reports.main for busy in supervision.journals.busy_threads
    )
    if has_crashed(end.status, end.log):
        return _as_own_crash(end, supervision, how)
    if lost := _lost_child(end, supervision):
        return lost
    if usage := printed.usage_message(end.log, end.stdout, bool(end.exception)):
        last = last_line(usage)
        return replace(end, usage=usage).failed(
            "error", f"needs other arguments: {last}", last, run_end.USAGE
        )
    if was_in_a_call and not end.exception:  # a library has ended the process
        return _as_own_crash(end, supervision, how)
    if end.exception.startswith("EOFError: EOF when reading a line"):
        return end.failed("error", _NO_KEYBOARD, f"it {_NO_KEYBOARD}: {end.exception}", run_end.KEYBOARD)
    if _FROM_A_LAUNCHER.match(end.exception):
        if not (inner := _childs_exception(end, supervision.reports)):
            return end.failed("error", f"raised {end.exception}", end.exception, run_end.LAUNCHER)
        end = replace(end, exception=inner)
    if end.exception:
        return end.failed("error", f"raised {end.exception}", end.exception)
    reason = f"the process {how}"
    if last := last_line(end.log):
        reason += f": {last}"
    return end.failed("error", how, reason)


def _outlived_error(end: RunEnd, supervision: Supervision) -> RunEnd | None:
    """Return the failure if the program outlived an error: one that it printed, a child's, or a kernel's."""
    children = (
        exception_line(name, text)
        for name, text in supervision.reports["child_exception"]
        if "Import" not in name
    )
    refused = (
        f"IndexError: {event['invalid']}"
        for _, event in supervision.journals.events("invalid")
        if event["refused"]
    )
    for stream in supervision.streams:
        if error := stream.caught_error:
            if error not in end.log:
                end = replace(end, log=f"{end.log}\n{stream.errors}".lstrip())
            break
    else:
        error = supervision.journals.first_kernel_error() or next(refused, "") or next(children, "")
    if not error:
        return None
    return replace(end, exception=error).failed(
        "error", f"went on after an error: {error}", cause=run_end.CAUGHT
    )


def classify(supervision: Supervision, child: Child, halt: Halt | None, log: str) -> RunEnd:
    """Return how a run ended, before its check command. `halt` says why rocmlab stopped it, if it did."""
    stopped_by = halt.by if halt else ""
    exceptions = supervision.reports["exception"]
    status = child.status if stopped_by in ("", run_end.HELPERS, run_end.PATTERN) else None
    end = RunEnd(
        halt.message if halt and status is None else "ran to its end",
        status=status,
        stopped_by=stopped_by,
        time=supervision.now,
        log=log,
        stdout=child.stdout,
        exception=exception_line(*exceptions[0]) if status and exceptions else "",
        in_search=bool(halt and halt.in_search),
        limit_s=halt.limit_s if halt else None,
        finished=status == 0 or (supervision.is_resting and stopped_by in _ENDS_A_SERVER),
    )
    if supervision.matches and not status:
        return end.failed("wrong", f"printed {supervision.matches[0]!r}", cause=run_end.PATTERN)
    if stopped_by == run_end.KEYBOARD:
        return end.failed("error", _NO_KEYBOARD, cause=run_end.KEYBOARD)
    if stopped_by == run_end.HANG:
        return _lost_child(end, supervision) or _as_hang(end, supervision, end.message)
    if status is not None and child.seconds > supervision.limits.run_seconds and not os.isatty(0):
        return end.failed("timeout", f"timed out after {supervision.limits.run_seconds:g} s")
    if status:
        return _exited_badly(end, supervision)
    if stopped_by in (run_end.USER, run_end.LIMIT) and (lasted := supervision.stuck_call_seconds()):
        return _as_hang(end, supervision, f"had hung for {lasted:.0f} s when it was stopped")
    return _lost_child(end, supervision) or _outlived_error(end, supervision) or end
