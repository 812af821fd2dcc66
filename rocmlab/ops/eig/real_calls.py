"""A program's eigenvalue solvers, as cases for capture.

These readings have no pieces, so inside a program the general ATen judge takes the calls.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, RankedReader, Reader, Reading, input_axes

_HERMITIAN_KERNELS = ("_linalg_eigh", "_linalg_eigh.eigenvalues")
_KERNELS = {
    "eig": ("linalg_eig",),
    "eigvals": ("_linalg_eigvals", "linalg_eigvals"),
    "eigh": _HERMITIAN_KERNELS,
    "eigvalsh": _HERMITIAN_KERNELS,
}


def _matrix_layout(a: torch.Tensor) -> str:
    if a.is_contiguous():
        return "contiguous"
    return "column_major" if a.dim() > 1 and a.mT.is_contiguous() else "strided"


def _read(op: str, arguments: Named) -> Reading | None:
    if "compute_v" in arguments and arguments["compute_v"] != (op == "eigh"):  # the two share their kernel
        return None
    a = next(iter(arguments[name] for name in ("self", "A") if name in arguments))
    axes = input_axes(a, _matrix_layout(a))
    if a.is_cuda:
        preferred: Any = torch.backends.cuda.preferred_linalg_library()
        axes["library"] = preferred.name.lower()
    if arguments.get("UPLO", "L").upper() == "U" and a.dim() > 1:
        a = a.mH  # a case reads the lower triangle
    return Reading(axes, {"input": a})


def readers(op: str) -> dict[str, Reader]:
    """Return the `reads` of one of the four solvers."""
    reader = RankedReader(partial(_read, op), "eig", builtins={f"linalg.{op}": f"_C._linalg.linalg_{op}"})
    return dict.fromkeys(_KERNELS[op], reader)
