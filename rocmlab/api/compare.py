"""`rocmlab.compare`: runs against a baseline, or one sweep under several Pythons."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rocmlab.api.run import Run
from rocmlab.api.subject import checked
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.sweep import local_runners, sweep
from rocmlab.engine.variables import EnvGrid
from rocmlab.investigation.compare import difference, retimed
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.ops import operators
from rocmlab.views.compare import Comparison
from rocmlab.views.progress import progress_bar


def under_each(
    cases: Sequence[Case], pythons: Sequence[PathLike], device: str | None, options: Options
) -> list[RunRecord]:
    with ExitStack() as stack:
        # Every Python is tried before any sweep, so that a mistake in the last costs no time.
        pools = [stack.enter_context(Pool(python)) for python in pythons]
        runners = [local_runners(pool, cases, device) for pool in pools]
        runs = []
        for own in runners:
            with progress_bar() as progress:
                runs.append(sweep(cases, own, options, progress=progress))
        return retimed(runs, pools, options)


def _names(sources: Sequence[object], runs: Sequence[RunRecord]) -> tuple[str, ...]:
    """The first way of naming the runs that tells them all apart."""
    versions = [f"torch {run.machine.torch}" for run in runs]
    files = [Path(s).name if isinstance(s, (str, os.PathLike)) else v for s, v in zip(sources, versions)]
    devices = [run.machine.device_name for run in runs]
    numbers = [f"run {number}" for number in range(1, len(runs) + 1)]
    return next(tuple(names) for names in (files, versions, devices, numbers) if len(set(names)) == len(runs))


def compare(
    *runs: RunRecord | PathLike,
    python: PathLike | Sequence[PathLike] | None = None,
    env: EnvGrid = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    allow_env: bool = False,
    **axes: Any,
) -> Comparison:
    """What was fixed, broke, or got faster or slower in each run, against the first.

    Give runs or run files: `compare(old, new)`. Each Python in `python` adds a run of the first run's
    cases; `allow_env` applies variables of that run's that rocmlab does not list. Or give an operator,
    with the axes and `env` of `run`: `compare(op, python=[old, new], layout="channels_last")`.
    """
    pythons = [python] if isinstance(python, (str, os.PathLike)) else list(python or ())
    op = runs[0] if len(runs) == 1 and isinstance(runs[0], str) and runs[0] in operators() else ""
    sources = () if op else runs
    if not runs or len(sources) + len(pythons) < 2:
        raise LabError("compare needs two runs, a run and a --python, or an operator and --python twice")
    if not op and (axes or env):
        raise LabError(f"{', '.join(axes) or 'env'} applies only to a sweep; a run has its own cases")
    if not pythons and (device or not timing):
        raise LabError("--device and --no-timing apply only to the runs that --python makes")
    loaded = [load(source) for source in sources]
    for number, run in enumerate(loaded, 1):
        if not run.results:
            raise LabError(f"run {number} has no results to compare")
    if pythons:
        if op:
            cases = expand(op, axes, env)
        else:
            cases = [checked(result, allow_env).case for result in loaded[0].results]
            device = device or ("cpu" if loaded[0].machine.kind == "cpu" else None)
        loaded += map(Run.of, under_each(cases, pythons, device, Options(timing, timeout)))
    names = _names([*sources, *[None] * len(pythons)], loaded)
    differences = tuple(difference(loaded[0], run) for run in loaded[1:])
    for name, found in zip(names[1:], differences):
        if not found.pairs:  # a gate that passed here would have checked nothing
            old, new = found.only_before[0].case.settings, found.only_after[0].case.settings
            apart = [setting for setting in {**old, **new} if old.get(setting) != new.get(setting)]
            raise LabError(
                f"{names[0]} and {name} have no case in common; "
                f"their first cases differ in {'op' if 'op' in apart else ', '.join(apart)}"
            )
    return Comparison(tuple(loaded), names, differences)
