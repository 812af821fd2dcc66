"""The plots of a run: error and time for an operator; failure rate, wall time and memory for a program.

A program that is run against eager has the error and the times of its compiled functions instead.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rocmlab.investigation.program.builds import first_to_break
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord, is_captured, only_scripts
from rocmlab.model.result import Latency, Result
from rocmlab.model.status import status_of
from rocmlab.model.words import byte_size
from rocmlab.views.blocks import Figure
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.phrases import duration
from rocmlab.views.plots import scales
from rocmlab.views.plots.against_eager import compiling_plot, warm_call_plot
from rocmlab.views.plots.case_plot import CasePlot, CasePoint
from rocmlab.views.plots.plotly_json import INK, Trace
from rocmlab.views.plots.versions import builds_plot
from rocmlab.views.program_figures import failure_rate, wall_seconds, wall_time

ERROR_ABOUT = "as a multiple of what rounding explains; over 1× is wrong"


def run_plots(results: Sequence[Result], run: RunRecord | None = None) -> list[Figure]:
    """Return the plots that suit these results. With their `run`, cases that have not run get rows too."""
    # How a captured script ended is the last result, so leaving it out moves no index.
    results = tuple(result for result in results if not is_captured(result))
    if not results:
        return []
    layout = GridLayout.of(replace(run, results=results)) if run else GridLayout(results)
    cases = CasePlot(layout)
    if only_scripts(results):
        endings = [Ending.of(result) for result in results]
        plots = [_failure_plot(cases, endings)]
        if all(result.case.is_against_eager for result in results):
            plots += [error_plot(cases), warm_call_plot(cases), compiling_plot(cases)]
        else:
            plots += [_wall_time_plot(cases), _memory_plot(cases, endings)]
        if run and any(machine.side for machine in run.machines):
            broken = first_to_break(run)
            plots.insert(0, builds_plot(run, broken[0] if broken else None))
    else:
        plots = [error_plot(cases), _latency_plot(cases)]
    return [plot for plot in plots if plot]


# Operators


def errors_of(results: Sequence[Result]) -> tuple[dict[int, float], dict[int, str]]:
    """Return the worst error over its budget of each result that has one, and a tip for each, by index.

    The error of a failure that has no size, such as a crash, is infinite.
    """
    ratios, tips = {}, {}
    for index, result in enumerate(results):
        ratio = result.ratio
        if result.is_finding and not (ratio or 0) > 1:
            ratios[index], tips[index] = math.inf, result.message
        elif ratio is not None and not math.isnan(ratio):
            ratios[index], tips[index] = ratio, f"{ratio:.2g}× what rounding explains"
    return ratios, tips


def error_plot(cases: CasePlot) -> Figure | None:
    """Return the plot of each case's error, or None if no case has one."""
    ratios, tips = errors_of(cases.results)
    if not ratios:
        return None
    scale = scales.error_scale(ratios.values())
    positions = {index: scales.error_position(ratio, scale) for index, ratio in ratios.items()}
    shade = "rgba(74,144,217,.09)" if status_of(cases.results).minor else "rgba(229,72,77,.09)"
    traces = cases.marked_traces(positions, tips)
    return cases.figure("Error", ERROR_ABOUT, traces, scale, line_at=1, shade_beyond=shade)


def _latency_plot(cases: CasePlot) -> Figure | None:
    """Return the plot of each case's median time, with as much more as there is room for."""
    results = cases.results
    latencies = {
        index: result.latency
        for index, result in enumerate(results)
        if result.latency and scales.is_drawable(result.latency.median_us)
    }
    if not latencies:
        return None
    medians = {index: latency.median_us for index, latency in latencies.items()}
    tips = {index: _latency_tip(results[index], latency) for index, latency in latencies.items()}
    traces = cases.marked_traces(medians, tips)
    drawn = list(medians.values())  # all that the scale must hold
    about = "of one call, once warm: the median"
    if cases.has_room_for_whiskers:
        about += ", and the middle half"
        for trace in traces:
            drawn += _add_whiskers(trace, latencies)
    if cases.has_room_for_extra_points:
        first_calls = {index: results[index].first_us or 0 for index in latencies}
        in_kernels = {index: sum(kernel.total_us for kernel in results[index].kernels) for index in latencies}
        extras = (("first call", "diamond-open", first_calls), ("kernels only", "line-ns-open", in_kernels))
        for name, symbol, times in extras:
            points = [(index, us) for index, us in times.items() if scales.is_drawable(us)]
            tips = {index: f"{name}: {duration(us)}" for index, us in points}
            traces = cases.traces(name, points, tips, color=INK, symbol=symbol, size=8) + traces
            drawn += [us for _, us in points]
    return cases.figure("Time", about, traces, scales.amount_scale(drawn, duration))


