"""The one way to run a program to its end. Whatever it starts ends with it, also when the lab is killed."""

from __future__ import annotations

import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TextIO

import psutil

from rocmlab.engine import supervisor
from rocmlab.engine.encoding import OWN_PAGES, LineDecoder
from rocmlab.engine.last_line import terminal_lent
from rocmlab.engine.log import HEAD_BYTES, LogReader
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Env

Listener = Callable[[bytes], None]
# A process that starts the GPU, such as a notebook's, sets this. In its children it blinds torch's profiler.
NOT_INHERITED: Env = {"ROCPROFILER_REGISTER_LIBRARY": None}


def echo_to(shown: TextIO) -> Listener:
    """A notebook shows only what goes through `sys.stdout`."""
    decoder = LineDecoder(OWN_PAGES)

    def show(data: bytes) -> None:
        with suppress(OSError, ValueError):  # the reader has gone, as with `| head`
            if hasattr(shown, "buffer"):
                shown.buffer.write(data)
            else:
                shown.write(decoder.decode(data))
            shown.flush()

    return show


class _Tap(io.RawIOBase):
    """A pipe that tells a listener what is read from it."""

    def __init__(self, pipe: IO[bytes], listener: Listener) -> None:
        self._pipe, self._listener = pipe, listener
        self.heard = 0.0

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(len(buffer))
        buffer[: len(data)] = data
        self.heard = time.monotonic() if data else self.heard
        self._listener(data)
        return len(data)

    def close(self) -> None:
        self._pipe.close()


class Child:
    """A program that runs until the `with` block ends, at the latest. That sets its attributes.

    A `command` that is one string goes to the shell. `status` is None if the program did not end by itself,
    or could not be started. `output` has the first `head` bytes and the end of all that it printed. With
    `listeners`, for standard error and standard output, `output` is the one and `stdout` the other. `echo`
    gives the program the lab's input, and by default echoes both. `env` holds changes to the lab's
    variables. `scratch` is a temporary folder of the caller's, which is deleted if the lab is killed.
    """

    def __init__(
        self,
        command: Sequence[str] | str,
        *,
        env: Env | None = None,
        cwd: Path | None = None,
        scratch: Path | None = None,
        echo: bool = False,
        listeners: Sequence[Listener] = (),
        head: int = HEAD_BYTES,
    ) -> None:
        self.status: int | None = None
        self.output = self.stdout = ""
        self.seconds, self.peak_bytes = 0.0, 0
        self._temporary = tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        # Variables and a working folder that suit the program could stop the lab's own Python from starting.
        plan = {"command": command, "env": {**NOT_INHERITED, **(env or {})}, "cwd": cwd, "scratch": scratch}
        (self._folder / supervisor.PLAN).write_text(json.dumps(plan, default=os.fspath), encoding="utf-8")
        direct = echo and not listeners and sys.stdout.isatty()
        self._lending = ExitStack()
        if direct:
            self._lending.enter_context(terminal_lent())
        if echo and not listeners:
            sys.stdout.flush()
            listeners = (echo_to(sys.stderr), echo_to(sys.stdout))
        self._supervisor = process = subprocess.Popen(
            [sys.executable, "-B", supervisor.__file__, str(os.getpid()), str(self._folder)],
            stdin=None if echo else subprocess.DEVNULL,
            stdout=None if direct else subprocess.PIPE,
            stderr=subprocess.PIPE if listeners else subprocess.STDOUT,
            bufsize=0,
            # Ctrl-C is for the lab, which then ends the program.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        pipes = zip((process.stderr, process.stdout), listeners)
        self._taps = [_Tap(pipe, listener) for pipe, listener in pipes if pipe]
        read: Sequence[Any] = self._taps or [process.stdout]
        self._readers = [LogReader(pipe, head) for pipe in read]

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._temporary, self._lending:
            (self._folder / supervisor.STOP).touch()
            self._supervisor.wait()
            self.output, self.stdout, *_ = *(reader.take() for reader in self._readers), ""
            with suppress(FileNotFoundError):
                ending = json.loads((self._folder / supervisor.ENDING).read_bytes())
                self.status, self.seconds, self.peak_bytes = ending

    def wait(self, seconds: float = math.inf, stop: Stop | None = None) -> bool:
        """Whether it ended within `seconds`. Raises Stopped."""
        deadline = time.monotonic() + seconds
        while self._supervisor.poll() is None:
            if stop:
                stop.check()
            if time.monotonic() >= deadline:
                return False
            time.sleep(supervisor.POLL_S)
        return True

    @property
    def heard(self) -> float:
        """When its output was last heard, by `time.monotonic`."""
        return max((tap.heard for tap in self._taps), default=0.0)

    def listens(self) -> bool:
        """Whether one of the family waits for connections, as a server does. It can be slow: ask seldom."""
        with suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children(recursive=True):
                with suppress(psutil.Error, OSError, RuntimeError):  # the last two if Windows gives no table
                    if any(one.status == psutil.CONN_LISTEN for one in process.net_connections("tcp")):
                        return True
        return False

    def processor_seconds(self) -> float:
        """Of the whole family. It lists every process of the machine, so ask seldom."""
        total = 0.0
        with suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children(recursive=True):
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])
        return total
