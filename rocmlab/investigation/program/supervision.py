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
from rocmlab.investigation.program.ranks import RankMonitor
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.run_end import (
    CALLER,
    FILES,
    HANG,
    HELPERS,
    KEYBOARD,
    LIMIT,
    PATTERN,
    SERVED,
    UNASKED,
    USER,
)
from rocmlab.investigation.serving.pictures import Picture, last_picture
from rocmlab.investigation.serving.server import ServerRun
from rocmlab.model.axes import real_number, whole_number
from rocmlab.model.words import last_line
from rocmlab.worker.miopen_search import FAST, FIND_MODE, PATIENCE
from rocmlab.worker.recorder import journal

GRACE_S = 3.0  # for a program to end by itself once it has printed its failure
TRACEBACK_S = 1.5  # for it to say where it hangs
HELPERS_S = 5.0  # that processes which it has left behind may sit idle
STUCK_S = 5.0  # a call that has lasted this long when the run is stopped has hung
SETTLE_S = 1.0  # a server that has done nothing for this long when the user stops it was not at work
UNASKED_S = 3.0  # an unwatched program that listens, and rests for this long, waits for requests
LONGEST_BUILD_S = 3600.0
BUSY_SHARE = 0.1  # of one core, for a server; the timers of a sleeping program use less than a fifth of it
SOCKETS_SHARE = 0.05  # of the time, for reading the machine's table of connections, which can take seconds
_POLL_S = 0.1
_TICKS_S = 0.03  # processor time is counted in ticks, so a sleeping program can seem to use this much at once
_CENSUS_S = 0.5  # between looks at the program's processes, each of which lists all of the machine's
_COMPILER = re.compile(
    r"(cc1\w*|clang.*|hipcc|nvcc|cicc|ptxas|ninja|g?make|g\+\+|gcc|c\+\+|ld(\.\w+)?|cl|link)(\.exe)?"
)


@dataclass(frozen=True)
class Limits:
    """How long a run may go on. Outlasting `run_seconds` or `call_seconds` is a failure."""

    run_seconds: float = math.inf
    call_seconds: float = math.inf  # for one watched call, or a time with no call, no output and no work
    check_seconds: float = 120.0
    calls: int | None = None  # this and `seconds` only cut the run short, as the user has asked
    seconds: float | None = None


def asked_limits(timeout: float, calls: object, seconds: object) -> Limits:
    """Return the limits of a watched run, from the options as the user gave them."""
    return Limits(
        call_seconds=timeout,
        check_seconds=timeout,
        calls=None if calls is None else whole_number("calls", "", None).parse(calls),
        seconds=None if seconds is None else real_number("seconds", "", None, least=0.001).parse(seconds),
    )


@dataclass(frozen=True)
class Halt:
    """Why rocmlab stopped a run. The message follows the program's name."""

    by: str
    message: str = ""
    in_search: bool = False  # a hang came during MIOpen's kernel search, so it may only be slow
    limit_s: float | None = None  # the time that this search was allowed


