"""Predicting a ROCm build's backend and layout from the rules in data/dispatch.toml."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Optional

from packaging.specifiers import SpecifierSet
from pydantic import field_validator, model_validator

from rocmlab.diagnosis.dispatch_facts import DISPATCH, OPS, facts_of, legal_facts
from rocmlab.engine.plan import make_case
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.ops.core.dispatch import Value

UNKNOWN, MAIN = "unknown", "main"


class Rule(files.Entry):
    ops: tuple[str, ...]
    torch: str = ""
    rocm: str = ""
    fork: Optional[bool] = None  # noqa: UP045  pydantic evaluates it
    when: Mapping[str, tuple[Value, ...]] = {}
    because: str
    source: str

    @field_validator("torch", "rocm")
    @classmethod
    def _is_a_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    @model_validator(mode="after")
    def _can_fit(self) -> Rule:
        for op in self.ops:
            if op not in OPS:
                raise unknown_name("ops", op, OPS)
            legal = legal_facts(op)
            for name, values in self.when.items():
                if name not in legal:
                    raise unknown_name("fact", name, legal)
                for value in values:
                    if value not in legal[name]:
                        raise unknown_name(name, value, map(str, legal[name]))
        return self

    def fits(self, facts: Mapping[str, Value | None]) -> bool:
        return all(facts.get(name) in values for name, values in self.when.items())


class BackendRule(Rule):
    then: Literal[
        "miopen", "native", "magma", "hipsolver", "lapack", "lapack (on the CPU)", "error", "unknown"
    ]


class LayoutRule(Rule):
    then: Literal["contiguous", "channels_last", "column_major", "none", "unknown"]


class Rules(files.Entry):
    read: str
    main: str
    sources: Mapping[str, str]
    backend: tuple[BackendRule, ...]
    layout: tuple[LayoutRule, ...]
    notes: tuple[Rule, ...]

    @model_validator(mode="after")
    def _is_sourced(self) -> Rules:
        for rule in (*self.backend, *self.layout, *self.notes):
            if rule.source not in self.sources:
                raise unknown_name("source", rule.source, self.sources)
        return self


@cache
def rules() -> Rules:
    return files.read(DATA / "dispatch.toml", Rules)


def _release(what: str, version: str, example: str) -> str:
    found = re.match(r"(?i)\s*(?:v|torch|rocm)?[ =-]*(\d{1,3})(?:\.(\d{1,3})(?!\d)|\s*$)", version)
    if not found or (what == "torch" and not found[2]):
        raise LabError(f"{what} must be a version such as {example}, not {version!r}")
    return f"{found[1]}.{found[2] or 0}"


@dataclass(frozen=True)
class Build:
    torch: str  # major.minor, or main
    rocm: str  # major.minor of the ROCm that torch was compiled against
    fork: bool = False
    magma: bool | None = None

    @classmethod
    def of(cls, torch: str, rocm: str, fork: bool = False, magma: bool | None = None) -> Build:
        release = MAIN if torch.strip().lower() == MAIN else _release("torch", torch, "2.9.1, or main")
        return cls(release, _release("rocm", rocm, "7.0"), fork, magma)

    def __str__(self) -> str:
        which = f"AMD's fork of torch {self.torch}" if self.fork else f"upstream torch {self.torch}"
        return f"{which} with ROCm {self.rocm}"


@dataclass(frozen=True)
class Answer:
    value: str
    because: str
    source: str = ""


@dataclass(frozen=True)
class Prediction:
    case: Case
    build: Build
    backend: Answer
    layout: Answer  # of the output; for the eig family, of the eigenvectors
    notes: tuple[str, ...] = ()


@cache
def _rules_for(op: str, build: Build) -> Rules | None:
    book = rules()
    if build.torch != MAIN and build.torch not in SpecifierSet(book.read):
        return None
    torch = book.main if build.torch == MAIN else build.torch

    def applies(rule: Rule) -> bool:
        versions = torch in SpecifierSet(rule.torch) and build.rocm in SpecifierSet(rule.rocm)
        return op in rule.ops and rule.fork in (None, build.fork) and versions

    tables = {name: tuple(filter(applies, getattr(book, name))) for name in ("backend", "layout", "notes")}
    return book.model_copy(update=tables)


def predict(case: Case, build: Build) -> Prediction:
    """`case` is a validated one, of an operator in OPS. A variable that it does not name is unset."""
    book = _rules_for(case.op, build)
    if book is None:
        unread = Answer(
            UNKNOWN, f"torch {build.torch} was not read; the rules cover {rules().read} and main."
        )
        return Prediction(case, build, unread, unread)
    facts: dict[str, Value | None] = {**facts_of(case), "magma": build.magma}
    answers = []
    for name, table in (("backend", book.backend), ("layout", book.layout)):
        rule = next(rule for rule in table if rule.fits(facts))
        answers.append(Answer(rule.then, rule.because, book.sources[rule.source]))
        facts[name] = rule.then
    notes = tuple(rule.because for rule in book.notes if rule.fits(facts))
    return Prediction(case, build, answers[0], answers[1], notes)


def _observed(result: Result, case: Case) -> dict[str, str]:
    """Only what the result really shows."""
    seen = {"backend": "" if result.verdict == "unsupported" else result.backend}
    if result.details.get("output_layout") in ("contiguous", "channels_last"):
        seen["layout"] = result.details["output_layout"]
    seen.update(DISPATCH[case.op].observed(result, case))
    return {name: value for name, value in seen.items() if value}


def surprise(result: Result, machine: Machine) -> str:
    """How a result from a ROCm machine differs from the prediction, or nothing."""
    if machine.kind != "rocm" or result.case.op not in OPS:
        return ""
    try:
        build = Build.of(machine.torch, machine.rocm_version or "", magma=machine.magma)
        case = replace(make_case(result.case.op, result.case.axes), env={**machine.env, **result.case.env})
    except LabError:  # a run file from another release, or edited by hand
        return ""
    upstream = predict(case, build)
    for name, seen in _observed(result, case).items():
        answer: Answer = getattr(upstream, name)
        if answer.value not in (seen, UNKNOWN):
            # A version string does not tell the fork from upstream.
            fork = getattr(predict(case, replace(build, fork=True)), name).value
            hints = {
                seen: " The rules for AMD's fork do predict it.",
                UNKNOWN: " AMD's fork may differ here.",
            }
            return (
                f"Observed {name} {seen}, but predicted {answer.value} for {build}. "
                f"The rule: {answer.because}{hints.get(fork, '')}"
            )
    return ""
