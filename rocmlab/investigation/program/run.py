"""`run_program`: the only way that the user's program starts and ends."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocmlab.engine.child import Child, Listener, UserProgramOptions
from rocmlab.engine.databases import private_databases
from rocmlab.engine.exits import how_it_ended
from rocmlab.engine.stop import Stop
from rocmlab.engine.user_files import RunFiles
from rocmlab.investigation.program import fixed_py, printed
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.ending import classify
from rocmlab.investigation.program.permission import FILES, GPU, gpu_warning
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits, Supervision
from rocmlab.investigation.recording.call_summary import CallSummary, summarize_calls
from rocmlab.investigation.recording.culprits import Culprit, culprits
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.run_end import CHECK, RunEnd
from rocmlab.knowledge.variables import variables
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.model.words import last_line
from rocmlab.worker import launch
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.watcher import WAITED, RecorderOptions

INTERRUPT_S = 10.0  # between a program's interrupt and its kill, for it to save its work
_NOT_FOUND = (126, 127, 9009)  # what shells exit with


@dataclass(frozen=True)
class Watch:
    """What the recorder does in a run."""

    capture: str = ""  # the `ops` of a capture, default or all; empty in any other run
    tensors: str = ""  # the folder to save real inputs in
    waits: bool = False  # for the GPU, after every call
    judges: bool = True
    until: Callable[[Supervision], str] | None = None  # a text from it ends the run, and says why


@dataclass(frozen=True)
class ProgramRun:
    """One run of a program. If it was not watched, its journals are empty."""

    program: Program
    change: Change
    end: RunEnd
    journals: Journals
    reports: Reports
    files: RunFiles
    seconds: float
    peak_bytes: int
    serves: bool = False  # it waited for connections
    calls_before_serving: int = 0
    ran_ahead: bool = False  # the GPU was not always waited for, so an error may be an earlier call's
    unwatched: tuple[str, ...] = ()  # the scripts of child Pythons that used torch without the recorder
    left_running: int = 0  # processes that it left behind, and that were stopped
    gpu_risk: str = ""  # how it hung or faulted the GPU, if it did
    notes: tuple[str, ...] = ()

    @cached_property
    def summary(self) -> CallSummary:
        """What its journals add up to."""
        return summarize_calls(self.journals, self.unwatched, self.left_running)

    @cached_property
    def culprits(self) -> list[Culprit]:
        """The calls that could explain its failure, the likeliest first."""
        # With no result to reach, a NaN counts wherever it is.
        return culprits(self.journals, self.end, bool(self.end.stdout.strip() or self.files.written))

    @property
    def failed(self) -> bool:
        """Whether it ended badly, or has a culprit."""
        return bool(self.end.failure or self.culprits)

    @property
    def has_served(self) -> bool:
        """Whether it is a server, and has made calls since it began to listen."""
        return self.serves and self.journals.calls > self.calls_before_serving

    @property
    def was_cut(self) -> bool:
        """Whether it was stopped with work left to do, for no failure of its own."""
        return not self.end.finished and self.end.status is None and self.end.failure != "timeout"


def _environment(program: Program, change: Change, databases: Path) -> dict[str, str | None]:
    """Return the variables to set for a run. None unsets one."""
    env: dict[str, str | None] = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    if "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):  # a notebook's, which needs a notebook
        env["MPLBACKEND"] = "Agg"
    if program.cell:  # it may import what lies beside the notebook
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(program.folder), os.environ.get("PYTHONPATH"))))
    chosen = program.secrets.revealed(change.variables)
    return {**env, **program.env, **chosen, **private_databases(chosen, databases, program.folder)}


def _recorder_options(
    watch: Watch, limits: Limits, env: dict[str, str | None], scratch: Path
) -> RecorderOptions:
    listed = variables() if watch.capture else {}
    return RecorderOptions(
        str(scratch / "journals"),
        interrupt=str(scratch / "interrupt"),
        capture=watch.capture,
        variables={name: str(variable.read) for name, variable in listed.items()},
        inherited={name: env.get(name, os.environ.get(name)) for name in listed},
        calls=limits.calls,
        tensors=watch.tensors,
        waits=watch.waits,
        judges=watch.judges,
    )


def _command(
    program: Program,
    change: Change,
    limits: Limits,
    recorder: RecorderOptions | None,
    session: Session,
    scratch: Path,
) -> list[str]:
    """Write the run's launcher into `scratch`, and return what starts it."""
    words = program.words()
    if program.cell:
        words = [str(scratch / "cell.py")]
        Path(words[0]).write_text(program.cell.source(program.cell_values), encoding="utf-8")
    settings = {
        **{name: str(scratch / name) for name in ("reports", "interrupt", "waiting")},
        "input": str(session.input_tape),
        "deadline": time.time() + limits.run_seconds if limits.run_seconds < 1e6 else None,
        "guard": {
            **session.files.guard_settings(session.protects),
            "tensors": recorder.tensors if recorder else "",
        },
        "package": str(Path(launch.__file__).parents[1]),
        "recorder": recorder and asdict(recorder),
    }
    for folder in ("reports", "journals", "site"):
        (scratch / folder).mkdir()
    file = scratch / "site" / "sitecustomize.py"  # under that name it needs no temporary copy
    file.write_text(fixed_py.observed_source(change, words, settings), encoding="utf-8")
    return [program.python, *program.python_flags, "-u", "-B", str(file), *program.args]


