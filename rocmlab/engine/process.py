"""The lab's handle on one worker process."""

from __future__ import annotations

import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from rocmlab.engine.exits import describe_exit, died_of, was_killed
from rocmlab.engine.log import LogReader
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Case
from rocmlab.model.embedded import without_user_site
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.worker import wire
from rocmlab.worker.miopen_search import PATIENCE

BOOT = str(Path(wire.__file__).with_name("boot.py"))
POLL_S = 0.02
START_S = 300.0  # importing a ROCm torch from a cold network disk takes minutes
STALL_S = 30.0  # an import that has waited for a lock this long, with no work done, is deadlocked
EXIT_S = 5.0  # a process stuck in the GPU driver cannot be killed; it is given up on after this


def boot_words(module: str, side: SideEnvironment | None = None) -> list[str]:
    """Return what follows `python` to run a module of rocmlab.worker. -B writes no .pyc files there."""
    return ["-B", BOOT, *(["--side", json.dumps(side.settings)] if side else []), module]


@dataclass(frozen=True)
class Reply:
    """A worker's answer to one call.

    `failure` is empty, or the verdict that names what went wrong: error, crash or timeout.
    """

    value: Any = None
    log: str = ""
    failure: str = ""
    message: str = ""
    killed: bool = False  # the crash came from outside the process
    searching: bool = False  # the timeout came in a first call, in which MIOpen may search
    exited: bool = False  # the crash was a plain exit, and no signal or exception of the system's
    limit_s: float | None = None  # the time limit that it missed
    survivors: tuple[int, ...] = ()  # the worker's process, if its kill after a timeout did not end it


class _StallDetector:
    """Tells a deadlocked import from a slow one, which works or waits for a disk. Only Linux shows that."""

    def __init__(self) -> None:
        self._cpu_seconds, self._idle_since, self._last_look = -1.0, 0.0, time.monotonic()

    @staticmethod
    def _is_locked(process: psutil.Process) -> bool:
        """Return whether a process sleeps on a lock, rather than on a disk."""
        waits_in = "0"  # as a kernel that does not tell
        with suppress(OSError):
            waits_in = Path(f"/proc/{process.pid}/wchan").read_text(encoding="ascii") or "0"
        return process.status() == psutil.STATUS_SLEEPING and (waits_in == "0" or "futex" in waits_in)

    def is_stalled(self, process: psutil.Process | None) -> bool:
        """Return whether a process and its children have waited for a lock, and done no work, for STALL_S."""
        now = time.monotonic()
        if sys.platform != "linux" or process is None or now < self._last_look + STALL_S / 10:
            return False
        self._last_look, cpu_seconds = now, -1.0
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            if any(map(self._is_locked, family)):
                cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in family)
        if cpu_seconds < 0 or cpu_seconds != self._cpu_seconds:
            self._cpu_seconds, self._idle_since = cpu_seconds, now
        return now >= self._idle_since + STALL_S


