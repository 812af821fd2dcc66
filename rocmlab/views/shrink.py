"""A shrunk case: what was dropped, what it cannot do without, and the way there."""

from __future__ import annotations

from rocmlab.investigation.repro.reducer import differences, elements
from rocmlab.investigation.repro.shrink import Shrunk
from rocmlab.model.result import Result
from rocmlab.views.labels import MARKS
from rocmlab.views.plots.common import axis, figure, text
from rocmlab.views.summary import count
from rocmlab.views.view import Figure, View, render

FEWEST_STEPS = 5  # fewer make no path to plot


def _elements(result: Result) -> int:
    return elements(result.case)


def headline(shrunk: Shrunk) -> str:
    label, before, after = (
        shrunk.smallest.case.label(),
        _elements(shrunk.original),
        _elements(shrunk.smallest),
    )
    if shrunk.rate is None:
        return f"{label} was not shrunk."
    if not shrunk.reproduced:
        instead = f" Its verdict here is {shrunk.smallest.verdict}."
        return f"The failure does not happen on this machine: {label} showed it in {shrunk.rate}.{instead}"
    size = (
        f"{count(after, 'element')}, down from {before:,}" if after < before else "no smaller one was found"
    )
    return f"{label} still fails in the same way: {size}."


def changes(shrunk: Shrunk) -> list[tuple[str, str, str]]:
    """Each setting that was simplified, with its old and its new value."""
    rows = [(name, *pair) for name, pair in differences(shrunk.original.case, shrunk.smallest.case).items()]
    earlier = [str(len(result.depends_on)) for result in (shrunk.original, shrunk.smallest)]
    return rows + [("earlier cases", earlier[0], earlier[1])] * (earlier[0] != earlier[1])


def step(shrunk: Shrunk, passing: Result) -> str:
    """What tells a passing case from the smallest failing one."""
    pairs = differences(shrunk.smallest.case, passing.case).items()
    return ", ".join(f"{name} {new} in place of {old}" for name, (old, new) in pairs) or "no earlier case"


def _passing(shrunk: Shrunk) -> str:
    if shrunk.nearest:
        which = "nearest passing case" if shrunk.searched else "nearest passing case so far"
        return f"The {which} has {step(shrunk, shrunk.nearest)}."
    return (
        "No case nearby passes." if shrunk.searched else "It ended before it had looked for a passing case."
    )


def remarks(shrunk: Shrunk) -> list[str]:
    if not shrunk.reproduced:
        return list(shrunk.notes)
    return [
        f"{shrunk.smallest.message.rstrip('.')} ({shrunk.rate}).",
        *(f"It needs this case before it: {case.label()}." for case in shrunk.smallest.depends_on[:5]),
        _passing(shrunk),
        *shrunk.notes,
    ]


def terminal(shrunk: Shrunk) -> str:
    """Plain text. Print it with `cli.printing.say`."""
    simplified = [f"  {name}: {old} -> {new}" for name, old, new in changes(shrunk)]
    others = [f"  {step(shrunk, result)}" for result in shrunk.passing[1:]]
    lines = [headline(shrunk), *remarks(shrunk)]
    for title, rows in ("Simplified:", simplified), ("It also passes with:", others):
        lines += ["", title, *rows] * bool(rows)
    return "\n".join(lines)


def _path(shrunk: Shrunk) -> Figure:
    data = []
    for verdict, mark in MARKS.items():
        if points := [(at, r) for at, r in enumerate(shrunk.steps, 1) if r.shown == verdict]:
            trace = {
                "x": [at for at, _ in points],
                "y": [_elements(result) for _, result in points],
                "hovertext": [f"{text(r.case.label())}<br>{text(r.message)}" for _, r in points],
                "marker": {"color": mark.colour, "symbol": mark.marker, "size": 9},
            }
            data.append({"type": "scatter", "mode": "markers", "name": verdict, "hoverinfo": "text", **trace})
    sizes = axis("input elements", type="log", minorloglabels="complete")
    return figure("Every case tried", data, 280, xaxis=axis("step"), yaxis=sizes)


def view(shrunk: Shrunk) -> View:
    title, machine = headline(shrunk), str(shrunk.machine)
    minor = shrunk.reproduced and shrunk.smallest.is_minor
    tone = "minor" if minor else "bad" if shrunk.reproduced else "plain"
    banner = render("banner.html.j2", tone=tone, headline=title, remarks=remarks(shrunk), machines=[machine])
    passing = [step(shrunk, result) for result in shrunk.passing]
    body = render("shrink.html.j2", changes=changes(shrunk), passing=passing)
    return View(
        title,
        (banner + body, *([_path(shrunk)] if len(shrunk.steps) >= FEWEST_STEPS else [])),
        shrunk.reproduced,
        machine,
        minor,
        label="smallest case" if shrunk.reproduced else "",
    )
