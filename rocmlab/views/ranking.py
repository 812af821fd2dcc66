"""A workload's cases, ranked by total time. Captures, replays and investigations share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmlab.investigation.analysis.workload import call_count, ranked, spent_s, total_us
from rocmlab.model.case import Case, format_setting
from rocmlab.model.record import RunRecord, calls_among, is_captured, name_of
from rocmlab.model.result import Result
from rocmlab.ops import operators
from rocmlab.views.blocks import (
    Block,
    Column,
    Figure,
    Folded,
    Heading,
    Inline,
    Log,
    Only,
    Paragraph,
    ShareBar,
    Stack,
    Table,
    aside,
    prose,
)
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import count, duration
from rocmlab.views.plots.run import run_plots
from rocmlab.views.result import log_advice
from rocmlab.views.run import MOST_TEXT_ROWS, document_around

MOST_ROWS = 200  # and every finding; the rest are in the frame
LONGEST_VALUE = 60
_MAIN_AXES = ("dtype", "layout", "mode")
_PLACED_AXES = ("function", "shape", *_MAIN_AXES, "data")  # each has a place of its own in a name, or none


def ranking_document(run: RunRecord) -> Document:
    """Return a capture or a replay. How a captured script failed comes first."""
    only_calls = replace(run, results=tuple(calls_among(run.results)))
    blocks = [
        Only(("html",), lambda: _script_failure(run)),
        *ranking_blocks(only_calls.results),
        Only(("html",), lambda: _plots(only_calls)),
    ]
    return document_around(run, blocks, listed=only_calls)


def ranking_blocks(results: Sequence[Result]) -> list[Block]:
    """Return the calls as a table, with a sentence about where the time goes."""
    if not results:
        return []
    return [Only(("html",), lambda: _html_ranking(results)), Only(("text",), lambda: _text_ranking(results))]


def describe_case(case: Case) -> str:
    """Return a case's name, its main axes, and the others where they are not at their default."""
    operator = operators().get(case.op)  # a run file may name any operator
    axes = operator.axes if operator else ()
    defaults = {axis.name: axis.default for axis in axes}
    wording = {axis.name: axis.ranking_words for axis in axes if axis.ranking_words is not None}
    settings = case.settings
    others = [
        name
        for name, value in case.axes.items()
        if value != defaults.get(name)
        and name not in (*_PLACED_AXES, *wording)
        and len(settings[name]) <= LONGEST_VALUE
    ]
    words = (
        name_of(case),
        settings.get("shape", ""),
        *(form.format(settings[name]) for name, form in wording.items() if name in settings),
        *(
            format_setting(name, settings[name])
            for name in (*_MAIN_AXES, *others, *case.env)
            if name in settings
        ),
    )
    return " ".join(filter(None, words))


def shown_results(results: Sequence[Result], most: int = MOST_ROWS) -> list[Result]:
    """Return the results that a ranking has room for: the first `most`, and every finding."""
    return [result for rank, result in enumerate(_in_order(results)) if rank < most or result.is_finding]


def where_time_goes(results: Sequence[Result]) -> str:
    """Return how many calls there were, how long they took, and which case took most of that."""
    made = f"{count(sum(map(call_count, results)), 'call')} in {count(len(results), 'distinct case')}"
    top, warm_us = ranked(results)[0], _total_us(results)
    top_share = ""
    if warm_us and len(results) > 1:
        top_share = f"; {(total_us(top) or 0) / warm_us:.0%} of it in {describe_case(top.case)}"
    first_us, later_us = (1e6 * sum(seconds) for seconds in zip(*map(spent_s, results)))
    if not first_us:
        return f"{made}, {duration(warm_us)} in all{top_share}." if warm_us else f"{made}."
    spent = f"The script spent {duration(first_us + later_us)} in them"
    spent += f", {duration(first_us)} of it in first calls" if later_us else ", all in first calls"
    if len(results) > 1:
        slowest = max(results, key=lambda result: sum(spent_s(result)))
        spent += f", and most in {describe_case(slowest.case)}"
    warm = f" Once warm they take {duration(warm_us)}{top_share}." if warm_us else ""
    return f"{made}. {spent}.{warm}"


