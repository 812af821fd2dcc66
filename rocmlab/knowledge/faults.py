"""The known faults of operators, from `data/faults.toml`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Literal

from packaging.specifiers import SpecifierSet
from pydantic import Field, model_validator

from rocmlab.knowledge import files
from rocmlab.model.case import UNSET, Case
from rocmlab.model.errors import unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Known, Result
from rocmlab.ops import operator
from rocmlab.ops.core.hardware import CAUSE_NOTES, cause_of

# A pattern for the whole of each axis's value, as a flag takes it. One that a case lacks is `unset`.
Axes = dict[str, re.Pattern[str]]


def _has(case: Case, axes: Axes) -> bool:
    return all(pattern.fullmatch(case.settings.get(name, UNSET)) for name, pattern in axes.items())


class Match(files.Entry):
    """One way in which a fault shows. Every field that is given must hold."""

    ops: list[str] = Field(min_length=1)
    kinds: list[Literal["cpu", "cuda", "rocm"]] = Field(min_length=1)
    verdict: Literal["wrong", "error", "crash", "timeout"] = "wrong"
    checks: list[str] = Field(default_factory=list)  # those that may fail; no other does
    axes: Axes = Field(default_factory=dict)
    one_of: list[Axes] = Field(default_factory=list)  # alternatives for further axes
    backends: list[str] = Field(default_factory=list)
    impact: Literal["serious", "minor"] | None = None
    cause: str = ""  # the judge has found that this method accounts for every failed check
    message: re.Pattern[str] | None = None
    least_elements: int = 0  # of the input
    torch: str = ""  # a range of releases

    @model_validator(mode="after")
    def _is_narrow(self) -> Match:
        if not (self.checks if self.verdict == "wrong" else self.message):
            raise ValueError("a wrong result needs `checks`, and any other verdict a `message`")
        legal = dict.fromkeys(axis.name for op in self.ops for axis in operator(op).axes)
        for name in (name for axes in (self.axes, *self.one_of) for name in axes):
            if name not in legal:
                raise unknown_name("setting", name, legal)
        if self.cause and self.cause not in CAUSE_NOTES:
            raise unknown_name("cause", self.cause, CAUSE_NOTES)
        SpecifierSet(self.torch)
        return self

    def _is_for(self, machine: Machine) -> bool:
        release = re.match(r"\d+(\.\d+)+", machine.torch)
        return machine.kind in self.kinds and (
            not self.torch or (release is not None and release[0] in SpecifierSet(self.torch))
        )

    def fits(self, result: Result, machine: Machine) -> bool:
        case = result.case
        return (
            case.op in self.ops
            and result.verdict == self.verdict
            and set(result.failed_checks) <= set(self.checks)
            and _has(case, self.axes)
            and (not self.one_of or any(_has(case, axes) for axes in self.one_of))
            and (not self.backends or result.backend in self.backends)
            and self.impact in (None, result.impact)
            and self.cause in ("", cause_of(result))
            and (self.message is None or self.message.search(result.message) is not None)
            and (not self.least_elements or operator(case.op).elements(case) >= self.least_elements)
            and self._is_for(machine)
        )


class Fault(files.Entry):
    title: str
    scope: str
    sources: tuple[str, ...] = ()
    matches: list[Match] = Field(min_length=1)


class _File(files.Entry):
    faults: dict[str, Fault]


@cache
def faults() -> Sequence[tuple[Known, list[Match]]]:
    listed = files.read(DATA / "faults.toml", _File).faults
    return [(Known(name, one.title, one.scope, one.sources), one.matches) for name, one in listed.items()]


def known_fault(result: Result, machine: Machine) -> Known | None:
    """The first that fits. A failure that needs earlier cases is another fault than any that is listed."""
    if not result.is_finding or result.depends_on:
        return None
    return next((known for known, matches in faults() if any(m.fits(result, machine) for m in matches)), None)
