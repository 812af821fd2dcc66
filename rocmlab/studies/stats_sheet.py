"""The batch_norm_stats study: bandwidth against a copy's, and the reported figures beside the measured."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rocmlab.model.call import ITEM_BYTES
from rocmlab.model.case import show
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.studies.figures import figures
from rocmlab.studies.kernels import kernel_tables
from rocmlab.views import summary
from rocmlab.views.document import Badge, Cell, Sheet, Table, time_of, variables_of, verdict
from rocmlab.views.plots import plotly_json as plots
from rocmlab.views.remarks import remarks_on
from rocmlab.views.view import Figure

_METHODS = {"loop": "mean of 100 calls in a row", "median": "median of single calls"}
_COLUMNS = ("", "shape", "layout", "method", "time", "GB/s", "of a copy", "kernels only", "verdict")


def _megabytes(shape: Sequence[int], dtype: str) -> float:
    return math.prod(shape) * ITEM_BYTES[dtype] / 1e6


def _rate(result: Result) -> float:
    return (result.latency and result.latency.bandwidth_gbps) or 0.0


def _series(result: Result) -> str:
    return f"{result.case['layout']} {variables_of(result)}".strip()


def _row(result: Result, copy: float) -> list[Cell]:
    case, rate = result.case, _rate(result)
    kernels = sum(kernel.total_us for kernel in result.kernels)
    return [
        *(
            "measured",
            show(case["shape"]),
            _series(result),
            _METHODS[case.get("timer", "median")],
            time_of(result),
        ),
        *((f"{rate:,.1f}", f"{rate / copy:.0%}") if rate and copy else ("-", "-")),
        summary.micros(kernels) if kernels else "-",
        verdict(result),
    ]


def _reported() -> dict[str, tuple[float, float]]:
    """The time, and the bandwidth that it implies."""
    stats = figures().stats
    size = _megabytes(stats.shape, stats.dtype)
    return {f"{stats.device}, {when}": (us, size * 1e3 / us) for when, us in stats.reported_us.items()}


def _plot(sweep: Sequence[Result], copy: float) -> Figure:
    lines, stats = defaultdict(list), figures().stats
    for result in filter(_rate, sweep):
        lines[_series(result)].append((_megabytes(result.case["shape"], result.case["dtype"]), _rate(result)))
    data: list[dict[str, Any]] = []
    for index, (name, points) in enumerate(lines.items()):
        x, y = zip(*sorted(points))
        marker = {"symbol": ("circle", "square")[index % 2], "size": 8}
        data.append({"name": plots.escape(name), "x": x, "y": y, "mode": "lines+markers", "marker": marker})
    size = _megabytes(stats.shape, stats.dtype)
    span = [min([size, *(trace["x"][0] for trace in data)]), size]
    line = {"dash": "dash", "color": plots.INK}
    data.append(
        {"name": "a copy on this device", "x": span, "y": [copy, copy], "mode": "lines", "line": line}
    )
    data.append(
        {
            "name": "reported, not measured",
            "x": [size] * len(_reported()),
            "y": [rate for _, rate in _reported().values()],
            "text": [f"{name} " for name in _reported()],
            "mode": "markers+text",
            "textposition": "middle left",
            "marker": {"symbol": "diamond-open", "size": 11, "color": plots.SERIES[3], "line": {"width": 2}},
        }
    )
    ticks = {"type": "log", "dtick": 1}
    return plots.figure(
        "Bandwidth by size",
        data,
        400,
        xaxis=plots.axis("input, MB", **ticks),
        yaxis=plots.axis("GB/s", **ticks),
    )


def _comparison(largest: Sequence[Result], copy: float) -> str:
    timed = {r.case["layout"]: r for r in largest if _rate(r) and r.case.get("timer") != "loop"}
    if not copy or not {"contiguous", "channels_last"} <= timed.keys():
        return ""
    last, first = timed["channels_last"], timed["contiguous"]
    return (
        f" At {show(last.case['shape'])}, "
        f"channels_last takes {time_of(last)} and contiguous {time_of(first)}: "
        f"{_rate(last) / copy:.0%} and {_rate(first) / copy:.0%} of a copy's {copy:,.0f} GB/s."
    )


def sheet(run: RunRecord) -> Sheet:
    stats = figures().stats
    copies = [r.latency.copy_gbps for r in run.results if r.latency and r.latency.copy_gbps]
    copy = statistics.median(copies) if copies else 0.0
    top = max((result.case["shape"] for result in run.results), key=math.prod)
    largest = [result for result in run.results if result.case["shape"] == top]
    sweep = [result for result in run.results if result.case.get("timer") != "loop"]
    source, about = Badge("reported", link=stats.source), (show(stats.shape), stats.layout)
    reported: list[list[Cell]] = [
        [source, *about, name, summary.micros(us), f"{rate:,.1f}", "-", "-", ""]
        for name, (us, rate) in _reported().items()
    ]
    remarks = [*dict.fromkeys(note for result in run.results for note in result.notes), *remarks_on(run)]
    if top != stats.shape:
        remarks.append(f"The reported shape, {show(stats.shape)}, is not in this run.")
    caption = (
        f"The report's method is {stats.method}. "
        "That lets launches overlap and a small input stay in the cache; "
        "on a GPU, each of the single calls starts from a cold cache."
    )
    return Sheet(
        summary.headline(run.results) + _comparison(largest, copy),
        remarks,
        [
            Table("Both methods", _COLUMNS, [*(_row(r, copy) for r in largest), *reported], caption),
            *([_plot(sweep, copy)] if copy else []),
            Table("By size", _COLUMNS[1:], [_row(result, copy)[1:] for result in sweep]),
            *kernel_tables(largest),
        ],
    )
