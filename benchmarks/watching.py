"""A watched training step against the plain step, anomaly detection and `DebugMode`. Needs a GPU.

The watcher's figure is a mean, so the repeats that it judges count.
"""

import statistics
import sys
import warnings
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._debug_mode import DebugMode

import rocmlab
from benchmarks.common import seconds
from benchmarks.models import training_step

# The precision, the steps that warm the watcher up, and those that are timed.
STEPS = {"llama-1.1b": ("bfloat16", 40, 50), "resnet-50": ("float16", 150, 200)}


@contextmanager
def hashing():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def median_seconds(step, context=ExitStack):
    def step_in_context():
        with context():
            step()

    return statistics.median([seconds(step_in_context) for _ in range(8)][2:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or STEPS:
        precision, warming, timed = STEPS[name]
        step = training_step(name, precision)
        plain = median_seconds(step)
        with rocmlab.watch() as seen:
            times = [seconds(step) for _ in range(warming + timed)]
        others = {
            "watched": statistics.mean(times[warming:]),
            "watched, the median": statistics.median(times[warming:]),
            "set_detect_anomaly": median_seconds(step, torch.autograd.detect_anomaly),
            "DebugMode with hashes": median_seconds(step, hashing),
        }
        print(f"{name} {precision}, {seen.machine}: a plain step takes {plain * 1e3:.1f} ms")
        for what, step_s in others.items():
            print(f"  {what}: {step_s / plain:.2f}x")
        print(
            f"  watched, the first step: {times[0]:.1f} s; the first {warming}: {sum(times[:warming]):.1f} s"
        )
        print(f"  {seen.outcome}: {seen.coverage['judged']} of {len(seen.run.results)} distinct calls judged")
