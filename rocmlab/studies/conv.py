"""The convolution study: the layers of real networks, in both layouts and in each dtype."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine

VARIABLES = ("PYTORCH_MIOPEN_SUGGEST_NHWC",)
# The float64 reference runs on the CPU, and bounds the batch.
GPU_BATCH, CPU_BATCH = 8, 1
SAMPLE_STEP = 9  # a sample is three of ResNet-50's layers, and one in 3-D


class Layer(NamedTuple):
    channels: int
    space: tuple[int, ...]
    out_channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]


def _resnet50() -> Iterator[Layer]:
    """The stride is on each block's 3x3 layer, as in torchvision."""
    yield Layer(3, (224, 224), 64, (7,), (2,))
    channels, size = 64, 56
    for width, step in (64, 1), (128, 2), (256, 2), (512, 2):
        for stride in step, 1:  # the first block of a stage, then any of its others
            after = size // stride
            yield Layer(channels, (size, size), width, (1,), (1,))
            yield Layer(width, (size, size), width, (3,), (stride,))
            yield Layer(width, (after, after), 4 * width, (1,), (1,))
            if channels != 4 * width:
                yield Layer(channels, (size, size), 4 * width, (1,), (stride,))
            channels, size = 4 * width, after


RESNET50 = tuple(dict.fromkeys(_resnet50()))
# ResNet's kinds of layer on a short clip: a stem, 3x3x3 with and without a stride, and a pointwise one.
VOLUMES = (
    Layer(3, (4, 56, 56), 64, (3, 7, 7), (1, 2, 2)),
    Layer(64, (4, 14, 14), 64, (3,), (1,)),
    Layer(64, (4, 28, 28), 128, (3,), (2,)),
    Layer(256, (4, 14, 14), 64, (1,), (1,)),
)


def plan(machine: Machine, quick: bool) -> list[Case]:
    batch = CPU_BATCH if machine.kind == "cpu" else GPU_BATCH
    sample = (*RESNET50[1::SAMPLE_STEP], VOLUMES[-1])
    cases = []
    for layer in sample if quick else (*RESNET50, *VOLUMES):
        dtypes = "float32,float16,bfloat16"
        if (
            machine.kind == "cpu"
        ):  # most CPUs have no 16-bit arithmetic, and take seconds to time a layer in it
            dtypes = "float32,bfloat16" if layer in sample and not quick else "float32"
        sizes = {"shape": (batch, layer.channels, *layer.space), "out_channels": layer.out_channels}
        window = {
            "kernel": layer.kernel,
            "stride": layer.stride,
            "padding": tuple(k // 2 for k in layer.kernel),
        }
        cases += expand(
            "conv", {**sizes, **window, "bias": False, "dtype": dtypes, "layout": "contiguous,channels_last"}
        )
    return cases
