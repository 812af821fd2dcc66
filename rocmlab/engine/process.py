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

from rocmlab.engine.exits import describe_exit, killed
from rocmlab.engine.log import LogReader
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Case
from rocmlab.worker import wire
from rocmlab.worker.miopen_search import PATIENCE

BOOT = str(Path(wire.__file__).with_name("boot.py"))
POLL_S = 0.02
START_S = 300.0  # importing a ROCm torch from a cold network disk takes minutes
STALL_S = 30.0  # an import that has waited for a lock this long, with no work done, is deadlocked
EXIT_S = 5.0  # a process stuck in the GPU driver cannot be killed; it is given up on after this


@dataclass(frozen=True)
class Reply:
    """`failure` is empty, or the verdict that names what went wrong: error, crash or timeout."""

    value: Any = None
    log: str = ""
    failure: str = ""
    message: str = ""
    killed: bool = False  # the crash came from outside the process
    searching: bool = False  # the timeout came in a first call, in which MIOpen may search


class _Stall:
    """Tells a deadlocked import from a slow one, which works or waits for a disk. Only Linux shows that."""

    def __init__(self) -> None:
        self._used, self._since, self._looked = -1.0, 0.0, time.monotonic()

    @staticmethod
    def _is_locked(process: psutil.Process) -> bool:
        waits_in = "0"  # as a kernel that does not tell
        with suppress(OSError):
            waits_in = Path(f"/proc/{process.pid}/wchan").read_text(encoding="ascii") or "0"
        return process.status() == psutil.STATUS_SLEEPING and (waits_in == "0" or "futex" in waits_in)

    def lasts(self, process: psutil.Process | None) -> bool:
        now = time.monotonic()
        if sys.platform != "linux" or process is None or now < self._looked + STALL_S / 10:
            return False
        self._looked, used = now, -1.0
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            if any(map(self._is_locked, family)):
                used = sum(sum(one.cpu_times()[:4]) for one in family)
        if used < 0 or used != self._used:
            self._used, self._since = used, now
        return now >= self._since + STALL_S


class Worker:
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
    def spawn(cls, python: str, environ: Mapping[str, str], pass_fds: Sequence[int] = ()) -> Worker:
        # -u also unbuffers C's stdout, or a crash would lose its last words; -B writes no .pyc files there.
        command = [sys.executable, "-I", "-S", "-B", BOOT, "supervisor", python, "-u", "-B", BOOT, "serve"]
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
        """Wait until torch is imported. A stop leaves the import running, for the next caller."""
        with self._starting:
            if self.started is None:
                self.started = self._receive(START_S, stop, _Stall())
        return self.started

    def call(self, function: str, arguments: Mapping[str, Any], timeout: float, stop: Stop) -> Reply:
        """Call `function`, named as module.name within rocmlab.worker."""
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

    def _late(self, message: str, searching: bool = False) -> Reply:
        self.close()
        return Reply(None, self._log.take(), "timeout", message, searching=searching)

    def _receive(self, timeout: float, stop: Stop, stall: _Stall | None = None) -> Reply:
        deadline, searching = time.monotonic() + timeout, None  # the second: since when
        while True:
            try:
                message = self._messages.get(timeout=POLL_S)
            except queue.Empty:
                message = {}
            now = time.monotonic()
            if "searching" in message:  # that time is not the case's
                deadline += 0 if searching is None else now - searching
                searching = now if message["searching"] else None
                continue
            if message:
                break
            stop.check()
            if searching is None and now > deadline:
                return self._late(f"no answer after {timeout:g} s")
            if searching is not None and now > searching + PATIENCE * timeout:
                more = f"nor in {(PATIENCE - 1) * timeout:g} s more for MIOpen's kernel search"
                return self._late(f"no answer after {timeout:g} s, {more}", searching=True)
            if stall and stall.lasts(self._process):
                return self._late(f"it did no work for {STALL_S:g} s")
        if "exit" in message:
            self.close()
            status, log = message["exit"], self._log.take()
            return Reply(None, log, "crash", describe_exit(status), killed(status, log))
        if "error" in message:
            return Reply(None, self._log.take(), "error", message["error"])
        return Reply(message["value"], self._log.take())
