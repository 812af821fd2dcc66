"""The plots of a comparison of two runs: both errors of each case, and the ratio of its times."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.investigation.analysis.compare import Pair
from rocmlab.views.blocks import Figure
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.labels import MARKS, Mark
from rocmlab.views.phrases import duration
from rocmlab.views.plots import scales
from rocmlab.views.plots.case_plot import COLOURS, CasePlot
from rocmlab.views.plots.plotly_json import INK, Trace, escape
from rocmlab.views.plots.run import ERROR_ABOUT, errors_of
from rocmlab.views.shorten import abridged

LONGEST_NAME = 44
_GOOD, _BAD, _ODD = (MARKS[verdict].colour for verdict in ("pass", "wrong", "error"))
CHANGE_MARKS = {  # for each `Pair.change`
    "broken": Mark("✗", "bad", _BAD, "x"),
    "slower": Mark("▲", "bad", _BAD, "triangle-up"),
    "fixed": Mark("✓", "good", _GOOD, "star"),
    "faster": Mark("▼", "good", _GOOD, "triangle-down"),
    "changed": Mark("≠", "warn", _ODD, "diamond"),
    "not judged": MARKS["not judged"],
    "failing": Mark("!", "warn", _ODD, "square"),
    "same": Mark("=", "plain", INK, "circle"),
    "alone": Mark("∅", "plain", INK, "circle-open"),
}


def error_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    """Return the plot of each case's error in both runs, which `names` names. None if neither has any."""
    before, after = [pair.before for pair in pairs], [pair.after for pair in pairs]
    sides = [errors_of(before), errors_of(after)]
    all_ratios = [ratio for ratios, _ in sides for ratio in ratios.values()]
    if not all_ratios:
        return None
    scale = scales.error_scale(all_ratios)
    cases = CasePlot(GridLayout(before), coloured=False)
    ring_size = 14 if cases.has_room_for_whiskers else 10  # the ring shows around an equal error
    markers: list[Trace] = [{"symbol": "circle-open", "size": ring_size}, {"symbol": "diamond"}]
    traces: list[Trace] = []
    for name, (ratios, tips), marker, colour in zip(_short_names(names), sides, markers, COLOURS):
        points = [(index, scales.error_position(ratio, scale)) for index, ratio in ratios.items()]
        traces += cases.traces(escape(name), points, tips, color=colour, **marker)
    return cases.figure("Error", ERROR_ABOUT, traces, scale, line_at=1)


def speed_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    """Return the plot of each case's time in the second run over that in the first. None if none is timed."""
    timed = [(pair, pair.timing) for pair in pairs if pair.timing]
    if not timed:
        return None
    ratios, words, tips = {}, {}, {}
    for index, (pair, timing) in enumerate(timed):
        is_reliable = pair.same_device and timing.change != "noisy"
        is_about_speed = pair.change in ("slower", "faster", "same")
        ratios[index] = timing.ratio
        words[index] = pair.change if is_reliable and is_about_speed else "not judged"
        tips[index] = f"{timing.basis} {duration(timing.before_us)} → {duration(timing.after_us)}"
    cases = CasePlot(GridLayout([pair.before for pair, _ in timed]), coloured=False)
    about = "in {1}, as a multiple of that in {0}".format(*_short_names(names))
    traces = cases.marked_traces(ratios, tips, words, CHANGE_MARKS)
    return cases.figure("Time", about, traces, scales.factor_scale(ratios.values()), line_at=1)


def _short_names(names: Sequence[str]) -> list[str]:
    short = abridged(names, LONGEST_NAME)
    return [short[name] for name in names]
