"""The known faults of operators, from `data/faults.toml`."""

from __future__ import annotations

import re
from collections.abc import Mapping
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

# By each axis's name, a pattern for the whole of its value as a flag takes it. A case that lacks the axis
# has the value `unset`.
AxisPatterns = dict[str, re.Pattern[str]]


def _has_values(case: Case, axes: AxisPatterns) -> bool:
    return all(pattern.fullmatch(case.settings.get(name, UNSET)) for name, pattern in axes.items())


class FaultSignature(files.DataEntry):
    """One way in which a fault shows. Every field that is given must hold."""

    ops: list[str] = Field(min_length=1)
    kinds: list[Literal["cpu", "cuda", "rocm"]] = Field(min_length=1)
    verdict: Literal["wrong", "error", "crash", "timeout"] = "wrong"
    checks: list[str] = Field(default_factory=list)  # those that may fail; no other does
    axes: AxisPatterns = Field(default_factory=dict)
    one_of: list[AxisPatterns] = Field(default_factory=list)  # alternatives for further axes
    backends: list[str] = Field(default_factory=list)
    impact: Literal["serious", "minor"] | None = None
    cause: str = ""  # the judge has found that this method accounts for every failed check
    message: re.Pattern[str] | None = None
    least_elements: int = 0  # of the input
    torch: str = ""  # a range of releases

    @model_validator(mode="after")
    def _validate(self) -> FaultSignature:
        """Refuse a signature that would fit any failure of its operators, or that has a misspelt name."""
        narrowing_field = self.checks if self.verdict == "wrong" else self.message
        if not narrowing_field:
            raise ValueError("a wrong result needs `checks`, and any other verdict a `message`")
        legal_axes = dict.fromkeys(axis.name for op in self.ops for axis in operator(op).axes)
        for axes in (self.axes, *self.one_of):
            for name in axes:
                if name not in legal_axes:
                    raise unknown_name("setting", name, legal_axes)
        if self.cause and self.cause not in CAUSE_NOTES:
            raise unknown_name("cause", self.cause, CAUSE_NOTES)
        SpecifierSet(self.torch)  # it raises for a malformed range
        return self

    def fits(self, result: Result, machine: Machine) -> bool:
        """Return whether a result on this machine is the fault showing in this way."""
        return self._fits_case(result.case) and self._fits_failure(result) and self._fits_machine(machine)

    def _fits_case(self, case: Case) -> bool:
        if case.op not in self.ops or not _has_values(case, self.axes):
            return False
        return not self.one_of or any(_has_values(case, axes) for axes in self.one_of)

    def _fits_failure(self, result: Result) -> bool:
        if result.verdict != self.verdict or not set(result.failed_checks) <= set(self.checks):
            return False
        if self.backends and result.backend not in self.backends:
            return False
        if self.impact and result.impact != self.impact:
            return False
        if self.cause and cause_of(result) != self.cause:
            return False
        if self.message and not self.message.search(result.message):
            return False
        return (
            not self.least_elements or operator(result.case.op).elements(result.case) >= self.least_elements
        )

    def _fits_machine(self, machine: Machine) -> bool:
        if machine.kind not in self.kinds:
            return False
        if not self.torch:
            return True
        release = re.match(r"\d+(\.\d+)+", machine.torch)
        return release is not None and release[0] in SpecifierSet(self.torch)


class OperatorFault(files.DataEntry):
    """A fault that torch or a library is known to have, and the ways in which it shows."""

    title: str
    scope: str
    sources: tuple[str, ...] = ()
    matches: list[FaultSignature] = Field(min_length=1)


class _FaultsFile(files.DataEntry):
    faults: dict[str, OperatorFault]


@cache
def operator_faults() -> Mapping[str, OperatorFault]:
    """Return every known fault by its id, in the order of the file."""
    return files.read(DATA / "faults.toml", _FaultsFile).faults


def known_fault(result: Result, machine: Machine) -> Known | None:
    """Return the first known fault that a failed result fits, if any.

    A failure that needs earlier cases is another fault than any that is listed.
    """
    if not result.is_finding or result.depends_on:
        return None
    for fault_id, fault in operator_faults().items():
        if any(signature.fits(result, machine) for signature in fault.matches):
            return Known(fault_id, fault.title, fault.scope, fault.sources)
    return None
