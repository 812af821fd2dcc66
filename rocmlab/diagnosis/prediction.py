"""Predicting a ROCm build's backend and layout from the rules in data/dispatch.toml.

The fields of the rules' classes are the keys of that file.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Optional

from packaging.specifiers import SpecifierSet
from pydantic import field_validator, model_validator

from rocmlab.diagnosis.dispatch_facts import DISPATCH, PREDICTED_OPS, facts_of, legal_facts
from rocmlab.engine.plan import MOST_CASES, make_case
from rocmlab.knowledge import files
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.ops.core.dispatch import Value

UNKNOWN, MAIN = "unknown", "main"
DEFAULT_ROCM = "7.0"

Versions = str | float | Iterable[str | float]


class DispatchRule(files.DataEntry):
    """A statement about some builds and some cases, with its source. An empty condition always holds."""

    ops: tuple[str, ...]
    torch: str = ""
    rocm: str = ""
    fork: Optional[bool] = None  # noqa: UP045  pydantic evaluates it
    when: Mapping[str, tuple[Value, ...]] = {}
    because: str
    source: str

    @field_validator("torch", "rocm")
    @classmethod
    def _require_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    @model_validator(mode="after")
    def _require_known_facts(self) -> DispatchRule:
        for op in self.ops:
            if op not in PREDICTED_OPS:
                raise unknown_name("ops", op, PREDICTED_OPS)
            legal = legal_facts(op)
            for name, values in self.when.items():
                if name not in legal:
                    raise unknown_name("fact", name, legal)
                for value in values:
                    if value not in legal[name]:
                        raise unknown_name(name, value, map(str, legal[name]))
        return self

    def fits(self, facts: Mapping[str, Value | None]) -> bool:
        """Return whether each fact that the rule tests has one of the values that it lists."""
        return all(facts.get(name) in values for name, values in self.when.items())


class BackendRule(DispatchRule):
    """A rule that decides the backend."""

    then: Literal[
        "miopen", "native", "magma", "hipsolver", "lapack", "lapack (on the CPU)", "error", "unknown"
    ]


class LayoutRule(DispatchRule):
    """A rule that decides the output's layout."""

    then: Literal["contiguous", "channels_last", "column_major", "none", "unknown"]


class DispatchRules(files.DataEntry):
    """All the rules. Of `backend` and of `layout` the first that fits decides; all `notes` that fit show."""

    read: str  # the range of torch's releases whose source was read
    main: str  # the version that torch's main branch counts as
    sources: Mapping[str, str]
    backend: tuple[BackendRule, ...]
    layout: tuple[LayoutRule, ...]
    notes: tuple[DispatchRule, ...]

    @model_validator(mode="after")
    def _require_known_sources(self) -> DispatchRules:
        for rule in (*self.backend, *self.layout, *self.notes):
            if rule.source not in self.sources:
                raise unknown_name("source", rule.source, self.sources)
        return self


@cache
def dispatch_rules() -> DispatchRules:
    """Return the shipped rules, validated."""
    return files.read(DATA / "dispatch.toml", DispatchRules)


@dataclass(frozen=True)
class TorchBuild:
    """A ROCm build of torch, as far as the rules tell builds apart."""

    torch: str  # major.minor, or main
    rocm: str  # major.minor of the ROCm that torch was compiled against
    fork: bool = False  # AMD's, and not upstream's
    magma: bool | None = None

    @classmethod
    def of(cls, torch: str, rocm: str, fork: bool = False, magma: bool | None = None) -> TorchBuild:
        """Return the build of these versions as people write them, or raise LabError."""
        release = MAIN if torch.strip().lower() == MAIN else _major_minor("torch", torch, "2.9.1, or main")
        return cls(release, _major_minor("rocm", rocm, "7.0"), fork, magma)

    def __str__(self) -> str:
        torch = f"AMD's fork of torch {self.torch}" if self.fork else f"upstream torch {self.torch}"
        return f"{torch} with ROCm {self.rocm}"


def _major_minor(product: str, version: str, example: str) -> str:
    """Return a version of torch or ROCm as major.minor, or raise LabError with the `example`."""
    match = re.match(r"(?i)\s*(?:v|torch|rocm)?[ =-]*(\d{1,3})(?:\.(\d{1,3})(?!\d)|\s*$)", version)
    if not match or (product == "torch" and not match[2]):
        raise LabError(f"{product} must be a version such as {example}, not {version!r}")
    return f"{match[1]}.{match[2] or 0}"


def builds_named(torch: Versions, rocm: Versions | None, fork: object) -> list[TorchBuild]:
    """Return each distinct build that these versions combine to."""
    builds = []
    for torch_version in _version_list("torch", torch):
        rocm_versions = _rocm_of(torch_version) if rocm is None else rocm
        for rocm_version in _version_list("rocm", rocm_versions):
            builds.append(TorchBuild.of(torch_version, rocm_version, parse_switch("fork", fork)))
    return list(dict.fromkeys(builds))


