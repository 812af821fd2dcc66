"""One result in full: its checks, timing, kernels, diagnosis and log."""

from __future__ import annotations

import re
from collections.abc import Iterator

from markupsafe import Markup

from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.diagnosis.prediction import difference_from_prediction
from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Known, Result
from rocmlab.views.against_eager import compiled_facts, times_table
from rocmlab.views.as_html import to_html
from rocmlab.views.blocks import (
    Badge,
    Block,
    CodeBox,
    Column,
    Folded,
    Inline,
    Link,
    Log,
    Paragraph,
    Stack,
    Table,
    monospace,
    strong,
)
from rocmlab.views.diagnosis import cause_blocks, symptom_card
from rocmlab.views.headlines import MINOR
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import count, duration
from rocmlab.views.program_figures import program_facts
from rocmlab.views.remarks import idle_switch_notes

_CHECK_COLUMNS = (
    "check",
    "",
    Column("error", figures=True),
    Column("rounding explains", figures=True),
    Column(css="rl-dim"),
)


def result_blocks(result: Result, machine: Machine) -> list[Block]:
    """Return all that is known of a result, with what is long or rarely needed folded."""
    facts = [*_facts(result), difference_from_prediction(result, machine)]
    earlier_cases = Log("\n".join(case.label() for case in result.depends_on))
    log_title = "Standard error" if result.case.is_script else "Log"
    stdout_matters = result.verdict == "wrong" or not result.log
    return [
        Paragraph((verdict_badge(result), " ", strong(result.case.label()))),
        *_explanation(result),
        Folded(
            f"Depends on earlier cases: {len(result.depends_on)} ran before it in the same process",
            [earlier_cases],
        ),
        Paragraph(" · ".join(filter(None, facts)), dim=True),
        *log_advice(result, machine),
        Table(_CHECK_COLUMNS, [_check_row(check, result) for check in result.checks], css="", scrolls=False),
        times_table(result),
        _kernels(result),
        Folded(log_title, [Log(result.log)], is_open=result.is_finding),
        Folded("Standard output", [Log(Ending.of(result).stdout)], is_open=stdout_matters),
        Folded("Every setting", [Log(every_setting(result.case))]),
        Folded("The same call without PyTorch", [CodeBox("\n".join(library_commands(result.case)))]),
    ]


def result_html(result: Result, machine: Machine) -> Markup:
    return to_html(result_blocks(result, machine))


def log_advice(result: Result, machine: Machine) -> list[Block]:
    """Return the causes and the symptom in a result's log, folded.

    Only a program's symptom names a command to run next: an operator's case has next steps of its own.
    """
    blocks: list[Block] = []
    if diagnosis := diagnosis_of(result, machine):
        blocks += cause_blocks(diagnosis.findings, diagnosis.facts)
    if symptom := symptom_of(result, machine):
        blocks.append(symptom_card(symptom, leads_on=result.case.is_script))
    return blocks


def source_urls(known: Known | None) -> list[str]:
    """Return a known fault's sources. A run file may come from a stranger, so only web pages count."""
    return [url for url in known.sources if re.fullmatch(r"https?://[!-~]+", url)] if known else []


def every_setting(case: Case) -> str:
    """Return a case's settings, each on a line."""
    return "\n".join(f"{name}: {value}" for name, value in case.settings.items())


def _explanation(result: Result) -> Iterator[Block]:
    yield Paragraph(result.message)
    if result.is_minor:
        yield Paragraph(f"Minor: the error is more than expected, but by {MINOR}.")
    if result.is_own_error:
        yield Paragraph("rocmlab's own code failed, so this says nothing about torch. Please report it.")
    if known := result.known:
        title = Paragraph((strong(known.title.rstrip(".")), f": {known}."))
        yield Stack([title, *(Paragraph(Link(url, url)) for url in source_urls(known))], css="rl-known")
    yield from map(Paragraph, (*result.notes, *idle_switch_notes(result)))


def _facts(result: Result) -> Iterator[str]:
    """Yield where a result ran and how long it took, as clauses."""
    if result.case.is_script:
        yield from program_facts(result)
        yield from compiled_facts(result)
        return
    if result.backend:
        yield f"backend {result.backend}"
    if result.machine:
        yield f"on {result.machine}"
    if result.threads:
        yield count(result.threads, "thread")
    if result.first_us:
        yield f"first call {duration(result.first_us)}"
    if latency := result.latency:
        spread = f"spread {duration(latency.spread_us)}, {count(len(latency.samples_us), 'sample')}"
        yield f"warm {duration(latency.median_us)} ({spread}, {latency.clock})"
        if latency.bandwidth_gbps and latency.copy_gbps:
            yield f"{latency.bandwidth_gbps:,.1f} GB/s, where a copy moves {latency.copy_gbps:,.0f} GB/s"


def _check_row(check: Check, result: Result) -> tuple[Inline, ...]:
    if check.passed:
        badge = Badge("pass", "good")
    elif check.minor or result.is_minor:
        badge = Badge("minor", "minor")
    else:
        badge = Badge("fail", "bad")
    figures = ("" if figure is None else f"{figure:.2g}" for figure in (check.error, check.budget))
    return check.name, badge, *figures, check.note


def _kernels(result: Result) -> Folded:
    total = sum(kernel.total_us for kernel in result.kernels)
    times = [f"{duration(total)} on the GPU"]
    if converting := sum(kernel.total_us for kernel in result.kernels if kernel.converts):
        times.append(f"{duration(converting)} of it converting layouts")
    if result.latency and result.latency.median_us > total:
        times.append(f"{duration(result.latency.median_us - total)} of launch overhead and gaps")
    rows = []
    for kernel in result.kernels:
        name: Inline = monospace(kernel.name)
        if kernel.converts:
            name = Badge("layout conversion", "warn", ""), " ", name
        rows.append((duration(kernel.total_us), f"×{kernel.count}", name))
    table = Table((Column(figures=True), Column(figures=True), Column()), rows, css="", scrolls=False)
    return Folded(f"Kernels: {', '.join(times)}", [table])
