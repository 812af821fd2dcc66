"""The eig study: who serves eig, upstream's two checks, and latency with its cliffs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.model.case import show
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.studies.eig import CLIFF, SKIP_CONDITION, Curve, Point, curves
from rocmlab.views import summary
from rocmlab.views.document import Badge, Cell, Sheet, Table, time_of, variables_of, verdict
from rocmlab.views.plots import plotly_json as plots
from rocmlab.views.plots import scales
from rocmlab.views.remarks import remarks_on
from rocmlab.views.view import Figure

_VIA = {"device": "on the device", "cpu": "CPU round trip"}


def _size(point: Point) -> str:
    return show((point.batch, point.n, point.n))


def _library(direct: Sequence[Result]) -> str:
    names = dict.fromkeys(r.backend for r in direct if r.backend and r.verdict != "unsupported")
    if names:
        return f"eig is served by {' and '.join(names)}."
    if direct and all(result.verdict == "unsupported" for result in direct):
        return "This build cannot run eig on the device."
    return "Nothing showed which library serves eig."


def _plot(lines: Sequence[Curve], along: str) -> Figure:
    data: list[dict[str, Any]] = []
    names = list(dict.fromkeys(line.name for line in lines))
    for line in lines:
        colour, own = plots.SERIES[names.index(line.name) % len(plots.SERIES)], line.via == "device"
        data.append(
            {
                "name": plots.escape(f"{line.name}, {_VIA[line.via]}"),
                "x": [getattr(point, along) for point in line.points],
                "y": [point.us for point in line.points],
                "mode": "lines+markers",
                "line": {"color": colour, "dash": "solid" if own else "dot"},
                "marker": {
                    "symbol": ("circle", "square")[names.index(line.name) % 2] + ("" if own else "-open")
                },
            }
        )
    if edges := [after for line in lines for _, after in line.cliffs]:
        marker = {"symbol": "triangle-up-open", "size": 18, "color": plots.SERIES[4], "line": {"width": 2}}
        where = {"x": [getattr(point, along) for point in edges], "y": [point.us for point in edges]}
        data.append({"name": "cliff", **where, "mode": "markers", "marker": marker})
    title = "size" if along == "n" else "batch"
    xaxis = plots.axis(along, type="log", dtick="D2", minorloglabels="complete")
    margin = {"l": 10, "r": 16, "t": 40 + 22 * math.ceil(len(data) / 2), "b": 44}  # the legend may wrap
    times = [us for trace in data for us in trace["y"] if scales.is_drawable(us)] or [1]
    yaxis = {**scales.amount_scale(times, summary.micros).axis(width=480, gap=480), "automargin": True}
    return plots.figure(f"Time by {title}", data, 280 + margin["t"], xaxis=xaxis, yaxis=yaxis, margin=margin)


def _remarks(run: RunRecord, lines: Sequence[Curve], slowdowns: dict[str, float]) -> Iterator[str]:
    if run.machine.kind == "cpu":
        yield "With no GPU in use, a round trip through the CPU would show nothing, and is left out."
    if slower := {name: ratio for name, ratio in slowdowns.items() if ratio > 1}:
        worst = max(slower, key=slower.__getitem__)
        yield (
            f"The round trip, eig(A.cpu()), is faster at {len(slower)} of {len(slowdowns)} sizes, "
            f"by up to {slower[worst]:.3g}x at {worst}."
        )
    for line in lines:
        for a, b in line.cliffs:
            before, after = (f"{_size(point)} takes {summary.micros(point.us)}" for point in (a, b))
            yield f"Cliff, {_VIA[line.via]}: {before}, and {after}."
    yield from dict.fromkeys(note for result in run.results for note in result.notes)
    yield from remarks_on(run)


def _what_it_saw(result: Result) -> str:
    return result.message or "; ".join(check.note for check in result.checks if check.note)


def sheet(run: RunRecord) -> Sheet:
    lines = curves(run.results)
    edges = {_size(after) for line in lines if line.via == "device" for _, after in line.cliffs}
    pairs: defaultdict[str, dict[str, Result]] = defaultdict(dict)
    for result in run.results:
        if result.case.op == "eig":
            pairs[f"{show(result.case['shape'])} {variables_of(result)}".strip()][result.case["via"]] = result
    rows: list[list[Cell]] = []
    slowdowns = {}
    for name, pair in pairs.items():
        own, trip = pair.get("device"), pair.get("cpu")
        if own and trip and own.latency and trip.latency:
            slowdowns[name] = own.latency.median_us / trip.latency.median_us
        ratio = f"{slowdowns[name]:.3g}x" if name in slowdowns else "-"
        seen = (verdict(own), own.backend) if own else ("-", "-")
        rows.append(
            [name, *seen, time_of(own), time_of(trip), ratio, Badge("cliff", "warn") if name in edges else ""]
        )
    checks: list[list[Cell]] = [
        [r.case.label(("test", *r.case.env)), r.backend, verdict(r), _what_it_saw(r)]
        for r in run.results
        if r.case.op == "eig_checks"
    ]
    parts: list[Table | Figure] = [Table("Upstream's checks", ("test", "under", "verdict", "seen"), checks)]
    parts += [
        _plot(some, along) for along in ("n", "batch") if (some := [c for c in lines if c.along == along])
    ]
    parts.append(
        Table(
            "Latency",
            ("shape", "verdict", "library", *_VIA.values(), "device / round trip", ""),
            rows,
            f"A cliff is a step {CLIFF} times steeper than the work, batch * n**3, or a fall by that factor.",
        )
    )
    about = (
        "It probes eig itself, since torch.cuda.has_magma does not tell. @needs_eig suits any test or class."
    )
    parts.append(Table("A skip condition for test authors", caption=about, code=SKIP_CONDITION))
    direct = [pair["device"] for pair in pairs.values() if "device" in pair]
    return Sheet(
        f"{summary.headline(run.results)} {_library(direct)}", list(_remarks(run, lines, slowdowns)), parts
    )
