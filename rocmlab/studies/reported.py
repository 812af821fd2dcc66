"""The study of public reports of wrong or slow operators: each as cases, and what those give here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from pydantic import Field, model_validator

from rocmlab.engine.plan import expand
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, tally
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.ops import operator, operators
from rocmlab.studies.document_parts import (
    study_document,
    time_of,
)
from rocmlab.studies.recipe import Recipe
from rocmlab.views.blocks import Badge, CodeBox, Inline, Link, Table, titled
from rocmlab.views.case_command import commented_commands
from rocmlab.views.document import Document
from rocmlab.views.labels import short_labels, verdict_badge

# The float64 judge runs on the CPU, and within these limits it takes a few seconds for a case. On a GPU
# only the judge is slow; on a CPU the operator is too, above all in 16 bits.
MOST_ELEMENTS = {"gpu": 150e6, "cpu": 20e6, "quick": 1e6}
MOST_PRODUCTS = {"gpu": 40e9, "cpu": 2e9, "quick": 1e8}


class PublicReport(files.DataEntry):
    """One entry of data/studies/reports.toml."""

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
    def _require_cases_or_note(self) -> PublicReport:
        if not (self.cases or self.note):
            raise ValueError("a report needs sweeps, or a note that says why it has none")
        return self

    @property
    def cases(self) -> list[Case]:
        """The cases of all its sweeps, under its variables."""
        return [case for axes in self.sweeps for case in expand(self.op, axes, self.env)]


class _ReportsFile(files.DataEntry):
    reports: tuple[PublicReport, ...]


@cache
def public_reports() -> tuple[PublicReport, ...]:
    """Return every report that rocmlab knows, whether it can run it or not."""
    return files.read(DATA / "studies" / "reports.toml", _ReportsFile).reports


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return the reports' cases that the judge can afford on this machine."""
    if quick:
        budget = "quick"
    elif machine.kind == "cpu":
        budget = "cpu"
    else:
        budget = "gpu"
    return [case for report in public_reports() for case in report.cases if _is_affordable(case, budget)]


def _is_affordable(case: Case, budget: str) -> bool:
    op = operator(case.op)
    elements = max((spec.elements for spec in op.call(case).used.values()), default=0)
    return elements <= MOST_ELEMENTS[budget] and op.costs.multiplications(case) <= MOST_PRODUCTS[budget]


# The document

_COLUMNS = ("report", "here", "cases", "seen", "what was reported")


def document(run: RunRecord) -> Document:
    """Return a row for each report, those with a finding first, and commands for the cases not run."""
    failing_rows: list[list[Inline]] = []
    other_rows: list[list[Inline]] = []
    commands, reports_run = [], 0
    for report in public_reports():
        by_case = {case: _results_of(case, run) for case in report.cases}
        results = [result for of_case in by_case.values() for result in of_case]
        not_run = [case for case, of_case in by_case.items() if not of_case]
        if results:
            reports_run += 1
        if not_run:
            commands.append(commented_commands(report.id, not_run))
        badge, seen = _verdict_and_evidence(report, results, on_cpu=run.machine.kind == "cpu")
        share = f"{len(by_case) - len(not_run)} of {len(by_case)}"
        about = f"{report.title} ({report.where}). {report.note}"
        rows = failing_rows if any(result.is_finding for result in results) else other_rows
        rows.append([Link(report.id, report.sources[0]), badge, share, seen, about])

    blocks = [titled("Reports", Table(_COLUMNS, failing_rows + other_rows))]
    if commands:
        why = "Their float64 reference would take too long for this study. Each can be run alone."
        blocks.append(titled("Cases that were not run", CodeBox("\n".join(commands)), caption=why))
    headline = (
        f"Of {len(public_reports())} reports, {reports_run} ran here, "
        f"and {len(failing_rows)} of those gave a finding (cases: {tally(run.results)})."
    )
    caveat = "A pass clears only this device and build; most of the reports are about others."
    return study_document(run, headline, [caveat, *run.notes], blocks)


def _results_of(case: Case, run: RunRecord) -> list[Result]:
    """Return a case's results under any variables."""
    return [result for result in run.results if (result.case.op, result.case.axes) == (case.op, case.axes)]


def _verdict_and_evidence(report: PublicReport, results: Sequence[Result], on_cpu: bool) -> tuple[Badge, str]:
    """Return what a report's results come to, and what was seen."""
    if not results:
        return Badge("not run" if report.op else "not covered"), ""
    if not_passing := [result for result in results if result.verdict != "pass"]:
        worst = next((result for result in not_passing if result.is_finding), not_passing[0])
        return verdict_badge(worst), worst.message
    if report.kind != "slow":
        return verdict_badge(results[0]), ""
    # The answer being right says nothing of a report of slowness.
    labels = short_labels(results) if len(results) > 1 else [results[0].case.label(["shape"])]
    times = "; ".join(f"{label}: {time_of(result)}" for label, result in zip(labels, results))
    if on_cpu and any(result.case.get("via") == "cpu" for result in results):
        times += " (with no GPU both are the CPU, so this shows nothing)"
    return Badge("timed"), times


RECIPE = Recipe("study of the reports", tuple(operators()), plan, document)