def _run_check(end: RunEnd, program: Program, limit: float, session: Session, stop: Stop) -> RunEnd:
    """Run the user's check command, and return the ending with its verdict.

    It runs without the change, which could bend its judgement. Its `python` is the program's.
    """
    if end.failure:
        return end
    if not end.finished:
        return replace(end, unchecked="the check was not run, since the program did not reach its end")
    path = os.pathsep.join((str(Path(program.python).parent), os.environ.get("PATH", "")))
    env = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    with Child(
        program.check, env=env, cwd=program.folder, care=UserProgramOptions(session.files.heartbeat)
    ) as child:
        child.wait(limit, stop)
    last_words = last_line(child.output)
    if child.status in _NOT_FOUND or "is not recognized as an internal" in child.output:
        raise LabError(f"the check cannot be run: {last_words}")
    if child.status is None:
        return replace(end, unchecked=f"the check timed out after {limit:g} s")
    end = replace(end, checks=(*end.checks, Check("check", child.status == 0, note=last_words)))
    if child.status == 0:
        return end
    reason = f"the check {how_it_ended(child.status)}" + (last_words and f": {last_words}")
    return end.failed("wrong", f"ran, and {reason}", reason, CHECK)


def _gpu_risk(end: RunEnd, child: Child, session: Session) -> str:
    """Return a warning if the run hung, reset or faulted the GPU."""
    in_a_gpu_call = any(busy.on_gpu for busy in end.in_flight[:1])
    ignored_interrupt = child.ignored_interrupt and session.has_gpu and not end.in_flight
    hung = end.failure == "timeout" and not end.in_search and (in_a_gpu_call or ignored_interrupt)
    return gpu_warning(session.program.name, end.log, hung) if end.failure else ""


def _ran_ahead(watch: Watch | None, journals: Journals) -> bool:
    """Return whether a watched program has gone on without waiting for its GPU after each call."""
    if not watch or watch.waits or not journals.used_gpu:
        return False
    return any(process.header[journal.CALLS] > WAITED for process in journals)


def _without_secrets(end: RunEnd, program: Program) -> RunEnd:
    masked = program.secrets.masked
    texts: dict[str, Any] = {
        name: masked(getattr(end, name))
        for name in ("message", "reason", "log", "stdout", "exception", "usage")
    }
    return replace(
        end, **texts, checks=tuple(replace(check, note=masked(check.note)) for check in end.checks)
    )


def _tee(first: Listener, second: Listener) -> Listener:
    """Return a listener that passes its data on to both of these."""

    def tell(data: bytes) -> None:
        first(data)
        second(data)

    return tell


