"""The work of `rocmlab.run`: sweeping an operator, or the user's own program, over its settings."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.plan import why_too_big
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners, why_no_gpu
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import SweepJob, sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.installed_commands import is_command
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import PathLike, Pythons, each_python, warn_of_repeated_runs
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.record import RunRecord
from rocmlab.ops import operators


def is_operator(name: object, pythons: Pythons = None) -> bool:
    """Return True for the name of an operator, and False for that of a program. Anything else is refused."""
    if isinstance(name, str) and name in operators():
        return True
    if not isinstance(name, (str, os.PathLike)):
        raise LabError(f"expected the name of an operator or a script, not {type(name).__name__}")
    is_bare_word = isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and not Path(name).exists()
    if is_bare_word and not is_command(str(name), each_python(pythons)):
        choices = (op.name for op in operators().values() if op.listed)
        raise LabError(f"{unknown_name('operator', name, choices)}; or name a script or an installed command")
    return False


def sweep_operator(
    cases: Sequence[Case],
    python: PathLike | None,
    device: str | None,
    options: CaseOptions,
    output: Output,
    *,
    ray: str | None,
    each_kind: bool,
) -> RunRecord:
    """Run an operator's cases on this machine's devices, or on those of the Ray cluster at `ray`."""
    with ExitStack() as stack:
        if ray:
            from rocmlab.engine.cluster import cluster_runners

            runners = stack.enter_context(cluster_runners(ray, python, device, each_kind))
        else:
            runners = local_runners(stack.enter_context(Pool(python)), cases, device)
        for case in cases:
            reasons = [why_too_big(case, runner.machine) for runner in runners]
            if all(reasons):
                raise LabError(reasons[0])
        return sweep(cases, runners, options, output, each_kind)


def sweep_program(
    session: Session,
    builds: Sequence[PythonBuild],
    cases: Sequence[Case],
    options: CaseOptions,
    output: Output | None = None,
) -> RunRecord:
    """Run the session's program in every case under every build, one run at a time."""
    if output:
        _require_same_program(output, session.program, cases[0])
    runners = [ProgramRunner(session, build).runner for build in builds]
    jobs = [SweepJob(case, runner) for case in cases for runner in runners]
    if len(jobs) > 1 or cases[0].get("repeat"):
        warn_of_repeated_runs(session.program)
    notes = [build.problem for build in builds if build.problem]
    notes += dict.fromkeys(why for build in builds for why in why_no_gpu(build.machine))
    record = sweep(jobs, runners, options, output, notes=notes)
    return replace(record, notes=(*record.notes, *session.notes))


def _require_same_program(output: Output, program: Program, case: Case) -> None:
    """Refuse to resume a run of another command, or of a script that has been edited since."""
    earlier = output.run_to_continue()
    if not earlier:
        return
    digest = program.digest
    for result in earlier.run.results:
        if result.case.op != case.op or result.case.axes != case.axes:
            label = result.case.label(result.case.axes)
            raise LabError(f"cannot resume {earlier.path}: it is a run of {label}; repeat that command")
        if Ending.of(result).digest != digest:
            raise LabError(f"cannot resume {earlier.path}: {program.name} has changed since")


@dataclass(frozen=True)
class SweptProgram:
    """What the caller chose to start for a sweep. A run in memory has it, but its file never does."""

    program: Program
    pythons: dict[str, str]  # by the name of the machine
    timeout: float
