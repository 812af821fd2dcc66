"""The plots of an investigation's answer: along the layers, of the culprit, and of time by operator."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.investigation.analysis.layer_comparison import FLOAT32, REPEAT
from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.recording.call_summary import LayerSummary, OperatorTime, layer_name
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.views.blocks import Figure
from rocmlab.views.labels import MARKS
from rocmlab.views.phrases import magnitude, op_name
from rocmlab.views.plots.layers import MOST_TICKS, parting_plot, tick_text
from rocmlab.views.plots.plotly_json import INK, MOST_POINTS, SERIES, Shape, Trace, axis, escape, figure
from rocmlab.views.plots.scales import clip_error

MOST_BARS = 12
FLOAT16_MAX = 65504
MASK_SIZE = 1e37  # a mask is a huge number on purpose, and would flatten the rest of a plot
_RED = MARKS["wrong"].colour
_FULL_HEIGHT = {"yref": "paper", "y0": 0, "y1": 1}

_TipPoint = tuple[int, float, str]  # x, y, and what the pointer shows there


def answer_plots(answer: Answer) -> list[Figure]:
    """Return the plots that have something to show, with that of the time first if the program is slow."""
    calls = answer.call_summary
    is_slow = answer.outcome == "slow"
    layers = _LayerPlots(calls.layers, None if is_slow else answer.culprit)
    uses_float16 = any(result.case.get("dtype") == "float16" for result in calls.results)
    of_values = [layers.error_plot(), layers.size_plot(uses_float16), _history_plot(answer.culprit)]
    of_time = _time_plot(calls.times)
    plots = [of_time, *of_values] if is_slow else [*of_values, of_time]
    return [plot for plot in (*_parting_plots(answer), *plots) if plot]


def _parting_plots(answer: Answer) -> Iterator[Figure | None]:
    """Yield a plot of each comparison with another run, one with a fault first. An exact repeat has none."""
    if not (compared := answer.compared):
        return
    for comparison in sorted(compared.comparisons, key=lambda comparison: not comparison.fault):
        if comparison.kind != REPEAT or any(tensor.difference for tensor in comparison.tensors):
            yield parting_plot(comparison, compared.with_fix if comparison.kind == FLOAT32 else None)


class _LayerPlots:
    """Plots that have the layers along their width, with the backward pass shaded and the culprit marked."""

    def __init__(self, layers: Sequence[LayerSummary], culprit: Culprit | None) -> None:
        culprit_layer = (layer_name(culprit.site), culprit.backward) if culprit else None
        step = math.ceil(len(layers) / MOST_POINTS) or 1
        self.culprit = culprit
        self.culprit_at: int | None = None  # the index of its layer
        self.layers: list[LayerSummary] = []  # of too many, only some are drawn
        for index, layer in enumerate(layers):
            has_culprit = (layer.name, layer.backward) == culprit_layer
            if has_culprit and self.culprit_at is None:
                self.culprit_at = len(self.layers)
            if has_culprit or layer.shown == "wrong" or index % step == 0:
                self.layers.append(layer)

    def error_plot(self) -> Figure | None:
        """Return the plot of each layer's worst error, or None if no layer was judged."""
        traces, values = [], [1.0]
        for verdict in ("pass", "minor", "wrong"):
            points = [_error_point(x, layer) for x, layer in enumerate(self.layers) if layer.shown == verdict]
            if points:
                mark, size = MARKS[verdict], 6 if verdict == "pass" else 9
                traces.append(_trace(verdict, points, color=mark.colour, symbol=mark.marker, size=size))
                values += [value for _, value, _ in points]
        if not traces:
            return None
        yaxis = _log_axis("times what rounding explains", values)
        return self._figure("Error, by layer", traces, yaxis, [_level_line(1, "wrong above here")])

    def size_plot(self, uses_float16: bool) -> Figure | None:
        """Return the plot of each layer's largest value, or None if none is known."""
        points = [
            (x, layer.peak, f"{_title_of(layer)}: {magnitude(layer.peak)}")
            for x, layer in enumerate(self.layers)
            if layer.peak and layer.peak < MASK_SIZE
        ]
        if not points:
            return None
        traces = [_trace("largest value", points, "lines+markers", color=SERIES[0], size=4)]
        values = [value for _, value, _ in points]
        growth = self.culprit.growth if self.culprit else None
        if growth and growth.true and self.culprit_at is not None:
            traces.append(_true_value_trace(self.culprit_at, growth.true))
            values.append(growth.true)
        shapes = []
        if uses_float16:
            shapes.append(_level_line(FLOAT16_MAX, "float16 ends here"))
            values.append(FLOAT16_MAX)
        yaxis = _log_axis("largest magnitude", values)
        return self._figure("Size of the values, by layer", traces, yaxis, shapes)

    def _figure(self, title: str, traces: list[Trace], yaxis: dict[str, Any], levels: list[Shape]) -> Figure:
        shapes, notes = list(levels), []
        if first_backward := next((x for x, layer in enumerate(self.layers) if layer.backward), 0):
            shapes.append(self._backward_shade(first_backward))
        if self.culprit and self.culprit_at is not None:
            x, red = self.culprit_at, {"color": _RED, "width": 1.5}
            shapes.append({"type": "line", "x0": x, "x1": x, **_FULL_HEIGHT, "line": red, "layer": "below"})
            notes.append(self._culprit_note(self.culprit, x))
        legend = {
            "orientation": "h",
            "x": 1,
            "xanchor": "right",
            "y": 1,
            "yref": "container",
            "yanchor": "top",
        }
        xaxis = self._layer_axis()
        return figure(
            title, traces, xaxis=xaxis, yaxis=yaxis, shapes=shapes, annotations=notes, legend=legend
        )

    def _layer_axis(self) -> dict[str, Any]:
        count = len(self.layers)
        ticks = list(range(0, count, math.ceil(count / MOST_TICKS)))
        return axis(
            tickvals=ticks,
            ticktext=[tick_text(self.layers[x].name) for x in ticks],
            tickangle=-30,
            range=[-1, count],
            showgrid=False,
            tickfont={"size": 10},
        )

    def _backward_shade(self, start: int) -> Shape:
        font = {"size": 11, "color": INK}
        return {
            "type": "rect",
            "x0": start - 0.5,
            "x1": len(self.layers),
            **_FULL_HEIGHT,
            "fillcolor": "rgba(128,136,148,.09)",
            "line": {"width": 0},
            "layer": "below",
            "label": {"text": "backward pass", "textposition": "bottom right", "font": font},
        }

    def _culprit_note(self, culprit: Culprit, x: int) -> dict[str, Any]:
        where = "in layer" if culprit.site.module else "at"
        return {
            "x": x,
            "y": 1,
            "yref": "paper",
            "xanchor": "left" if x < len(self.layers) / 2 else "right",
            "yanchor": "bottom",
            "showarrow": False,
            "text": escape(f"culprit: {op_name(culprit.op)} {where} {self.layers[x].name}"),
            "font": {"color": _RED},
        }


