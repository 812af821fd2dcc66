"""Running a script under the recorder, until it ends, hangs or has run long enough."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.exits import describe_exit
from rocmlab.engine.pool import Options
from rocmlab.engine.process import BOOT, POLL_S
from rocmlab.engine.variables import variables
from rocmlab.investigation.capture.journal import Journal, OpenCall

BUSY_SHARE = 0.02  # of one core; the timers of a sleeping process use less
_LOOK_S = 0.5  # between readings of the processor time, each of which lists every process


@dataclass(frozen=True)
class Program:
    """The user's script or module, and how much of it to capture."""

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
    call: OpenCall | None = None


def _watch(child: Child, journal: Journal, program: Program, options: Options) -> tuple[str, str] | None:
    """The message and the failure, if the script has to be stopped."""
    start = active = looked = time.monotonic()
    used, timeout = 0.0, options.timeout
    while not child.wait(POLL_S, options.stop):
        now = time.monotonic()
        active = max(now if journal.read() else active, child.heard)
        if now > looked + _LOOK_S:
            before, used = used, child.processor_seconds()
            active = now if abs(used - before) > BUSY_SHARE * (now - looked) else active
            looked = now
        if any(now > call.began + timeout for call in journal.open_calls.values()):
            return f"hung for {timeout:g} s", "timeout"
        if looked > active + timeout:
            return f"hung: no call, no output and no work for {timeout:g} s", "timeout"
        if program.seconds and now > start + program.seconds:
            return f"was stopped after {program.seconds:g} s, as asked", ""
    return None


def _ending(journal: Journal, stopped: tuple[str, str] | None, status: int | None, log: str) -> Ending:
    call = min(journal.open_calls.values(), key=lambda call: call.began, default=None)
    if stopped:
        return Ending(*stopped, None, log, call)
    if journal.enough:
        calls = sum(sum(entry.lines.values()) for entry in journal.entries.values())
        return Ending(f"was stopped after {calls:,} call(s), as asked", log=log)
    if status == 0:
        return Ending("ran to its end", "", 0, log)
    how = describe_exit(status).removeprefix("the process ")
    if (call and not journal.exception) or not how.startswith("exited"):
        return Ending(how, "crash", status, log, call)
    # The exception may have been wrapped in another, or printed by a handler that then gave up.
    shown = (f for text, f in reversed(journal.raised.items()) if text.split(": ", 1)[-1] in log)
    call = journal.raised.get(journal.exception) or next(shown, None)
    return Ending(f"raised {journal.exception}" if journal.exception else how, "error", status, log, call)


def record(program: Program, python: str, options: Options) -> tuple[Journal, Ending]:
    """Ctrl-C stops the script, and keeps what it has called so far."""
    with tempfile.TemporaryDirectory(prefix="rocmlab-") as name, Path(name, "journal").open("w+b", 0) as file:
        folder, journal = Path(name), Journal(file)
        plan = {
            **{"script": program.path, "module": program.module, "args": list(program.args)},
            **{"journal": file.name, "calls": program.calls, "tensors": program.tensors},
            "variables": {name: variable.read for name, variable in variables().items()},
        }
        (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")
        command = [python, "-u", "-B", BOOT, "capture", str(folder / "plan")]
        with Child(command, scratch=folder, echo=True) as child:
            try:
                stopped = _watch(child, journal, program, options)
            except KeyboardInterrupt:
                stopped = ("was interrupted", "")
        journal.read()
        return journal, _ending(journal, stopped, child.status, child.output)
