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

from rocmlab.engine.exits import describe_exit
from rocmlab.engine.log import LogReader
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Case
from rocmlab.worker import wire

BOOT = str(Path(wire.__file__).with_name("boot.py"))
POLL_S = 0.02
START_S = 300.0  # importing a ROCm torch from a cold network disk takes minutes
EXIT_S = 5.0  # a process stuck in the GPU driver cannot be killed; it is given up on after this


@dataclass(frozen=True)
class Reply:
    """`failure` is empty, or the verdict that names what went wrong: error, crash or timeout."""

    value: Any = None
    log: str = ""
    failure: str = ""
    message: str = ""


class Worker:
    def __init__(
        self,
        requests: IO[bytes],
        replies: IO[bytes],
        log: IO[bytes],
        supervisor: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.history: list[Case] = []  # the cases that it has run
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
                self.started = self._receive(START_S, stop)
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

    def _receive(self, timeout: float, stop: Stop) -> Reply:
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = self._messages.get(timeout=POLL_S)
                break
            except queue.Empty:
                stop.check()
                if time.monotonic() > deadline:
                    self.close()
                    return Reply(None, self._log.take(), "timeout", f"no answer after {timeout:g} s")
        if "exit" in message:
            self.close()
            return Reply(None, self._log.take(), "crash", describe_exit(message["exit"]))
        if "error" in message:
            return Reply(None, self._log.take(), "error", message["error"])
        return Reply(message["value"], self._log.take())
