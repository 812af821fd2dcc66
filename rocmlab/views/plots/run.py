"""The plots that suit a run's results: error and time, or those of a program."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from rocmlab.model.record import RunRecord, is_captured, only_scripts
from rocmlab.model.result import Latency, Result
from rocmlab.model.state import standing_of
from rocmlab.views.grid_layout import Lineup
from rocmlab.views.plots import scales
from rocmlab.views.plots.cases import CasePlot
from rocmlab.views.plots.common import INK
from rocmlab.views.plots.program import program_plots
from rocmlab.views.summary import micros
from rocmlab.views.view import Figure

ERROR_ABOUT = "as a multiple of what rounding explains; over 1× is wrong"


def error_of(result: Result) -> tuple[float, str] | None:
    """Its worst error over the budget, which is infinite for a failure that has no size, and a tip."""
    ratio = result.ratio
    if result.is_finding and not (ratio or 0) > 1:
        return math.inf, result.message
    if ratio is None or math.isnan(ratio):
        return None
    return ratio, f"{ratio:.2g}× what rounding explains"


def error_plot(cases: CasePlot) -> Figure | None:
    errors = {index: error for index, result in enumerate(cases.results) if (error := error_of(result))}
    if not errors:
        return None
    scale = scales.errors([ratio for ratio, _ in errors.values()])
    values = {index: scales.clipped(ratio, scale) for index, (ratio, _) in errors.items()}
    data = cases.marked(values, {index: tip for index, (_, tip) in errors.items()})
    shade = "rgba(74,144,217,.09)" if standing_of(cases.results).minor else "rgba(229,72,77,.09)"
    return cases.figure("Error", ERROR_ABOUT, data, scale, 1, shade)


def _timing_tip(result: Result, latency: Latency) -> str:
    tip = f"{micros(latency.median_us)}, spread {micros(latency.spread_us)}"
    if result.backend:
        tip += f", on {result.backend}"
    if result.first_us:
        tip += f"; first call {micros(result.first_us)}"
    if latency.bandwidth_gbps and latency.copy_gbps:
        tip += f"; {latency.bandwidth_gbps:,.1f} GB/s, and a copy {latency.copy_gbps:,.0f}"
    return tip


def _whiskers(latency: Latency) -> tuple[float, float]:
    """How far the quartiles lie below and above the median."""
    if len(latency.samples_us) < 2:
        return 0, 0
    low, median, high = statistics.quantiles(latency.samples_us, method="inclusive")
    return median - low, high - median


def latency_plot(cases: CasePlot) -> Figure | None:
    results = cases.results
    timed = {
        i: r.latency for i, r in enumerate(results) if r.latency and scales.drawable(r.latency.median_us)
    }
    if not timed:
        return None
    medians = {index: latency.median_us for index, latency in timed.items()}
    data = cases.marked(medians, {index: _timing_tip(results[index], one) for index, one in timed.items()})
    drawn = list(medians.values())
    for trace in data if cases.spacious else ():
        if spans := [_whiskers(timed[index]) for index in trace["customdata"] if index in timed]:
            below, above = map(list, zip(*spans))
            trace["error_x"] = {"arrayminus": below, "array": above, "color": INK, "thickness": 1, "width": 0}
            drawn += [median + max(0, min(median, more)) for median, more in zip(trace["x"], above)]
    extras = {
        "first call": ("diamond-open", {i: results[i].first_us or 0 for i in timed}),
        "kernels only": ("line-ns-open", {i: sum(k.total_us for k in results[i].kernels) for i in timed}),
    }
    for name, (symbol, times) in extras.items() if cases.plain else ():
        points = [(index, us) for index, us in times.items() if scales.drawable(us)]
        tips = {index: f"{name}: {micros(us)}" for index, us in points}
        data[:0] = cases.traces(name, points, tips, color=INK, symbol=symbol, size=8)
        drawn += [us for _, us in points]
    about = "of one call, once warm: the median" + (", and the middle half" if cases.spacious else "")
    return cases.figure("Time", about, data, scales.amounts(drawn, micros))


def run_plots(results: Sequence[Result], run: RunRecord | None = None) -> list[Figure]:
    """With their `run`, its cases that have not run have their rows too."""
    results = tuple(result for result in results if not is_captured(result))  # it is last: no index moves
    if not results:
        return []
    cases = CasePlot(Lineup.of(replace(run, results=results)) if run else Lineup(results))
    if only_scripts(results):
        return program_plots(cases)
    return [plot for plot in (error_plot(cases), latency_plot(cases)) if plot]
