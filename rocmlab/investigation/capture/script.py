"""Running a script under the recorder, until it ends, hangs or has run long enough."""

from __future__ import annotations

import codecs
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

import psutil

from rocmlab.engine.exits import describe_exit
from rocmlab.engine.log import LogReader
from rocmlab.engine.pool import Options
from rocmlab.engine.process import BOOT, POLL_S
from rocmlab.engine.variables import variables
from rocmlab.investigation.capture import keeper
from rocmlab.investigation.capture.journal import Flight, Journal

BUSY_SHARE = 0.02  # of one core; the timers of a sleeping process use less
_LOOK_S = 0.5  # between readings of the processor time, each of which lists every process


@dataclass(frozen=True)
class Script:
    path: str = ""
    module: str = ""
    args: Sequence[str] = ()
    calls: int | None = None
    seconds: float | None = None
    tensors: str = ""  # the folder to save them in

    @property
    def name(self) -> str:
        return self.module or Path(self.path).name


@dataclass(frozen=True)
class Ending:
    """How the script ended. `failure` is empty, or the verdict for it: error, crash or timeout."""

    message: str
    failure: str = ""
    status: int | None = None  # None if rocmlab stopped it
    log: str = ""  # its standard error
    flight: Flight | None = None


class _Echo(io.RawIOBase):
    """A pipe that shows what is read from it. A notebook shows only what goes through `sys.stdout`."""

    def __init__(self, pipe: IO[bytes], shown: TextIO) -> None:
        self._pipe, self._shown = pipe, shown
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.heard = 0.0

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(len(buffer))
        buffer[: len(data)] = data
        self.heard = time.monotonic()
        with suppress(OSError, ValueError):  # the reader has gone, as with `| head`
            if hasattr(self._shown, "buffer"):
                self._shown.buffer.write(data)
            else:
                self._shown.write(self._decoder.decode(data))
            self._shown.flush()
        return len(data)

    def close(self) -> None:
        self._pipe.close()


def _processor_seconds(pid: int) -> float:
    total = 0.0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


def _watch(
    process: subprocess.Popen[bytes], journal: Journal, echoes: list[_Echo], script: Script, options: Options
) -> tuple[str, str] | None:
    """The message and the failure, if the script has to be stopped."""
    start = active = looked = time.monotonic()
    used, timeout = 0.0, options.timeout
    while process.poll() is None:
        time.sleep(POLL_S)
        options.stop.check()
        now = time.monotonic()
        active = max(now if journal.read() else active, *(echo.heard for echo in echoes))
        if now > looked + _LOOK_S:
            before, used = used, _processor_seconds(process.pid)
            active = now if abs(used - before) > BUSY_SHARE * (now - looked) else active
            looked = now
        if any(now > flight.began + timeout for flight in journal.flying.values()):
            return f"hung for {timeout:g} s", "timeout"
        if looked > active + timeout:
            return f"hung: no call, no output and no work for {timeout:g} s", "timeout"
        if script.seconds and now > start + script.seconds:
            return f"was stopped after {script.seconds:g} s, as asked", ""
    return None


def _ending(journal: Journal, stopped: tuple[str, str] | None, status: int | None, log: str) -> Ending:
    flight = min(journal.flying.values(), key=lambda flight: flight.began, default=None)
    if stopped:
        return Ending(*stopped, None, log, flight)
    if journal.enough:
        calls = sum(sum(entry.lines.values()) for entry in journal.entries.values())
        return Ending(f"was stopped after {calls:,} call(s), as asked", log=log)
    if status == 0:
        return Ending("ran to its end", "", 0, log)
    how = describe_exit(status).removeprefix("the process ")
    if (flight and not journal.exception) or not how.startswith("exited"):
        return Ending(how, "crash", status, log, flight)
    # The exception may have been wrapped in another, or printed by a handler that then gave up.
    shown = (f for text, f in reversed(journal.raised.items()) if text.split(": ", 1)[-1] in log)
    flight = journal.raised.get(journal.exception) or next(shown, None)
    return Ending(f"raised {journal.exception}" if journal.exception else how, "error", status, log, flight)


def record(script: Script, python: str, options: Options) -> tuple[Journal, Ending]:
    """Ctrl-C stops the script, and keeps what it has called so far."""
    with tempfile.TemporaryDirectory(prefix="rocmlab-") as name, Path(name, "journal").open("w+b", 0) as file:
        folder, journal = Path(name), Journal(file)
        plan = {
            **{"script": script.path, "module": script.module, "args": list(script.args)},
            **{"journal": file.name, "calls": script.calls, "tensors": script.tensors},
            "variables": {name: variable.read for name, variable in variables().items()},
        }
        (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")
        command = [python, "-u", "-B", BOOT, "capture", str(folder / "plan")]
        sys.stdout.flush()
        process = subprocess.Popen(
            [sys.executable, "-B", keeper.__file__, str(os.getpid()), name, *command],
            stdout=None if sys.stdout.isatty() else subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        pipes = ((process.stderr, sys.stderr), (process.stdout, sys.stdout))
        echoes = [_Echo(pipe, shown) for pipe, shown in pipes if pipe]
        readers = [LogReader(echo) for echo in echoes]  # type: ignore[arg-type]
        try:
            stopped = _watch(process, journal, echoes, script, options)
        except KeyboardInterrupt:
            stopped = ("was interrupted", "")
        finally:
            (folder / "stop").touch()
            process.wait()
        journal.read()
        logs = [reader.take() for reader in readers]
        status = int((folder / "status").read_bytes()) if (folder / "status").exists() else None
        return journal, _ending(journal, stopped, status, logs[0])
