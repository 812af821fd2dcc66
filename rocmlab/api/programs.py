"""Sweeping the user's own program."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocmlab.api.questions import usual_asker
from rocmlab.api.run import ProgramSweep
from rocmlab.engine.activity import in_main_thread
from rocmlab.engine.devices import why_no_gpu
from rocmlab.engine.pool import Options
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import Job, sweep
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.model.words import in_notebook
from rocmlab.views.program import SEVERAL_TIMES
from rocmlab.views.progress import working

Pythons = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
_warned: set[str] = set()


def each_python(given: Pythons) -> list[str | os.PathLike[str]]:
    """An empty name stands for the default one."""
    return [given] if isinstance(given, (str, os.PathLike)) else list(given or ())


def warn_once(program: Program) -> None:
    """A form has said so itself. A notebook would show standard error in red."""
    key = str(Path(program.path).absolute()) if program.path else program.name
    if key not in _warned and in_main_thread():
        _warned.add(key)
        print(
            SEVERAL_TIMES.format(program.name), file=sys.stdout if in_notebook() else sys.stderr, flush=True
        )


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
        warn_once(program)
    with working("Checking"):
        notes = [build.problem for build in builds if build.problem]
        notes += dict.fromkeys(why for build in builds for why in why_no_gpu(build.machine))
        record = sweep(jobs, runners, options, output, notes=notes)
    pythons = {build.machine.name: build.python for build in builds}
    record = replace(record, notes=(*record.notes, *session.notes))
    return ProgramSweep(**vars(record), _program=program, _pythons=pythons, _timeout=options.timeout)
