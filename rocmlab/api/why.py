"""`rocmlab.why`: which backend a ROCm build would choose, with no GPU and no torch."""

from __future__ import annotations

from typing import Any

from rocmlab.diagnosis.dispatch_facts import PREDICTED_OPS
from rocmlab.diagnosis.prediction import Versions, builds_named, predict_each
from rocmlab.engine.plan import expand
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.errors import unknown_name
from rocmlab.views.dispatch import Why
from rocmlab.views.progress import working


@working("Predicting")
def why(
    op: str,
    *,
    torch: Versions = "2.9.1",
    rocm: Versions | None = None,
    fork: bool = False,
    env: EnvGrid = None,
    **axes: Any,
) -> Why:
    """Predict the backend and the layout of `op` on an AMD GPU, and name the condition that decides each.

    The settings and `env` are those of `run`; a variable that `env` does not name counts as unset. `torch`
    and `rocm` take one version or a list. `rocm` defaults to the one in a version such as
    `2.9.1+rocm6.4`, or else 7.0. `fork` means AMD's fork, ROCm/pytorch.
    """
    if op not in PREDICTED_OPS:
        raise unknown_name("operator with dispatch rules", op, PREDICTED_OPS)
    builds = builds_named(torch, rocm, fork)
    return Why(predict_each(expand(op, axes, env), builds))
