"""A run as a page: its banner, grid, plots, and its findings by cause."""

from __future__ import annotations

from collections.abc import Sequence

from markupsafe import Markup

from rocmlab.investigation.groups import by_cause
from rocmlab.investigation.status import found_in
from rocmlab.model.record import RunRecord
from rocmlab.views import summary
from rocmlab.views.grid import verdict_grid
from rocmlab.views.labels import MARKS, short_labels, tone_of, urgency
from rocmlab.views.remarks import remarks_on
from rocmlab.views.run_plots import run_plots
from rocmlab.views.view import Part, View, render

RECORDED_NOTE = "This run comes with rocmlab. It was recorded on the machine named here, not on this one."

# A page shows this much in full, whatever the size of the run.
MOST_GROUPS, MOST_IN_GROUP, MOST_OTHERS = 20, 4, 24
MOST_TITLES = 500  # of the groups beyond those


def machine_lines(run: RunRecord) -> list[str]:
    when = f", {run.created[:10]}" if run.created else ""
    named = len(run.machines) > 1
    return [f"{f'{machine.name}: ' if named else ''}{machine}{when}" for machine in run.machines]


def banner(run: RunRecord) -> Markup:
    tone = tone_of(run.results)
    headline, rest = summary.headline_parts(run.results)
    remarks = list(filter(None, (rest, *remarks_on(run))))
    return render(
        "banner.html.j2", tone=tone, headline=headline, remarks=remarks, machines=machine_lines(run)
    )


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
        marks=MARKS,
        count=summary.count,
    )


def view_of(run: RunRecord, headline: str, parts: Sequence[Part], failed: bool = False) -> View:
    """`parts`, and below them the findings. `failed` is for a failure that is none of the run's results."""
    found, machines = found_in(run.results, failed), "; ".join(machine_lines(run))
    return View(headline, (*parts, details_html(run)), found.finding, machines, found.minor, found.own_error)


def run_view(run: RunRecord) -> View:
    parts: list[Part] = [banner(run) + verdict_grid(run.results), *run_plots(run.results)]
    return view_of(run, summary.headline(run.results), parts)
