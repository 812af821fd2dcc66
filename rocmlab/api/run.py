"""`rocmlab.run`: check and time an operator, or the user's program, under many settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocmlab.api.questions import usual_asker
from rocmlab.api.results import ProgramSweep, Run
from rocmlab.engine.plan import expand
from rocmlab.engine.saving import Output
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.other_builds.asked import NamedBuilds
from rocmlab.investigation.other_builds.of_program import ProgramBuilds
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.request import PathLike, Pythons, SweepRequest, refuse_options
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.sweeps import SweptProgram, is_operator, sweep_operator, sweep_program
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.words import spell_command
from rocmlab.views.progress import log_steps, working


@working("Preparing the cases")
def run(
    op: PathLike = "",
    *,
    env: EnvGrid = None,
    python: Pythons = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = defaults.TIMEOUT_S,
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
    request: str | None = None,
    builds: NamedBuilds = None,
    index_url: str | None = None,
    against_eager: bool = False,
    yes: bool = False,
    **axes: Any,
) -> Run:
    """Check and time `op` in every combination of its settings and of the variables in `env`.

    Each setting takes one value or a list; `rocmlab run OP --help` names them. `env` is like
    `{"OMP_NUM_THREADS": [1, 2, None]}`, where None is unset. `out` saves each result as it arrives, and
    `resume` continues that file. `ray` is the address of a Ray cluster; `each_kind` repeats the sweep on
    each kind of GPU instead of splitting it.

    In place of an operator, give a script, an installed command, a .sh or .bat file, a notebook or a
    `module`. It runs with `args` in `cwd`, `repeat` times for each setting of `env` and of `switches`, such
    as `{"vendor": ["on", "off"]}`, under each of `python`. It fails if it exits with an error, prints a line
    that matches `fail_pattern`, or if the shell command `check` fails afterwards. A server gets the requests
    that you make in its first run, or those of the shell command `request`, which finds its address in the
    variable ROCMLAB_URL. Your files are put back after each run.

    With `against_eager`, each function that the program gives to torch.compile is judged against its own
    uncompiled code, and timed beside it. For that time it is called again, once the program has ended.

    It also runs with each of `builds`, such as `["torch==2.9.1", "without xformers"]`, which are downloaded
    from `index_url` into side environments. `yes` agrees to that, and goes on after a GPU hang or without the
    original of a file.
    """
    asked = SweepRequest(
        script=op,
        module=module,
        args=args,
        cwd=cwd,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        python=python,
        env=env,
        device=device,
        timeout=timeout,
        yes=yes,
        switches=switches,
        repeat=repeat,
        builds=builds,
        index_url=index_url,
        against_eager=against_eager,
    )
    if not is_operator(op, python):
        refuse_options("a script", ray=ray, each_kind=each_kind, **dict.fromkeys(axes, True))
        program = asked.program()
        cases = asked.cases(program)
        options, output = CaseOptions(timing, timeout), Output(out, overwrite, resume)
        with Session(program, yes, usual_asker()) as session:
            with log_steps():  # a log is told what is downloaded
                opened = ProgramBuilds(program, asked).open_asked(session.ask)
            return run_program_cases(session, opened, cases, options, output)

    asked.refuse_program_options("an operator")
    if len(asked.pythons) > 1:
        raise LabError(f"an operator runs under one Python; {spell_command('compare')} takes several")
    only_python, cases = next(iter(asked.pythons), None), expand(str(op), axes, env)
    options, output = CaseOptions(timing, timeout), Output(out, overwrite, resume)
    return Run.of(sweep_operator(cases, only_python, device, options, output, ray=ray, each_kind=each_kind))


def run_program_cases(
    session: Session,
    builds: Sequence[PythonBuild],
    cases: Sequence[Case],
    options: CaseOptions,
    output: Output | None = None,
) -> ProgramSweep:
    """Do what `run` does for a program, for a caller that has made the cases itself."""
    record = sweep_program(session, builds, cases, options, output)
    pythons = {build.machine.name: build.python for build in builds}
    return ProgramSweep(**vars(record), _swept=SweptProgram(session.program, pythons, options.timeout))