class Supervision:
    """Follows one running program, and decides when it must be stopped.

    `until` is called with this object as the program runs. A text from it ends the run, and says why.
    `written` returns the files that the program has written so far. With `wants_recording`, a server is
    stopped once it waits for requests.
    """

    def __init__(
        self,
        limits: Limits,
        journals: Journals,
        reports: Reports,
        waiting: Path,
        scanner: Callable[[list[str]], OutputScanner],
        server: ServerRun,
        written: Callable[[], list[Path]],
        until: Callable[[Supervision], str] | None,
        wants_recording: bool,
    ) -> None:
        self.server, self._written, self._wants_recording = server, written, wants_recording
        self._start_time = self._seen_time = time.time()
        self.limits, self.journals, self.reports, self.until = limits, journals, reports, until
        self.ranks = RankMonitor(journals, STUCK_S)
        self._input_marker = waiting  # it exists while the program waits for input
        self.matches: list[str] = []
        self.streams = [scanner(self.matches) for _ in range(2)]
        self.serves = False  # it waits for connections
        self.calls_before_serving = 0
        self.unwatched: dict[int, str] = {}  # the scripts of Pythons that use torch and never reported
        self.start = self.now = time.monotonic()
        # All of these are by `time.monotonic`.
        self.called = self.start  # the last watched call
        self.active = self.start  # the last sign of life of any kind
        self.worked = self.start  # the last time that it kept a processor busy
        self._last_compiler_time = -math.inf
        self._last_preparation_time = -math.inf  # when a first call was last seen to search or build kernels
        self._census_time = self.start  # the last look at its processes
        self._sockets_due, self._listens_natively = -math.inf, False
        self._match_time = math.inf  # when the failure pattern was printed
        self._exit_time = math.inf  # when its first process ended and left others behind
        self._question_time = math.inf  # since when it has waited for input
        self._question_is_shown = False
        self._printed_before_requests = [0, 0]  # bytes of each stream
        self._processor_seconds = 0.0  # that its processes had used at the last census
        self._surplus_s = 0.0  # of those, lately, beyond what a sleeping program uses

    @property
    def seconds(self) -> float:
        """How long the program has run, without the time that it has waited at a keyboard."""
        return self.now - self.start

    @property
    def idle_seconds(self) -> float:
        """The seconds since the program last made a torch call or kept a processor busy."""
        return (
            0.0
            if self.journals.unfinished_calls
            else max(0.0, self._census_time - max(self.called, self.worked))
        )

    @property
    def is_resting(self) -> bool:
        """Whether it is a server that has no work left."""
        is_idle = self.idle_seconds >= SETTLE_S and not self.server.owes_work
        return self.serves and (self.server.is_done or is_idle)

    @property
    def seconds_after_work(self) -> float:
        """How long a server has rested since its requests were answered. That is no part of its time."""
        is_answered = self.server.was_asked and not self.server.owes_work
        return max(0.0, self._seen_time - self.server.last_activity) if is_answered else 0.0

    def picture(self) -> Picture | None:
        """Return the last picture that the program has drawn: for a server, since it was given work."""
        since = self.server.began if self.serves or self.server.was_asked else self._start_time
        return last_picture(self._written(), self.server.workload.tape.exchanges, since)

    def _is_server(self, family: list[psutil.Process]) -> bool:
        """Return whether one of these processes waits for clients on a TCP port."""
        self.reports.read()  # a process group is reported before it listens
        if {pid for pid, _ in self.reports.open_ports} & {process.pid for process in family}:
            return True
        if self.now > self._sockets_due and (self.until or not self.server.needs_person):
            self._listens_natively = self._has_native_listener(family)
            self._sockets_due = self.now + (time.monotonic() - self.now) / SOCKETS_SHARE
        return self._listens_natively

    def _has_native_listener(self, family: list[psutil.Process]) -> bool:
        """Return whether native code listens in one of these processes.

        The ranks of a process group and their launcher listen for each other in that way, and do not count.
        """
        if any(process_journal.rank for process_journal in self.journals):
            return False
        for process in family:
            with suppress(psutil.Error, OSError, RuntimeError):  # the last two if Windows gives no table
                listens = any(
                    socket.status == psutil.CONN_LISTEN for socket in process.net_connections("tcp")
                )
                if listens and process.pid not in self.reports.senders("process_group"):
                    return True
        return False

    def _note_unwatched(self, process: psutil.Process) -> None:
        """Note a process that has loaded torch and never reported, so that nothing watches its calls."""
        if process.pid in self.reports.pythons or process.pid in self.unwatched:
            return
        if any("torch_cpu" in library.path for library in process.memory_maps()):
            self.reports.read()  # a fork has torch before it has reported
            if process.pid not in self.reports.pythons and time.time() > process.create_time() + _CENSUS_S:
                scripts = (word for word in process.cmdline() if word.endswith(".py"))
                self.unwatched[process.pid] = next(scripts, "")

    def _take_census(self, child: Child) -> None:
        """Look at the program's processes: how busy they are, and whether one compiles or serves."""
        family, used = child.family(), 0.0
        for process in family:
            with suppress(psutil.Error, OSError):
                if process.pid not in self.journals.held_up:  # RCCL keeps a processor spinning as it waits
                    used += sum(process.cpu_times()[:4])
                if _COMPILER.fullmatch(process.name().lower()):
                    self._last_compiler_time = self.now
                if self.journals.watched and sys.platform != "darwin":
                    self._note_unwatched(process)
        elapsed = max(self.now - self._census_time, _POLL_S)
        share = abs(used - self._processor_seconds) / elapsed
        surplus = self._surplus_s + (share - BUSY_SHARE / 5 - self.ranks.idle_share) * elapsed
        self._surplus_s = min(max(surplus, 0.0), _TICKS_S)
        if surplus > _TICKS_S:
            self.active = self.now
        if share > BUSY_SHARE:
            self.worked = self.now
        self._processor_seconds, self._census_time = used, self.now
        self.serves = self._is_server(family) and not child.only_helpers_left

    def _update(self, child: Child) -> None:
        """Read what the program has reported, recorded and been asked, and look at its processes if due."""
        self.now, listened = time.monotonic(), bool(self.reports["listens"])
        self._seen_time = time.time()
        printed = [stream.size for stream in self.streams]
        self.reports.read()
        if self.journals.read(retire=True):
            self.called = self.now
        self.ranks.read()
        self.journals.held_up = self.ranks.held_up
        self.active = max(self.active, self.called, child.last_output_time)
        if not (self.serves or listened):
            self.calls_before_serving = self.journals.calls
        listens = bool(self.reports["listens"])
        needs_census = (
            self.journals.watched or child.only_helpers_left or listens or not self.server.needs_person
        )
        if needs_census and (self.now > self._census_time + _CENSUS_S or listens != listened):
            self._take_census(child)
        calls = self.called == self.now or bool(self.journals.unfinished_calls)
        is_busy = calls or self.worked == self.now
        was_asked = self.server.was_asked
        self.server.update(
            self.reports["listens"], self.serves, calls if self.journals.watched else is_busy, is_busy
        )
        # A person's request is seen only after it has come, and rocmlab's own before it is made.
        if not (self.server.was_asked if self.server.needs_person else was_asked):
            self._printed_before_requests = printed
        else:  # an error at a server's start, such as a plug-in's, did not keep it from serving
            for stream, size in zip(self.streams, self._printed_before_requests):
                stream.start = size

    def _hang_halt(self, child: Child) -> Halt | None:
        """Return a halt if the program hangs, or has built kernels for too long. Else return None.

        While one call searches or builds its kernels, other threads and ranks may be waiting for it.
        """
        waits, limit, now = self.journals.unfinished_calls, self.limits.call_seconds, self.now
        if searches := [wait.since for wait in waits if wait.searches]:
            self._last_preparation_time = now
            if now > min(searches) + PATIENCE * limit:
                late = (
                    f"was stopped after {PATIENCE * limit:g} s in a first call, during MIOpen's kernel search"
                )
                return Halt(
                    HANG, f"{late} ({FIND_MODE}={FAST} skips it)", in_search=True, limit_s=PATIENCE * limit
                )
        for wait in waits:
            lasted, recently = now - wait.since, max(wait.since, now - limit)
            compiles = self._last_compiler_time > recently
            prints = wait.first and child.last_output_time > recently
            if compiles or (prints and wait.foreign):
                self._last_preparation_time = now
                if lasted > max(LONGEST_BUILD_S, limit):
                    return Halt(LIMIT, f"was stopped after {lasted:.0f} s in a call that was still building")
            elif (prints or (wait.first and wait.foreign)) and lasted < PATIENCE * limit:
                self._last_preparation_time = max(self._last_preparation_time, now - limit + _CENSUS_S)
        for wait in waits:
            waited_since = max(wait.since, self._last_preparation_time)
            if wait.invalid and now > waited_since + GRACE_S:
                return Halt(HANG, f"hung for {now - wait.since:.3g} s")
            if not wait.invalid and now > waited_since + limit:
                return Halt(HANG, f"hung for {limit:.3g} s")
        without_calls = now - max(self.called, self._last_preparation_time, self._last_compiler_time)
        if waited := self.ranks.hang_seconds(self._census_time - self.active, without_calls, limit):
            return Halt(HANG, f"hung for {waited:.0f} s")
        waits_for_clients = self.serves and not self.server.owes_work
        if (
            self._census_time > max(self.active, self._last_preparation_time) + limit
            and not waits_for_clients
        ):
            return Halt(HANG, f"hung: no call, no output and no work for {limit:g} s")
        return None

    def _input_halt(self, hidden: bool) -> Halt | None:
        """Return a halt if the program has waited too long for input that nobody can type.

        At a keyboard the time limits stand still, and a question that the run would hide is shown.
        """
        if os.isatty(0):
            if hidden and not self._question_is_shown and self._question_time < self.now - SETTLE_S:
                stderr, stdout = (last_line(decoded(stream.tail)) for stream in self.streams)
                print(f"\nThe program asks: {stdout or stderr}", end=" ", file=sys.stderr, flush=True)
                self._question_is_shown = True
            self.start, self.active = self.start + _POLL_S, self.now
        elif self.now > self._question_time + min(
            self.limits.call_seconds, self.limits.run_seconds - SETTLE_S
        ):
            return Halt(KEYBOARD)
        return None

    def _helpers_halt(self) -> Halt | None:
        """Return a halt if the processes that the program left behind are idle, or have had their time."""
        self._exit_time = min(self._exit_time, self.now)
        idle = self._census_time > max(self.active, self._exit_time) + HELPERS_S
        limit = min(self.limits.call_seconds, self.limits.run_seconds)
        late = self.now > max(self.called, self._exit_time) + limit
        return Halt(HELPERS) if (idle and not self.journals.unfinished_calls) or late else None

    def _reason_to_stop(self, child: Child, hidden: bool, insists: bool) -> Halt | None:
        """Return why the program has to be stopped now, or None."""
        limits = self.limits
        if self.matches:
            self._match_time = min(self._match_time, self.now)
        if insists and self.reports["unprotected"]:
            return Halt(FILES)
        if self.journals.events("enough"):
            return Halt(LIMIT, f"was stopped after {limits.calls:,} call(s), as asked")
        if limits.seconds and self.seconds > limits.seconds:
            return Halt(LIMIT, f"was stopped after {limits.seconds:g} s, as asked")
        # A training run would go on for hours with its NaN. A server's request is never cut short.
        if self.now > self._match_time + GRACE_S and not (self.server.was_asked and not self.is_resting):
            return Halt(PATTERN)
        if child.only_helpers_left and not self.journals.unfinished_calls:
            return self._helpers_halt()
        if self._input_marker.exists():
            self._question_time = min(self._question_time, self.now)
            if (halt := self._input_halt(hidden)) or os.isatty(0):
                return halt
            self.active = self.now
        else:
            self._question_time, self._question_is_shown = math.inf, False
        if self.server.is_done and not self.server.needs_person:
            return Halt(SERVED, "finished its requests")
        if (
            self._wants_recording
            and self.serves
            and (self.server.workload.protocol or self.idle_seconds > UNASKED_S)
        ):
            return Halt(UNASKED)
        rest_s = 0.0 if self.server.needs_person else self.seconds_after_work
        if self.seconds - rest_s > limits.run_seconds + TRACEBACK_S:
            if self._input_marker.exists():
                return Halt(KEYBOARD)
            waited = ", while it waited for a request" if self.is_resting and self.server.needs_person else ""
            return Halt(HANG, f"timed out after {limits.run_seconds:g} s{waited}")
        if self.journals.watched and (hang := self._hang_halt(child)):
            return hang
        why = self.until and self.until(self)
        return Halt(CALLER, why) if why else None

    def _wait_until_idle(self, child: Child) -> None:
        """Watch a server that the user has stopped for a moment longer, to learn whether it was at work."""
        deadline = time.monotonic() + 2 * SETTLE_S + _CENSUS_S
        while not self.is_resting and time.monotonic() < deadline and not child.wait(_POLL_S):
            self._update(child)

    def wait(self, child: Child, stop: Stop, hidden: bool, insists: bool) -> Halt | None:
        """Return why the program has to be stopped, or None once it has ended.

        `hidden` says that its output is not shown, and `insists` that it may not change an unprotected file.
        Ctrl-C, or a stop that is not final, ends only a watched run. It is raised otherwise.
        """
        self.start = time.monotonic()
        try:
            while not child.wait(_POLL_S, stop):
                self._update(child)
                if halt := self._reason_to_stop(child, hidden, insists):
                    return halt
        except (KeyboardInterrupt, Stopped) as interruption:
            if not self.journals.watched or (
                isinstance(interruption, Stopped) and not stop.clear_soft_request()
            ):
                raise
            self._update(child)
            if self.serves:
                self._wait_until_idle(child)
            return Halt(
                USER, "was stopped once it had no more work" if self.is_resting else "was interrupted"
            )
        self.server.workload.tape.read()
        return None

    def stuck_call_seconds(self) -> float:
        """Return how long the oldest call in flight has lasted, if that is a hang and no search or build.

        With none in flight, it is the time for which a server has done nothing about the work that it owes.
        """
        if self._last_preparation_time > self.now - _CENSUS_S - STUCK_S:
            return 0.0
        calls = (busy.since for busy in self.journals.live_calls if busy.doing != journal.JUDGING)
        lasted = self.now - min(calls, default=self.active if self.server.owes_work else self.now)
        return lasted if lasted >= STUCK_S else 0.0
