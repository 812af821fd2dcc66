"""Plots of a run, as plotly's JSON. They have no background, so that they suit both themes."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Sequence
from typing import Any

from rocmlab.model.result import FINDINGS, Latency, Result
from rocmlab.model.state import standing_of
from rocmlab.views.labels import MARKS, short_labels
from rocmlab.views.summary import micros
from rocmlab.views.view import Figure

INK, GRID = "#7d8694", "rgba(128,136,148,.22)"
SERIES = ("#3b82f6", "#e8890c", "#1b9e77", "#9d5fe0", "#e5484d", "#838b98")
MOST_ROWS = 32  # up to here each case has a labelled row; beyond, cases run along the x axis
MOST_POINTS = 3000  # beyond this an SVG plot is slow to move, so it keeps the extremes of each stretch
SMALLEST, LARGEST = 1e-4, 1e6  # where exact and endless errors are drawn
LABEL_LIMIT = 60


def text(value: str) -> str:
    """plotly reads tags in labels, and hands text between dollar signs to MathJax."""
    return html.escape(value, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def axis(title: str = "", **more: Any) -> dict[str, Any]:
    style = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "automargin": True}
    return {"title": {"text": title, "standoff": 8}, **style, **more}


def figure(title: str, data: list[dict[str, Any]], height: int = 340, **layout: Any) -> Figure:
    base = {
        "title": {
            "text": f"<b>{text(title)}</b>",
            "x": 0,
            "xref": "container",
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 10, "l": 4},
            "font": {"size": 14},
        },
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 60, "b": 44},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": INK},
        "colorway": SERIES,
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "showlegend": True,
        "hovermode": "closest",
    }
    # No mode bar: it has a button that uploads the plot.
    return {
        "data": data,
        "layout": {**base, **layout},
        "config": {"displayModeBar": False},
    }


def _thin(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    step = math.ceil(2 * len(points) / MOST_POINTS)
    if step <= 2:
        return points
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    return [pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)]


class CasePlot:
    """One position for each result. `customdata` holds the result's index, for selecting by click."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results, self.labels = results, short_labels(results)
        self.rows = len(results) <= MOST_ROWS
        self.along, self.across = ("y", "x") if self.rows else ("x", "y")

    def trace(
        self, name: str, points: list[tuple[int, float]], tips: dict[int, str], **marker: Any
    ) -> dict[str, Any]:
        points = _thin(points)
        where = [index for index, _ in points]
        return {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            self.along: where,
            self.across: [value for _, value in points],
            "customdata": where,
            "hovertext": [f"{text(self.labels[index])}<br>{text(tips[index])}" for index in where],
            "hoverinfo": "text",
            "marker": {"size": 10 if self.rows else 6, **marker},
            "cliponaxis": False,
        }

    def by_verdict(self, values: dict[int, float], tips: dict[int, str]) -> list[dict[str, Any]]:
        groups = {v: [(i, x) for i, x in values.items() if self.results[i].shown == v] for v in MARKS}
        return [
            self.trace(word, groups[word], tips, color=MARKS[word].colour, symbol=MARKS[word].marker)
            for word in sorted(groups, key=lambda word: word in FINDINGS)  # the serious ones are drawn on top
            if groups[word]
        ]

    def figure(self, title: str, data: list[dict[str, Any]], scale: dict[str, Any], **layout: Any) -> Figure:
        count = len(self.results)
        cases = axis("case number")
        if self.rows:
            names = [
                text(n if len(n) <= LABEL_LIMIT else n[: LABEL_LIMIT - 21] + "…" + n[-20:])
                for n in self.labels
            ]
            cases = axis(
                tickvals=list(range(count)), ticktext=names, range=[count - 0.5, -0.5], ticklabelstandoff=8
            )
        axes = {f"{self.along}axis": cases, f"{self.across}axis": scale}
        return figure(title, data, 120 + 22 * count if self.rows else 340, **axes, **layout)


