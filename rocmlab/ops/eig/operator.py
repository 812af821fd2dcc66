"""Eigenvalues and eigenvectors, judged by residuals so that their order and phase do not matter."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import choice, sizes
from rocmlab.model.call import Call, Code, Setting, Values
from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError, one_line
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Kernel, Result
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.budget import first_true_index, malformed_check
from rocmlab.ops.core.dispatch import EITHER, FLOATS, Dispatch
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.lines import scaled_expression
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import ShrinkableNumber, ShrinkRules, shrinkable_numbers, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, ExpectedErrors, Operator, Smoke
from rocmlab.ops.eig import real_calls, spectra

AXES = (
    sizes("shape", "Any batch sizes, then n x n.", (4, 16, 16)),
    choice("dtype", "Type of the matrix.", "float32", "float64", "complex64", "complex128"),
    choice("layout", "Memory layout of the matrix.", *tensors.MATRIX_LAYOUTS),
    choice(
        "values",
        "repeated: multiple eigenvalues. defective: Jordan blocks (clusters, if Hermitian). "
        "scaled: rows over 12 orders of magnitude. singular: half the rank. nan: all NaN.",
        *("normal", "repeated", "defective", "scaled", "singular", "nan", "offset", "constant", "huge"),
    ),
    replace(
        choice(
            "library",
            "The preferred GPU library; cusolver is hipSOLVER on ROCm.",
            "default",
            "cusolver",
            "magma",
        ),
        gpu_only=True,
        selects_kernels=True,
    ),
    replace(
        choice("via", "cpu: copy to the CPU, solve there and copy back.", "device", "cpu", advanced=True),
        gpu_only=True,
    ),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
NEEDS_LIBRARY = re.compile(
    r"requires .*(MAGMA|hipSOLVER|cuSOLVER|LAPACK)|not been compiled with|LAPACK library not"
)
_SOLVER_KERNEL = re.compile(r"^(?!.*(at::native|Memcpy|Memset|rocclr))")  # not torch's own, and no copy
_REFUSES_NAN = r"(?i)\bNaNs?\b|non-finite|failed to converge"
CPU_SHORTCUT_ROWS = 2048  # where torch up to 2.9 stops solving eig on the CPU
_ON_CPU = "lapack (on the CPU)"
_PREFER = "torch.backends.cuda.preferred_linalg_library"


def similar(a: Any, kind: str, coupling: float) -> Any:
    """Return a matrix with a chosen spectrum, in the basis that `a` gives."""
    index = torch.arange(a.shape[-1], dtype=torch.float64)
    core = torch.diag(index.ge(len(index) // 2) * (1 + index) if kind == "singular" else 1 + index // 4)
    core += torch.diag((index[1:] % 4 != 0).double(), 1) * coupling
    basis = torch.linalg.qr(a).Q
    return basis @ core.to(a.dtype) @ basis.mH


def graded(a: Any, both_ways: bool) -> Any:
    grade = torch.logspace(-6, 6, a.shape[-1], dtype=torch.float64)
    return a * (grade[:, None] * grade).sqrt() if both_ways else a * grade[:, None]


def hermitian(a: Any) -> Any:
    return ((a + a.mH) / 2).contiguous()


def round_trip(solve: Any, a: Any) -> Any:
    return torch.utils._pytree.tree_map(lambda t: t.to(a.device), solve(a.cpu()))


def _prefer(library: str) -> Setting:
    return Setting(f"{_PREFER}()", library, f"{_PREFER}({{}})", only_on="gpu")


def _values(case: Case) -> tuple[Values, tuple[Any, ...]]:
    """Return how the matrix is drawn, in double precision and rounded once, and the functions for that."""
    kind, symmetric = case["values"], case.op.endswith("h")
    coupling = (1e-6 if symmetric else 1) if kind == "defective" else 0
    step, helpers = {
        **dict.fromkeys(
            ("repeated", "defective", "singular"), (f"similar({{}}, {kind!r}, {coupling})", (similar,))
        ),
        "scaled": (f"graded({{}}, {symmetric})", (graded,)),
        "constant": (f"torch.full_like({{}}, {tensors.OFFSET})", ()),
        "offset": (f"({{}} + {tensors.OFFSET})", ()),
        "huge": ("({} * 1e30)", ()),
        "nan": ("({} * torch.nan)", ()),
    }.get(kind, ("{}", ()))
    steps = (
        step,
        scaled_expression("{}", case.get("scale", 1), case.get("shift", 0)),
        "hermitian({})" if symmetric else "{}",
    )
    wide = "complex128" if "complex" in case["dtype"] else "float64"
    return Values(draw_dtype=wide, steps=steps), (*helpers, hermitian) if symmetric else helpers


def call(case: Case) -> Call:
    """Return a case's call of its solver."""
    tensors.require_rank(case, 2, 8, "any batch sizes and then n x n")
    if case["shape"][-1] != case["shape"][-2]:
        raise LabError(
            f"shape {format_value(case['shape'])} is not square: {case.op} needs the last two sizes equal"
        )
    (values, helpers), direct = _values(case), case["via"] == "device"
    return Call(
        f"torch.linalg.{case.op}",
        {"input": replace(tensors.main_input(case), values=values)},
        (Code("input"),),
        settings=(_prefer(case["library"]),) if direct and case["library"] != "default" else (),
        outputs=("eigenvalues",) if "vals" in case.op else ("eigenvalues", "eigenvectors"),
        written=("input",),  # it must not be, but solvers work in place
        called_through="" if direct else "(lambda a: round_trip({}, a))",
        helpers=helpers if direct else (*helpers, round_trip),
    )


