"""A shrunk case: what was dropped, what it cannot do without, and the way there."""

from __future__ import annotations

from rocmlab.investigation.repro.reducer import differences, elements
from rocmlab.investigation.repro.shrink import Shrunk
from rocmlab.model.result import Result
from rocmlab.model.status import Status
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    Column,
    Figure,
    Paragraph,
    Section,
    Table,
    in_html,
    in_text,
)
from rocmlab.views.document import Document
from rocmlab.views.labels import MARKS
from rocmlab.views.phrases import count
from rocmlab.views.plots.plotly_json import axis, escape, figure

FEWEST_STEPS = 5  # fewer make no path to plot
MOST_EARLIER_CASES = 5


def shrink_document(shrunk: Shrunk) -> Document:
    """Return the smallest case that fails, what was simplified, and the cases nearby that pass."""
    headline, machine = shrink_headline(shrunk), str(shrunk.machine)
    overall_status = Status(shrunk.reproduced, shrunk.reproduced and shrunk.smallest.is_minor)
    tone = overall_status.tone if shrunk.reproduced else "plain"
    simplified = _simplified_settings(shrunk)
    passing = [_difference_from_smallest(shrunk, result) for result in shrunk.passing]
    changes = Table(("setting", Column("was", css="rl-dim"), "now"), simplified, css="", scrolls=False)
    passes = Table(
        ("", ""), [(Badge("pass", "good"), f"with {step}") for step in passing], css="", scrolls=False
    )
    blocks: list[Block] = [
        Banner(headline, tone, _remarks(shrunk), [machine], text_layout="headline"),
        in_html(
            Section("Simplified, and it still fails", [changes]), Section("One step from passing", [passes])
        ),
        in_text(
            Section("Simplified:", [Paragraph(f"{name}: {old} -> {new}") for name, old, new in simplified]),
            Section(
                "It also passes with:", [Paragraph(step) for step in passing[1:]]
            ),  # the banner has the first
        ),
    ]
    if len(shrunk.steps) >= FEWEST_STEPS:
        blocks.append(_path_plot(shrunk))
    label = "smallest case" if shrunk.reproduced else ""
    return Document(headline, blocks, overall_status, machine=machine, label=label)


def shrink_headline(shrunk: Shrunk) -> str:
    label = shrunk.smallest.case.label()
    if shrunk.rate is None:
        return f"{label} was not shrunk."
    if not shrunk.reproduced:
        instead = f" Its verdict here is {shrunk.smallest.verdict}."
        return f"The failure does not happen on this machine: {label} showed it in {shrunk.rate}.{instead}"
    before, after = elements(shrunk.original.case), elements(shrunk.smallest.case)
    size = (
        f"{count(after, 'element')}, down from {before:,}" if after < before else "no smaller one was found"
    )
    return f"{label} still fails in the same way: {size}."


def _simplified_settings(shrunk: Shrunk) -> list[tuple[str, str, str]]:
    """Return each setting that was simplified, with its old and its new value."""
    changed = differences(shrunk.original.case, shrunk.smallest.case)
    rows = [(name, old, new) for name, (old, new) in changed.items()]
    before, after = len(shrunk.original.depends_on), len(shrunk.smallest.depends_on)
    if before != after:
        rows.append(("earlier cases", str(before), str(after)))
    return rows


def _difference_from_smallest(shrunk: Shrunk, passing: Result) -> str:
    """Return what tells a passing case from the smallest failing one."""
    changed = differences(shrunk.smallest.case, passing.case).items()
    return ", ".join(f"{name} {new} in place of {old}" for name, (old, new) in changed) or "no earlier case"


def _nearest_pass(shrunk: Shrunk) -> str:
    if shrunk.nearest:
        which = "nearest passing case" if shrunk.searched else "nearest passing case so far"
        return f"The {which} has {_difference_from_smallest(shrunk, shrunk.nearest)}."
    if shrunk.searched:
        return "No case nearby passes."
    return "It ended before it had looked for a passing case."


def _remarks(shrunk: Shrunk) -> list[str]:
    if not shrunk.reproduced:
        return list(shrunk.notes)
    earlier = shrunk.smallest.depends_on[:MOST_EARLIER_CASES]
    return [
        f"{shrunk.smallest.message.rstrip('.')} ({shrunk.rate}).",
        *(f"It needs this case before it: {case.label()}." for case in earlier),
        _nearest_pass(shrunk),
        *shrunk.notes,
    ]


def _path_plot(shrunk: Shrunk) -> Figure:
    """Return a plot of the size and the verdict of every case that was tried, in order."""
    traces = []
    for verdict, mark in MARKS.items():
        steps = {number: result for number, result in enumerate(shrunk.steps, 1) if result.shown == verdict}
        if steps:
            results = steps.values()
            trace = {
                "x": list(steps),
                "y": [elements(result.case) for result in results],
                "hovertext": [
                    f"{escape(result.case.label())}<br>{escape(result.message)}" for result in results
                ],
                "marker": {"color": mark.colour, "symbol": mark.marker, "size": 9},
            }
            traces.append(
                {"type": "scatter", "mode": "markers", "name": verdict, "hoverinfo": "text", **trace}
            )
    sizes = axis("input elements", type="log", minorloglabels="complete")
    return figure("Every case tried", traces, 280, xaxis=axis("step"), yaxis=sizes)
