"""The eig study: which library serves eig, upstream's two checks, and latency with its cliffs.

Latency is measured over size and batch, and set against a round trip through the CPU.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case, format_value
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.ops.eig.checks import COMPILE, VMAP
from rocmlab.studies.document_parts import (
    notes_of,
    study_document,
    time_of,
    variables_of,
)
from rocmlab.studies.recipe import Recipe
from rocmlab.views import headlines
from rocmlab.views.blocks import Badge, Block, CodeBox, Figure, Inline, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import duration
from rocmlab.views.plots import plotly_json, scales
from rocmlab.views.plots.plotly_json import SERIES, Trace, escape
from rocmlab.views.remarks import remarks_on

# Solvers change algorithm just past a power of two, so those sizes come in pairs.
SIZES, QUICK_SIZES = (3, 8, 16, 32, 33, 64, 65, 128, 129, 256, 512), (3, 16, 64)
BATCHES, QUICK_BATCHES = {3: (4, 16, 64, 256), 32: (4, 16)}, {3: (4, 16)}
# Time may grow as the work does, batch * n**3. A step that is this many times steeper, or that falls
# by as much, is a cliff. Clock changes and a busy host explain a factor of two, but hardly three.
CLIFF = 3

SKIP_CONDITION = '''\
import functools, unittest, torch

@functools.lru_cache(maxsize=None)
def eig_works(device="cuda"):
    """False with no GPU, or no library for eig. Any other failure is left for the test to show."""
    if device != "cpu" and not torch.cuda.is_available():
        return False
    try:
        torch.linalg.eig(torch.eye(2, device=device))
    except RuntimeError as error:
        return not any(name in str(error) for name in ("MAGMA", "hipSOLVER", "cuSOLVER", "LAPACK"))
    return True

needs_eig = unittest.skipIf(not eig_works(), "torch.linalg.eig does not work on this GPU build")
'''


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return eig at each size and batch, and then upstream's checks.

    The compile check goes last, because it leaves the compiler loaded in its worker.
    """
    sizes, batches = (QUICK_SIZES, QUICK_BATCHES) if quick else (SIZES, BATCHES)
    shapes = [(1, n, n) for n in sizes]
    shapes += [(batch, n, n) for n, counts in batches.items() for batch in counts]
    via = "device" if machine.kind == "cpu" else "device,cpu"
    checks = expand("eig_checks", {"test": [VMAP] if quick else [VMAP, COMPILE]})
    return [*expand("eig", {"shape": shapes, "via": via}), *checks]


# Curves and their cliffs


class CurvePoint(NamedTuple):
    """The median time of eig on `batch` matrices of `n` by `n`."""

    batch: int
    n: int
    us: float

    @property
    def shape_text(self) -> str:
        return format_value((self.batch, self.n, self.n))


class Curve(NamedTuple):
    """Latency along `n` for single matrices, or along `batch` for one size."""

    along: str  # the field of its points that varies
    name: str
    via: str  # device, or cpu for the round trip
    points: tuple[CurvePoint, ...]

    @property
    def cliffs(self) -> list[tuple[CurvePoint, CurvePoint]]:
        """The neighbouring points between which the time changes more than the work explains."""
        return [step for step in itertools.pairwise(self.points) if _is_cliff(*step)]


def _is_cliff(before: CurvePoint, after: CurvePoint) -> bool:
    work_ratio = after.batch * after.n**3 / (before.batch * before.n**3)
    return not 1 / CLIFF < after.us / before.us < CLIFF * work_ratio


def curves_of(results: Iterable[Result]) -> list[Curve]:
    """Return each curve on which the timed results have at least two points."""
    by_curve = defaultdict(list)
    for result in results:
        case = result.case
        if case.op == "eig" and result.latency:
            *batch, _, n = case["shape"]
            point = CurvePoint(math.prod(batch), n, result.latency.median_us)
            variables = "".join(f", {case.label([name])}" for name in case.env)
            by_curve["batch", f"n = {n}{variables}", case["via"]].append(point)
            if point.batch == 1:
                by_curve["n", f"one matrix{variables}", case["via"]].append(point)
    return [Curve(*key, tuple(sorted(points))) for key, points in by_curve.items() if len(points) > 1]


# The document

_VIA_WORDS = {"device": "on the device", "cpu": "CPU round trip"}

_Pairs = dict[str, dict[str, Result]]  # by shape and variables, then by `via`


def document(run: RunRecord) -> Document:
    """Return upstream's checks, the latency as plots and a table, and a skip condition for test authors."""
    curves = curves_of(run.results)
    pairs: _Pairs = {}
    for result in run.results:
        if result.case.op == "eig":
            name = f"{format_value(result.case['shape'])} {variables_of(result)}".strip()
            pairs.setdefault(name, {})[result.case["via"]] = result
    slowdowns = _slowdowns(pairs)

    blocks = [_checks_table(run.results)]
    for along in ("n", "batch"):
        if plotted := [curve for curve in curves if curve.along == along]:
            blocks.append(_latency_plot(plotted, along))
    blocks.append(_latency_table(pairs, slowdowns, curves))
    why = (
        "It probes eig itself, since torch.cuda.has_magma does not tell. @needs_eig suits any test or class."
    )
    blocks.append(titled("A skip condition for test authors", CodeBox(SKIP_CONDITION), caption=why))

    on_device = [pair["device"] for pair in pairs.values() if "device" in pair]
    headline = f"{headlines.headline(run.results)} {_library_sentence(on_device)}"
    return study_document(run, headline, list(_remarks(run, curves, slowdowns)), blocks)


