"""A workload's cases, ranked by total time. Captures and replays share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from markupsafe import Markup

from rocmlab.investigation.analysis.workload import calls, ranked, spent_s, total_us
from rocmlab.model.case import Case, phrase
from rocmlab.model.record import RunRecord, calls_among, is_captured, name_of
from rocmlab.model.result import Result
from rocmlab.ops import operators
from rocmlab.views import summary
from rocmlab.views.labels import MARKS
from rocmlab.views.plots.run import run_plots
from rocmlab.views.result import log_advice
from rocmlab.views.run import banner, view_of
from rocmlab.views.view import Part, View, render

MOST_ROWS = 200  # and every finding; the rest are in the frame
LONGEST_VALUE = 60
_MAIN = ("dtype", "layout", "mode")
_UNSAID = ("function", "shape", *_MAIN, "data")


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
    spec, given = operators().get(case.op), case.settings  # a run file may name any operator
    defaults = {axis.name: axis.default for axis in spec.axes} if spec else {}
    wording = spec.wording if spec else {}
    changed = (n for n, value in case.axes.items() if value != defaults.get(n))
    others = [n for n in changed if n not in (*_UNSAID, *wording) and len(given[n]) <= LONGEST_VALUE]
    words = (
        name_of(case),
        given.get("shape", ""),
        *(form.format(given[name]) for name, form in wording.items() if name in given),
        *(phrase(name, given[name]) for name in (*_MAIN, *others, *case.env) if name in given),
    )
    return " ".join(filter(None, words))


def _ordered(results: Sequence[Result]) -> list[Result]:
    """The serious findings, then the rest, each in order of total time."""
    return sorted(ranked(results), key=lambda result: not result.is_serious)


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
        for rank, result in enumerate(_ordered(results))
        if rank < most or result.is_finding
    ]


def where_time_goes(results: Sequence[Result]) -> str:
    made = (
        f"{summary.count(sum(map(calls, results)), 'call')} in {summary.count(len(results), 'distinct case')}"
    )
    top, whole = ranked(results)[0], sum(total_us(result) or 0 for result in results)
    most = (
        f"; {(total_us(top) or 0) / whole:.0%} of it in {describe(top.case)}" if whole and results[1:] else ""
    )
    first, later = (1e6 * sum(each) for each in zip(*map(spent_s, results)))
    if not first:
        return f"{made}, {summary.micros(whole)} in all{most}." if whole else f"{made}."
    slowest = max(results, key=lambda result: sum(spent_s(result)))
    spent = f"The script spent {summary.micros(first + later)} in them"
    spent += f", {summary.micros(first)} of it in first calls" if later else ", all in first calls"
    spent += f", and most in {describe(slowest.case)}" if results[1:] else ""
    warm = f" Once warm they take {summary.micros(whole)}{most}." if whole else ""
    return f"{made}. {spent}.{warm}"


def ranking_html(results: Sequence[Result]) -> Markup:
    if not results:
        return Markup()
    shown = rows(results)
    return render(
        "ranking.html.j2",
        rows=shown,
        sentence=where_time_goes(results),
        hidden=len(results) - len(shown),
        widest=max(row.share or 0 for row in shown),
        marks=MARKS,
    )


def ranking_view(run: RunRecord) -> View:
    """How a captured script failed comes first."""
    top, calls = banner(run), replace(run, results=tuple(calls_among(run.results)))
    for failed in filter(is_captured, run.results):
        cause = log_advice(failed, run.machine_of(failed))
        top += render("capture.html.j2", diagnosis=cause, log=failed.log)
    in_order = replace(calls, pending=(), plan=tuple(result.case for result in _ordered(calls.results)))
    parts: list[Part] = [top + ranking_html(calls.results), *run_plots(calls.results, in_order)]
    return view_of(run, summary.headline(run.results), parts, listed=calls)
