"""Plots of a comparison."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.investigation.analysis.compare import Pair
from rocmlab.views.grid_layout import Lineup
from rocmlab.views.labels import MARKS, Mark
from rocmlab.views.plots import scales
from rocmlab.views.plots.cases import COLOURS, CasePlot, Trace
from rocmlab.views.plots.common import INK, text
from rocmlab.views.plots.run import ERROR_ABOUT, error_of
from rocmlab.views.shorten import abridged
from rocmlab.views.summary import micros
from rocmlab.views.view import Figure

LONGEST_NAME = 44
_GOOD, _BAD, _ODD = (MARKS[verdict].colour for verdict in ("pass", "wrong", "error"))
CHANGE_MARKS = {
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


def _brief(names: Sequence[str]) -> list[str]:
    briefs = abridged(names, LONGEST_NAME)
    return [briefs[name] for name in names]


def error_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    sides = ([pair.before for pair in pairs], [pair.after for pair in pairs])
    errors = [{i: error for i, result in enumerate(side) if (error := error_of(result))} for side in sides]
    if not any(errors):
        return None
    scale = scales.errors([ratio for side in errors for ratio, _ in side.values()])
    cases = CasePlot(Lineup(sides[0]), coloured=False)
    data: list[Trace] = []
    ring = 14 if cases.spacious else 10  # it shows around an equal error
    markers: list[Trace] = [{"symbol": "circle-open", "size": ring}, {"symbol": "diamond"}]
    for name, found, marker, colour in zip(_brief(names), errors, markers, COLOURS):
        points = [(index, scales.clipped(ratio, scale)) for index, (ratio, _) in found.items()]
        tips = {index: tip for index, (_, tip) in found.items()}
        data += cases.traces(text(name), points, tips, color=colour, **marker)
    return cases.figure("Error", ERROR_ABOUT, data, scale, line_at=1)


def speed_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    timed = [(pair, pair.timing) for pair in pairs if pair.timing]
    if not timed:
        return None
    ratios, words, tips = {}, {}, {}
    for index, (pair, timing) in enumerate(timed):
        judged = pair.same_device and timing.change != "noisy" and pair.change in ("slower", "faster", "same")
        ratios[index], words[index] = timing.ratio, pair.change if judged else "not judged"
        tips[index] = f"{timing.basis} {micros(timing.before_us)} → {micros(timing.after_us)}"
    cases = CasePlot(Lineup([pair.before for pair, _ in timed]), coloured=False)
    about = "in {1}, as a multiple of that in {0}".format(*_brief(names))
    data = cases.marked(ratios, tips, words, CHANGE_MARKS)
    return cases.figure("Time", about, data, scales.factors(ratios.values()), line_at=1)
