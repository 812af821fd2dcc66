"""How a run ended: the one place that sorts an ending into error, crash, timeout and wrong."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from rocmlab.engine.child import Child
from rocmlab.engine.exits import crashed, how_it_ended
from rocmlab.investigation.program import printed, supervision
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.program.supervision import Halt, Supervision
from rocmlab.investigation.recording import run_end
from rocmlab.investigation.recording.capture_journal import OpenCall
from rocmlab.investigation.recording.run_end import CAUGHT as CAUGHT  # FORWARD
from rocmlab.investigation.recording.run_end import CHECK as CHECK  # FORWARD
from rocmlab.investigation.recording.run_end import LAUNCHER as LAUNCHER  # FORWARD
from rocmlab.investigation.recording.run_end import PATTERN as PATTERN  # FORWARD
from rocmlab.investigation.recording.run_end import USAGE as USAGE  # FORWARD
from rocmlab.investigation.recording.run_end import RunEnd as RunEnd  # FORWARD
from rocmlab.model.errors import exception_line
from rocmlab.model.words import last_line
from rocmlab.worker.recorder import journal as j

_FROM_A_LAUNCHER = re.compile(
    r"(CalledProcessError|ChildFailedError|Process(Exited|Raised)Exception|BrokenProcessPool|EngineDeadError"
    r"|Ray(Task|Actor)Error|WorkerCrashedError)\b"
    r"|.*(Engine core initialization failed|DataLoader worker .* (exited|is killed))"
)
_NO_KEYBOARD = "asked for input, and had no keyboard"


def _first_open_call(watch: Supervision) -> OpenCall | None:
    return min(watch.journals.cases.open_calls.values(), key=lambda call: call.began, default=None)


def _hung(end: RunEnd, watch: Supervision, message: str) -> RunEnd:
    end = replace(end, in_flight=tuple(watch.journals.live_calls), call=_first_open_call(watch))
    return end.failed("timeout", message)


def _crash(end: RunEnd, watch: Supervision, pids: set[int]) -> RunEnd:
    """Add the calls that these processes were making. A thread that did not crash is innocent."""
    threads = printed.crashed_threads(end.log)
    calls = [busy for busy in watch.journals.busy if busy.process.pid in pids]
    suspects = [busy for busy in calls if not threads or busy.thread in threads or busy.doing == j.JUDGING]
    call = _first_open_call(watch) if watch.reports.main in pids and (suspects or not calls) else None
    own = bool(suspects) and suspects[0].thread in threads
    return replace(end, in_flight=tuple(suspects), in_own_thread=own, call=call)


def _dead_child(end: RunEnd, watch: Supervision) -> RunEnd | None:
    """Return the failure if a child Python has crashed, whatever the program made of that."""
    dead, reports = watch.reports.dead_children, watch.reports
    # Windows prints a "fatal exception" also where a library handles it, so there only a status counts.
    seen_in_log = printed.CRASH.search(end.log) or (end.status and "Windows fatal exception" in end.log)
    if not (dead or seen_in_log):
        return None
    ended = {process.pid for process in watch.journals} - reports.ended_on_purpose - {reports.main}
    how = how_it_ended(next(iter(dead.values()))) if dead else "crashed"
    message = f"lost a process, which {how}"
    end = replace(_crash(end, watch, set(dead) or ended), exception="")
    return end.failed("crash", message, f"a process of its own {how}", run_end.CHILD)


def _childs_exception(end: RunEnd, reports: Reports) -> str:
    for name, text in reports["child_exception"][:1]:
        return exception_line(name, text)
    return next((one for one in printed.exceptions_in(end.log) if not _FROM_A_LAUNCHER.match(one)), "")


def _exited_badly(end: RunEnd, watch: Supervision) -> RunEnd:
    assert end.status is not None
    how = "aborted" if end.status == 3 and crashed(3, end.log) else how_it_ended(end.status)
    own_call = any(busy.process.pid == watch.reports.main for busy in watch.journals.busy)
    if crashed(end.status, end.log):
        return _crash(end, watch, {watch.reports.main}).failed("crash", how, f"the process {how}")
    if lost := _dead_child(end, watch):
        return lost
    if usage := printed.usage_message(end.log, end.stdout, bool(end.exception)):
        said = last_line(usage)
        return replace(end, usage=usage).failed(
            "error", f"needs other arguments: {said}", said, run_end.USAGE
        )
    if (own_call or _first_open_call(watch)) and not end.exception:  # a library has ended the process
        return _crash(end, watch, {watch.reports.main}).failed("crash", how, f"the process {how}")
    if end.exception.startswith("EOFError: EOF when reading a line"):
        return end.failed("error", _NO_KEYBOARD, f"it {_NO_KEYBOARD}: {end.exception}", run_end.KEYBOARD)
    if _FROM_A_LAUNCHER.match(end.exception):
        if not (inner := _childs_exception(end, watch.reports)):
            return end.failed("error", f"raised {end.exception}", end.exception, run_end.LAUNCHER)
        end = replace(end, exception=inner)
    # The exception may have been wrapped in another, or printed by a handler that then gave up.
    raised = watch.journals.cases.raised
    shown = (call for text, call in reversed(raised.items()) if text.split(": ", 1)[-1] in end.log)
    end = replace(end, call=raised.get(end.exception) or next(shown, None))
    if end.exception:
        return end.failed("error", f"raised {end.exception}", end.exception)
    said = last_line(end.log)
    return end.failed("error", how, f"the process {how}" + (said and f": {said}"))


def _caught(end: RunEnd, watch: Supervision) -> RunEnd | None:
    """Return the failure if the program outlived an error: one that it printed, a child's, or a kernel's."""
    children = (exception_line(*told) for told in watch.reports["child_exception"] if "Import" not in told[0])
    refused = (
        f"IndexError: {event['invalid']}" for _, event in watch.journals.events("invalid") if event["refused"]
    )
    for text in (stream.errors for stream in watch.streams):
        if error := printed.caught_error_in(text):
            end = end if error in end.log else replace(end, log=f"{end.log}\n{text}".lstrip())
            break
    else:
        error = watch.journals.first_kernel_error() or next(refused, "") or next(children, "")
    if not error:
        return None
    return replace(end, exception=error).failed(
        "error", f"went on after an error: {error}", cause=run_end.CAUGHT
    )


def classify(watch: Supervision, child: Child, halt: Halt | None, log: str) -> RunEnd:
    """Return how a run ended, before its check command. `halt` says why rocmlab stopped it, if it did."""
    by = halt.by if halt else ""
    exception = "".join(exception_line(*told) for told in watch.reports["exception"][:1])
    status = child.status if by in ("", run_end.HELPERS, run_end.PATTERN) else None
    idle_server = watch.serves and watch.idle_seconds >= supervision.SETTLE_S
    end = RunEnd(
        halt.message if halt and status is None else "ran to its end",
        status=status,
        stopped_by=by,
        time=watch.now,
        log=log,
        stdout=child.stdout,
        exception=exception if status else "",
        in_search=bool(halt and halt.in_search),
        finished=status == 0 or (idle_server and by in (run_end.USER, run_end.CALLER)),
    )
    if watch.matches and not status:
        return end.failed("wrong", f"printed {watch.matches[0]!r}", cause=run_end.PATTERN)
    if by == run_end.KEYBOARD:
        return end.failed("error", _NO_KEYBOARD, cause=run_end.KEYBOARD)
    if by == run_end.HANG:
        return _dead_child(end, watch) or _hung(end, watch, end.message)
    if status is not None and child.seconds > watch.limits.run_seconds and not os.isatty(0):
        return end.failed("timeout", f"timed out after {watch.limits.run_seconds:g} s")
    if status:
        return _exited_badly(end, watch)
    if by in (run_end.USER, run_end.LIMIT) and (lasted := watch.stuck_call_seconds()):
        return _hung(end, watch, f"had hung for {lasted:.0f} s when it was stopped")
    return _dead_child(end, watch) or _caught(end, watch) or end
