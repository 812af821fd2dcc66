"""Running a program under the recorder, until it ends, hangs or has run long enough."""

from __future__ import annotations

import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rocmlab.engine.child import Child, Listener
from rocmlab.engine.exits import crashed, describe_exit
from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.capture.journal import OpenCall
from rocmlab.investigation.program.folder import missing_file
from rocmlab.investigation.program.launcher import Setup
from rocmlab.investigation.program.start import Lines, Start, log_of, told_in
from rocmlab.investigation.program.trial import GRACE_S
from rocmlab.investigation.watching.journals import Journals
from rocmlab.knowledge.variables import variables
from rocmlab.model.axes import real, whole
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.model.words import last_line
from rocmlab.worker.recorder.watcher import Orders
from rocmlab.worker.search import FAST, FIND_MODE, PATIENCE

BUSY_SHARE = 0.02  # of one core; the timers of a sleeping process use less
SOCKETS_SHARE = 0.05  # of the time, for reading the machine's table of connections, which can take seconds
_POLL_S, _LOOK_S = 0.1, 0.5  # the second is between readings of the processor time, which list every process
_CHILD_DIED = re.compile(
    r"Fatal Python error: (Segm|Abort|Bus|Illegal|Floating)|Windows fatal exception|killed by signal"
)

# Called as the program runs, with whether it is a server. A text ends the run, and says why.
Look = Callable[[Journals, bool], str]


@dataclass(frozen=True)
class Extent:
    """How much of a program to record."""

    calls: int | None = None
    seconds: float | None = None
    tensors: str = ""  # the folder to save them in
    every_call: bool = False
    named: bool = True  # capture's cases
    waits: bool = False  # for the GPU, after every call
    judges: bool = True


def limits(calls: object, seconds: object) -> tuple[int | None, float | None]:
    """An extent's first two fields, as the user gave them."""
    return (
        None if calls is None else whole("calls", "", None).parse(calls),
        None if seconds is None else real("seconds", "", None, least=0.001).parse(seconds),
    )


@dataclass(frozen=True)
class Outcome:
    """How the program ended. `failure` is empty, or the verdict for it: error, crash, timeout or wrong."""

    message: str
    failure: str = ""
    status: int | None = None  # None if rocmlab stopped it
    log: str = ""  # its standard error
    call: OpenCall | None = None  # of capture's cases, the one in flight
    seconds: float | None = None
    peak_bytes: int | None = None
    stdout: str = ""
    exception: str = ""
    interrupted: bool = False  # by the user
    serves: bool = False  # it waited for connections
    in_search: bool = False  # its timeout came during MIOpen's kernel search, so it may only be slow

    @property
    def details(self) -> dict[str, bool]:
        """For its result, and for that of the call in flight."""
        return {IN_SEARCH: True} if self.in_search else {}

    def result(self, start: Start, setup: Setup | None = None) -> Result:
        """Its message follows the program's name."""
        program, failed, setup = start.program, bool(self.failure), setup or Setup()
        kept = Ending(self.status, self.seconds, self.peak_bytes, failures=int(failed), digest=program.digest)
        example = {"example": True} if program.is_example else {}
        return Result(
            Case(SCRIPT, program.axes, setup.env, setup.switches),
            self.failure or "pass",
            log=self.log if failed else "",
            message=f"{self.message.rstrip('.')}.",
            notes=missing_file(program, self.log) if failed else (),
            details={**asdict(kept), "captured": True, **example, **self.details},
            impact="serious" if self.failure == "wrong" else "",
        )


INTERRUPTED = "was interrupted"


