"""A run: its banner, its verdicts as a grid or a table, its plots, and its findings by cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from rocmlab.investigation.analysis.groups import Group, by_cause
from rocmlab.model.record import RunRecord, is_captured
from rocmlab.model.result import Result
from rocmlab.model.words import spell_command
from rocmlab.views.against_eager import against_eager_table
from rocmlab.views.as_html import to_html
from rocmlab.views.blocks import (
    Banner,
    Block,
    Bullets,
    Card,
    Column,
    Folded,
    Heading,
    Inline,
    Link,
    NewOutput,
    Only,
    Paragraph,
    RawHtml,
    Section,
    Stack,
    Table,
    prose,
)
from rocmlab.views.document import Document
from rocmlab.views.grid import run_grid
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.headlines import headline_parts, run_headline, script_ending, with_gaps
from rocmlab.views.labels import short_labels, urgency, verdict_badge
from rocmlab.views.phrases import count, duration
from rocmlab.views.plots.run import run_plots
from rocmlab.views.program_figures import failure_rate, peak_memory, wall_time
from rocmlab.views.redaction import command_lines_of
from rocmlab.views.remarks import EXAMPLE_LOG, RECORDED_NOTE, remarks_on

# HTML shows this much in full, whatever the size of the run.
MOST_GROUPS, MOST_IN_GROUP, MOST_OTHERS = 20, 4, 24
MOST_TITLES = 500  # of the groups beyond those, and of the cases that have not run
MOST_ADVICE = 3  # notes of a failed script, such as where it looked for a file
MOST_TEXT_ROWS = 60  # of results, of causes and of notes
_TEXT_COLUMNS = (
    Column("verdict"),
    Column("case", wraps=True),
    Column("backend"),
    *(Column(title, figures=True) for title in ("time", "memory", "runs")),
)


def run_document(run: RunRecord) -> Document:
    """Return a sweep's results: a grid and plots in HTML, and a table in text."""
    blocks = [
        Only(("html",), lambda: [RawHtml(run_grid(run)), *run_plots(run.results, run)]),
        Only(("text",), lambda: [_result_table(run.results)]),
    ]
    return document_around(run, blocks)


def document_around(run: RunRecord, blocks: Sequence[Block], listed: RunRecord | None = None) -> Document:
    """Return `blocks` between a run's own banner and its findings. HTML lists only those of `listed`."""
    blocks = [
        Only(("html",), lambda: [_html_banner(run)]),
        Only(("text",), lambda: [_text_banner(run)]),
        *blocks,
        Only(("text",), lambda: _causes_in_brief(run)),
    ]
    return _with_findings(run, run_headline(run), blocks, listed or run)


def run_document_of(
    run: RunRecord, headline: str, remarks: Sequence[str], blocks: Sequence[Block]
) -> Document:
    """Return a study's own reading of a run: a banner, `blocks`, and in HTML every finding in full.

    `headline` is about the run's results. What the run left unchecked is added to it.
    """
    banner = _banner(run, headline, remarks)
    return _with_findings(run, with_gaps(run, headline), [banner, *blocks], run)


def banner_html(run: RunRecord) -> Markup:
    return to_html([_html_banner(run)])


def machine_lines(run: RunRecord) -> list[str]:
    """Return a line for each of a run's machines, with the date. Several machines have their names."""
    when = f", {run.created[:10]}" if run.created else ""
    if len(run.machines) > 1:
        return [f"{machine.name}: {machine}{when}" for machine in run.machines]
    return [f"{machine}{when}" for machine in run.machines]


def is_example(run: RunRecord) -> bool:
    """Return whether a run, or the script or log that it is of, comes with rocmlab."""
    results = (*run.results, run.ending) if run.ending else run.results
    is_shipped = any(result.case.is_script and result.details.get("example") for result in results)
    return is_shipped or RECORDED_NOTE in run.notes or EXAMPLE_LOG in run.notes


def _with_findings(run: RunRecord, headline: str, blocks: Sequence[Block], listed: RunRecord) -> Document:
    return Document(
        headline,
        [*blocks, NewOutput(), Only(("html",), lambda: _results_in_full(listed))],
        run.overall_status,
        machine="; ".join(machine_lines(run)),
        caveat=_caveat(run),
        example=is_example(run),
        command_lines=command_lines_of(run),
    )


def _caveat(run: RunRecord) -> str:
    kinds = {machine.kind for machine in run.machines}
    if "rocm" in kinds or RECORDED_NOTE in run.notes:
        return ""
    where = "an NVIDIA GPU" if "cuda" in kinds else "the CPU"
    return f"The cases ran on {where}, so they say nothing about an AMD GPU or MIOpen."


def _banner(run: RunRecord, about_results: str, remarks: Sequence[str]) -> Banner:
    notes = (note for result in run.serious if result.case.is_script for note in result.notes)
    advice = [note for note in dict.fromkeys(notes) if note not in remarks][:MOST_ADVICE]
    headline = with_gaps(run, about_results)
    return Banner(
        headline, run.overall_status.tone, [*advice, *remarks], machine_lines(run), example=is_example(run)
    )


