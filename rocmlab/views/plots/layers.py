"""Plots along a model's layers, with the culprit marked, and of the time by operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.recording.call_summary import Layer, Time, layer_name
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.views.answer.words import number, op_name
from rocmlab.views.labels import MARKS
from rocmlab.views.plots.common import INK, LARGEST, MOST_POINTS, SERIES, SMALLEST, axis, figure, text
from rocmlab.views.view import Figure

TICKS, TICK_LENGTH, MOST_BARS = 12, 26, 12
FLOAT16_MAX = 65504
_RED = MARKS["wrong"].colour


def _name(layer: Layer) -> str:
    return f"{layer.name} (backward)" if layer.backward else layer.name


def _short(name: str) -> str:
    return text(name if len(name) <= TICK_LENGTH else f"…{name[1 - TICK_LENGTH :]}")


def _level(y: float, label: str) -> dict[str, Any]:
    line = {"color": INK, "dash": "dash", "width": 1}
    words = {"text": label, "textposition": "start", "yanchor": "bottom", "font": {"size": 11, "color": INK}}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line, "label": words}


def _points(
    name: str, points: Sequence[tuple[int, float, str]], mode: str = "markers", **marker: Any
) -> Figure:
    x, y, tips = zip(*points)
    drawn = {"x": [*x], "y": [*y], "hovertext": [*map(text, tips)], "hoverinfo": "text", "cliponaxis": False}
    return {
        "type": "scatter",
        "mode": mode,
        "name": name,
        **drawn,
        "marker": {"size": 6, **marker},
        "line": {"width": 1, "color": marker["color"]},
    }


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


class _Along:
    def __init__(self, layers: Sequence[Layer], culprit: Culprit | None) -> None:
        guilty = culprit and (layer_name(culprit.site), culprit.backward)
        step = math.ceil(len(layers) / MOST_POINTS) or 1
        self.layers = [
            one
            for at, one in enumerate(layers)
            if at % step == 0 or one.shown == "wrong" or (one.name, one.backward) == guilty
        ]
        self.at = next((at for at, one in enumerate(self.layers) if (one.name, one.backward) == guilty), None)
        self.culprit = culprit

    def figure(self, title: str, data: list[Figure], scale: dict[str, Any], shapes: list[Any]) -> Figure:
        count, notes = len(self.layers), []
        ticks = range(0, count, math.ceil(count / TICKS))
        names = axis(
            tickvals=[*ticks],
            ticktext=[_short(self.layers[at].name) for at in ticks],
            tickangle=-30,
            range=[-1, count],
            showgrid=False,
            tickfont={"size": 10},
        )
        first = next((at for at, one in enumerate(self.layers) if one.backward), 0)
        upright = {"yref": "paper", "y0": 0, "y1": 1}
        if first:
            shade = {"fillcolor": "rgba(128,136,148,.09)", "line": {"width": 0}, "layer": "below"}
            label = {
                "text": "backward pass",
                "textposition": "bottom right",
                "font": {"size": 11, "color": INK},
            }
            shapes = [
                *shapes,
                {"type": "rect", "x0": first - 0.5, "x1": count, **upright, **shade, "label": label},
            ]
        if self.at is not None and self.culprit:
            shapes = [
                *shapes,
                {
                    "type": "line",
                    "x0": self.at,
                    "x1": self.at,
                    **upright,
                    "line": {"color": _RED, "width": 1.5},
                    "layer": "below",
                },
            ]
            where = "in layer" if self.culprit.site.module else "at"
            words = f"culprit: {op_name(self.culprit.op)} {where} {self.layers[self.at].name}"
            side = "left" if self.at < count / 2 else "right"
            notes = [
                {
                    "x": self.at,
                    "y": 1,
                    "yref": "paper",
                    "xanchor": side,
                    "yanchor": "bottom",
                    "showarrow": False,
                    "text": text(words),
                    "font": {"color": _RED},
                }
            ]
        legend = {
            "orientation": "h",
            "x": 1,
            "xanchor": "right",
            "y": 1,
            "yref": "container",
            "yanchor": "top",
        }
        return figure(
            title, data, 340, xaxis=names, yaxis=scale, shapes=shapes, annotations=notes, legend=legend
        )

    def errors(self) -> Figure | None:
        data, values = [], [1.0]
        for shown in ("pass", "minor", "wrong"):
            points = [
                (
                    at,
                    min(max(ratio, SMALLEST), LARGEST),
                    f"{_name(one)}: {op_name(one.op)}, {ratio:.2g}× what rounding explains",
                )
                for at, one in enumerate(self.layers)
                if one.shown == shown
                for ratio in [one.ratio or 0 if shown == "pass" or (one.ratio or 0) > 1 else math.inf]
            ]
            if points:
                data.append(
                    _points(
                        shown,
                        points,
                        color=MARKS[shown].colour,
                        symbol=MARKS[shown].marker,
                        size=6 if shown == "pass" else 9,
                    )
                )
                values += [value for _, value, _ in points]
        shapes = [_level(1, "wrong above here")]
        return (
            self.figure("Error, by layer", data, _log_axis("times what rounding explains", values), shapes)
            if data
            else None
        )

    def sizes(self, halves: bool) -> Figure | None:
        # A mask is a huge number on purpose, and would flatten the rest.
        points = [
            (at, one.peak, f"{_name(one)}: {number(one.peak)}")
            for at, one in enumerate(self.layers)
            if one.peak and one.peak < 1e37
        ]
        if not points:
            return None
        data, values = (
            [_points("largest value", points, "lines+markers", color=SERIES[0], size=4)],
            [value for _, value, _ in points],
        )
        growth = self.culprit.growth if self.culprit else None
        if growth and growth.true and self.at is not None:
            data.append(
                _points(
                    "true value",
                    [(self.at, growth.true, number(growth.true))],
                    color=_RED,
                    symbol="x",
                    size=10,
                )
            )
            values.append(growth.true)
        shapes = [_level(FLOAT16_MAX, "float16 ends here")] if halves else []
        return self.figure(
            "Size of the values, by layer",
            data,
            _log_axis("largest magnitude", [*values, *([FLOAT16_MAX] if halves else [])]),
            shapes,
        )


def _history(culprit: Culprit | None) -> Figure | None:
    growth = culprit.growth if culprit else None
    sizes = [size for size in growth.history if size] if growth else []
    if not growth or len(sizes) < 3:
        return None
    points = [(at - len(sizes), size, number(size)) for at, size in enumerate(sizes)]
    data = [_points("largest value", points, "lines+markers", color=SERIES[0])]
    if growth.true:
        data.append(
            _points("true value", [(0, growth.true, number(growth.true))], color=_RED, symbol="x", size=10)
        )
    shapes = [_level(growth.limit, f"{growth.dtype} ends here")] if growth.true and growth.limit else []
    scale = _log_axis("largest magnitude", [*sizes, growth.true or sizes[0]])
    return figure(
        "The culprit's last outputs",
        data,
        260,
        xaxis=axis("calls before the fault"),
        yaxis=scale,
        shapes=shapes,
    )


def _times(times: Sequence[Time]) -> Figure | None:
    top = [one for one in times[:MOST_BARS] if one.total_s][::-1]
    if not top:
        return None
    names = [text(op_name(one.op).removesuffix(".default")) for one in top]
    parts = {
        "later calls": [one.later_s for one in top],
        "first call of each shape": [one.first_s for one in top],
    }
    data = [
        {"type": "bar", "orientation": "h", "name": name, "x": values, "y": names}
        for name, values in parts.items()
    ]
    return figure(
        "Time by operator",
        data,
        120 + 22 * len(top),
        barmode="stack",
        xaxis=axis("seconds"),
        yaxis=axis(type="category", ticksuffix=" ", dtick=1),
    )


def answer_plots(answer: Answer) -> list[Figure]:
    seen, slow = answer.seen, answer.outcome == "slow"
    along = _Along(seen.layers, None if slow else answer.culprit)
    halves = any(result.case.get("dtype") == "float16" for result in seen.results)
    plots = [along.errors(), along.sizes(halves), _history(answer.culprit)]
    plots.insert(0 if slow else len(plots), _times(seen.times))
    return [plot for plot in plots if plot]