class _Supervision:
    def __init__(self, journals: Journals, extent: Extent, options: Options, look: Look | None) -> None:
        self.journals, self.extent, self.options, self.look = journals, extent, options, look
        self.matches: list[str] = []
        self.serves = self.in_search = False
        self.searched = -math.inf  # when a kernel search was last seen
        self.sockets_due = -math.inf

    def _serves(self, child: Child) -> bool:
        if not self.look or any(one.rank for one in self.journals):  # ranks listen for each other
            self.serves = False
        elif not self.serves:
            asked, self.serves = time.monotonic(), child.listens()
            self.sockets_due = asked + (time.monotonic() - asked) / SOCKETS_SHARE
        return self.serves

    def _hung(self, now: float) -> str:
        """While one call searches, other threads and ranks may be waiting for it."""
        waits, timeout = self.journals.waits, self.options.timeout
        if searches := [wait.since for wait in waits if wait.searches]:
            self.searched = now
            self.in_search = now > min(searches) + PATIENCE * timeout
            late = (
                f"was stopped after {PATIENCE * timeout:g} s in a first call, during MIOpen's kernel search"
            )
            return f"{late} ({FIND_MODE}={FAST} skips it)" if self.in_search else ""
        hung = any(now > max(wait.since, self.searched) + timeout for wait in waits)
        return f"hung for {timeout:g} s" if hung else ""

    def wait(self, child: Child) -> tuple[str, str] | None:
        """The message and the failure, if the program has to be stopped."""
        start = active = looked = unmatched = time.monotonic()
        used, timeout, journals, seconds = 0.0, self.options.timeout, self.journals, self.extent.seconds
        while not child.wait(_POLL_S, self.options.stop):
            now = time.monotonic()
            active = max(now if journals.read() else active, child.heard)
            if now > looked + _LOOK_S:
                before, used = used, child.processor_seconds()
                active = now if abs(used - before) > BUSY_SHARE * (now - looked) else active
                looked = now
                if self.serves or now > self.sockets_due:
                    self._serves(child)
            if hung := self._hung(now):
                return hung, "timeout"
            if looked > max(active, self.searched) + timeout and not self._serves(child):
                return f"hung: no call, no output and no work for {timeout:g} s", "timeout"
            if seconds and now > start + seconds:
                return f"was stopped after {seconds:g} s, as asked", ""
            unmatched = unmatched if self.matches else now
            if journals.events("enough") or now > unmatched + GRACE_S:
                return "", ""
            if self.look and (why := self.look(journals, self.serves)):
                return why, ""
        return None

    def ending(
        self, stopped: tuple[str, str] | None, status: int | None, log: str, exception: str
    ) -> Outcome:
        cases = self.journals.cases
        call = min(cases.open_calls.values(), key=lambda call: call.began, default=None)
        enough = self.journals.events("enough")
        if self.matches and (enough or not status):
            return Outcome(f"printed {self.matches[0]!r}", "wrong", None if enough else status, log)
        if enough:
            return Outcome(f"was stopped after {self.extent.calls:,} call(s), as asked", log=log)
        if stopped:
            interrupted = stopped[0] == INTERRUPTED
            return Outcome(*stopped, None, log, call, interrupted=interrupted, in_search=self.in_search)
        if status == 0:
            return Outcome("ran to its end", "", 0, log)
        how = describe_exit(status).removeprefix("the process ")
        if ((call or self.journals.busy) and not exception) or crashed(status, log):
            return Outcome(how, "crash", status, log, call)
        if self.journals.busy and _CHILD_DIED.search(log):
            return Outcome("lost a process to a crash", "crash", status, log)
        # The exception may have been wrapped in another, or printed by a handler that then gave up.
        shown = (f for text, f in reversed(cases.raised.items()) if text.split(": ", 1)[-1] in log)
        call = cases.raised.get(exception) or next(shown, None)
        return Outcome(f"raised {exception}" if exception else how, "error", status, log, call)


def _both(first: Listener, second: Listener) -> Listener:
    def tell(data: bytes) -> None:
        first(data)
        second(data)

    return tell


def record(
    start: Start,
    extent: Extent,
    options: Options,
    setup: Setup | None = None,
    shown: Sequence[Listener] = (),
    look: Look | None = None,
) -> tuple[Journals, Outcome]:
    """Ctrl-C stops the program, and keeps what it has called so far. So does Cancel, in a capture.

    `shown` are given its standard error and its standard output. By default they are the lab's own.
    """
    program, setup = start.program, setup or Setup()
    with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        (folder := scratch / "journals").mkdir()
        reads: dict[str, str] = {
            name: variable.read for name, variable in variables().items() if extent.named
        }
        wanted = {name: value for name, value in asdict(extent).items() if name != "seconds"}
        env = start.env(setup, scratch)
        inherited = {name: env.get(name, os.environ.get(name)) for name in reads}
        orders = asdict(Orders(str(folder), variables=reads, inherited=inherited, **wanted))
        command = start.command(Case(SCRIPT, {}), setup, scratch, float("inf"), orders=orders)
        journals = Journals(folder)
        watch = _Supervision(journals, extent, options, look)
        listeners = [_both(Lines(program.fail_pattern, watch.matches), one) for one in shown]
        with Child(command, env=env, cwd=start.cwd, scratch=scratch, echo=True, listeners=listeners) as child:
            try:
                stopped = watch.wait(child)
            except KeyboardInterrupt:
                stopped = (INTERRUPTED, "")
            except Stopped:
                if not (extent.named and options.stop.carry_on()):
                    raise
                stopped = (INTERRUPTED, "")
        if not child.seconds and not stopped:
            raise LabError(last_line(child.output) or f"{start.python} cannot be started")
        journals.read()
        raised = told_in(scratch / "told")["exception"]
        exception = exception_line(*raised[:2]) if raised else ""
        outcome = watch.ending(stopped, child.status, log_of(child, scratch), exception)
        if outcome.status == 0 and not outcome.failure and program.check:
            checked = start.checked(outcome.result(start), scratch, options)
            if checked.verdict != "pass":
                outcome = replace(outcome, message=f"ran, and {checked.message}", failure="wrong")
    outcome = replace(outcome, seconds=round(child.seconds, 3), peak_bytes=child.peak_bytes or None)
    return journals, replace(outcome, stdout=child.stdout, exception=exception, serves=watch.serves)
