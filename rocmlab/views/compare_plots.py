"""Plots of a comparison."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rocmlab.investigation.compare import Pair
from rocmlab.model.result import Result
from rocmlab.views.labels import MARKS, Mark
from rocmlab.views.plots import INK, LARGEST, SERIES, SMALLEST, CasePlot, axis, text
from rocmlab.views.summary import micros
from rocmlab.views.view import Figure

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


def _line_at_one(cases: CasePlot) -> list[dict[str, Any]]:
    side, other = cases.across, cases.along
    ends = {f"{side}0": 1, f"{side}1": 1, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return [{"type": "line", **ends, "layer": "below", "line": {"color": INK, "dash": "dash", "width": 1.5}}]


def _error(result: Result) -> float | None:
    return math.inf if result.is_finding and (result.ratio or 0) <= 1 else result.ratio


def error_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    sides = ([pair.before for pair in pairs], [pair.after for pair in pairs])
    errors = [{i: e for i, result in enumerate(side) if (e := _error(result)) is not None} for side in sides]
    drawn = [error for side in errors for error in side.values()]
    if not drawn:
        return None
    top = min(LARGEST, 10 * max([3, *(error for error in drawn if error < math.inf)]))
    cases = CasePlot(sides[0])
    data: list[dict[str, Any]] = []
    for name, side, found, symbol, colour in zip(names, sides, errors, ("circle-open", "diamond"), SERIES):
        points = [(index, min(max(error, SMALLEST), top)) for index, error in found.items()]
        tips = {i: side[i].message or f"{error:.2g} of the budget" for i, error in found.items()}
        size = {"size": 14} if cases.rows and not data else {}  # it stays visible around an equal error
        data.append(cases.trace(text(name), points, tips, color=colour, symbol=symbol, **size))
    limits = [math.log10(max(SMALLEST, min(0.03, *drawn))) - 0.2, math.log10(top) + 0.2]
    title = "worst error ÷ budget: over 1 fails" + "; failures with no size are at the end" * (
        math.inf in drawn
    )
    scale = axis(title, type="log", range=limits, dtick=1, exponentformat="power")
    return cases.figure("Error against budget", data, scale, shapes=_line_at_one(cases))


def speed_plot(pairs: Sequence[Pair], names: Sequence[str]) -> Figure | None:
    timed = [(pair, pair.timing) for pair in pairs if pair.timing]
    if not timed:
        return None
    groups, tips = defaultdict(list), {}
    for index, (pair, timing) in enumerate(timed):
        judged = pair.same_device and timing.change != "noisy" and pair.change in ("slower", "faster", "same")
        groups[pair.change if judged else "not judged"].append((index, timing.ratio))
        tips[index] = f"{timing.basis} {micros(timing.before_us)} → {micros(timing.after_us)}"
    cases, data = CasePlot([pair.before for pair, _ in timed]), []
    for change, points in groups.items():
        mark = CHANGE_MARKS.get(change, CHANGE_MARKS["alone"])
        data.append(cases.trace(change, points, tips, color=mark.colour, symbol=mark.marker))
    doublings = max(1, math.ceil(max(abs(math.log2(timing.ratio)) for _, timing in timed)))
    step = math.ceil(doublings / 4)
    powers = range(-(doublings // step) * step, doublings + 1, step)
    reach = math.log10(2) * doublings * 1.08
    scale = axis(
        text(f"time in {names[1]} ÷ time in {names[0]}"),
        type="log",
        range=[-reach, reach],
        tickvals=[2.0**power for power in powers],
        ticktext=[f"{2**power}×" if power >= 0 else f"1/{2**-power}" for power in powers],
    )
    return cases.figure("Change in time", data, scale, shapes=_line_at_one(cases))
