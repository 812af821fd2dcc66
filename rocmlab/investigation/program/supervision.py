"""Following a running program, until it ends, hangs or has run long enough."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocmlab.engine.child import Child
from rocmlab.engine.log import decoded
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.program.printed import OutputScanner
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.run_end import CALLER, FILES, HELPERS, KEYBOARD, LIMIT, PATTERN
from rocmlab.investigation.recording.run_end import HANG as HANG  # FORWARD
from rocmlab.investigation.recording.run_end import USER as USER  # FORWARD
from rocmlab.model.axes import real, whole
from rocmlab.model.words import last_line
from rocmlab.worker.miopen_search import FAST, FIND_MODE, PATIENCE
from rocmlab.worker.recorder import journal as j

GRACE_S = 3.0  # for a program to end by itself once it has printed its failure
TRACEBACK_S = 1.5  # for it to say where it hangs
HELPERS_S = 5.0  # that processes which it has left behind may sit idle
STUCK_S = 5.0  # a call that has lasted this long when the run is stopped has hung
SETTLE_S = 1.0  # a server that has done nothing for this long has finished its work
LONGEST_BUILD_S = 3600.0
BUSY_SHARE = 0.1  # of one core, for a server; the timers of a sleeping program use less than a fifth of it
SOCKETS_SHARE = 0.05  # of the time, for reading the machine's table of connections, which can take seconds
_POLL_S, _CENSUS_S = 0.1, 0.5  # the second is between looks at the processes, which list all of the machine's
_COMPILER = re.compile(
    r"(cc1\w*|clang.*|hipcc|nvcc|cicc|ptxas|ninja|g?make|g\+\+|gcc|c\+\+|ld(\.\w+)?|cl|link)(\.exe)?"
)


@dataclass(frozen=True)
class Limits:
    """How long a run may go on. Outlasting `run_seconds` or `call_seconds` is a failure."""

    run_seconds: float = math.inf
    call_seconds: float = math.inf  # for one watched call, or a time with no call, no output and no work
    check_seconds: float = 120.0
    calls: int | None = None  # these two only cut the run short, as the user has asked
    seconds: float | None = None


def asked_limits(timeout: float, calls: object, seconds: object) -> Limits:
    """Return the limits of a watched run, from the options as the user gave them."""
    return Limits(
        call_seconds=timeout,
        check_seconds=timeout,
        calls=None if calls is None else whole("calls", "", None).parse(calls),
        seconds=None if seconds is None else real("seconds", "", None, least=0.001).parse(seconds),
    )


@dataclass(frozen=True)
class Halt:
    """Why rocmlab stopped a run. The message follows the program's name."""

    by: str
    message: str = ""
    in_search: bool = False  # a hang came during MIOpen's kernel search, so it may only be slow


