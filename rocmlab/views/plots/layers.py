"""The plot of where two runs part: how much each tensor differs, in the order in which they were computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocmlab.investigation.analysis.layer_comparison import UNEXPLAINED, ComparedTensor, LayerComparison
from rocmlab.investigation.recording.call_summary import layer_name
from rocmlab.views.blocks import Figure
from rocmlab.views.labels import MARKS
from rocmlab.views.layers import percent
from rocmlab.views.plots.plotly_json import INK, MOST_POINTS, SERIES, Trace, axis, escape, figure

SAME, OTHER = 1e-6, 10.0  # where equal tensors are drawn, and whole numbers that are not equal
_RED = MARKS["wrong"].colour
_TICKS = {
    SAME: "the same",
    1e-4: "0.01%",
    1e-3: "0.1%",
    1e-2: "1%",
    0.1: "10%",
    1: "100%",
    OTHER: "other values",
}
MOST_TICKS, _LONGEST_TICK, _LONGEST_TITLE = 12, 26, 70


def tick_text(name: str) -> str:
    """Return a layer's name for an axis: of a long one, the end."""
    return escape(name if len(name) <= _LONGEST_TICK else f"…{name[1 - _LONGEST_TICK :]}")


def _largest_of_each_stretch(tensors: Sequence[ComparedTensor]) -> list[ComparedTensor]:
    stretch = math.ceil(len(tensors) / (MOST_POINTS // 2)) or 1
    stretches = (tensors[at : at + stretch] for at in range(0, len(tensors), stretch))
    return [max(some, key=lambda compared: compared.difference) for some in stretches]


def _tip(compared: ComparedTensor) -> str:
    step, difference = compared.tensor.step, compared.difference
    how = "other values" if math.isinf(difference) else percent(difference) if difference else "the same"
    return escape(f"{layer_name(step.site)}: {step.name}{' (backward)' if step.backward else ''}, {how}")


def _series(name: str, tensors: Sequence[ComparedTensor], **marker: Any) -> list[Trace]:
    drawn = _largest_of_each_stretch(tensors)
    trace = {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [compared.place for compared in drawn],
        "y": [min(max(compared.difference, SAME), OTHER) for compared in drawn],
        "hovertext": [_tip(compared) for compared in drawn],
        "hoverinfo": "text",
        "cliponaxis": False,
        "marker": marker,
    }
    return [trace] if drawn else []


def _layer_axis(tensors: Sequence[ComparedTensor]) -> dict[str, Any]:
    """Return an axis that names some layers, each where it begins."""
    first, last = tensors[0].place, tensors[-1].place
    ticks: dict[int, str] = {}
    name_before, free_from = "", -math.inf
    for compared in tensors:
        name = layer_name(compared.tensor.step.site)
        if name != name_before and compared.place >= free_from:
            ticks[compared.place], name_before = tick_text(name), name
            free_from = compared.place + (last - first) / MOST_TICKS
    margin = max(1, (last - first) / 80)
    style: dict[str, Any] = {"tickangle": -30, "showgrid": False, "tickfont": {"size": 10}}
    return axis(tickvals=[*ticks], ticktext=[*ticks.values()], range=[first - margin, last + margin], **style)


def parting_plot(comparison: LayerComparison, with_fix: LayerComparison | None = None) -> Figure | None:
    """Return the plot of a comparison, or None if no tensor was compared. `with_fix` is drawn beside it."""
    tensors, fault = comparison.tensors, comparison.fault
    if not tensors:
        return None
    faulty = [c for c in tensors if fault and c.parting and c.parting.why == UNEXPLAINED]
    harmless = [c for c in tensors if c.parting and not (fault and c.parting.why == UNEXPLAINED)]
    size = 8 if len(tensors) < 100 else 5
    traces = [
        *_series(
            "agrees", [compared for compared in tensors if not compared.parting], size=size, color=SERIES[0]
        ),
        *_series("apart, as healthy runs may be", harmless, size=size, color=SERIES[5]),
        *_series("apart", faulty, size=size, color=_RED, symbol="x"),
    ]
    if with_fix:
        places = {(c.tensor.step, c.tensor.turn): c.place for c in tensors}
        fixed = [
            c._replace(place=at) for c in with_fix.tensors if (at := places.get(c.tensor[:2])) is not None
        ]
        traces += _series("with the workaround", fixed, size=size, color=SERIES[2], symbol="circle-open")
    shapes, notes = [], []
    if parting := fault or comparison.lasting_parting:
        x, colour, step = parting.place, _RED if fault else INK, parting.tensor.step
        line = {"color": colour, "width": 1.5}
        shapes.append(
            {
                "type": "line",
                "x0": x,
                "x1": x,
                "yref": "paper",
                "y0": 0,
                "y1": 1,
                "line": line,
                "layer": "below",
            }
        )
        side = "left" if x < (tensors[0].place + tensors[-1].place) / 2 else "right"
        text = escape(f"they part: {step.name}, {layer_name(step.site)}")
        place = {"x": x, "y": 1, "yref": "paper", "xanchor": side, "yanchor": "bottom"}
        notes.append({**place, "showarrow": False, "text": text, "font": {"color": colour}})
    span = [math.log10(SAME) - 0.3, math.log10(OTHER) + 0.2]
    yaxis = axis("difference", type="log", range=span, tickvals=[*_TICKS], ticktext=[*_TICKS.values()])
    legend = {"orientation": "h", "x": 0, "y": 1.08, "yanchor": "bottom"}
    title = f"Against {comparison.other}"
    return figure(
        title if len(title) <= _LONGEST_TITLE else f"{title[: _LONGEST_TITLE - 1]}…",
        traces,
        380,
        xaxis=_layer_axis(tensors),
        yaxis=yaxis,
        shapes=shapes,
        annotations=notes,
        legend=legend,
        margin={"l": 10, "r": 16, "t": 84, "b": 44},
    )
