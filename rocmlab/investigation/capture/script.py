"""Running a script under the recorder, until it ends, hangs or has run long enough."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.exits import crashed, describe_exit
from rocmlab.engine.pool import Options
from rocmlab.engine.process import BOOT, POLL_S
from rocmlab.engine.variables import variables
from rocmlab.investigation.capture.journal import Journal, OpenCall
from rocmlab.investigation.program.program import Program

BUSY_SHARE = 0.02  # of one core; the timers of a sleeping process use less
_LOOK_S = 0.5  # between readings of the processor time, each of which lists every process


@dataclass(frozen=True)
class Extent:
    """How much of a program to capture."""

    calls: int | None = None
    seconds: float | None = None
    tensors: str = ""  # the folder to save them in


@dataclass(frozen=True)
class Outcome:
    """How the script ended. `failure` is empty, or the verdict for it: error, crash or timeout."""

    message: str
    failure: str = ""
    status: int | None = None  # None if rocmlab stopped it
    log: str = ""  # its standard error
    call: OpenCall | None = None
    seconds: float | None = None
    peak_bytes: int | None = None


def _watch(child: Child, journal: Journal, extent: Extent, options: Options) -> tuple[str, str] | None:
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
        if extent.seconds and now > start + extent.seconds:
            return f"was stopped after {extent.seconds:g} s, as asked", ""
    return None


def _ending(journal: Journal, stopped: tuple[str, str] | None, status: int | None, log: str) -> Outcome:
    call = min(journal.open_calls.values(), key=lambda call: call.began, default=None)
    if stopped:
        return Outcome(*stopped, None, log, call)
    if journal.enough:
        calls = sum(sum(entry.lines.values()) for entry in journal.entries.values())
        return Outcome(f"was stopped after {calls:,} call(s), as asked", log=log)
    if status == 0:
        return Outcome("ran to its end", "", 0, log)
    how = describe_exit(status).removeprefix("the process ")
    if (call and not journal.exception) or crashed(status, log):
        return Outcome(how, "crash", status, log, call)
    # The exception may have been wrapped in another, or printed by a handler that then gave up.
    shown = (f for text, f in reversed(journal.raised.items()) if text.split(": ", 1)[-1] in log)
    call = journal.raised.get(journal.exception) or next(shown, None)
    return Outcome(f"raised {journal.exception}" if journal.exception else how, "error", status, log, call)


def record(program: Program, extent: Extent, python: str, options: Options) -> tuple[Journal, Outcome]:
    """Ctrl-C stops the script, and keeps what it has called so far."""
    with tempfile.TemporaryDirectory(prefix="rocmlab-") as name, Path(name, "journal").open("w+b", 0) as file:
        folder, journal = Path(name), Journal(file)
        plan = {
            "words": [*([program.path] if program.path else program.words(python)), *program.args],
            **{"journal": file.name, "calls": extent.calls, "tensors": extent.tensors},
            "variables": {name: variable.read for name, variable in variables().items()},
        }
        (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")
        command = [python, "-u", "-B", BOOT, "capture", str(folder / "plan")]
        with Child(command, scratch=folder, echo=True) as child:
            try:
                stopped = _watch(child, journal, extent, options)
            except KeyboardInterrupt:
                stopped = ("was interrupted", "")
        journal.read()
        outcome = _ending(journal, stopped, child.status, child.output)
        return journal, replace(outcome, seconds=round(child.seconds, 3), peak_bytes=child.peak_bytes or None)