def _history_plot(culprit: Culprit | None) -> Figure | None:
    """Return the plot of how the culprit's outputs grew, or None if fewer than three are known."""
    if not culprit or not culprit.growth:
        return None
    growth = culprit.growth
    sizes = [size for size in growth.history if size]
    if len(sizes) < 3:
        return None
    points = [(x, size, magnitude(size)) for x, size in enumerate(sizes, -len(sizes))]
    traces = [_trace("largest value", points, "lines+markers", color=SERIES[0])]
    shapes = []
    if growth.true:
        traces.append(_true_value_trace(0, growth.true))
        sizes.append(growth.true)
        if growth.limit:
            shapes.append(_level_line(growth.limit, f"{growth.dtype} ends here"))
    xaxis, yaxis = axis("calls before the fault"), _log_axis("largest magnitude", sizes)
    return figure("The culprit's last outputs", traces, 260, xaxis=xaxis, yaxis=yaxis, shapes=shapes)


def _time_plot(times: Sequence[OperatorTime]) -> Figure | None:
    """Return bars for the operators that took longest, or None if none was timed."""
    bars = [time for time in times[:MOST_BARS] if time.total_s]
    if not bars:
        return None
    bars.reverse()  # plotly draws from the bottom
    names = [escape(op_name(time.op).removesuffix(".default")) for time in bars]
    parts = {
        "later calls": [time.later_s for time in bars],
        "first call of each shape": [time.first_s for time in bars],
    }
    traces = [
        {"type": "bar", "orientation": "h", "name": name, "x": seconds, "y": names}
        for name, seconds in parts.items()
    ]
    return figure(
        "Time by operator",
        traces,
        120 + 22 * len(bars),
        barmode="stack",
        xaxis=axis("seconds"),
        yaxis=axis(type="category", ticksuffix=" ", dtick=1),
    )


def _title_of(layer: LayerSummary) -> str:
    return f"{layer.name} (backward)" if layer.backward else layer.name


def _error_point(x: int, layer: LayerSummary) -> _TipPoint:
    ratio = layer.ratio or 0
    if layer.shown != "pass" and not ratio > 1:  # the failure has no size, as a NaN has none
        ratio = math.inf
    tip = f"{_title_of(layer)}: {op_name(layer.op)}, {ratio:.2g}× what rounding explains"
    return x, clip_error(ratio), tip


def _trace(name: str, points: Sequence[_TipPoint], mode: str = "markers", **marker: Any) -> Trace:
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        "x": [x for x, _, _ in points],
        "y": [y for _, y, _ in points],
        "hovertext": [escape(tip) for _, _, tip in points],
        "hoverinfo": "text",
        "cliponaxis": False,
        "marker": {"size": 6, **marker},
        "line": {"width": 1, "color": marker["color"]},
    }


def _true_value_trace(x: int, value: float) -> Trace:
    """Return a red cross for what the culprit gives in float64."""
    return _trace("true value", [(x, value, magnitude(value))], color=_RED, symbol="x", size=10)


def _level_line(y: float, text: str) -> Shape:
    """Return a dashed line across the whole plot, with `text` on it."""
    line = {"color": INK, "dash": "dash", "width": 1}
    label = {"text": text, "textposition": "start", "yanchor": "bottom", "font": {"size": 11, "color": INK}}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line, "label": label}


def _log_axis(title: str, values: Sequence[float]) -> dict[str, Any]:
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max(0.3, (high - low) / 12)
    return axis(
        title,
        type="log",
        exponentformat="power",
        range=[low - margin, high + margin],
        dtick=max(1, round((high - low) / 6)),
    )
