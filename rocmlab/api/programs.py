"""Sweeping the user's own program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmlab.api.questions import usual_asker
from rocmlab.api.run import ProgramSweep
from rocmlab.engine.devices import why_no_gpu
from rocmlab.engine.pool import Options
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import Job, sweep
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import Pythons as Pythons  # FORWARD
from rocmlab.investigation.program.request import each_python as each_python  # FORWARD
from rocmlab.investigation.program.request import warn_of_repeated_runs
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.views.progress import working


def _require_same_program(output: Output, program: Program, cases: Sequence[Case]) -> None:
    if not (old := output.earlier()):
        return
    path, digest = old.path, program.digest
    for result in old.run.results:
        if result.case.op != cases[0].op or result.case.axes != cases[0].axes:
            was = result.case.label(result.case.axes)
            raise LabError(f"cannot resume {path}: it is a run of {was}; repeat that command")
        if Ending.of(result).digest != digest:
            raise LabError(f"cannot resume {path}: {program.name} has changed since")


def new_session(program: Program, yes: bool) -> Session:
    """Return a session that asks whoever has called."""
    return Session(program, yes, usual_asker())


def sweep_program(
    session: Session,
    builds: Sequence[PythonBuild],
    cases: Sequence[Case],
    options: Options,
    output: Output | None = None,
) -> ProgramSweep:
    """Run every case under every build, one at a time."""
    program = session.program
    if output:
        _require_same_program(output, program, cases)
    runners = [ProgramRunner(session, build).runner for build in builds]
    jobs = [Job(case, runner) for case in cases for runner in runners]
    if jobs[1:] or cases[0].get("repeat"):
        warn_of_repeated_runs(program)
    with working("Checking"):
        notes = [build.problem for build in builds if build.problem]
        notes += dict.fromkeys(why for build in builds for why in why_no_gpu(build.machine))
        record = sweep(jobs, runners, options, output, notes=notes)
    pythons = {build.machine.name: build.python for build in builds}
    record = replace(record, notes=(*record.notes, *session.notes))
    return ProgramSweep(**vars(record), _program=program, _pythons=pythons, _timeout=options.timeout)


warn_once = warn_of_repeated_runs  # FORWARD
