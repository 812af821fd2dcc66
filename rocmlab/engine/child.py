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
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

import psutil

from rocmlab.engine import supervisor
from rocmlab.engine.encoding import OWN_PAGES, LineDecoder
from rocmlab.engine.last_line import terminal_lent
from rocmlab.engine.log import HEAD_BYTES, LogReader
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Env
from rocmlab.model.embedded import without_user_site

Listener = Callable[[bytes], None]
# A process that starts the GPU, such as a notebook's, sets this. In its children it blinds torch's profiler.
NOT_INHERITED: Env = {"ROCPROFILER_REGISTER_LIBRARY": None}


def echo_to(shown: TextIO) -> Listener:
    """Return a listener that copies a program's output to `shown`.

    A notebook shows only what goes through `sys.stdout`, so the program cannot simply inherit the stream.
    """
    decoder = LineDecoder(OWN_PAGES)

    def show(data: bytes) -> None:
        with suppress(OSError, ValueError):  # the reader has gone, as with `| head`
            if hasattr(shown, "buffer"):
                shown.buffer.write(data)
            else:
                shown.write(decoder.decode(data))
            shown.flush()

    return show


class _ListenedPipe(io.RawIOBase):
    """A pipe that passes all that is read from it to a listener as well."""

    def __init__(self, pipe: IO[bytes], listener: Listener) -> None:
        self._pipe, self._listener = pipe, listener
        self.last_output_time = 0.0

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(len(buffer))
        buffer[: len(data)] = data
        if data:
            self.last_output_time = time.monotonic()
        self._listener(data)
        return len(data)

    def close(self) -> None:
        self._pipe.close()


@dataclass(frozen=True)
class UserProgramOptions:
    """The settings of a `Child` that is the user's own program: its heartbeat, its input and its stop."""

    heartbeat: Path  # a file that is touched for as long as the program may write
    input_tape: Path | None = None  # it gets the lab's input, and what it reads from a pipe is kept here
    interrupt_file: Path | None = None  # a file that is made when it is interrupted
    # Between that interrupt and the kill. Unless it is 0, processes that the program leaves are waited for.
    grace_seconds: float = 0.0


class Child:
    """A program that runs, at the longest, until the `with` block ends, which fills in its attributes.

    A `command` that is one string goes to the shell. `status` is None if the program did not end by itself,
    or could not be started. `output` has the first `head` bytes and the end of all that it printed. With
    `listeners`, for standard error and standard output, `output` is the one and `stdout` the other. With
    `direct`, its standard output is the lab's own terminal. `env` holds changes to the lab's variables.
    `scratch` is a temporary folder of the caller's, which is deleted if the lab is killed.
    """

    def __init__(
        self,
        command: Sequence[str] | str,
        *,
        env: Env | None = None,
        cwd: Path | None = None,
        scratch: Path | None = None,
        listeners: Sequence[Listener] = (),
        direct: bool = False,
        head: int = HEAD_BYTES,
        care: UserProgramOptions | None = None,
    ) -> None:
        self.status: int | None = None
        self.output = self.stdout = ""
        self.seconds, self.peak_bytes = 0.0, 0
        self.left_running = 0  # processes that outlived a program that had ended well, and were stopped
        self.ignored_interrupt = False
        self.survivors: list[int] = []  # the processes that the kill did not end
        self._output_before_stop: list[str] = []
        self._temporary = tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        # Variables and a working folder that suit the program could stop the lab's own Python from starting.
        command = command if isinstance(command, str) else without_user_site(command)
        plan = {"command": command, "env": {**NOT_INHERITED, **(env or {})}, "cwd": cwd, "scratch": scratch}
        options = vars(care) if care else {}
        text = json.dumps({**plan, "options": options}, default=os.fspath)
        (self._folder / supervisor.PLAN).write_text(text, encoding="utf-8")
        (self._folder / supervisor.ENDING).write_text("{}".ljust(supervisor.ENDING_BYTES))
        self._terminal_loan = ExitStack()
        if direct:
            self._terminal_loan.enter_context(terminal_lent())
        self._supervisor = process = subprocess.Popen(
            [sys.executable, "-B", supervisor.__file__, str(os.getpid()), str(self._folder)],
            stdin=None if care and care.input_tape else subprocess.DEVNULL,
            stdout=None if direct else subprocess.PIPE,
            stderr=subprocess.PIPE if listeners else subprocess.STDOUT,
            bufsize=0,
            # Ctrl-C is for the lab, which then ends the program.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        pipes = zip((process.stderr, process.stdout), listeners)
        self._listened_pipes = [_ListenedPipe(pipe, listener) for pipe, listener in pipes if pipe]
        logged: Sequence[Any] = self._listened_pipes or [process.stdout]
        self._readers = [LogReader(pipe, head) for pipe in logged]

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._temporary, self._terminal_loan:
            self._end()
            printed = self._output_before_stop or [reader.take() for reader in self._readers]
            self.output = printed[0]
            if len(printed) > 1:
                self.stdout = printed[1]
            vars(self).update(json.loads((self._folder / supervisor.ENDING).read_bytes()))

    def _end(self) -> None:
        """Have the supervisor end the program, and wait for that. Ctrl-C cuts its grace short."""
        order, interrupted = supervisor.STOP, False
        while True:
            try:
                try:
                    (self._folder / order).touch()
                except OSError:  # a disk with no room even for a name
                    with suppress(OSError):
                        (self._folder / supervisor.PLAN).rename(self._folder / order)
                self.wait()
                break
            except KeyboardInterrupt:
                order, interrupted = supervisor.KILL, True
        if interrupted:
            raise KeyboardInterrupt

    def ignore_further_output(self) -> None:
        """Keep only what the program has printed so far.

        What it says on being interrupted is no part of its failure.
        """
        self._output_before_stop = [reader.so_far() for reader in self._readers]

    @property
    def only_helpers_left(self) -> bool:
        """Whether the program has ended well, and processes that it started are being waited for."""
        return (self._folder / supervisor.EXITED).exists()

    def wait(self, seconds: float = math.inf, stop: Stop | None = None) -> bool:
        """Wait for the program to end, and return whether it did so within `seconds`.

        Raises Stopped once `stop` is requested.
        """
        deadline = time.monotonic() + seconds
        while self._supervisor.poll() is None:
            if stop:
                stop.check()
            if time.monotonic() >= deadline:
                return False
            time.sleep(supervisor.POLL_S)
        return True

    @property
    def last_output_time(self) -> float:
        """When the program last printed something, by `time.monotonic`. It is 0 without listeners."""
        return max((pipe.last_output_time for pipe in self._listened_pipes), default=0.0)

    def family(self) -> list[psutil.Process]:
        """Return the program's process and all that it has started.

        This lists every process of the machine, so ask seldom.
        """
        with suppress(psutil.Error):
            return psutil.Process(self._supervisor.pid).children(recursive=True)
        return []
