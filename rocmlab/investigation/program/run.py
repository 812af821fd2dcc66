"""`run_program`: the only way that the user's program starts and ends."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rocmlab.engine import activity
from rocmlab.engine.child import Child, Listener, UserProgramOptions
from rocmlab.engine.databases import private_databases
from rocmlab.engine.exits import how_it_ended, is_not_found
from rocmlab.engine.stop import Stop
from rocmlab.engine.user_files import RunFiles
from rocmlab.investigation.program import fixed_py, printed
from rocmlab.investigation.program.application import application_of
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.ending import classify
from rocmlab.investigation.program.permission import FILES, GPU, gpu_warning
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.rank_ending import with_ranks
from rocmlab.investigation.program.reports import Reports
from rocmlab.investigation.program.servers import server_run, start_users_command, with_outcome_of_requests
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Halt, Limits, Supervision
from rocmlab.investigation.recording.call_summary import CallSummary, summarize_calls
from rocmlab.investigation.recording.culprits import Culprit, culprits
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.recording.layer_events import read_layer_trace
from rocmlab.investigation.recording.run_end import CHECK, UNASKED, USER, RunEnd
from rocmlab.investigation.serving.exchange import Exchange
from rocmlab.investigation.serving.nodes import find_node
from rocmlab.investigation.serving.pictures import Picture
from rocmlab.knowledge.variables import variables
from rocmlab.model.errors import LabError
from rocmlab.model.layer_trace import LayerTrace
from rocmlab.model.result import Check
from rocmlab.model.words import is_in_notebook, last_line
from rocmlab.worker import launch
from rocmlab.worker.layers.tracer import TraceOptions
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.watcher import WAITED, RecorderOptions

INTERRUPT_S = 10.0  # between a program's interrupt and its kill, for it to save its work


@dataclass(frozen=True)
class Watch:
    """What the recorder does in a run."""

    capture: str = ""  # the `ops` of a capture, default or all; empty in any other run
    tensors: str = ""  # the folder to save real inputs in
    waits: bool = False  # for the GPU, after every call
    judges: bool = True
    narrowing: dict[str, Any] | None = None  # the fields of a NarrowingOrder, for a wrong compiled region
    until: Callable[[Supervision], str] | None = None  # a text from it ends the run, and says why
    layers: TraceOptions | None = None  # write a layer trace, and give a program without seeds fixed ones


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
    picture: Picture | None = None  # the last that it drew, if it was watched or is a server
    work_requests: tuple[Exchange, ...] = field(default=(), repr=False)  # they are private
    layers: LayerTrace = field(default_factory=LayerTrace, repr=False)  # empty unless it was asked for

    @cached_property
    def summary(self) -> CallSummary:
        """What its journals add up to."""
        return summarize_calls(self.journals, self.unwatched, self.left_running)

    @cached_property
    def culprits(self) -> list[Culprit]:
        """The calls that could explain its failure, the likeliest first."""
        # With no result to reach, a NaN counts wherever it is.
        found = culprits(self.journals, self.end, bool(self.end.stdout.strip() or self.files.written))
        application = application_of(self.program)
        if not (application and (graph := application.nodes)):
            return found
        return [replace(call, node=find_node(call.site.node, self.work_requests, graph)) for call in found]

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
    # Each run with a GPU fault would leave a copy of the GPU's memory in the working folder.
    env["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] = "1"
    if "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):  # a notebook's, which needs a notebook
        env["MPLBACKEND"] = "Agg"
    if program.cell:  # it may import what lies beside the notebook
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(program.folder), os.environ.get("PYTHONPATH"))))
    chosen = program.secrets.revealed(change.variables)
    return {
        **env,
        **program.env,
        **chosen,
        **private_databases(chosen, databases, program.folder, program.env),
    }


def _recorder_options(
    program: Program, watch: Watch, limits: Limits, env: dict[str, str | None], scratch: Path
) -> RecorderOptions:
    application = application_of(program)
    graph = application.nodes if application else None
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
        narrowing=watch.narrowing,
        layers=asdict(watch.layers) if watch.layers else {},
        running_node=[graph.module, graph.variable, graph.attribute] if graph else [],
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
        **{name: str(scratch / name) for name in ("reports", "traffic", "interrupt", "waiting")},
        "input": str(session.input_tape),
        "deadline": time.time() + limits.run_seconds if limits.run_seconds < 1e6 else None,
        "guard": {
            **session.files.guard_settings(session.protects),
            "tensors": recorder.tensors if recorder else "",
        },
        "package": str(Path(launch.__file__).parents[1]),
        "recorder": recorder and asdict(recorder),
        "seeds": bool(recorder and recorder.layers),
    }
    for folder in ("reports", "traffic", "journals", "site"):
        (scratch / folder).mkdir()
    file = scratch / "site" / "sitecustomize.py"  # under that name it needs no temporary copy
    file.write_text(fixed_py.observed_source(change, words, settings), encoding="utf-8")
    return [program.python, *program.python_flags, "-u", "-B", str(file), *program.args]


def _run_check(end: RunEnd, program: Program, limit: float, session: Session, stop: Stop) -> RunEnd:
    """Run the user's check command, and return the ending with its verdict."""
    if end.failure or end.unchecked:
        return end
    if not end.finished:
        return replace(end, unchecked="the check was not run, since the program did not reach its end")
    with start_users_command(program.check, program, session) as child:
        child.wait(limit, stop)
    last_words = last_line(child.output)
    if is_not_found(child.status, child.output):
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
    hung = (
        end.failure == "timeout"
        and not (end.in_search or end.is_ranks_mistake)
        and (in_a_gpu_call or ignored_interrupt)
    )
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