def _html_banner(run: RunRecord) -> Banner:
    lead, rest = headline_parts(run.results)
    return _banner(run, lead, [rest, *remarks_on(run)])


# In HTML


def _results_in_full(run: RunRecord) -> list[Block]:
    """Return the findings by cause, the cases that have not run, and some of the other results."""
    from rocmlab.views.result import result_blocks  # it loads the known failures

    labels = dict(zip(map(id, run.results), short_labels(run.results)))
    groups = by_cause(run)
    blocks: list[Block] = []
    for group in groups[:MOST_GROUPS]:
        blocks.append(Heading(group.title, major=True, css="" if group.is_serious else "rl-quiet"))
        for result in group.results[:MOST_IN_GROUP]:
            title = verdict_badge(result), " ", labels[id(result)]
            leads = group.is_serious and result is groups[0].results[0]
            blocks.append(Card(title, result_blocks(result, run.machine_of(result)), is_open=leads))
    blocks += [_more_causes(groups[MOST_GROUPS:]), _not_run(run)]

    others = sorted((result for result in run.results if not result.is_finding), key=urgency)
    cards = [
        Stack(result_blocks(result, run.machine_of(result)), css="rl-card") for result in others[:MOST_OTHERS]
    ]
    which = (
        f"{len(cards)} of the {len(others):,} cases"
        if len(others) > len(cards)
        else count(len(others), "case")
    )
    return [*blocks, Folded(f"Checks, timings and logs of {which} without a finding", cards)]


def _more_causes(groups: Sequence[Group]) -> Folded:
    blocks: list[Block] = [Bullets([group.title for group in groups[:MOST_TITLES]])]
    if len(groups) > MOST_TITLES:
        blocks.append(Paragraph(prose("The findings of the rest are in `run.frame`."), dim=True))
    return Folded(count(len(groups), "more likely cause"), blocks)


def _not_run(run: RunRecord) -> Folded:
    pending = []
    if run.pending:
        places = GridLayout.of(run).places
        labels = short_labels([place.result for place in places])
        pending = [label for label, place in zip(labels, places) if place.number is None]
    shown = pending[:MOST_TITLES]
    if len(pending) > len(shown):
        shown.append(f"and {len(pending) - MOST_TITLES:,} more")
    return Folded(f"{count(len(pending), 'case')} not run", [Bullets(shown)])


# In text


def _text_banner(run: RunRecord) -> Banner:
    """Return the banner with the results' notes, which HTML shows with each result."""
    noted = run.results
    if len(noted) > MOST_TEXT_ROWS:
        noted = tuple(result for result in noted if result.verdict == "unsupported")
    notes = list(dict.fromkeys(note for result in noted for note in result.notes))[:MOST_TEXT_ROWS]
    headline, *remarks = dict.fromkeys((run_headline(run), *notes, *remarks_on(run)))
    return Banner(headline, remarks=remarks, machines=machine_lines(run), text_layout="last")


def _result_table(results: Sequence[Result]) -> Table:
    """Return a row for each result, or no rows if there are too many."""
    if len(results) > MOST_TEXT_ROWS:
        results = ()
    if any(result.case.is_against_eager for result in results):
        return against_eager_table(results)
    labelled = zip(short_labels(results), results)
    rows = [(verdict_badge(result), label, *_figures(result)) for label, result in labelled]
    return Table(_TEXT_COLUMNS, rows, plain_titles="none")


def _figures(result: Result) -> tuple[str, str, str, str]:
    """Return a result's backend, time, memory and rate of failure."""
    if result.case.is_script:
        return "", wall_time(result), peak_memory(result), failure_rate(result)
    return result.backend, duration(result.latency.median_us) if result.latency else "", "", ""


def _causes_in_brief(run: RunRecord) -> Iterator[Block]:
    """Yield each likely cause with its first finding, and what that finding's log shows."""
    from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of  # it loads the known failures
    from rocmlab.views.result import source_urls

    groups = by_cause(run)
    for group in groups[:MOST_TEXT_ROWS]:
        first = group.results[0]
        lines: list[Inline] = [Link(url, url) for url in source_urls(group.known)]
        diagnosis, symptom = (
            diagnosis_of(first, run.machine_of(first)),
            symptom_of(first, run.machine_of(first)),
        )
        if diagnosis:
            lines.append(f"Cause: {diagnosis.findings[0].title} ({diagnosis.findings[0].id})")
        if symptom:
            lines.append(f"Symptom: {symptom.title} ({symptom.id})")
        if not is_captured(first):
            yield Section(group.title, [*map(Paragraph, (f"{first.case.label()}: {first.message}", *lines))])
        elif diagnosis or symptom:  # otherwise the headline says all that there is to say
            yield Section(script_ending(first), [*map(Paragraph, lines)])
    if len(groups) > MOST_TEXT_ROWS:
        more = count(len(groups) - MOST_TEXT_ROWS, "more likely cause")
        yield Paragraph(f"{more}; {spell_command('report')} lists them.")
