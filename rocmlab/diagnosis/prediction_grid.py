"""The work of `rocmlab.why`: a prediction for every combination of settings and versions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rocmlab.diagnosis.dispatch import Build, Prediction, predict
from rocmlab.engine.plan import MOST_CASES
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError

Versions = str | float | Iterable[str | float]
DEFAULT_ROCM = "7.0"


def builds_named(torch: Versions, rocm: Versions | None, fork: object) -> list[Build]:
    """Return each distinct build that these versions combine to."""
    builds = []
    for torch_version in _each_version("torch", torch):
        for rocm_version in _each_version("rocm", _rocm_of(torch_version) if rocm is None else rocm):
            builds.append(Build.of(torch_version, rocm_version, parse_switch("fork", fork)))
    return list(dict.fromkeys(builds))


def predict_each(cases: Sequence[Case], builds: Sequence[Build]) -> tuple[Prediction, ...]:
    """Predict every case under every build, unless that would make too many."""
    count = len(cases) * len(builds)
    if count > MOST_CASES:
        raise LabError(f"these settings and versions make {count:,} cases, and the limit is {MOST_CASES:,}")
    return tuple(predict(case, build) for build in builds for case in cases)


def _each_version(product: str, versions: Versions) -> list[str]:
    """Return one version, a list of them or a comma list as a list of texts."""
    items = list(versions) if isinstance(versions, Iterable) and not isinstance(versions, str) else [versions]
    if not items:
        raise LabError(f"{product} needs at least one version")
    if product == "torch" and 2.1 in items:
        raise LabError('as a number, torch 2.10 is 2.1; give the version as text: "2.10"')
    return [version for item in items for version in str(item).split(",")]


def _rocm_of(torch_version: str) -> str:
    tag = re.search(r"\+rocm(\d+\.\d+)", torch_version)
    return tag[1] if tag else DEFAULT_ROCM
