"""Ready-made investigations: the studies, and a hunt for each operator."""

from __future__ import annotations

from rocmlab.api.load import load
from rocmlab.api.results import Run, Study
from rocmlab.engine.saving import Output
from rocmlab.investigation.program.request import PathLike
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.record import RunRecord
from rocmlab.studies.catalog import hunt_recipe, study_recipe
from rocmlab.studies.recipe import Recipe, StudyRequest, run_study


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
    request = StudyRequest(run, quick, env, python, device, timeout, Output(out, overwrite, resume))
    return _as_study(study_recipe(name), request)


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
    request = StudyRequest(run, quick, env, python, device, timeout, Output(out, overwrite, resume))
    return _as_study(hunt_recipe(op), request)


def _as_study(recipe: Recipe, request: StudyRequest) -> Study:
    return Study(**vars(Run.of(run_study(recipe, request, load))), _read=recipe.document)