def error_plot(results: Sequence[Result]) -> Figure:
    values, tips = {}, {}
    for index, result in enumerate(results):
        ratio = result.ratio
        if result.is_finding and (ratio is None or ratio <= 1):
            values[index], tips[index] = math.inf, result.message
        elif ratio is not None:
            values[index], tips[index] = ratio, f"{ratio:.2g} of the budget"
    top = min(LARGEST, 10 * max([3, *(value for value in values.values() if value < math.inf)]))
    values = {index: min(max(value, SMALLEST), top) for index, value in values.items()}
    bottom = min([0.03, *values.values()])
    cases = CasePlot(results)
    limits = [math.log10(bottom) - 0.2, math.log10(top) + 0.2]
    unmeasured = any(r.is_finding and (r.ratio or 0) <= 1 for r in results)
    title = "worst error ÷ budget" + (" (far end: no size)" if unmeasured else "")
    side, other = cases.across, cases.along
    over = {f"{side}0": 1, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper", "layer": "below"}
    shade = "rgba(74,144,217,.08)" if standing_of(results).minor else "rgba(229,72,77,.08)"
    shapes = [
        {
            "type": "rect",
            **over,
            f"{side}1": top * 2,
            "fillcolor": shade,
            "line": {"width": 0},
        },
        {"type": "line", **over, f"{side}1": 1, "line": {"color": INK, "dash": "dash", "width": 1.5}},
    ]
    scale = axis(title, type="log", range=limits, dtick=1, exponentformat="power")
    return cases.figure("Error against budget", cases.by_verdict(values, tips), scale, shapes=shapes)


def _timing_tip(latency: Latency) -> str:
    tip = f"{micros(latency.median_us)}, spread {micros(latency.spread_us)}"
    if latency.bandwidth_gbps and latency.copy_gbps:
        tip += f"; {latency.bandwidth_gbps:,.1f} GB/s, and a copy {latency.copy_gbps:,.0f}"
    return tip


def _whiskers(latency: Latency, per: float) -> tuple[float, float]:
    """How far the quartiles lie below and above the median."""
    if len(latency.samples_us) < 2:
        return 0, 0
    low, median, high = statistics.quantiles(latency.samples_us, method="inclusive")
    return (median - low) / per, (high - median) / per


def latency_plot(results: Sequence[Result]) -> Figure | None:
    timed = {index: result.latency for index, result in enumerate(results) if result.latency}
    if not timed:
        return None
    cases = CasePlot(results)
    tips = {index: _timing_tip(latency) for index, latency in timed.items()}
    unit, per = ("ms", 1e3) if min(latency.median_us for latency in timed.values()) >= 1e3 else ("µs", 1)
    data = cases.by_verdict({index: latency.median_us / per for index, latency in timed.items()}, tips)
    for trace in data if cases.rows else ():
        below, above = zip(*(_whiskers(timed[index], per) for index in trace["customdata"]))
        line = {"color": trace["marker"]["color"], "thickness": 1.2, "width": 3}
        trace["error_x"] = {"arrayminus": list(below), "array": list(above), **line}
    extras: dict[str, tuple[str, dict[int, float | None]]] = {
        "first call": ("diamond-open", {i: results[i].first_us for i in timed}),
        "kernels only": ("line-ns-open", {i: sum(k.total_us for k in results[i].kernels) for i in timed}),
    }
    for name, (symbol, times) in extras.items():
        hints = {index: f"{name}: {micros(us)}" for index, us in times.items() if us}
        if hints and cases.rows:
            points = [(index, us / per) for index, us in times.items() if us]
            data.insert(0, cases.trace(name, points, hints, color=INK, symbol=symbol, size=8))
    drawn = [value for trace in data for value in trace[cases.across]]
    span = max(drawn) / min(drawn)
    ticks = {"dtick": 1 if span > 300 else "D2"} if span > 4 else {}
    scale = axis(
        f"{unit} a call: warm median and interquartile range", type="log", minorloglabels="complete", **ticks
    )
    return cases.figure("Latency", data, scale)