def _run_once(
    program: Program,
    change: Change,
    limits: Limits,
    watch: Watch | None,
    session: Session,
    stop: Stop,
    shown: Sequence[Listener],
    scratch: Path,
    databases: Path,
) -> ProgramRun:
    """Start the program, follow it to its end, check it, and put the user's files back."""
    env = _environment(program, change, databases)
    recorder = _recorder_options(watch, limits, env, scratch) if watch else None
    command = _command(program, change, limits, recorder, session, scratch)
    journals, reports = Journals(scratch / "journals", watched=bool(watch)), Reports(scratch / "reports")
    until = watch.until if watch else None
    supervision = Supervision(limits, journals, reports, scratch / "waiting", program.fail_pattern, until)
    listeners = [*map(_tee, supervision.streams, shown)] if shown else supervision.streams
    # A captured script writes to the terminal itself, so that its colours and bars work.
    direct = bool(watch and watch.capture and shown) and sys.stdout.isatty()
    care = UserProgramOptions(session.files.heartbeat, session.input_tape, scratch / "interrupt", INTERRUPT_S)
    session.rewind_input()
    with session.files.protected(stop) as (before, files):
        child = Child(command, env=env, cwd=program.folder, listeners=listeners, direct=direct, care=care)
        try:
            with child:
                if halt := supervision.wait(child, stop, hidden=not shown, insists=session.protects):
                    child.ignore_further_output()
                    for stream in supervision.streams:
                        stream.closed = True
        finally:
            session.add_survivors(child.survivors)
            session.files.note_unlogged_changes(before, files)
        if not child.seconds:
            raise LabError(last_line(child.output) or f"{program.python} cannot be started")
        if not halt:
            reports.read()
            journals.read()
        end = classify(supervision, child, halt, printed.without_own_frames(child.output, scratch))
        if program.fail_pattern:
            note = "".join(supervision.matches[:1]) or f"no line matches {program.fail_pattern}"
            end = replace(end, checks=(Check("output", not supervision.matches, note=note),))
        if program.check:
            end = _run_check(end, program, limits.check_seconds, session, stop)
        session.hide_input()
        session.has_gpu |= journals.used_gpu or bool(reports["gpu"])
        run = ProgramRun(
            program,
            change,
            _without_secrets(end, program),
            journals,
            reports,
            files,
            round(child.seconds, 3),
            child.peak_bytes,
            supervision.serves,
            supervision.calls_before_serving,
            ran_ahead=_ran_ahead(watch, journals),
            unwatched=tuple(supervision.unwatched.values()),
            left_running=child.left_running,
            gpu_risk=_gpu_risk(end, child, session),
        )
        files.worked = not end.failure and not culprits(journals, end, True)
    return run


def run_program(
    program: Program,
    change: Change,
    limits: Limits,
    watch: Watch | None,
    session: Session,
    stop: Stop,
    shown: Sequence[Listener] = (),
    databases: Path | None = None,
) -> ProgramRun:
    """Run the program once with a change, from the user's own files and input, and put those files back.

    `shown` are given its standard error and its standard output. Runs share what they tune only through a
    common folder of `databases`. It raises Halted if the last run has made another one unsafe, and the user
    does not agree to it.
    """
    while True:
        session.require_permission(program.python, stop)
        folder = session.files.temporary
        try:
            with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
                scratch = Path(name)
                run = _run_once(
                    program, change, limits, watch, session, stop, shown, scratch, databases or scratch
                )
        except OSError as error:
            raise LabError(
                f"cannot run {program.name}: {error.filename or folder.parent}: {error.strerror}"
            ) from None
        session.note_files(run.files)
        session.side = change.packages
        if run.gpu_risk:
            session.add_risk(GPU, run.gpu_risk)
        unprotected = run.reports["unprotected"]
        if not (unprotected and session.protects):
            return run
        path, why = unprotected[0]
        session.add_risk(
            FILES,
            f"{program.name} was stopped before it changed {path}, because rocmlab cannot keep the "
            f"original in {session.files.folder.parent}: {why}. If it goes on, that file is not put back.",
        )
        session.require_permission(program.python, stop)
        session.protects = False
