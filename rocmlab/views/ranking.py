"""A workload's cases, ranked by total time. Captures and replays share it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from rocmlab.diagnosis.driver.commands import library_commands
from rocmlab.investigation.workload import calls, ranked, total_us
from rocmlab.model.case import Case, phrase
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.ops import operators
from rocmlab.views import summary
from rocmlab.views.labels import MARKS
from rocmlab.views.run import Run, banner
from rocmlab.views.view import View, render

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 200  # and every finding; the rest are in the frame
_MAIN = ("op", "shape", "dtype", "layout", "mode")
_CONV = {"out_channels": "to {}", "kernel": "kernel={}"}
_UNSAID = (*_MAIN, *_CONV, "bias", "momentum", "data")


class Row(NamedTuple):
    result: Result
    name: str
    calls: str
    each: str
    total: str
    share: float | None
    line: str


def describe(case: Case) -> str:
    """The main axes, and the others where they are not at their default."""
    words = [case.settings[name] for name in _MAIN if name in case.settings]
    words[2:2] = [form.format(case.settings[name]) for name, form in _CONV.items() if name in case.settings]
    spec = operators().get(case.op)  # a run file may name any
    defaults = {axis.name: axis.default for axis in spec.axes} if spec else {}
    others = (n for n, value in case.axes.items() if n not in _UNSAID and value != defaults.get(n))
    return " ".join((*words, *(phrase(name, case.settings[name]) for name in (*others, *case.env))))


def rows(results: Sequence[Result], most: int = MOST_ROWS) -> list[Row]:
    whole = sum(total_us(result) or 0 for result in results)
    return [
        Row(
            result,
            describe(result.case),
            f"{calls(result):,}",
            summary.micros(result.latency.median_us) if result.latency else "",
            summary.micros(total) if (total := total_us(result)) else "",
            total / whole if total else None,
            str(result.details.get("line", "")),
        )
        for rank, result in enumerate(ranked(results))
        if rank < most or result.is_finding
    ]


def where_time_goes(results: Sequence[Result]) -> str:
    made = (
        f"{summary.count(sum(map(calls, results)), 'call')} in {summary.count(len(results), 'distinct case')}"
    )
    top = rows(results, 1)[0]
    if top.share is None:
        return f"{made}."
    whole = summary.micros(sum(total_us(result) or 0 for result in results))
    return f"{made}, {whole} in all" + (f"; {top.share:.0%} of it in {top.name}." if results[1:] else ".")


def ranking_html(results: Sequence[Result]) -> Markup:
    if not results:
        return Markup()
    shown = rows(results)
    return render(
        "ranking.html.j2",
        rows=shown,
        sentence=where_time_goes(results),
        hidden=len(results) - len(shown),
        widest=shown[0].share,
        lines=any(row.line for row in shown),
        marks=MARKS,
    )


class Ranking(Run):
    """A run whose cases have counts. Its `frame` is in order of total time."""

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each case, with `count`, `total_us` and the calling `line`."""
        results = tuple(ranked(self.results))
        return Run(self.machines, results).frame.assign(
            count=[calls(result) for result in results],
            total_us=[total_us(result) or math.nan for result in results],
            line=[result.details.get("line", "") for result in results],
            commands=["\n".join(library_commands(result.case)) for result in results],
        )

    def lead(self) -> Markup:
        return banner(self)

    def view(self) -> View:
        plain = super().view()
        return replace(plain, parts=(self.lead() + ranking_html(self.results), *plain.parts[1:]))


def as_run(record: RunRecord) -> Run:
    """A saved capture or replay opens as its ranking."""
    counted = record.results and all("count" in result.details for result in record.results)
    return (Ranking if counted else Run).of(record)
