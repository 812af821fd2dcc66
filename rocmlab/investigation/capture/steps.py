"""The steps of a capture: run the script under the recorder, and then check and time its cases."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rocmlab.diagnosis.diagnose import Diagnosis
from rocmlab.engine.activity import doing
from rocmlab.engine.child import echo_to
from rocmlab.engine.pool import Pool
from rocmlab.engine.saving import Output
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.analysis.workload import WorkloadItem, run_workload
from rocmlab.investigation.capture.cases import RecordedCases, other_calls, script_result, workload
from rocmlab.investigation.program.builds import pythons_for
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.permission import Ask, Halted, halt_as_error
from rocmlab.investigation.program.request import PathLike, ProgramRequest
from rocmlab.investigation.program.run import ProgramRun, Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits, asked_limits
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option
from rocmlab.ops.core.tensor_files import SUFFIX, remove_unfinished

OPS = ("default", "all")


@dataclass(frozen=True, kw_only=True)
class CaptureRequest(ProgramRequest):
    """The arguments of `rocmlab.capture`, as given and not yet checked."""

    python: PathLike | None = None
    calls: int | None = None
    seconds: float | None = None
    tensors: PathLike | None = None
    timing: bool = True
    out: PathLike | None = None
    overwrite: bool = False
    ops: str = OPS[0]


@dataclass(frozen=True)
class CapturedScript:
    """What the script's run has shown, before its cases are checked."""

    run: ProgramRun
    all_ops: bool
    result: Result  # how the script ended
    items: list[WorkloadItem]  # to be checked, or judged already
    ranked_ops: set[str]  # the operators of the cases among those
    notes: list[str]  # on calls that are no cases
    nonfinite: Culprit | None  # the call that made a NaN or an infinity, unless `result` tells of it


class CaptureWording(NamedTuple):
    """The sentences that a capture's run keeps. The views have them, which this room cannot import."""

    nonfinite: Callable[[Culprit, CallSummary], str]
    notes: Callable[[CapturedScript], list[str]]
    left_out: Callable[[CapturedScript], str]


@dataclass(frozen=True)
class CaptureRecord(RunRecord):
    """A capture's run, and how its script ended."""

    failure: str = ""
    status: int | None = None
    stderr: str = ""
    diagnosis: Diagnosis | None = None


def _tensor_folder(tensors: PathLike, overwrite: bool) -> str:
    """Make the folder for the real tensors, and return its absolute path."""
    folder = Path(tensors).expanduser().absolute()
    if folder.is_file():
        raise LabError(f"{tensors} is a file; name a folder for the tensors")
    if not overwrite and any(path.suffix in (SUFFIX, ".pt") for path in folder.glob("call-*")):
        advice = f"choose another folder, or pass {spell_option('overwrite', True)}"
        raise LabError(f"{tensors} holds another capture's tensors; {advice}")
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def _run_script(python: str, session: Session, limits: Limits, watch: Watch, stop: Stop) -> ProgramRun:
    """Run the session's program once, with its output shown."""
    program = session.program.under(python)
    if sys.stdout.isatty() and sys.stderr.isatty():  # the script gets the terminal, so no progress can show
        running = f"Running {program.name}. Ctrl-C stops it, and checks its calls so far."
        print(*program.notes, running, sep="\n", file=sys.stderr)
    sys.stdout.flush()
    shown = (echo_to(sys.stderr), echo_to(sys.stdout))
    with halt_as_error(), doing(f"Running {program.name}"):
        run = run_program(program, Change(), limits, watch, session, stop, shown)
    remove_unfinished(watch.tensors)
    return run


def _read_script(
    run: ProgramRun, watch: Watch, wording: CaptureWording, run_again: bool, timing: bool
) -> CapturedScript:
    """Return what a run's journal holds. A script that ended well but overflowed is `wrong`."""
    cases, all_ops = RecordedCases(run), watch.capture == "all"
    result = script_result(run, cases)
    items, notes = workload(cases, run.end, watch.tensors)
    ranked_ops = {item.case.op for item in items}
    items += other_calls(run.summary, cases, ranked_ops, all_ops, run_again, timing)
    nonfinite = next((culprit for culprit in run.culprits if culprit.growth), None)
    if nonfinite and nonfinite.how == "overflow" and not run.end.failure:
        message = f"{result.message} {wording.nonfinite(nonfinite, run.summary)}"
        result, nonfinite = replace(result, verdict="wrong", impact="serious", message=message), None
    return CapturedScript(run, all_ops, result, items, ranked_ops, notes, nonfinite)


def _permitted_items(script: CapturedScript, session: Session, python: str) -> list[WorkloadItem]:
    """Return the items to check. After a GPU hang, a case runs again only if the user agrees."""
    if script.run.gpu_risk or session.has_survivors:
        try:
            session.require_permission(python, Stop())
        except Halted:
            return [item for item in script.items if item.result]
    return script.items


def capture_session(
    pool: Pool,
    session: Session,
    options: CaseOptions,
    wording: CaptureWording,
    device: str | None = None,
    output: Output | None = None,
    limits: Limits | None = None,
    watch: Watch | None = None,
) -> CaptureRecord:
    """Run a session's program with its calls recorded, and then check them in the pool's workers."""
    if device:
        pool.machines(device)  # refuse a wrong one before the script has run for an hour
    pool.warm([{}])
    limits, watch = limits or Limits(call_seconds=options.timeout), watch or Watch(capture=OPS[0])
    run = _run_script(pool.python, session, limits, watch, options.stop)
    script = _read_script(run, watch, wording, run_again=bool(device), timing=options.timing)
    items = _permitted_items(script, session, pool.python)
    with doing("Checking"):
        checked = run_workload(
            pool,
            items,
            options,
            device=device or (None if items else "cpu"),  # the GPU may be what failed
            notes=[*wording.notes(script), *session.notes],
            output=output,
            ending=script.result if script.result.is_finding or run.end.status == 0 else None,
            left_out=wording.left_out(script),
        )
    return CaptureRecord(
        **vars(checked),
        failure=run.end.failure,
        status=run.end.status,
        stderr=run.end.log,
        diagnosis=diagnosis_of(script.result, checked.machine),
    )


def run_capture(request: CaptureRequest, ask: Ask | None, wording: CaptureWording) -> CaptureRecord:
    """Check a request, and make its capture. `ask` asks the user before a risky run."""
    options = CaseOptions(request.timing, request.timeout)
    output = Output(request.out, request.overwrite, resumable=False)
    program = request.program()
    if request.ops not in OPS:
        raise unknown_name("choice of ops", request.ops, OPS)
    limits = asked_limits(options.timeout, request.calls, request.seconds)
    folder = _tensor_folder(request.tensors, request.overwrite) if request.tensors else ""
    watch = Watch(capture=request.ops, tensors=folder)
    python = pythons_for(program, [request.python])[0] if program.start_script else request.python
    with output, Pool(python, inherited=program.env) as pool, Session(program, request.yes, ask) as session:
        return capture_session(pool, session, options, wording, request.device, output, limits, watch)
