"""Plots of a program's results: how often it failed, how long it took, and how much memory."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.model.ending import Ending
from rocmlab.views import program
from rocmlab.views.plots import scales
from rocmlab.views.plots.cases import CasePlot
from rocmlab.views.plots.common import INK
from rocmlab.views.summary import micros
from rocmlab.views.view import Figure


def _failures(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    if all(ending.runs == 1 for ending in endings):
        return None
    shares = {index: 100 * ending.failures / ending.runs for index, ending in enumerate(endings)}
    tips = {index: program.rate(result) or result.shown for index, result in enumerate(cases.results)}
    scale = scales.from_zero(100, "{:g}%".format)
    return cases.figure("Failure rate", "of its runs", cases.marked(shares, tips), scale)


def _time(cases: CasePlot) -> Figure | None:
    seconds = {index: program.seconds(result) or 0 for index, result in enumerate(cases.results)}
    times = {index: taken for index, taken in seconds.items() if scales.drawable(taken)}
    if not times:
        return None
    tips = {index: program.wall(cases.results[index]) for index in times}
    each = [
        (index, us / 1e6)
        for index in times
        if cases.plain and (latency := cases.results[index].latency) and latency.samples_us[1:]
        for us in filter(scales.drawable, latency.samples_us)
    ]
    data = cases.traces("each run", each, tips, color=INK, symbol="line-ns-open", size=8)
    scale = scales.from_zero(max([*times.values(), *(s for _, s in each)]), lambda s: micros(s * 1e6))
    return cases.figure("Wall time", "from the start of Python", data + cases.marked(times, tips), scale)


def _memory(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    on_gpu = any(ending.gpu_peak_bytes for ending in endings)
    peaks = (ending.gpu_peak_bytes if on_gpu else ending.peak_bytes for ending in endings)
    values = {index: peak for index, peak in enumerate(peaks) if peak}
    if not values:
        return None
    data = cases.marked(values, {index: program.size(peak) for index, peak in values.items()})
    about = "of its tensors on the GPU" if on_gpu else "of its largest process"
    return cases.figure("Peak memory", about, data, scales.from_zero(max(values.values()), program.size))


def program_plots(cases: CasePlot) -> list[Figure]:
    endings = [Ending.of(result) for result in cases.results]
    return [plot for plot in (_failures(cases, endings), _time(cases), _memory(cases, endings)) if plot]