def _in_order(results: Sequence[Result]) -> list[Result]:
    """Return the serious findings and then the rest, each in order of total time."""
    return sorted(ranked(results), key=lambda result: not result.is_serious)


def _total_us(results: Sequence[Result]) -> float:
    return sum(total_us(result) or 0 for result in results)


def _times(result: Result) -> tuple[str, str]:
    """Return the time of one call and that of all calls. Each is empty if it was not measured."""
    total = total_us(result)
    return duration(result.latency.median_us) if result.latency else "", duration(total) if total else ""


def _calling_line(result: Result) -> str:
    return str(result.details.get("line", ""))


def _html_ranking(results: Sequence[Result]) -> list[Block]:
    shown, all_us = shown_results(results), _total_us(results)
    longest_us = max(total_us(result) or 0 for result in shown)
    columns = [Column("verdict"), Column("case", css="rl-case"), Column("backend", css="rl-dim")]
    columns.append(Column("calls", figures=True))
    if longest_us:
        columns += [
            *(Column(title, figures=True) for title in ("each", "total", "share")),
            Column(css="rl-share"),
        ]
    rows: list[Sequence[Inline]] = []
    for result in shown:
        case = describe_case(result.case), aside(_calling_line(result), tooltip="Where it is called")
        row: list[Inline] = [verdict_badge(result), case, result.backend, f"{call_count(result):,}"]
        if longest_us:
            total = total_us(result)
            row += _times(result)
            row += (f"{total / all_us:.1%}", ShareBar(total / longest_us)) if total else ("", "")
        rows.append(row)
    title = "Ranked by total time" if longest_us else "Ranked by calls"
    if shown[0].is_serious and len(shown) > 1:
        title += ", serious findings first"
    blocks: list[Block] = [
        Heading(title),
        Paragraph(where_time_goes(results)),
        Table(columns, rows, css="rl-ranking"),
    ]
    if hidden := len(results) - len(shown):
        blocks.append(Paragraph(prose(f"{hidden} more, none with a finding, are in `.frame`."), dim=True))
    return blocks


def _text_ranking(results: Sequence[Result]) -> list[Block]:
    """Return the ranking with each case's name last, where its length moves no other column."""
    shown, all_us = shown_results(results, MOST_TEXT_ROWS), _total_us(results)
    figures = (Column(title, figures=True) for title in ("total", "share", "calls", "each"))
    columns = Column("verdict"), *figures, Column("case", wraps=True)
    rows = []
    for result in shown:
        single_time, total_time = _times(result)
        total, line = total_us(result), _calling_line(result)
        share = f"{total / all_us:.0%}" if total else ""
        case = describe_case(result.case) + (f" ({line})" if line else "")
        rows.append((verdict_badge(result), total_time, share, f"{call_count(result):,}", single_time, case))
    table: list[Block] = [Table(columns, rows, plain_titles="unruled")]
    if hidden := len(results) - len(shown):
        table.append(Paragraph(f"and {hidden:,} more, none with a finding"))
    return [Stack(table), Paragraph(where_time_goes(results))]


def _script_failure(run: RunRecord) -> list[Block]:
    blocks: list[Block] = []
    for failed in filter(is_captured, run.results):
        advice = log_advice(failed, run.machine_of(failed))
        blocks += [*advice, Folded("The script's standard error", [Log(failed.log)], is_open=not advice)]
    return blocks


def _plots(run: RunRecord) -> list[Figure]:
    """Return the run's plots, with its cases in the order of the ranking."""
    plan = tuple(result.case for result in _in_order(run.results))
    return run_plots(run.results, replace(run, pending=(), plan=plan))