class Worker:
    """One process that has imported torch, and answers one call at a time."""

    def __init__(
        self,
        requests: IO[bytes],
        replies: IO[bytes],
        log: IO[bytes],
        supervisor: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.history: list[Case] = []  # the cases that it has run
        self.raised = False  # one of them ended in an error
        self.started: Reply | None = None  # how importing torch went
        self._requests, self._supervisor = requests, supervisor
        self._log = LogReader(log)
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._process: psutil.Process | None = None
        self._ended = threading.Event()
        self._starting = threading.Lock()
        self._reader = threading.Thread(target=self._read, args=(replies,), daemon=True)
        self._reader.start()

    @classmethod
    def spawn(
        cls,
        python: str,
        environ: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        side: SideEnvironment | None = None,
    ) -> Worker:
        """Start a worker under `python`, behind a supervisor. It returns before torch is imported."""
        # -u also unbuffers C's stdout, or a crash would lose its last words.
        command = [
            sys.executable,
            "-I",
            "-S",
            *boot_words("supervisor"),
            *without_user_site([python, "-u", *boot_words("serve", side)]),
        ]
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=environ,
            pass_fds=pass_fds,
            # Ctrl-C is for the lab, which then ends its workers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert supervisor.stdin and supervisor.stdout and supervisor.stderr
        return cls(supervisor.stdin, supervisor.stdout, supervisor.stderr, supervisor)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set() and not self._requests.closed

    def ready(self, stop: Stop) -> Reply:
        """Wait until torch is imported, and return how that went.

        A stop leaves the import running, for the next caller.
        """
        with self._starting:
            if self.started is None:
                self.started = self._receive(START_S, stop, _StallDetector())
        return self.started

    def call(self, function: str, arguments: Mapping[str, Any], timeout: float, stop: Stop) -> Reply:
        """Call `function`, named as module.name within rocmlab.worker, and return the reply."""
        started = self.ready(stop)
        if started.failure:
            return started
        try:
            with suppress(OSError, ValueError):  # it has died, and the reply will say how
                line = json.dumps({"function": function, "arguments": arguments}) + "\n"
                wire.write_all(self._requests.fileno(), line.encode())
            return self._receive(timeout, stop)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the worker, and every process that it has started."""
        if self._process and not self._ended.is_set():
            with suppress(psutil.Error):  # Windows has no process groups for the supervisor to kill
                for process in (*self._process.children(recursive=True), self._process):
                    with suppress(psutil.Error):
                        process.kill()
        with suppress(OSError):
            self._requests.close()
        self._reader.join(EXIT_S)
        if self._supervisor:
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(EXIT_S)

    def _read(self, replies: IO[bytes]) -> None:
        """Queue the worker's messages until its pipe closes. It runs in a thread of its own."""
        with replies, open(replies.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                if not line.startswith(wire.PREFIX):
                    continue
                try:
                    message = json.loads(line[len(wire.PREFIX) :])
                except ValueError:  # cut short by its death
                    continue
                if "pid" in message:
                    with suppress(psutil.Error):
                        self._process = psutil.Process(message["pid"])
                    continue
                if "exit" in message:
                    self._ended.set()
                self._messages.put(message)
        self._ended.set()
        self._messages.put({"exit": None})

    def _give_up(self, message: str, limit_s: float | None = None, searching: bool = False) -> Reply:
        """End a worker that has not answered, and return the timeout."""
        self.close()
        log = self._log.take()
        left = (self._process.pid,) if self._process and not self._ended.is_set() else ()
        return Reply(None, log, "timeout", message, searching=searching, limit_s=limit_s, survivors=left)

    def _receive(self, timeout: float, stop: Stop, stall: _StallDetector | None = None) -> Reply:
        """Wait for the next reply. The time of MIOpen's kernel search has a longer limit of its own."""
        deadline, searching_since = time.monotonic() + timeout, None
        while True:
            try:
                message = self._messages.get(timeout=POLL_S)
            except queue.Empty:
                message = {}
            now = time.monotonic()
            if "searching" in message:
                if searching_since is not None:
                    deadline += now - searching_since  # that time is not the case's
                searching_since = now if message["searching"] else None
                continue
            if message:
                return self._reply_of(message)
            stop.check()
            if searching_since is None and now > deadline:
                return self._give_up(f"no answer after {timeout:g} s", timeout)
            if searching_since is not None and now > searching_since + PATIENCE * timeout:
                more = f"nor in {(PATIENCE - 1) * timeout:g} s more for MIOpen's kernel search"
                return self._give_up(f"no answer after {timeout:g} s, {more}", timeout, searching=True)
            if stall and stall.is_stalled(self._process):
                return self._give_up(f"it did no work for {STALL_S:g} s")

    def _reply_of(self, message: Mapping[str, Any]) -> Reply:
        if "exit" in message:
            self.close()
            status, log = message["exit"], self._log.take()
            exited = status is not None and died_of(status) is None
            return Reply(None, log, "crash", describe_exit(status), was_killed(status, log), exited=exited)
        if "error" in message:
            return Reply(None, self._log.take(), "error", message["error"])
        return Reply(message["value"], self._log.take())
