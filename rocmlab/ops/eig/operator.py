"""Eigenvalues and eigenvectors, judged by residuals so that their order and phase do not matter."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from rocmlab.model.axes import choice, sizes
from rocmlab.model.case import Case, show
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check, Kernel
from rocmlab.ops.core import tensors
from rocmlab.ops.core.budget import malformed, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Trial
from rocmlab.ops.eig import dispatch, spectra, watch

AXES = (
    sizes("shape", "Any batch sizes, then n x n.", (4, 16, 16)),
    choice("dtype", "Type of the matrix.", "float32", "float64", "complex64", "complex128"),
    choice("layout", "Memory layout of the matrix.", "contiguous", "column_major", "strided"),
    choice(
        "values",
        "repeated: multiple eigenvalues. defective: Jordan blocks (clusters, if Hermitian). "
        "scaled: rows over 12 orders of magnitude. singular: half the rank. nan: all NaN.",
        *("normal", "repeated", "defective", "scaled", "singular", "nan", "offset", "constant", "huge"),
    ),
    choice(
        "library", "The preferred GPU library; cusolver is hipSOLVER on ROCm.", "default", "cusolver", "magma"
    ),
    choice("via", "cpu: copy to the CPU, solve there and copy back.", "device", "cpu", advanced=True),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
NEEDS_LIBRARY = re.compile(
    r"requires .*(MAGMA|hipSOLVER|cuSOLVER|LAPACK)|not been compiled with|LAPACK library not"
)
_SOLVER_KERNEL = re.compile(r"^(?!.*(at::native|Memcpy|Memset|rocclr))")  # not torch's own, and no copy
_REFUSES_NAN = re.compile(r"\bNaNs?\b|non-finite|failed to converge", re.IGNORECASE)


def validate(case: Case) -> None:
    tensors.validate_input(case, 2, 8, "any batch sizes and then n x n")
    if case["shape"][-1] != case["shape"][-2]:
        raise LabError(f"shape {show(case['shape'])} is not square: {case.op} needs the last two sizes equal")


def matrices(inputs: tensors.Inputs, hermitian: bool) -> torch.Tensor:
    """Built in double precision, then rounded once."""
    case = inputs.case
    values, n = case["values"], case["shape"][-1]
    a = inputs.randn(*case["shape"], dtype=torch.promote_types(inputs.dtype, torch.float64))
    index = torch.arange(n, dtype=torch.float64)
    if values in ("repeated", "defective", "singular"):
        core = torch.diag(index.ge(n // 2) * (1 + index) if values == "singular" else 1 + index // 4)
        if values == "defective":
            chain = torch.diag((index[1:] % 4 != 0).double(), 1)
            core += chain * (1e-6 if hermitian else 1)
        basis = torch.linalg.qr(a).Q
        a = basis @ core.to(a.dtype) @ basis.mH
    elif values == "scaled":
        grade = torch.logspace(-6, 6, n, dtype=torch.float64)
        a = a * (grade[:, None] * grade).sqrt() if hermitian else a * grade[:, None]
    elif values == "constant":
        a = torch.full_like(a, tensors.OFFSET)
    else:
        a = a * {"huge": 1e30, "nan": math.nan}.get(values, 1) + (tensors.OFFSET if values == "offset" else 0)
    a = a * case.get("scale", 1) + case.get("shift", 0)
    rounded: torch.Tensor = ((a + a.mH) / 2 if hermitian else a).to(inputs.dtype)
    return rounded


class Eig(Trial):
    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        self.hermitian = case.op.endswith("h")
        inputs = tensors.Inputs(case, device)
        self.a = inputs.place("input", matrices(inputs, self.hermitian), case["layout"], case.get("strides"))
        self.given = wide(self.a)
        self.on_gpu = device.type == "cuda" and case["via"] == "device"
        self.backend = "" if self.on_gpu else "lapack"  # on a GPU only the kernels tell

    def reset(self) -> None:
        if self.on_gpu and self.case["library"] != "default":
            prefer = torch.backends.cuda.preferred_linalg_library
            self.cleanup.callback(prefer, prefer())  # first: a refused choice is stored before it raises
            prefer(self.case["library"])

    def call(self) -> Any:
        solve = getattr(torch.linalg, self.case.op)
        if self.case["via"] == "device":
            return solve(self.a)
        solved = solve(self.a.cpu())
        return solved.to(self.device) if torch.is_tensor(solved) else [t.to(self.device) for t in solved]

    def recognise(self, kernels: Sequence[Kernel]) -> None:
        if not self.on_gpu:
            return
        work = " ".join(kernel.name for kernel in kernels if _SOLVER_KERNEL.search(kernel.name))
        if not work:
            self.backend = "lapack (on the CPU)"
            self.notes.append("No solver kernel ran on the GPU: the matrix was solved on the CPU.")
        elif "magma" in work.lower():
            self.backend = "magma"
        else:
            self.backend = "hipsolver" if torch.version.hip else "cusolver"

    def excuse(self, error: Exception) -> str | None:
        if NEEDS_LIBRARY.search(str(error)):
            if "LAPACK" not in str(error):
                self.notes.append(
                    f"The CPU can do it: torch.linalg.{self.case.op}(A.cpu()), or via=cpu here."
                )
            return "unsupported"
        return "pass" if not self.given.isfinite().all() and _REFUSES_NAN.search(str(error)) else None

    def judge(self, outputs: Any) -> list[Check]:
        values, vectors = (outputs, None) if "vals" in self.case.op else outputs
        dtype, shape = self.a.dtype, self.a.shape
        as_complex = torch.promote_types(dtype, torch.complex64)
        wrong = malformed(
            "eigenvalues", values, shape[:-1], self.a.real.dtype if self.hermitian else as_complex
        )
        if vectors is not None:
            wrong = wrong or malformed(
                "eigenvectors", vectors, shape, dtype if self.hermitian else as_complex
            )
            self.details["eigenvector_strides"] = list(vectors.stride())
        if wrong:
            return [wrong]
        a = self.given
        if self.hermitian:  # eigh reads only the lower triangle
            a = a.tril(-1) + a.tril(-1).mH + torch.diag_embed(a.diagonal(dim1=-2, dim2=-1).real)
        if not a.isfinite().all():
            told = not values.isfinite().all()
            return [Check("nan_in_nan_out", told, note="" if told else "finite eigenvalues of a NaN matrix")]
        vectors = None if vectors is None else wide(vectors)
        return spectra.judge(a, wide(values), vectors, torch.finfo(dtype).eps, self.hermitian)


OPERATORS = tuple(
    Operator(
        name,
        title,
        AXES,
        Eig,
        validate,
        footprint=lambda case: 8 * tensors.input_bytes(case),  # complex vectors, and the solver's workspace
        judged_at_once=lambda case: 2 * math.prod(case["shape"]),  # complex
        panel={"dtype": ["float32", "complex64"], "values": ["normal", "defective", "scaled", "nan"]},
        gpu_axes=("library", "via"),
        variables=("TORCH_LINALG_PREFER_CUSOLVER",),
        watches=watch.WATCHES,
        dispatch=dispatch.DISPATCH,
    )
    for name, title in {
        "eig": "Eigenvalues and eigenvectors",
        "eigvals": "Eigenvalues",
        "eigh": "Eigenvalues and eigenvectors of a Hermitian matrix",
        "eigvalsh": "Eigenvalues of a Hermitian matrix",
    }.items()
)
