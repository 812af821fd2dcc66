"""The times of a program's compiled functions: a warm call beside eager's, and the compiling."""

from __future__ import annotations

from rocmlab.model.function_times import total_times
from rocmlab.views.against_eager import compile_time, speed_against_eager
from rocmlab.views.blocks import Figure
from rocmlab.views.phrases import duration
from rocmlab.views.plots import scales
from rocmlab.views.plots.case_plot import CasePlot
from rocmlab.views.plots.plotly_json import INK


def warm_call_plot(cases: CasePlot) -> Figure | None:
    """Return the plot of each case's compiled call, with the eager one in the same row."""
    totals = {
        index: times
        for index, times in enumerate(map(total_times, cases.results))
        if scales.is_drawable(times.compiled_us) and scales.is_drawable(times.eager_us)
    }
    if not totals:
        return None
    tips = {
        index: f"compiled {duration(times.compiled_us)}, eager {duration(times.eager_us)}: "
        + speed_against_eager(times)
        for index, times in totals.items()
    }
    compiled = {index: times.compiled_us for index, times in totals.items()}
    eager = {index: times.eager_us for index, times in totals.items()}
    traces = cases.traces("eager", list(eager.items()), tips, color=INK, symbol="diamond-open", size=9)
    traces += cases.marked_traces(compiled, tips)
    scale = scales.amount_scale([*compiled.values(), *eager.values()], duration)
    return cases.figure("Warm call", "of each compiled function, with eager beside it", traces, scale)


def compiling_plot(cases: CasePlot) -> Figure | None:
    """Return the plot of how long each case's compiling took."""
    measured = {index: total_times(result).compile_us for index, result in enumerate(cases.results)}
    times = {index: micros for index, micros in measured.items() if scales.is_drawable(micros)}
    if not times:
        return None
    tips = {index: compile_time(cases.results[index]) for index in times}
    cached = [(index, us) for index, us in times.items() if cases.results[index].details.get("compile_cache")]
    traces = cases.traces("from the cache", cached, tips, color=INK, symbol="circle-open", size=17)
    traces += cases.marked_traces(times, tips)
    scale = scales.linear_scale(max(times.values()), duration)
    return cases.figure("Compiling", "in the first calls, and in any that compiled again", traces, scale)
