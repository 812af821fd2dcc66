"""The convolution study: for each layer, what channels_last gains, and what really ran."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Any

from rocmlab.model.case import show
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.studies.kernels import kernel_tables
from rocmlab.views import summary
from rocmlab.views.document import Cell, Sheet, Table, time_of, variables_of, verdict
from rocmlab.views.plots import plotly_json as plots
from rocmlab.views.plots import scales
from rocmlab.views.remarks import remarks_on
from rocmlab.views.view import Figure

_COLUMNS = ("layer", "dtype", "contiguous", "", "channels_last", "", "speed-up", "evidence")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross", "star")

Pair = dict[str, Result]


def _layer(result: Result) -> str:
    case = result.case
    out = case.get("out_channels", case["shape"][1])
    return f"{show(case['shape'])} to {out}, kernel {show(case['kernel'])}, stride {show(case['stride'])}"


def _speed_up(pair: Pair) -> float | None:
    first, last = (pair[name].latency if name in pair else None for name in ("contiguous", "channels_last"))
    return first.median_us / last.median_us if first and last else None


def _evidence(pair: Pair) -> str:
    found = []
    for layout, result in pair.items():
        if converting := sum(kernel.total_us for kernel in result.kernels if kernel.converts):
            found.append(f"{layout} spends {summary.micros(converting)} converting layouts")
        if layout == "channels_last" and result.details.get("output_layout") == "contiguous":
            found.append("channels_last comes out contiguous")
    return "; ".join(found)


def _cells(result: Result | None) -> tuple[Cell, Cell]:
    if result is None:
        return "-", ""
    kernels = sum(kernel.total_us for kernel in result.kernels)
    inside = f" (kernels {summary.micros(kernels)})" if kernels else ""
    return verdict(result), f"{result.backend} {time_of(result)}{inside}"


def _plot(gains: dict[str, dict[str, float]]) -> Figure:
    layers = {layer for series in gains.values() for layer in series}
    data: list[dict[str, Any]] = [
        {
            "name": plots.escape(name),
            "x": list(series.values()),
            "y": list(map(plots.escape, series)),
            "mode": "markers",
            "marker": {"symbol": _MARKERS[index % len(_MARKERS)], "size": 9},
        }
        for index, (name, series) in enumerate(gains.items())
    ]
    even = {"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper"}
    scale = scales.factor_scale(
        [gain for trace in data for gain in trace["x"] if scales.is_drawable(gain)] or [1]
    )
    return plots.figure(
        "Speed-up of channels_last",
        data,
        130 + 21 * len(layers),
        xaxis=scale.axis(width=380, gap=380, title="contiguous time ÷ channels_last time"),
        yaxis=plots.axis(type="category", range=[len(layers) - 0.5, -0.5], dtick=1),
        shapes=[{**even, "line": {"color": plots.INK, "dash": "dash", "width": 1.5}}],
    )


def sheet(run: RunRecord) -> Sheet:
    pairs: defaultdict[tuple[str, str], Pair] = defaultdict(dict)
    for result in run.results:
        series = f"{result.case['dtype']} {variables_of(result)}".strip()
        pairs[_layer(result), series][result.case["layout"]] = result
    rows: list[list[Cell]] = []
    gains: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (layer, series), pair in pairs.items():
        if gain := _speed_up(pair):
            gains[series][layer] = gain
        both = (*_cells(pair.get("contiguous")), *_cells(pair.get("channels_last")))
        rows.append([layer, series, *both, f"{gain:.2f}x" if gain else "-", _evidence(pair)])
    means = ", ".join(
        f"{statistics.geometric_mean(g.values()):.2f}x in {name} ({summary.count(len(g), 'layer')})"
        for name, g in gains.items()
    )
    remarks = [f"Speed-up of channels_last, as a geometric mean: {means}."] if gains else []
    if run.machine.kind == "cpu":
        remarks.append("Kernel names and hidden layout conversions are traced only on a GPU.")
    table = Table("Layers, forward and backward", _COLUMNS, rows)
    return Sheet(
        summary.headline(run.results),
        [*remarks, *remarks_on(run)],
        [*([_plot(gains)] if gains else []), table, *kernel_tables(run.results)],
    )