def _version_list(product: str, versions: Versions) -> list[str]:
    """Return one version, a list of them or a comma list as a list of texts."""
    items = list(versions) if isinstance(versions, Iterable) and not isinstance(versions, str) else [versions]
    if not items:
        raise LabError(f"{product} needs at least one version")
    if product == "torch" and 2.1 in items:
        raise LabError('as a number, torch 2.10 is 2.1; give the version as text: "2.10"')
    return [version for item in items for version in str(item).split(",")]


def _rocm_of(torch_version: str) -> str:
    """Return the ROCm that a version such as 2.9.1+rocm6.4 names, or else the default."""
    tag = re.search(r"\+rocm(\d+\.\d+)", torch_version)
    return tag[1] if tag else DEFAULT_ROCM


@dataclass(frozen=True)
class PredictedValue:
    """A predicted backend or layout, with the reason and the source of the rule that decided it."""

    value: str
    because: str
    source: str = ""


@dataclass(frozen=True)
class Prediction:
    """What one build will do with one case."""

    case: Case
    build: TorchBuild
    backend: PredictedValue
    layout: PredictedValue  # of the output; for the eig family, of the eigenvectors
    notes: tuple[str, ...] = ()


def predict_each(cases: Sequence[Case], builds: Sequence[TorchBuild]) -> tuple[Prediction, ...]:
    """Predict every case under every build, unless that would make too many."""
    count = len(cases) * len(builds)
    if count > MOST_CASES:
        raise LabError(f"these settings and versions make {count:,} cases, and the limit is {MOST_CASES:,}")
    return tuple(predict(case, build) for build in builds for case in cases)


def predict(case: Case, build: TorchBuild) -> Prediction:
    """Predict the backend and the layout of a validated case, whose operator is in `PREDICTED_OPS`.

    A variable that the case does not name counts as unset.
    """
    rules = _rules_for(case.op, build)
    if rules is None:
        reason = f"torch {build.torch} was not read; the rules cover {dispatch_rules().read} and main."
        unknown = PredictedValue(UNKNOWN, reason)
        return Prediction(case, build, unknown, unknown)
    facts: dict[str, Value | None] = {**facts_of(case), "magma": build.magma}
    backend = _decide(rules.backend, facts, rules.sources)
    facts["backend"] = backend.value
    layout = _decide(rules.layout, facts, rules.sources)
    facts["layout"] = layout.value
    notes = tuple(rule.because for rule in rules.notes if rule.fits(facts))
    return Prediction(case, build, backend, layout, notes)


@cache
def _rules_for(op: str, build: TorchBuild) -> DispatchRules | None:
    """Return only the rules for this operator and build, or None if that torch's source was not read."""
    rules = dispatch_rules()
    if build.torch != MAIN and build.torch not in SpecifierSet(rules.read):
        return None
    torch = rules.main if build.torch == MAIN else build.torch

    def applies(rule: DispatchRule) -> bool:
        has_versions = torch in SpecifierSet(rule.torch) and build.rocm in SpecifierSet(rule.rocm)
        return op in rule.ops and rule.fork in (None, build.fork) and has_versions

    tables = {name: tuple(filter(applies, getattr(rules, name))) for name in ("backend", "layout", "notes")}
    return rules.model_copy(update=tables)


def _decide(
    table: Sequence[BackendRule | LayoutRule], facts: Mapping[str, Value | None], sources: Mapping[str, str]
) -> PredictedValue:
    """Return what the first rule that fits says. Some rule of each table always fits."""
    rule = next(rule for rule in table if rule.fits(facts))
    return PredictedValue(rule.then, rule.because, sources[rule.source])


def difference_from_prediction(result: Result, machine: Machine) -> str:
    """Say how a result from a ROCm machine differs from the prediction; empty if it does not."""
    if machine.kind != "rocm" or result.case.op not in PREDICTED_OPS:
        return ""
    try:
        build = TorchBuild.of(machine.torch, machine.rocm_version or "", magma=machine.magma)
        case = replace(make_case(result.case.op, result.case.axes), env={**machine.env, **result.case.env})
    except LabError:  # a run file from another release, or edited by hand
        return ""
    upstream = predict(case, build)
    for aspect, observed in _observed(result, case).items():
        predicted: PredictedValue = getattr(upstream, aspect)
        if predicted.value in (observed, UNKNOWN):
            continue
        message = (
            f"Observed {aspect} {observed}, but predicted {predicted.value} for {build}. "
            f"The rule: {predicted.because}"
        )
        # A version string does not tell the fork from upstream.
        for_fork: PredictedValue = getattr(predict(case, replace(build, fork=True)), aspect)
        if for_fork.value == UNKNOWN:
            return f"{message} AMD's fork may differ here."
        if for_fork.value == observed:
            return f"{message} The rules for AMD's fork do predict it."
        return message
    return ""


def _observed(result: Result, case: Case) -> dict[str, str]:
    """Return the `backend` and the `layout` of a result, each only if the result really shows it."""
    observed = {"backend": "" if result.verdict == "unsupported" else result.backend}
    if result.details.get("output_layout") in ("contiguous", "channels_last"):
        observed["layout"] = result.details["output_layout"]
    observed.update(DISPATCH[case.op].observed(result, case))
    return {aspect: value for aspect, value in observed.items() if value}
