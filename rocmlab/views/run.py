"""A run as a page: its banner, grid, plots, and its findings by cause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from markupsafe import Markup

from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.record import RunRecord
from rocmlab.views import summary
from rocmlab.views.blocks import Banner, Block, NewOutput, Only, RawHtml
from rocmlab.views.document import Document
from rocmlab.views.grid import run_grid
from rocmlab.views.grid_layout import Lineup
from rocmlab.views.labels import MARKS, short_labels, urgency
from rocmlab.views.plots.run import run_plots
from rocmlab.views.remarks import remarks_on
from rocmlab.views.sharing import EXAMPLE_LOG, command_lines_of
from rocmlab.views.view import Part, View, render

RECORDED_NOTE = "This run comes with rocmlab. It was recorded on the machine named here, not on this one."

# A page shows this much in full, whatever the size of the run.
MOST_GROUPS, MOST_IN_GROUP, MOST_OTHERS = 20, 4, 24
MOST_TITLES = 500  # of the groups beyond those, and of the cases that have not run
MOST_ADVICE = 3  # notes of a failed script, such as where it looked for a file


def machine_lines(run: RunRecord) -> list[str]:
    when = f", {run.created[:10]}" if run.created else ""
    named = len(run.machines) > 1
    return [f"{f'{machine.name}: ' if named else ''}{machine}{when}" for machine in run.machines]


def is_example(run: RunRecord) -> bool:
    """Whether it, or the script or log that it is of, comes with rocmlab."""
    ended = (*run.results, run.ending) if run.ending else run.results
    shipped = any(result.case.is_script and result.details.get("example") is True for result in ended)
    return shipped or RECORDED_NOTE in run.notes or EXAMPLE_LOG in run.notes


def banner(run: RunRecord) -> Markup:
    headline, rest = summary.headline_parts(run.results)
    return banner_of(run, headline, list(filter(None, (rest, *remarks_on(run)))))


def banner_of(run: RunRecord, headline: str, remarks: Sequence[str]) -> Markup:
    """`headline` is of the run's results."""
    lead, tone = summary.qualified(run, headline), run.standing.tone
    notes = (note for result in run.serious if result.case.is_script for note in result.notes)
    advice = [note for note in dict.fromkeys(notes) if note not in remarks][:MOST_ADVICE]
    return render(
        "banner.html.j2",
        tone=tone,
        headline=lead,
        remarks=[*advice, *remarks],
        machines=machine_lines(run),
        example=is_example(run),
    )


def _not_run(run: RunRecord) -> list[str]:
    if not run.pending:
        return []
    lineup = Lineup.of(run)
    labels = short_labels([place.result for place in lineup.places])
    return [label for label, place in zip(labels, lineup.places) if place.number is None]


def details_html(run: RunRecord) -> Markup:
    from rocmlab.views.result import result_html  # it loads the known failures

    labels, groups = dict(zip(map(id, run.results), short_labels(run.results))), by_cause(run)
    sections = [
        (
            group,
            [(r, labels[id(r)], result_html(r, run.machine_of(r))) for r in group.results[:MOST_IN_GROUP]],
        )
        for group in groups[:MOST_GROUPS]
    ]
    rest = sorted((result for result in run.results if not result.is_finding), key=urgency)
    others = [result_html(result, run.machine_of(result)) for result in rest[:MOST_OTHERS]]
    title = (
        f"{len(others)} of the {len(rest):,} cases"
        if len(rest) > len(others)
        else summary.count(len(rest), "case")
    )
    return render(
        "results.html.j2",
        sections=sections,
        more=groups[MOST_GROUPS:],
        most_titles=MOST_TITLES,
        others=others,
        others_title=f"{title} without a finding",
        pending=_not_run(run),
        marks=MARKS,
        count=summary.count,
    )


def _caveat(run: RunRecord) -> str:
    kinds = {machine.kind for machine in run.machines}
    if "rocm" in kinds or RECORDED_NOTE in run.notes:
        return ""
    where = "an NVIDIA GPU" if "cuda" in kinds else "the CPU"
    return f"The cases ran on {where}, so they say nothing about an AMD GPU or MIOpen."


def view_of(run: RunRecord, headline: str, parts: Sequence[Part], listed: RunRecord | None = None) -> View:
    """`parts`, and below them the findings, or only those of `listed`. `headline` is of the run's results."""
    whole, machines = run.standing, "; ".join(machine_lines(run))
    lead, parts = summary.qualified(run, headline), (*parts, details_html(listed or run))
    view = View(lead, parts, whole.finding, machines, whole.minor, whole.gaps, _caveat(run), is_example(run))
    return replace(view, command_lines=command_lines_of(run))


def run_view(run: RunRecord) -> View:
    parts: list[Part] = [banner(run) + run_grid(run), *run_plots(run.results, run)]
    return view_of(run, summary.headline(run.results), parts)


def run_document_of(
    run: RunRecord, headline: str, remarks: Sequence[str], blocks: Sequence[Block]
) -> Document:
    """Return a document about a run: its banner, `blocks`, and in HTML every finding in full."""
    lead = summary.qualified(run, headline)
    top = Banner(lead, run.standing.tone, remarks, machine_lines(run), example=is_example(run))
    details = Only(("html",), lambda: [NewOutput(), RawHtml(details_html(run))])
    return Document(
        lead,
        [top, *blocks, details],
        run.standing,
        machine="; ".join(machine_lines(run)),
        caveat=_caveat(run),
        example=is_example(run),
        command_lines=command_lines_of(run),
    )