def _slowdowns(pairs: _Pairs) -> dict[str, float]:
    """Return the time on the device over that of the round trip, for each pair in which both were timed."""
    slowdowns = {}
    for name, pair in pairs.items():
        on_device, round_trip = pair.get("device"), pair.get("cpu")
        if on_device and round_trip and on_device.latency and round_trip.latency:
            slowdowns[name] = on_device.latency.median_us / round_trip.latency.median_us
    return slowdowns


def _library_sentence(on_device: Sequence[Result]) -> str:
    supported = [result for result in on_device if result.verdict != "unsupported"]
    if libraries := dict.fromkeys(result.backend for result in supported if result.backend):
        return f"eig is served by {' and '.join(libraries)}."
    if on_device and not supported:
        return "This build cannot run eig on the device."
    return "Nothing showed which library serves eig."


def _remarks(run: RunRecord, curves: Sequence[Curve], slowdowns: dict[str, float]) -> Iterator[str]:
    if run.machine.kind == "cpu":
        yield "With no GPU in use, a round trip through the CPU would show nothing, and is left out."
    if slower := {name: ratio for name, ratio in slowdowns.items() if ratio > 1}:
        worst = max(slower, key=lambda name: slower[name])
        yield (
            f"The round trip, eig(A.cpu()), is faster at {len(slower)} of {len(slowdowns)} sizes, "
            f"by up to {slower[worst]:.3g}x at {worst}."
        )
    for curve in curves:
        for cliff in curve.cliffs:
            before, after = (f"{point.shape_text} takes {duration(point.us)}" for point in cliff)
            yield f"Cliff, {_VIA_WORDS[curve.via]}: {before}, and {after}."
    yield from notes_of(run)
    yield from remarks_on(run)


def _checks_table(results: Sequence[Result]) -> Block:
    rows: list[list[Inline]] = []
    for result in results:
        if result.case.op == "eig_checks":
            test = result.case.label(("test", *result.case.env))
            seen = result.message or "; ".join(check.note for check in result.checks if check.note)
            rows.append([test, result.backend, verdict_badge(result), seen])
    return titled("Upstream's checks", Table(("test", "under", "verdict", "seen"), rows))


def _latency_table(pairs: _Pairs, slowdowns: dict[str, float], curves: Sequence[Curve]) -> Block:
    after_cliffs = {
        after.shape_text for curve in curves if curve.via == "device" for _, after in curve.cliffs
    }
    rows: list[list[Inline]] = []
    for name, pair in pairs.items():
        on_device = pair.get("device")
        rows.append(
            [
                name,
                verdict_badge(on_device) if on_device else "-",
                on_device.backend if on_device else "-",
                time_of(on_device),
                time_of(pair.get("cpu")),
                f"{slowdowns[name]:.3g}x" if name in slowdowns else "-",
                Badge("cliff", "warn") if name in after_cliffs else "",
            ]
        )
    columns = ("shape", "verdict", "library", *_VIA_WORDS.values(), "device / round trip", "")
    caption = (
        f"A cliff is a step {CLIFF} times steeper than the work, batch * n**3, or a fall by that factor."
    )
    return titled("Latency", Table(columns, rows), caption=caption)


def _latency_plot(curves: Sequence[Curve], along: str) -> Figure:
    """Return the plot of these curves, with a mark after each cliff."""
    names = list(dict.fromkeys(curve.name for curve in curves))
    traces = [_curve_trace(curve, names.index(curve.name)) for curve in curves]
    if after_cliffs := [after for curve in curves for _, after in curve.cliffs]:
        marker = {"symbol": "triangle-up-open", "size": 18, "color": SERIES[4], "line": {"width": 2}}
        traces.append(
            {"name": "cliff", **_coordinates(after_cliffs, along), "mode": "markers", "marker": marker}
        )
    times = [us for trace in traces for us in trace["y"] if scales.is_drawable(us)]
    scale = scales.amount_scale(times or [1], duration)
    top = 40 + 22 * math.ceil(len(traces) / 2)  # the legend may wrap
    return plotly_json.figure(
        "Time by size" if along == "n" else "Time by batch",
        traces,
        280 + top,
        xaxis=plotly_json.axis(along, type="log", dtick="D2", minorloglabels="complete"),
        yaxis={**scale.axis(width=480, gap=480), "automargin": True},
        margin={"l": 10, "r": 16, "t": top, "b": 44},
    )


def _curve_trace(curve: Curve, series: int) -> Trace:
    """Return a curve in the colour and shape of its series. A round trip is dotted, with open markers."""
    dash, symbol = "solid", ("circle", "square")[series % 2]
    if curve.via != "device":
        dash, symbol = "dot", f"{symbol}-open"
    return {
        "name": escape(f"{curve.name}, {_VIA_WORDS[curve.via]}"),
        **_coordinates(curve.points, curve.along),
        "mode": "lines+markers",
        "line": {"color": SERIES[series % len(SERIES)], "dash": dash},
        "marker": {"symbol": symbol},
    }


def _coordinates(points: Sequence[CurvePoint], along: str) -> Trace:
    return {"x": [getattr(point, along) for point in points], "y": [point.us for point in points]}


RECIPE = Recipe("eig study", ("eig", "eig_checks"), plan, document)