def _on_gpu(prepared: PreparedCall) -> bool:
    return prepared.device.type == "cuda" and prepared.case["via"] == "device"


def backend(prepared: PreparedCall, *arguments: Any) -> None:
    """Record the solver if it runs on the CPU."""
    prepared.backend = "" if _on_gpu(prepared) else "lapack"  # on a GPU only the kernels tell


def _library_on_rocm(case: Case, work: str) -> str:
    """Return the library that launched these kernels.

    MAGMA launches rocBLAS's kernels, or for a small matrix none. Few of its own bear its name.
    """
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if "rocsolver" in work:
        return "hipsolver"
    if case.op.endswith("h"):
        if case["library"] == "magma":
            return "magma"
        return "hipsolver" if work else _ON_CPU
    if not work and release < (2, 10) and case["shape"][-1] <= CPU_SHORTCUT_ROWS:
        return _ON_CPU
    # hipSOLVER's eig, which torch can use from 2.14, solves on the host. Then nothing tells the two apart.
    return "magma" if work or release < (2, 14) else ""


def recognise(prepared: PreparedCall, kernels: Sequence[Kernel]) -> None:
    """Record the solver that ran on a GPU, from the names of its kernels."""
    if not _on_gpu(prepared):
        return
    work = " ".join(kernel.name for kernel in kernels if _SOLVER_KERNEL.search(kernel.name)).lower()
    if not work:
        prepared.notes.append("No solver kernel ran on the GPU: the matrix was solved on the CPU.")
    if "magma" in work:
        prepared.backend = "magma"
    elif torch.version.hip:
        prepared.backend = _library_on_rocm(prepared.case, work)
    else:
        prepared.backend = "cusolver" if work else _ON_CPU