def _supervision(
    program: Program, limits: Limits, watch: Watch | None, session: Session, scratch: Path
) -> Supervision:
    """Return what follows a run whose own files are in `scratch`."""
    application = application_of(program)
    server = server_run(program, session, scratch / "traffic")
    wants_recording = not watch and server.needs_person and not session.has_asked_for_requests
    will_restart = wants_recording and server.workload.protocol  # so its page would be opened too early
    return Supervision(
        limits,
        Journals(scratch / "journals", watched=bool(watch)),
        Reports(scratch / "reports", on_page=(lambda url: None) if will_restart else session.open_page),
        scratch / "waiting",
        partial(printed.OutputScanner, program.fail_pattern, application.log_errors if application else ()),
        server,
        session.files.changed_paths,
        watch.until if watch else None,
        wants_recording,
    )


def _ending(
    program: Program, supervision: Supervision, child: Child, halt: Halt | None, scratch: Path
) -> tuple[RunEnd, tuple[str, ...]]:
    """Return how a run ended by its process and its output, and a note on a server's early error."""
    stderr, stdout = supervision.streams
    early_error = stderr.error_at_start or stdout.error_at_start
    log = stderr.since_start if stderr.error_at_start else child.output  # that error would be diagnosed
    end = classify(supervision, child, halt, printed.without_own_frames(log, scratch))
    if program.fail_pattern:
        note = "".join(supervision.matches[:1]) or f"no line matches {program.fail_pattern}"
        end = replace(end, checks=(Check("output", not supervision.matches, note=note),))
    note = (
        f"As it started it printed an error, which did not keep it from serving: {early_error.rstrip('.')}."
    )
    return end, (note,) if early_error else ()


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
    if watch and watch.layers:  # the order of a set of words may choose the data
        env.setdefault("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", "0"))
    recorder = _recorder_options(program, watch, limits, env, scratch) if watch else None
    command = _command(program, change, limits, recorder, session, scratch)
    supervision = _supervision(program, limits, watch, session, scratch)
    journals, reports, server = supervision.journals, supervision.reports, supervision.server
    listeners = [*map(_tee, supervision.streams, shown)] if shown else supervision.streams
    # A captured script writes to the terminal itself, so that its colours and bars work.
    direct = bool(watch and watch.capture and shown) and sys.stdout.isatty()
    care = UserProgramOptions(session.files.heartbeat, session.input_tape, scratch / "interrupt", INTERRUPT_S)
    session.rewind_input()
    with session.files.protected(stop) as (before, files):
        child = Child(command, env=env, cwd=program.folder, listeners=listeners, direct=direct, care=care)
        try:
            with child, closing(server):
                if halt := supervision.wait(child, stop, hidden=not shown, insists=session.protects):
                    supervision.ranks.ask()
                    child.ignore_further_output()
                    for stream in supervision.streams:
                        stream.closed = True
                # A server may delete its previews as it ends.
                picture = supervision.picture() if watch or server.was_asked else None
        finally:
            session.add_survivors(child.survivors)
            session.files.note_unlogged_changes(before, files)
        if not child.seconds:
            raise LabError(last_line(child.output) or f"{program.python} cannot be started")
        if not halt:
            reports.read()
            journals.read()
        end, notes = _ending(program, supervision, child, halt, scratch)
        end = with_outcome_of_requests(with_ranks(end, supervision), server, picture)
        if program.check:
            end = _run_check(end, program, limits.check_seconds, session, stop)
        session.hide_input()
        session.note_requests(server, end)
        session.has_gpu |= journals.used_gpu or bool(reports["gpu"])
        run = ProgramRun(
            program,
            change,
            _without_secrets(end, program),
            journals,
            reports,
            files,
            round(child.seconds - supervision.seconds_after_work, 3),
            child.peak_bytes,
            supervision.serves,
            supervision.calls_before_serving,
            ran_ahead=_ran_ahead(watch, journals),
            unwatched=tuple(supervision.unwatched.values()),
            left_running=child.left_running,
            gpu_risk=_gpu_risk(end, child, session),
            notes=tuple(map(program.secrets.masked, notes)),
            picture=picture,
            work_requests=tuple(server.workload.work_requests),
            layers=read_layer_trace(journals.folder, bool(files.written)),
        )
        files.worked = not end.failure and not culprits(journals, end, True)
    return run


def _record_requests(program: Program, change: Change, limits: Limits, session: Session, stop: Stop) -> None:
    """Run a server so that its user can make the requests that unwatched runs are then sent.

    The run is watched, since only its torch calls show which requests give it work.
    """
    session.has_asked_for_requests = True

    def until_work_is_done(run: Supervision) -> str:
        if run.serves and not waiting.detail:
            waiting.detail = f"make it do its work once, at {run.server.url or 'its port'}"
            told = sys.stdout if is_in_notebook() else sys.stderr  # a notebook shows standard error in red
            print(
                f"{program.name} is a server: {waiting.detail}. rocmlab repeats that.", file=told, flush=True
            )
        if run.server.is_done and run.server.has_worked:
            return "finished its requests"
        return "got no request" if run.idle_seconds > limits.check_seconds else ""

    watched = Limits(call_seconds=limits.check_seconds, check_seconds=limits.check_seconds)
    with activity.doing(f"Starting {program.name}, to record your request") as waiting:
        run = run_program(
            program, change, watched, Watch(judges=False, until=until_work_is_done), session, stop
        )
    if run.end.stopped_by == USER and not session.recording:
        raise KeyboardInterrupt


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

    A server's run ends once it has done the work of its requests, which its user makes only once.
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
        if run.end.stopped_by == UNASKED:
            _record_requests(program, change, limits, session, stop)
            continue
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