def _latency_tip(result: Result, latency: Latency) -> str:
    tip = f"{duration(latency.median_us)}, spread {duration(latency.spread_us)}"
    if result.backend:
        tip += f", on {result.backend}"
    if result.first_us:
        tip += f"; first call {duration(result.first_us)}"
    if latency.bandwidth_gbps and latency.copy_gbps:
        tip += f"; {latency.bandwidth_gbps:,.1f} GB/s, and a copy {latency.copy_gbps:,.0f}"
    return tip


def _add_whiskers(trace: Trace, latencies: Mapping[int, Latency]) -> list[float]:
    """Give a trace of medians whiskers to their quartiles, and return how far the scale must reach for them.

    That is at most twice the median, so that one long whisker does not squeeze the plot.
    """
    spans = [_quartile_distances(latencies[index]) for index in trace["customdata"] if index in latencies]
    if not spans:  # the trace is only an entry of the legend
        return []
    below, above = map(list, zip(*spans))
    trace["error_x"] = {"arrayminus": below, "array": above, "color": INK, "thickness": 1, "width": 0}
    return [median + max(0, min(median, whisker)) for median, whisker in zip(trace["x"], above)]


def _quartile_distances(latency: Latency) -> tuple[float, float]:
    """Return how far the quartiles lie below and above the median."""
    if len(latency.samples_us) < 2:
        return 0, 0
    low, median, high = statistics.quantiles(latency.samples_us, method="inclusive")
    return median - low, high - median


# Programs


def _failure_plot(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    """Return the plot of how often each case failed, or None if none was repeated."""
    if all(ending.runs == 1 for ending in endings):
        return None
    percentages = {index: 100 * ending.failures / ending.runs for index, ending in enumerate(endings)}
    tips = {index: failure_rate(result) or result.shown for index, result in enumerate(cases.results)}
    scale = scales.linear_scale(100, "{:g}%".format)
    return cases.figure("Failure rate", "of its runs", cases.marked_traces(percentages, tips), scale)


def _wall_time_plot(cases: CasePlot) -> Figure | None:
    """Return the plot of how long each case took, and where there is room, each of its program runs."""
    measured = {index: wall_seconds(result) or 0 for index, result in enumerate(cases.results)}
    times = {index: seconds for index, seconds in measured.items() if scales.is_drawable(seconds)}
    if not times:
        return None
    tips = {index: wall_time(cases.results[index]) for index in times}
    single_runs: list[CasePoint] = []
    if cases.has_room_for_extra_points:
        for index in times:
            latency = cases.results[index].latency
            if latency and len(latency.samples_us) > 1:
                single_runs += [(index, us / 1e6) for us in latency.samples_us if scales.is_drawable(us)]
    traces = cases.traces("each run", single_runs, tips, color=INK, symbol="line-ns-open", size=8)
    traces += cases.marked_traces(times, tips)
    longest = max([*times.values(), *(seconds for _, seconds in single_runs)])
    scale = scales.linear_scale(longest, lambda seconds: duration(seconds * 1e6))
    return cases.figure("Wall time", "from the start of Python", traces, scale)


def _memory_plot(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    """Return the plot of each case's peak memory: on the GPU if any case used it, and else on the host."""
    if any(ending.gpu_peak_bytes for ending in endings):
        about, measured = "of its tensors on the GPU", [ending.gpu_peak_bytes for ending in endings]
    else:
        about, measured = "of its largest process", [ending.peak_bytes for ending in endings]
    peaks = {index: peak for index, peak in enumerate(measured) if peak}
    if not peaks:
        return None
    traces = cases.marked_traces(peaks, {index: byte_size(peak) for index, peak in peaks.items()})
    return cases.figure("Peak memory", about, traces, scales.linear_scale(max(peaks.values()), byte_size))
