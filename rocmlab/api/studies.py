"""Ready-made investigations: the studies, and a hunt for each operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rocmlab.api.run import Run, Study
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.plan import common_env, expand, make_case
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.words import listed, option
from rocmlab.ops import operators
from rocmlab.studies import conv, eig, everything, matrix, reported, stats
from rocmlab.studies import conv_sheet as conv_view
from rocmlab.studies import eig_sheet as eig_view
from rocmlab.studies import hunt as hunts
from rocmlab.studies import hunt_sheet as hunt_view
from rocmlab.studies import matrix_sheet as matrix_view
from rocmlab.studies import reported_sheet as reported_view
from rocmlab.studies import stats_sheet as stats_view
from rocmlab.views.document import Sheet
from rocmlab.views.progress import working


@dataclass(frozen=True)
class Recipe:
    title: str
    ops: Sequence[str]
    plan: Callable[[Machine, bool], list[Case]]
    sheet: Callable[[RunRecord], Sheet]
    timed_on: Sequence[str] = ("cpu", "cuda", "rocm")  # on a GPU, timing also lists the kernels
    variables: Sequence[str] = ()  # crossed on ROCm, unless the caller gives others
    harvests: bool = False  # its first cases come from the test database of the torch under test

    def cases(
        self, machine: Machine, quick: bool, env: EnvGrid = None, first: Sequence[Case] = ()
    ) -> list[Case]:
        grid = env_grid(env) or {name: ["0", "1"] for name in self.variables if machine.kind == "rocm"}
        planned = [*first, *self.plan(machine, quick)]
        settings = [case.env for case in expand(planned[0].op, planned[0].axes, grid)]
        return [Case(case.op, case.axes, {**case.env, **setting}) for setting in settings for case in planned]

    def show(self, run: RunRecord) -> Study:
        """A run file may hold anything, and the sheets rely on each case having its operator's axes."""
        if not run.results:
            raise LabError(f"that run has no results, so there is no {self.title} to show")
        results = []
        for result in run.results:
            case = result.case
            if case.op not in self.ops:
                raise LabError(f"that run is no {self.title}: it holds cases of {case.op}")
            results.append(replace(result, case=replace(make_case(case.op, case.axes), env=case.env)))
        return Study(**{**vars(Run.of(run)), "results": tuple(results)}, _read=self.sheet)


STUDIES = {
    "matrix": Recipe(
        "batch norm matrix", (matrix.OP,), matrix.plan, matrix_view.sheet, ("cuda", "rocm"), matrix.VARIABLES
    ),
    "conv": Recipe("convolution study", ("conv",), conv.plan, conv_view.sheet, variables=conv.VARIABLES),
    "stats": Recipe("batch_norm_stats study", (stats.OP,), stats.plan, stats_view.sheet),
    "eig": Recipe("eig study", ("eig", "eig_checks"), eig.plan, eig_view.sheet),
    "reported": Recipe("study of the reports", tuple(operators()), reported.plan, reported_view.sheet),
}


def hunt_recipe(op: str) -> Recipe:
    if op == "all":
        ops = tuple(operators())
        return Recipe("hunt of all", ops, everything.written_down, hunt_view.map_sheet, (), harvests=True)
    hunts.probes(op)  # refuses an unknown operator before a worker starts
    return Recipe(f"hunt of {op}", (op,), partial(hunts.plan, op), hunt_view.sheet, timed_on=())


@working("Preparing the cases")
def _carry_out(
    recipe: Recipe,
    run: RunRecord | PathLike | None,
    quick: bool,
    env: EnvGrid,
    python: PathLike | None,
    device: str | None,
    timeout: float,
    output: Output,
) -> Study:
    quick, grid = parse_switch("quick", quick), env_grid(env)
    if run:
        if quick or grid or python or device or output.path:
            others = listed(map(option, ("quick", "env", "python", "device", "out")), "and")
            raise LabError(f"{option('run')} shows a saved run, so {others} do not apply")
        return recipe.show(load(run))
    options = Options(timeout=timeout)
    with output, Pool(python) as pool:
        # The variables may be what makes the GPU work, so they are set when asking what the machine is.
        sample = expand(recipe.ops[0], {}, grid)
        machine = local_runners(pool, sample, device)[0].machine
        found = everything.Harvest()
        if recipe.harvests:
            found = everything.harvest(pool, machine, common_env(sample), quick, options)
        cases = recipe.cases(machine, quick, grid, found.cases)
        options = replace(options, timing=machine.kind in recipe.timed_on)
        runners = local_runners(pool, cases, device)
        with working("Checking"):
            return recipe.show(sweep(cases, runners, options, output, notes=found.remarks()))


def study(
    name: str,
    *,
    run: RunRecord | PathLike | None = None,
    quick: bool = False,
    env: EnvGrid = None,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Study:
    """Run a study: `matrix`, `conv`, `stats`, `eig` or `reported`. With `run`, show a saved one instead.

    `quick` runs a small part of it. `env` crosses it with variables, as in `rocmlab.run`; on ROCm, `matrix`
    and `conv` are otherwise crossed with the NHWC variables. The result is a run, with `text` for pasting.
    """
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    output = Output(out, overwrite, resume)
    return _carry_out(STUDIES[name], run, quick, env, python, device, timeout, output)


def hunt(
    op: str,
    *,
    run: RunRecord | PathLike | None = None,
    quick: bool = False,
    env: EnvGrid = None,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Study:
    """Check `op` where reported bugs hid, and group the findings by likely cause. Options are `study`'s.

    `all` checks every operator that torch's own test database describes, and shows a map of them.
    """
    output = Output(out, overwrite, resume)
    return _carry_out(hunt_recipe(op), run, quick, env, python, device, timeout, output)
