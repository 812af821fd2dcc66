"""`rocmlab.why`: which backend a ROCm build would choose, with no GPU and no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Union

from rocmlab.diagnosis.dispatch import Build, predict
from rocmlab.diagnosis.dispatch_facts import OPS
from rocmlab.engine.plan import MOST_CASES, expand
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.axes import parse_switch
from rocmlab.model.errors import LabError, unknown
from rocmlab.views.dispatch import Why
from rocmlab.views.progress import working

Versions = Union[str, float, Iterable[Union[str, float]]]
DEFAULT_ROCM = "7.0"


def _versions(what: str, given: Versions) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise LabError(f"{what} needs at least one version")
    if what == "torch" and 2.1 in items:
        raise LabError('as a number, torch 2.10 is 2.1; give the version as text: "2.10"')
    return [version for item in items for version in str(item).split(",")]


def _rocm_of(torch: str) -> str:
    tag = re.search(r"\+rocm(\d+\.\d+)", torch)
    return tag[1] if tag else DEFAULT_ROCM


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
    if op not in OPS:
        raise unknown("operator with dispatch rules", op, OPS)
    builds = dict.fromkeys(
        Build.of(version, stack, parse_switch("fork", fork))
        for version in _versions("torch", torch)
        for stack in _versions("rocm", _rocm_of(version) if rocm is None else rocm)
    )
    cases = expand(op, axes, env)
    if (count := len(cases) * len(builds)) > MOST_CASES:
        raise LabError(f"these settings and versions make {count:,} cases, and the limit is {MOST_CASES:,}")
    return Why(tuple(predict(case, build) for build in builds for case in cases))
