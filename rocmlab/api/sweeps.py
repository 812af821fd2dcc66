"""Running cases, and opening runs."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Union

from rocmlab.api.run import Run, as_run
from rocmlab.engine import runfile
from rocmlab.engine.plan import expand, too_big
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.sweep import Output, local_runners, sweep
from rocmlab.engine.variables import EnvGrid
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.record import RunRecord
from rocmlab.model.resources import DATA
from rocmlab.views.progress import progress_bar
from rocmlab.views.run import RECORDED_NOTE

PathLike = Union[str, "os.PathLike[str]"]
RECORDED = "recorded:"


def run(
    op: str,
    *,
    env: EnvGrid = None,
    python: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    ray: str | None = None,
    each_kind: bool = False,
    **axes: Any,
) -> Run:
    """Check and time `op` over the product of its axes and of the variables in `env`.

    Each axis takes one value or a list; `rocmlab run OP --help` names them. `env` is like
    `{"OMP_NUM_THREADS": [1, 2, None]}`, where None is unset. `out` saves each result as it arrives, and
    `resume` continues that file. `ray` is the address of a Ray cluster; `each_kind` repeats the sweep on
    each kind of GPU instead of splitting it.
    """
    cases = expand(op, axes, env)
    options, output = Options(timing, timeout), Output(out or None, overwrite, resume)
    with ExitStack() as stack:
        if ray:
            from rocmlab.engine.cluster import cluster_runners

            runners = stack.enter_context(cluster_runners(ray, python, device))
        else:
            runners = local_runners(stack.enter_context(Pool(python)), cases, device)
        for case in cases:
            if all(reasons := [too_big(case, runner.machine) for runner in runners]):
                raise LabError(reasons[0])
        return Run.of(sweep(cases, runners, options, output, stack.enter_context(progress_bar()), each_kind))


def load(run: RunRecord | PathLike) -> Run:
    """Open a run file, or with `recorded:NAME` one of the runs that come with rocmlab."""
    if isinstance(run, RunRecord):
        return run if isinstance(run, Run) else Run.of(run)
    if not isinstance(run, (str, os.PathLike)):
        raise LabError(f"expected a run or the path of a run file, not {type(run).__name__}")
    name = os.fspath(run)
    if not name.startswith(RECORDED):
        return as_run(runfile.read(Path(name).expanduser()))
    shipped = {RECORDED + path.name.split(".")[0]: path for path in sorted((DATA / "runs").glob("*.jsonl*"))}
    if name not in shipped:
        raise unknown("run", name, shipped)
    record = runfile.read(shipped[name])
    return as_run(replace(record, notes=(RECORDED_NOTE, *record.notes)))