def excuse(prepared: PreparedCall, error: Exception) -> str:
    """Return the error's text if it only says that the build lacks a library, or else nothing."""
    if not NEEDS_LIBRARY.search(str(error)):
        return ""
    if "LAPACK" not in str(error):
        prepared.notes.append(
            f"The CPU can do it: torch.linalg.{prepared.case.op}(A.cpu()), or via=cpu here."
        )
    return one_line(error)


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Return the checks of a decomposition, and one more if the call has overwritten its input."""
    a, symmetric = prepared.input_before("input"), prepared.case.op.endswith("h")
    values, vectors = got["eigenvalues"], got.get("eigenvectors")
    as_complex = torch.promote_types(a.dtype, torch.complex64)
    wrong = malformed_check("eigenvalues", values, a.shape[:-1], a.real.dtype if symmetric else as_complex)
    if vectors is not None:
        wrong = wrong or malformed_check(
            "eigenvectors", vectors, a.shape, a.dtype if symmetric else as_complex
        )
        prepared.details["eigenvector_strides"] = list(vectors.stride())
    checks = [wrong] if wrong else spectra.judge(a, values, vectors)
    changed = ~torch.isclose(got["input"].cpu(), a, 0, 0, equal_nan=True) & a.isfinite()
    if changed.any():
        checks.insert(0, Check("input", False, note="the call overwrote it", at=first_true_index(changed)))
    return checks


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    case, name = result.case, call.function.removeprefix("torch.")
    dtype = "torch.promote_types(x.dtype, torch.complex64) if y.is_complex() else x.real.dtype"
    target, on_gpu = (
        RemedyTarget(name, (call.function,), dtype=dtype),
        machine.kind != "cpu" and case["via"] == "device",
    )
    if case["values"] == "nan" or case.get("data"):
        guard = [
            "if not [*args, *kwargs.values()][0].isfinite().all():",
            f'    raise torch.linalg.LinAlgError("{name}: the input holds a NaN or an infinity")',
            "return original(*args, **kwargs)",
        ]
        yield Remedy(
            f"Make {name} raise a clean error on a NaN or an infinity",
            remedies.wrapper_snippet(target, guard),
        )
    candidates = []
    titles = {"cusolver": "hipSOLVER" if machine.kind == "rocm" else "cuSOLVER", "magma": "MAGMA"}
    for library, title in titles.items():
        if on_gpu and library != case["library"] and (library != "magma" or machine.magma):
            candidates.append(
                remedies.scoped_remedy(f"Prefer {title} for {name} only", target, [_prefer(library)])
            )
    if not call.tensors["input"].contiguous:
        candidates.append(
            Remedy(
                f"Give {name} a contiguous matrix", remedies.conversion_snippet(target, layout="contiguous")
            )
        )
    if "vals" in name:
        full = call.function.replace("vals", "")
        snippet = remedies.wrapper_snippet(target, [f"return {full}(*args, **kwargs)[0]"])
        candidates.append(Remedy(f"Take the eigenvalues from {full.removeprefix('torch.')}", snippet))
    # What a solver does with a NaN is chance: another one, or the same in double precision, proves nothing.
    if on_gpu and case["values"] != "nan":
        snippet = remedies.conversion_snippet(target, cpu=True)
        candidates.append(Remedy(f"Run {name} on the CPU and copy the result back", snippet))
    if case["dtype"] in ("float32", "complex64") and case["values"] != "nan":
        candidates.append(
            Remedy(f"Run {name} in double precision", remedies.conversion_snippet(target, dtype="float64"))
        )
        if on_gpu:
            snippet = remedies.conversion_snippet(target, dtype="float64", cpu=True)
            candidates.append(Remedy(f"Run {name} on the CPU in double precision", snippet, last_resort=True))
    # A build refuses the preference for a library that it lacks, before any solver runs.
    refused = result.verdict == "unsupported" and case["library"] != "default"
    yield from (replace(remedy, without=("library",)) if refused else remedy for remedy in candidates)


def _knobs(case: Case) -> list[ShrinkableNumber]:
    *batch, _, n = case["shape"]
    return [
        *shrinkable_numbers(case, "shape")[:-2],
        ShrinkableNumber(n, 1, lambda size: {"shape": (*batch, size, size)}, True),
    ]


def _observed(result: Result, case: Case) -> dict[str, str]:
    """Return what a result shows of the backend and the eigenvectors' layout."""
    seen = {}
    if result.verdict == "unsupported" and re.search(r"MAGMA|hipSOLVER", result.message):
        seen["backend"] = "error"
    strides = result.details.get("eigenvector_strides")
    if isinstance(strides, list) and strides and case["shape"][-1] > 1:
        seen["layout"] = "contiguous" if strides[-1] == 1 else "column_major"
    return seen


# What torch looks at to choose a solver.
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

OPERATORS = tuple(
    Operator(
        name,
        title,
        AXES,
        call,
        judge=judge,
        measures=spectra.MEASURES,
        backends=Backends(from_arguments=backend, from_kernels=recognise, dispatch=DISPATCH),
        errors=ExpectedErrors(
            unsupported_reason=excuse,
            lucky_pass=r"Parameter +\d+ was incorrect|had an illegal value",
            nan_refusal=_REFUSES_NAN,
        ),
        remedies=_remedies,
        # LAPACK's words, before it goes astray.
        shrink_rules=ShrinkRules(_knobs, partial(without_a_dimension, last=2)),
        smoke=(Smoke("eig", "linalg.eig", {"shape": (8, 8)}),) if name == "eig" else (),
        # Complex vectors, and the solver's workspace.
        costs=Costs(
            memory=lambda case: 8 * tensors.main_input(case).nbytes,
            judged_at_once=lambda case: 2 * math.prod(case["shape"]),  # complex
            multiplications=lambda case: (
                10 * math.prod(case["shape"]) * case["shape"][-1] * case.get("calls", 1)
            ),
        ),
        panel={"dtype": ["float32", "complex64"], "values": ["normal", "defective", "scaled", "nan"]},
        variables=("TORCH_LINALG_PREFER_CUSOLVER",),
        reads=real_calls.readers(name),
    )
    for name, title in {
        "eig": "Eigenvalues and eigenvectors",
        "eigvals": "Eigenvalues",
        "eigh": "Eigenvalues and eigenvectors of a Hermitian matrix",
        "eigvalsh": "Eigenvalues of a Hermitian matrix",
    }.items()
)