class Supervision:
    """Follows one running program, and decides when it must be stopped.

    `until` is called with this object as the program runs. A text from it ends the run, and says why.
    """

    def __init__(
        self,
        limits: Limits,
        journals: Journals,
        reports: Reports,
        waiting: Path,
        pattern: str,
        until: Callable[[Supervision], str] | None,
    ) -> None:
        self.limits, self.journals, self.reports, self.until = limits, journals, reports, until
        self._waiting = waiting  # it exists while the program waits for input
        self.matches: list[str] = []
        self.streams = [OutputScanner(pattern, self.matches) for _ in range(2)]
        self.serves = False  # it waits for connections
        self.calls_before_serving = 0
        self.unwatched: dict[int, str] = {}  # the scripts of Pythons that use torch and never reported
        self.start = self.now = time.monotonic()
        # When there last was a call, any sign of life, much work, a compiler, and a first call's search or
        # build.
        self.called = self.active = self.worked = self.start
        self._compiled = self._prepared = -math.inf
        self._counted, self._sockets_due, self._processor_s = self.start, -math.inf, 0.0
        self._matched = self._exited = self._asked = math.inf

    @property
    def seconds(self) -> float:
        return self.now - self.start

    @property
    def idle_seconds(self) -> float:
        """The seconds since the program last made a torch call or kept a processor busy."""
        return 0.0 if self.journals.waits else max(0.0, self._counted - max(self.called, self.worked))

    def _is_server(self, family: list[psutil.Process]) -> bool:
        """Return whether one of these processes waits for clients on a TCP port.

        The ranks of a process group and their launcher listen for each other from native code, which does not
        count.
        """
        has_ranks, groups = any(one.rank for one in self.journals), self.reports.senders("process_group")
        for process in family:
            with suppress(psutil.Error, OSError, RuntimeError):  # the last two if Windows gives no table
                connections = process.net_connections("tcp")
                ports = {one.laddr.port for one in connections if one.status == psutil.CONN_LISTEN}
                if has_ranks or process.pid in groups:
                    ports &= set(self.reports.told_by(process.pid, "listens"))
                if ports:
                    return True
        return False

    def _note_unwatched(self, process: psutil.Process) -> None:
        if process.pid in self.reports.pythons or process.pid in self.unwatched:
            return
        if any("torch_cpu" in library.path for library in process.memory_maps()):
            self.reports.read()  # a fork has torch before it has reported
            if process.pid not in self.reports.pythons and time.time() > process.create_time() + _CENSUS_S:
                self.unwatched[process.pid] = next((w for w in process.cmdline() if w.endswith(".py")), "")

    def _take_census(self, child: Child) -> None:
        family, used = child.family(), 0.0
        for process in family:
            with suppress(psutil.Error, OSError):
                used += sum(process.cpu_times()[:4])
                name = process.name().lower()
                self._compiled = self.now if _COMPILER.fullmatch(name) else self._compiled
                if self.journals.watched and sys.platform != "darwin":
                    self._note_unwatched(process)
        share = abs(used - self._processor_s) / max(self.now - self._counted, _POLL_S)
        self.active = self.now if share > BUSY_SHARE / 5 else self.active
        self.worked = self.now if share > BUSY_SHARE else self.worked
        self._processor_s, self._counted = used, self.now
        if self.until and (self.now > self._sockets_due or self.serves):
            self.reports.read()  # a process group is reported before it listens
            sure = self.serves and self.reports["listens"] and not self.reports["process_group"]
            serves = bool(sure) or self._is_server(family)
            self.serves = serves and not child.only_helpers_left
            self._sockets_due = self.now + (time.monotonic() - self.now) / SOCKETS_SHARE

    def _look(self, child: Child, census: bool) -> None:
        self.now, listened = time.monotonic(), bool(self.reports["listens"])
        self.reports.read()
        self.called = self.now if self.journals.read(retire=True) else self.called
        self.active = max(self.active, self.called, child.heard)
        if not (self.serves or listened):
            self.calls_before_serving = self.journals.calls
        if census and self.now > self._counted + _CENSUS_S:
            self._take_census(child)

    def _hang(self, child: Child) -> Halt | None:
        """Return a halt if the program hangs, or has built kernels for too long. Else return None.

        While one call searches or builds its kernels, other threads and ranks may be waiting for it.
        """
        waits, limit, now = self.journals.waits, self.limits.call_seconds, self.now
        if searches := [wait.since for wait in waits if wait.searches]:
            self._prepared = now
            if now > min(searches) + PATIENCE * limit:
                late = (
                    f"was stopped after {PATIENCE * limit:g} s in a first call, during MIOpen's kernel search"
                )
                return Halt(HANG, f"{late} ({FIND_MODE}={FAST} skips it)", in_search=True)
        for wait in waits:
            lasted, compiles = now - wait.since, self._compiled > max(wait.since, now - limit)
            prints = wait.first and child.heard > max(wait.since, now - limit)
            if compiles or (prints and wait.foreign):
                self._prepared = now
                if lasted > max(LONGEST_BUILD_S, limit):
                    return Halt(LIMIT, f"was stopped after {lasted:.0f} s in a call that was still building")
            elif (prints or (wait.first and wait.foreign)) and lasted < PATIENCE * limit:
                self._prepared = max(self._prepared, now - limit + _CENSUS_S)
        for wait in waits:
            if now > max(wait.since, self._prepared) + (GRACE_S if wait.invalid else limit):
                return Halt(HANG, f"hung for {now - wait.since if wait.invalid else limit:.3g} s")
        if self._counted > max(self.active, self._prepared) + limit and not self.serves:
            return Halt(HANG, f"hung: no call, no output and no work for {limit:g} s")
        return None

    def _input_wait(self, hidden: bool) -> Halt | None:
        """Return a halt if the program has waited too long for input that nobody can type.

        At a keyboard the time limits stand still, and a question that the run would hide is shown.
        """
        if os.isatty(0):
            if hidden and self._asked < self.now - SETTLE_S:
                question = last_line(decoded(self.streams[1].tail)) or last_line(
                    decoded(self.streams[0].tail)
                )
                print(f"\nThe program asks: {question}", end=" ", file=sys.stderr, flush=True)
                self._asked = math.nan  # it is shown once
            self.start, self.active = self.start + _POLL_S, self.now
        elif self.now > self._asked + min(self.limits.call_seconds, self.limits.run_seconds - SETTLE_S):
            return Halt(KEYBOARD)
        return None

    def _helpers_halt(self) -> Halt | None:
        self._exited = min(self._exited, self.now)
        idle = self._counted > max(self.active, self._exited) + HELPERS_S
        late = self.now > max(self.called, self._exited) + min(
            self.limits.call_seconds, self.limits.run_seconds
        )
        return Halt(HELPERS) if (idle and not self.journals.waits) or late else None

    def _reason_to_stop(self, child: Child, hidden: bool, insists: bool) -> Halt | None:
        limits = self.limits
        self._matched = min(self._matched, self.now) if self.matches else math.inf
        if insists and self.reports["unprotected"]:
            return Halt(FILES)
        if self.journals.events("enough"):
            return Halt(LIMIT, f"was stopped after {limits.calls:,} call(s), as asked")
        if limits.seconds and self.seconds > limits.seconds:
            return Halt(LIMIT, f"was stopped after {limits.seconds:g} s, as asked")
        if self.now > self._matched + GRACE_S:  # a training run would go on for hours with its NaN
            return Halt(PATTERN)
        if child.only_helpers_left and not self.journals.waits:
            return self._helpers_halt()
        if self._waiting.exists():
            self._asked = self.now if self._asked == math.inf else self._asked
            if (halt := self._input_wait(hidden)) or os.isatty(0):
                return halt
            self.active = self.now
        else:
            self._asked = math.inf
        if self.seconds > limits.run_seconds + TRACEBACK_S:
            return (
                Halt(KEYBOARD)
                if self._waiting.exists()
                else Halt(HANG, f"timed out after {limits.run_seconds:g} s")
            )
        if self.journals.watched and (hang := self._hang(child)):
            return hang
        why = self.until and self.until(self)
        return Halt(CALLER, why) if why else None

    def _settle(self, child: Child) -> None:
        """Learn whether a server that the user has stopped was at work."""
        deadline = time.monotonic() + 2 * SETTLE_S + _CENSUS_S
        while self.idle_seconds < SETTLE_S and time.monotonic() < deadline and not child.wait(_POLL_S):
            self._look(child, census=True)

    def wait(self, child: Child, stop: Stop, hidden: bool, insists: bool) -> Halt | None:
        """Return why the program has to be stopped, or None once it has ended.

        `hidden` says that its output is not shown, and `insists` that it may not change an unprotected file.
        Ctrl-C, or a stop that is not final, ends only a watched run. It is raised otherwise.
        """
        self.start = time.monotonic()
        try:
            while not child.wait(_POLL_S, stop):
                self._look(child, census=self.journals.watched or child.only_helpers_left)
                if halt := self._reason_to_stop(child, hidden, insists):
                    return halt
        except (KeyboardInterrupt, Stopped) as interruption:
            if not self.journals.watched or (isinstance(interruption, Stopped) and not stop.carry_on()):
                raise
            self._look(child, census=True)
            if self.serves:
                self._settle(child)
            is_done = self.serves and self.idle_seconds >= SETTLE_S
            return Halt(USER, "was stopped once it had no more work" if is_done else "was interrupted")
        return None

    def stuck_call_seconds(self) -> float:
        """Return how long the oldest call in flight has lasted, if that is a hang and no search or build."""
        if self._prepared > self.now - _CENSUS_S - STUCK_S:
            return 0.0
        calls = (busy.since for busy in self.journals.live_calls if busy.doing != j.JUDGING)
        lasted = self.now - min(calls, default=self.now)
        return lasted if lasted >= STUCK_S else 0.0
