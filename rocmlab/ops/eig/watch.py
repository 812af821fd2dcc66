"""A live call of an eigenvalue solver as the axes of a case."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.watch import LiveCall, Watches, input_axes

_FUNCTIONS = ("eig", "eigvals", "eigh", "eigvalsh")


def case_of(op: str, a: torch.Tensor, triangle: str = "L") -> LiveCall:
    by_column = a.dim() > 1 and a.mT.is_contiguous()
    axes = input_axes(a, "contiguous" if a.is_contiguous() else "column_major" if by_column else "strided")
    if a.is_cuda:
        preferred: Any = torch.backends.cuda.preferred_linalg_library()
        axes["library"] = preferred.name.lower()
    # A case reads the lower triangle.
    return LiveCall(op, axes, {"input": a.mH if triangle.upper() == "U" and a.dim() > 1 else a})


def _of_eigh(a: Any, triangle: str = "L", vectors: bool = True, **out: Any) -> LiveCall:
    return case_of("eigh" if vectors else "eigvalsh", a, triangle)


WATCHES = Watches(
    "eig",
    forward={
        **dict.fromkeys(("linalg_eig", "linalg_eig.out"), lambda a, **out: case_of("eig", a)),
        **dict.fromkeys(("_linalg_eigvals", "linalg_eigvals.out"), lambda a, **out: case_of("eigvals", a)),
        **dict.fromkeys(("_linalg_eigh", "_linalg_eigh.eigenvalues"), _of_eigh),
    },
    builtins={f"linalg.{name}": f"_C._linalg.linalg_{name}" for name in _FUNCTIONS},
)
