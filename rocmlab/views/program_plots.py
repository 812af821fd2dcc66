"""Plots of a program's results: how often it failed, how long it took, and how much memory."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.model.ending import Ending
from rocmlab.model.result import Result
from rocmlab.views import program
from rocmlab.views.plots import INK, CasePlot, axis
from rocmlab.views.view import Figure


def _from_zero(title: str, values: Sequence[float]) -> dict[str, object]:
    return axis(title, range=[0, 1.1 * max(values)])


def _failures(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    if all(ending.runs == 1 for ending in endings):
        return None
    shares = {index: 100 * ending.failures / ending.runs for index, ending in enumerate(endings)}
    tips = {index: program.rate(result) or result.shown for index, result in enumerate(cases.results)}
    return cases.figure("Failure rate", cases.by_verdict(shares, tips), axis("% of runs", range=[-4, 104]))


def _time(cases: CasePlot) -> Figure | None:
    times = {index: taken for index, result in enumerate(cases.results) if (taken := program.seconds(result))}
    if not times:
        return None
    tips = {index: program.wall(cases.results[index]) for index in times}
    data = cases.by_verdict(times, tips)
    each = [
        (index, us / 1e6)
        for index, result in enumerate(cases.results)
        if result.latency and result.latency.samples_us[1:]
        for us in result.latency.samples_us
    ]
    if each and cases.rows:
        data.insert(0, cases.trace("each run", each, tips, color=INK, symbol="line-ns-open", size=8))
    drawn = [*times.values(), *(taken for _, taken in each)]
    return cases.figure("Wall time", data, _from_zero("seconds, from the start of Python", drawn))


def _memory(cases: CasePlot, endings: Sequence[Ending]) -> Figure | None:
    on_gpu = any(ending.gpu_peak_bytes for ending in endings)
    peaks = (ending.gpu_peak_bytes if on_gpu else ending.peak_bytes for ending in endings)
    values = {index: peak / 1e6 for index, peak in enumerate(peaks) if peak}
    if not values:
        return None
    tips = {index: program.size(megabytes * 1e6) for index, megabytes in values.items()}
    scale = _from_zero(
        "MB of tensors on the GPU" if on_gpu else "MB, of its largest process", [*values.values()]
    )
    return cases.figure("Peak memory", cases.by_verdict(values, tips), scale)


def program_plots(results: Sequence[Result]) -> list[Figure]:
    cases, endings = CasePlot(results), [Ending.of(result) for result in results]
    return [plot for plot in (_failures(cases, endings), _time(cases), _memory(cases, endings)) if plot]
