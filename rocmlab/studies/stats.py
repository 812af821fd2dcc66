"""The batch_norm_stats study: the reported shape by both timers, and a sweep of sizes in both layouts."""

from __future__ import annotations

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.studies.figures import figures

OP = "batchnorm_stats"
# The reported channel count, from a tensor that any cache holds up to one that none does.
SHAPES = ("1x896x7x7", "1x896x14x14", "4x896x14x14", "1x896x59x91", "4x896x59x91")
QUICK_SHAPES = 3


def plan(machine: Machine, quick: bool) -> list[Case]:
    reported = figures().stats
    common = {"dtype": reported.dtype, "layout": "contiguous,channels_last"}
    shapes = [*SHAPES[:QUICK_SHAPES]] if quick else [*SHAPES, reported.shape]
    sweep = expand(OP, {"shape": shapes, "timer": "median", **common})
    return [*sweep, *expand(OP, {"shape": shapes[-1], "timer": "loop", **common})]
