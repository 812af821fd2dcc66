"""The convolution study: for each layer of real networks, what channels_last gains, and what really ran."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case, format_value
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.studies.document_parts import (
    kernel_table,
    kernel_us,
    study_document,
    time_of,
    variables_of,
)
from rocmlab.studies.recipe import Recipe
from rocmlab.views.blocks import Block, Figure, Inline, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.headlines import headline
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import count, duration
from rocmlab.views.plots import plotly_json, scales
from rocmlab.views.plots.plotly_json import INK, Trace, escape
from rocmlab.views.remarks import remarks_on

# The float64 reference runs on the CPU, and bounds the batch.
GPU_BATCH, CPU_BATCH = 8, 1
SAMPLE_STEP = 9  # a sample is three of ResNet-50's layers, and one in 3-D


class ConvLayer(NamedTuple):
    """The geometry of one convolution. A kernel or stride of one number holds for every dimension."""

    channels: int
    space: tuple[int, ...]  # the size of the input, after its batch and channels
    out_channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]


def _resnet50() -> Iterator[ConvLayer]:
    """Yield ResNet-50's layers. The stride is on each block's 3x3 layer, as in torchvision."""
    yield ConvLayer(3, (224, 224), 64, (7,), (2,))
    channels, size = 64, 56
    for width, step in (64, 1), (128, 2), (256, 2), (512, 2):
        for stride in step, 1:  # the first block of a stage, then any of its others
            size_after = size // stride
            yield ConvLayer(channels, (size, size), width, (1,), (1,))
            yield ConvLayer(width, (size, size), width, (3,), (stride,))
            yield ConvLayer(width, (size_after, size_after), 4 * width, (1,), (1,))
            if channels != 4 * width:
                yield ConvLayer(channels, (size, size), 4 * width, (1,), (stride,))
            channels, size = 4 * width, size_after


RESNET50 = tuple(dict.fromkeys(_resnet50()))
# ResNet's kinds of layer on a short clip: a stem, 3x3x3 with and without a stride, and a pointwise one.
VOLUMES = (
    ConvLayer(3, (4, 56, 56), 64, (3, 7, 7), (1, 2, 2)),
    ConvLayer(64, (4, 14, 14), 64, (3,), (1,)),
    ConvLayer(64, (4, 28, 28), 128, (3,), (2,)),
    ConvLayer(256, (4, 14, 14), 64, (1,), (1,)),
)


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return each layer, or a sample of them, in both layouts and in each dtype that suits the machine."""
    on_cpu = machine.kind == "cpu"
    sample = (*RESNET50[1::SAMPLE_STEP], VOLUMES[-1])
    layers = sample if quick else (*RESNET50, *VOLUMES)
    cases = []
    for layer in layers:
        # Most CPUs have no 16-bit arithmetic, and take seconds to time a layer in it.
        if not on_cpu:
            dtypes = "float32,float16,bfloat16"
        elif layer in sample and not quick:
            dtypes = "float32,bfloat16"
        else:
            dtypes = "float32"
        axes = {
            "shape": (CPU_BATCH if on_cpu else GPU_BATCH, layer.channels, *layer.space),
            "out_channels": layer.out_channels,
            "kernel": layer.kernel,
            "stride": layer.stride,
            "padding": tuple(size // 2 for size in layer.kernel),
            "bias": False,
            "dtype": dtypes,
            "layout": "contiguous,channels_last",
        }
        cases += expand("conv", axes)
    return cases


# The document

_COLUMNS = ("layer", "dtype", "contiguous", "", "channels_last", "", "speed-up", "evidence")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross", "star")

_ByLayout = dict[
    str, Result
]  # one layer's results in one series: a dtype, under one setting of the variables
_SpeedUps = dict[str, dict[str, float]]  # by series, then by layer


def document(run: RunRecord) -> Document:
    """Return the speed-up of each layer as a plot and a table, and the kernels that ran."""
    pairs: defaultdict[tuple[str, str], _ByLayout] = defaultdict(dict)
    for result in run.results:
        series = f"{result.case['dtype']} {variables_of(result)}".strip()
        pairs[_layer_name(result), series][result.case["layout"]] = result
    rows: list[list[Inline]] = []
    speed_ups: _SpeedUps = {}
    for (layer, series), pair in pairs.items():
        if speed_up := _speed_up(pair):
            speed_ups.setdefault(series, {})[layer] = speed_up
        cells = (*_cells(pair.get("contiguous")), *_cells(pair.get("channels_last")))
        rows.append([layer, series, *cells, f"{speed_up:.2f}x" if speed_up else "-", _evidence(pair)])

    remarks = []
    blocks: list[Block] = []
    if speed_ups:
        remarks.append(_mean_speed_ups(speed_ups))
        blocks.append(_speed_up_plot(speed_ups))
    if run.machine.kind == "cpu":
        remarks.append("Kernel names and hidden layout conversions are traced only on a GPU.")
    remarks += remarks_on(run)
    blocks += [titled("Layers, forward and backward", Table(_COLUMNS, rows)), kernel_table(run.results)]
    return study_document(run, headline(run.results), remarks, blocks)


def _layer_name(result: Result) -> str:
    case = result.case
    out = case.get("out_channels", case["shape"][1])
    shape, kernel, stride = (format_value(case[name]) for name in ("shape", "kernel", "stride"))
    return f"{shape} to {out}, kernel {kernel}, stride {stride}"


def _speed_up(pair: _ByLayout) -> float | None:
    """Return how many times faster channels_last is, or None unless both layouts were timed."""
    times = {layout: result.latency.median_us for layout, result in pair.items() if result.latency}
    if "contiguous" in times and "channels_last" in times:
        return times["contiguous"] / times["channels_last"]
    return None


def _mean_speed_ups(speed_ups: _SpeedUps) -> str:
    means = []
    for series, by_layer in speed_ups.items():
        mean = statistics.geometric_mean(by_layer.values())
        means.append(f"{mean:.2f}x in {series} ({count(len(by_layer), 'layer')})")
    return f"Speed-up of channels_last, as a geometric mean: {', '.join(means)}."


def _cells(result: Result | None) -> tuple[Inline, Inline]:
    """Return one layout's two cells: its verdict, and its backend and time."""
    if result is None:
        return "-", ""
    about = f"{result.backend} {time_of(result)}"
    if in_kernels := kernel_us(result):
        about += f" (kernels {duration(in_kernels)})"
    return verdict_badge(result), about


def _evidence(pair: _ByLayout) -> str:
    """Return the signs that a layer did not really run in the layout that it was given."""
    signs = []
    for layout, result in pair.items():
        if converting := sum(kernel.total_us for kernel in result.kernels if kernel.converts):
            signs.append(f"{layout} spends {duration(converting)} converting layouts")
        if layout == "channels_last" and result.details.get("output_layout") == "contiguous":
            signs.append("channels_last comes out contiguous")
    return "; ".join(signs)


def _speed_up_plot(speed_ups: _SpeedUps) -> Figure:
    layers = {layer for by_layer in speed_ups.values() for layer in by_layer}
    traces: list[Trace] = [
        {
            "name": escape(series),
            "x": list(by_layer.values()),
            "y": list(map(escape, by_layer)),
            "mode": "markers",
            "marker": {"symbol": _MARKERS[index % len(_MARKERS)], "size": 9},
        }
        for index, (series, by_layer) in enumerate(speed_ups.items())
    ]
    drawable = [speed_up for trace in traces for speed_up in trace["x"] if scales.is_drawable(speed_up)]
    scale = scales.factor_scale(drawable or [1])
    dashed = {"color": INK, "dash": "dash", "width": 1.5}
    return plotly_json.figure(
        "Speed-up of channels_last",
        traces,
        130 + 21 * len(layers),
        xaxis=scale.axis(width=380, gap=380, title="contiguous time ÷ channels_last time"),
        yaxis=plotly_json.axis(type="category", range=[len(layers) - 0.5, -0.5], dtick=1),
        shapes=[{"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper", "line": dashed}],
    )


RECIPE = Recipe("convolution study", ("conv",), plan, document, variables=("PYTORCH_MIOPEN_SUGGEST_NHWC",))
