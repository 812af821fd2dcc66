"""What torch looks at to choose an eigenvalue solver."""

from __future__ import annotations

import re

from rocmlab.model.case import Case
from rocmlab.model.result import Result
from rocmlab.ops.core.dispatch import EITHER, FLOATS, Dispatch

CPU_SHORTCUT_ROWS = 2048  # where torch up to 2.9 stops solving eig on the CPU


def _observed(result: Result, case: Case) -> dict[str, str]:
    """Return what a result shows of the backend and the eigenvectors' layout."""
    seen = {}
    if result.verdict == "unsupported" and re.search(r"MAGMA|hipSOLVER", result.message):
        seen["backend"] = "error"
    strides = result.details.get("eigenvector_strides")
    if isinstance(strides, list) and strides and case["shape"][-1] > 1:
        seen["layout"] = "contiguous" if strides[-1] == 1 else "column_major"
    return seen


DISPATCH = Dispatch(
    {
        "dtype": FLOATS,
        "via": ("device", "cpu"),
        "library": ("default", "cusolver", "magma"),
        "small": EITHER,  # the matrix has at most CPU_SHORTCUT_ROWS rows
    },
    lambda case: {"small": case["shape"][-1] <= CPU_SHORTCUT_ROWS},
    observed=_observed,
)
