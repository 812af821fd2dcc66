"""`rocmlab.compare`: runs against a baseline, or one sweep under several Pythons."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rocmlab.api.programs import each_python, new_session, sweep_program, warn_once
from rocmlab.api.run import Run
from rocmlab.api.subject import checked
from rocmlab.api.sweeps import PathLike, load, refuse_others
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.investigation.analysis.compare import Rerun, difference, retimed
from rocmlab.investigation.program import cases as program_cases
from rocmlab.investigation.program.builds import PythonBuild, labels, open_builds
from rocmlab.investigation.program.program import Program, is_program, program_of
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Halted
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, calls_among
from rocmlab.model.words import in_notebook, option
from rocmlab.ops import operators
from rocmlab.views.compare import Comparison
from rocmlab.views.progress import working


def under_each(
    cases: Sequence[Case], pythons: Sequence[PathLike], device: str | None, options: Options
) -> list[RunRecord]:
    with ExitStack() as stack:
        # Every Python is tried before any sweep, so that a mistake in the last costs no time.
        pools = [stack.enter_context(Pool(python)) for python in pythons]
        runners = [local_runners(pool, cases, device) for pool in pools]
        runs = []
        for own in runners:
            with working("Checking"):
                runs.append(sweep(cases, own, options))
        return retimed(runs, [pool.run for pool in pools], options)


def _program_under_each(
    program: Program, cases: Sequence[Case], pythons: Sequence[PathLike], options: Options, yes: bool
) -> tuple[list[RunRecord], list[str]]:
    builds = open_builds(program, pythons)
    warn_once(program)
    with new_session(program, yes) as session:

        def rerun(build: PythonBuild) -> Rerun:
            return lambda case, machine, options: ProgramRunner(session, build).run(case, options)

        runs: list[RunRecord] = [sweep_program(session, [build], cases, options) for build in builds]
        with suppress(Halted):
            runs = runs if session.halted else retimed(runs, list(map(rerun, builds)), options)
        if not all(run.results for run in runs):
            raise LabError(session.halted)
    return runs, [build.python for build in builds]


def _two_pythons() -> str:
    return "python=[old, new]" if in_notebook() else "--python twice"


def _cases_of(run: RunRecord, allow_env: bool) -> list[Case]:
    if not (calls := calls_among(run.results)):
        raise LabError(f"a run file never chooses which script starts; give the script, and {_two_pythons()}")
    return [checked(result, allow_env).case for result in calls]


def _names(sources: Sequence[object], pythons: Sequence[str], runs: Sequence[RunRecord]) -> tuple[str, ...]:
    """The first way of naming the runs that tells them all apart. The Pythons' runs are the last."""
    versions = [f"torch {run.machine.torch}" for run in runs]
    files = [Path(s).name if isinstance(s, (str, os.PathLike)) else v for s, v in zip(sources, versions)]
    files += labels(pythons, [run.machine for run in runs[len(sources) :]])
    devices = [run.machine.device_name for run in runs]
    numbers = [f"run {number}" for number in range(1, len(runs) + 1)]
    return next(tuple(names) for names in (files, versions, devices, numbers) if len(set(names)) == len(runs))


@working("Comparing")
def compare(
    *runs: RunRecord | PathLike,
    python: PathLike | Sequence[PathLike] | None = None,
    env: EnvGrid = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    allow_env: bool = False,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    switches: SwitchGrid = None,
    repeat: int = 1,
    fail_pattern: str | None = None,
    check: str | None = None,
    yes: bool = False,
    **axes: Any,
) -> Comparison:
    """What was fixed, broke, or got faster or slower in each run, against the first.

    Give runs or run files: `compare(old, new)`. Each Python in `python` adds a run of the first run's
    cases; `allow_env` applies variables of that run's that rocmlab does not list. Or give an operator,
    or a script, with the options of `run`: `compare(op, python=[old, new], layout="channels_last")`.
    """
    pythons, options = each_python(python), Options(timing, timeout)
    op = runs[0] if len(runs) == 1 and isinstance(runs[0], str) and runs[0] in operators() else ""
    whole = bool(module) or (not op and any(is_program(run, pythons) for run in runs))
    sources = () if op or whole else runs
    if not (runs or module) or len(sources) + len(pythons) < 2 or (whole and runs[1:]):
        raise LabError(
            f"compare needs two runs, a run and a {option('python')}, "
            f"or an operator or a script and {_two_pythons()}"
        )
    if sources and (axes or env):
        raise LabError(f"{', '.join(axes) or 'env'} applies only to a sweep; a run has its own cases")
    if not pythons and (device or not timing):
        given = f"{option('device')} and {option('timing', False)}"
        raise LabError(f"{given} apply only to the runs that {option('python')} makes")
    loaded = [load(source) for source in sources]
    for number, run in enumerate(loaded, 1):
        if not run.results and not run.ending:
            raise LabError(f"run {number} has no results to compare")
    if whole:
        refuse_others("a script", **dict.fromkeys(axes, True))
        program = program_of(runs[0] if runs else None, module, args, cwd, fail_pattern, check, pythons)  # type: ignore[arg-type]
        cases = program_cases.expand(program, env, switches, repeat, device)
        made, executables = _program_under_each(program, cases, pythons, options, yes)
    else:
        own = {"args": args, "cwd": cwd, "fail_pattern": fail_pattern, "check": check, "switches": switches}
        refuse_others("an operator" if op else "a run", **own, repeat=repeat != 1)
        cases = expand(op, axes, env) if op else _cases_of(loaded[0], allow_env) if pythons else []
        device = device or ("cpu" if loaded and loaded[0].machine.kind == "cpu" else None)
        made, executables = under_each(cases, pythons, device, options), list(map(find_python, pythons))
    loaded += map(Run.of, made)
    names = _names(sources, executables, loaded)
    differences = tuple(difference(loaded[0], run) for run in loaded[1:])
    for name, found in zip(names[1:], differences):
        if not found.pairs:  # a gate that passed here would have checked nothing
            if not (found.only_before and found.only_after):
                raise LabError(f"{names[0]} and {name} have no case in common")
            old, new = found.only_before[0].case.settings, found.only_after[0].case.settings
            apart = [setting for setting in {**old, **new} if old.get(setting) != new.get(setting)]
            raise LabError(
                f"{names[0]} and {name} have no case in common; "
                f"their first cases differ in {'op' if 'op' in apart else ', '.join(apart)}"
            )
    return Comparison(tuple(loaded), names, differences)
