"""Running cases, and opening runs."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Union

from rocmlab.api.programs import Pythons, each_python, new_session, sweep_program
from rocmlab.api.run import Run, as_run
from rocmlab.engine import outputs, runfile
from rocmlab.engine.plan import expand, too_big
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.investigation.program import cases as program_cases
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.program import is_command, program_of
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.record import RunRecord
from rocmlab.model.resources import DATA
from rocmlab.model.words import command
from rocmlab.ops import operators
from rocmlab.views.progress import working
from rocmlab.views.run import RECORDED_NOTE

PathLike = Union[str, "os.PathLike[str]"]
RECORDED = "recorded:"


def is_operator(op: object, pythons: Pythons = None) -> bool:
    """Or else the name of a program. A word that is neither is refused."""
    if isinstance(op, str) and op in operators():
        return True
    if not isinstance(op, (str, os.PathLike)):
        raise LabError(f"expected the name of an operator or a script, not {type(op).__name__}")
    bare = isinstance(op, str) and re.fullmatch(r"[\w-]+", op) and not Path(op).exists()
    if bare and not is_command(str(op), each_python(pythons)):
        names = (spec.name for spec in operators().values() if spec.listed)
        raise LabError(f"{unknown('operator', op, names)}; or name a script or an installed command")
    return False


def refuse_others(what: str, **given: object) -> None:
    """Options that do not apply to `what` are refused, not ignored."""
    if names := [name for name, value in given.items() if value]:
        raise LabError(f"{', '.join(names)} cannot be given for {what}")


@working("Preparing the cases")
def run(
    op: PathLike = "",
    *,
    env: EnvGrid = None,
    python: Pythons = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    ray: str | None = None,
    each_kind: bool = False,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    switches: SwitchGrid = None,
    repeat: int = 1,
    fail_pattern: str | None = None,
    check: str | None = None,
    yes: bool = False,
    **axes: Any,
) -> Run:
    """Check and time `op` in every combination of its settings and of the variables in `env`.

    Each setting takes one value or a list; `rocmlab run OP --help` names them. `env` is like
    `{"OMP_NUM_THREADS": [1, 2, None]}`, where None is unset. `out` saves each result as it arrives, and
    `resume` continues that file. `ray` is the address of a Ray cluster; `each_kind` repeats the sweep on
    each kind of GPU instead of splitting it.

    In place of an operator, give a script, an installed command or a `module`. It runs with `args` in `cwd`,
    `repeat` times for each setting of `env` and of `switches`, such as `{"vendor": ["on", "off"]}`, under
    each of `python`. It fails if it exits with an error, prints a line that matches `fail_pattern`, or if the
    shell command `check` fails afterwards. Your files are put back after each run. `yes` goes on after a GPU
    hang, or without the original of a file, and does not ask.
    """
    pythons = each_python(python)
    if not is_operator(op, pythons):
        refuse_others("a script", ray=ray, each_kind=each_kind, **dict.fromkeys(axes, True))
        program = program_of(op, module, args, cwd, fail_pattern, check, pythons)
        cases = program_cases.expand(program, env, switches, repeat, device)
        options, output = Options(timing, timeout), Output(out, overwrite, resume)
        with new_session(program, yes) as session:
            return sweep_program(session, open_builds(program, pythons), cases, options, output)
    own = {"module": module, "args": args, "cwd": cwd, "fail_pattern": fail_pattern, "check": check}
    refuse_others("an operator", **own, switches=switches, repeat=repeat != 1)
    if pythons[1:]:
        raise LabError(f"an operator runs under one Python; {command('compare')} takes several")
    one, cases = next(iter(pythons), None), expand(str(op), axes, env)
    options, output = Options(timing, timeout), Output(out, overwrite, resume)
    with ExitStack() as stack:
        if ray:
            from rocmlab.engine.cluster import cluster_runners

            runners = stack.enter_context(cluster_runners(ray, one, device, each_kind))
        else:
            runners = local_runners(stack.enter_context(Pool(one)), cases, device)
        for case in cases:
            if all(reasons := [too_big(case, runner.machine) for runner in runners]):
                raise LabError(reasons[0])
        return Run.of(sweep(cases, runners, options, output, each_kind))


@working("Reading the run")
def load(run: RunRecord | PathLike) -> Run:
    """Open a run file, or with `recorded:NAME` one of the runs that come with rocmlab."""
    if isinstance(run, RunRecord):
        return run if isinstance(run, Run) else Run.of(run)
    if not isinstance(run, (str, os.PathLike)):
        raise LabError(f"expected a run or the path of a run file, not {type(run).__name__}")
    name = os.fspath(run)
    if not name.startswith(RECORDED):
        return as_run(runfile.read(outputs.expanded(name)))
    shipped = {RECORDED + path.name.split(".")[0]: path for path in sorted((DATA / "runs").glob("*.jsonl*"))}
    if name not in shipped:
        raise unknown("run", name, shipped)
    record = runfile.read(shipped[name])
    return as_run(replace(record, notes=(RECORDED_NOTE, *record.notes)))
