"""Public reports of wrong or slow operators, as cases."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

from pydantic import Field, model_validator

from rocmlab.engine.plan import expand
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.ops import operator

# The float64 judge runs on the CPU, and within these limits it takes a few seconds for a case. On a GPU
# only the judge is slow; on a CPU the operator is too, above all in 16 bits.
MOST_ELEMENTS = {"gpu": 150e6, "cpu": 20e6, "quick": 1e6}
MOST_PRODUCTS = {"gpu": 40e9, "cpu": 2e9, "quick": 1e8}


class Report(files.Entry):
    id: str
    title: str
    kind: Literal["wrong", "error", "crash", "slow"]
    where: str
    sources: tuple[str, ...] = Field(min_length=1)
    op: str = ""  # none where rocmlab lacks the operator
    sweeps: tuple[dict[str, Any], ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    note: str = ""

    @model_validator(mode="after")
    def _runnable_or_explained(self) -> Report:
        if not (self.cases or self.note):
            raise ValueError("a report needs sweeps, or a note that says why it has none")
        return self

    @property
    def cases(self) -> list[Case]:
        return [case for axes in self.sweeps for case in expand(self.op, axes, self.env)]


class _File(files.Entry):
    reports: tuple[Report, ...]


@cache
def reports() -> tuple[Report, ...]:
    return files.read(DATA / "studies" / "reports.toml", _File).reports


def _affordable(case: Case, scale: str) -> bool:
    op = operator(case.op)
    elements = max((spec.elements for spec in op.call(case).used.values()), default=0)
    return elements <= MOST_ELEMENTS[scale] and op.work(case) <= MOST_PRODUCTS[scale]


def plan(machine: Machine, quick: bool) -> list[Case]:
    scale = "quick" if quick else "cpu" if machine.kind == "cpu" else "gpu"
    return [case for report in reports() for case in report.cases if _affordable(case, scale)]
