"""The batch_norm_stats study: bandwidth against a copy's, and the reported figures beside the measured."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rocmlab.engine.plan import expand
from rocmlab.model.call import ITEM_BYTES
from rocmlab.model.case import Case, format_value
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.studies.document_parts import (
    kernel_table,
    kernel_us,
    notes_of,
    study_document,
    time_of,
    variables_of,
)
from rocmlab.studies.recipe import Recipe
from rocmlab.studies.reported_figures import reported_figures
from rocmlab.views import headlines
from rocmlab.views.blocks import Block, Figure, Inline, Link, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import duration
from rocmlab.views.plots import plotly_json
from rocmlab.views.plots.plotly_json import INK, SERIES, Trace, escape
from rocmlab.views.remarks import remarks_on

OP = "batchnorm_stats"
# The reported channel count, from a tensor that any cache holds up to one that none does.
SHAPES = ("1x896x7x7", "1x896x14x14", "4x896x14x14", "1x896x59x91", "4x896x59x91")
QUICK_SHAPES = 3


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return a sweep of sizes in both layouts, and the largest again, timed as in the report."""
    reported = reported_figures().stats
    common = {"dtype": reported.dtype, "layout": "contiguous,channels_last"}
    shapes = [*SHAPES[:QUICK_SHAPES]] if quick else [*SHAPES, reported.shape]
    sweep = expand(OP, {"shape": shapes, "timer": "median", **common})
    return [*sweep, *expand(OP, {"shape": shapes[-1], "timer": "loop", **common})]


# The document

_METHODS = {"loop": "mean of 100 calls in a row", "median": "median of single calls"}
_COLUMNS = ("shape", "layout", "method", "time", "GB/s", "of a copy", "kernels only", "verdict")


class _ReportedTime(NamedTuple):
    name: str  # the device, and when it was measured
    us: float
    gbps: float  # the bandwidth that this time implies


def document(run: RunRecord) -> Document:
    """Return the largest size beside the reported figures, the bandwidth by size, and the kernels."""
    reported = reported_figures().stats
    latencies = [result.latency for result in run.results if result.latency]
    copies = [latency.copy_gbps for latency in latencies if latency.copy_gbps]
    copy_gbps = statistics.median(copies) if copies else 0.0
    largest_shape = max((result.case["shape"] for result in run.results), key=math.prod)
    largest = [result for result in run.results if result.case["shape"] == largest_shape]
    sweep = _timed_singly(run.results)

    blocks = [_methods_table(largest, copy_gbps)]
    if copy_gbps:
        blocks.append(_bandwidth_plot(sweep, copy_gbps))
    blocks.append(titled("By size", Table(_COLUMNS, [_row(result, copy_gbps) for result in sweep])))
    blocks.append(kernel_table(largest))

    remarks = [*notes_of(run), *remarks_on(run)]
    if largest_shape != reported.shape:
        remarks.append(f"The reported shape, {format_value(reported.shape)}, is not in this run.")
    headline = headlines.headline(run.results)
    if comparison := _layouts_compared(largest, copy_gbps):
        headline += f" {comparison}"
    return study_document(run, headline, remarks, blocks)


def _timed_singly(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.case.get("timer") != "loop"]


def _megabytes(shape: Sequence[int], dtype: str) -> float:
    return math.prod(shape) * ITEM_BYTES[dtype] / 1e6


def _gbps(result: Result) -> float:
    """Return a result's bandwidth, which is 0 if it was not measured."""
    if result.latency is None:
        return 0.0
    return result.latency.bandwidth_gbps or 0.0


def _series_name(result: Result) -> str:
    return f"{result.case['layout']} {variables_of(result)}".strip()


def _reported_times() -> list[_ReportedTime]:
    reported = reported_figures().stats
    size = _megabytes(reported.shape, reported.dtype)
    return [
        _ReportedTime(f"{reported.device}, {when}", us, size * 1e3 / us)
        for when, us in reported.reported_us.items()
    ]


