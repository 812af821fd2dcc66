"""The batch norm matrix: upstream's 60 tests, crossed with the NHWC variables where they are read."""

from __future__ import annotations

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.batchnorm.matrix import SIDES, TESTS

OP = "batchnorm_matrix"
VARIABLES = ("PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM")


def plan(machine: Machine, quick: bool) -> list[Case]:
    """A quick matrix has only the training tests; inference's tensors are thousands of times larger."""
    return expand(OP, {"test": [name for name, test in TESTS.items() if test.training or not quick]})


def upstream_passes(result: Result) -> bool | None:
    """What upstream's own test would say; None if the case never reached its comparisons."""
    return next((check.passed for check in result.checks if check.name == "upstream"), None)


def side_errors(result: Result) -> list[tuple[bool, float | None]]:
    """For the tested side and then the reference: whether it is right, and its worst error over budget."""
    sides = ([check for check in result.checks if check.name.startswith(f"{side} ")] for side in SIDES)
    return [
        (all(c.passed for c in checks), max((c.ratio for c in checks if c.ratio is not None), default=None))
        for checks in sides
    ]