def _layouts_compared(largest: Sequence[Result], copy_gbps: float) -> str:
    """Return a sentence on both layouts at the largest size, or nothing unless both were timed."""
    timed = {result.case["layout"]: result for result in _timed_singly(largest) if _gbps(result)}
    if not copy_gbps or not {"contiguous", "channels_last"} <= timed.keys():
        return ""
    channels_last, contiguous = timed["channels_last"], timed["contiguous"]
    return (
        f"At {format_value(channels_last.case['shape'])}, "
        f"channels_last takes {time_of(channels_last)} and contiguous {time_of(contiguous)}: "
        f"{_gbps(channels_last) / copy_gbps:.0%} and {_gbps(contiguous) / copy_gbps:.0%} "
        f"of a copy's {copy_gbps:,.0f} GB/s."
    )


def _row(result: Result, copy_gbps: float) -> list[Inline]:
    gbps, in_kernels = _gbps(result), kernel_us(result)
    has_bandwidth = bool(gbps and copy_gbps)
    return [
        format_value(result.case["shape"]),
        _series_name(result),
        _METHODS[result.case.get("timer", "median")],
        time_of(result),
        f"{gbps:,.1f}" if has_bandwidth else "-",
        f"{gbps / copy_gbps:.0%}" if has_bandwidth else "-",
        duration(in_kernels) if in_kernels else "-",
        verdict_badge(result),
    ]


def _methods_table(largest: Sequence[Result], copy_gbps: float) -> Block:
    """Return the largest size by both methods of timing, and below it what was reported."""
    reported = reported_figures().stats
    rows: list[list[Inline]] = [["measured", *_row(result, copy_gbps)] for result in largest]
    source, shape = Link("reported", reported.source), format_value(reported.shape)
    for name, us, gbps in _reported_times():
        rows.append([source, shape, reported.layout, name, duration(us), f"{gbps:,.1f}", "-", "-", ""])
    caption = (
        f"The report's method is {reported.method}. "
        "That lets launches overlap and a small input stay in the cache; "
        "on a GPU, each of the single calls starts from a cold cache."
    )
    return titled("Both methods", Table(("", *_COLUMNS), rows), caption=caption)


def _bandwidth_plot(sweep: Sequence[Result], copy_gbps: float) -> Figure:
    by_series = defaultdict(list)
    for result in filter(_gbps, sweep):
        size = _megabytes(result.case["shape"], result.case["dtype"])
        by_series[_series_name(result)].append((size, _gbps(result)))
    traces: list[Trace] = []
    for index, (name, points) in enumerate(by_series.items()):
        x, y = zip(*sorted(points))
        marker = {"symbol": ("circle", "square")[index % 2], "size": 8}
        traces.append({"name": escape(name), "x": x, "y": y, "mode": "lines+markers", "marker": marker})

    reported, times = reported_figures().stats, _reported_times()
    reported_size = _megabytes(reported.shape, reported.dtype)
    smallest_size = min([reported_size, *(trace["x"][0] for trace in traces)])
    copy_line = {
        "name": "a copy on this device",
        "x": [smallest_size, reported_size],
        "y": [copy_gbps, copy_gbps],
        "mode": "lines",
        "line": {"dash": "dash", "color": INK},
    }
    reported_points = {
        "name": "reported, not measured",
        "x": [reported_size] * len(times),
        "y": [time.gbps for time in times],
        "text": [f"{time.name} " for time in times],
        "mode": "markers+text",
        "textposition": "middle left",
        "marker": {"symbol": "diamond-open", "size": 11, "color": SERIES[3], "line": {"width": 2}},
    }
    return plotly_json.figure(
        "Bandwidth by size",
        [*traces, copy_line, reported_points],
        400,
        xaxis=plotly_json.axis("input, MB", type="log", dtick=1),
        yaxis=plotly_json.axis("GB/s", type="log", dtick=1),
    )


RECIPE = Recipe("batch_norm_stats study", (OP,), plan, document)
