"""Matrix products: mm, bmm, and with a bias linear and baddbmm. Forward and backward."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from rocmlab.model.axes import choice, sizes, switch, whole_number
from rocmlab.model.call import ITEM_BYTES, Call, Code, Setting, TensorSpec, Values
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, one_line
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import (
    ShrinkableNumber,
    ShrinkRules,
    UnusualFeature,
    axis_feature,
    shrinkable_numbers,
)
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, ExpectedErrors, Operator, in_three_dtypes
from rocmlab.ops.matmul import judge, logs
from rocmlab.ops.matmul.real_calls import READS

AXES = (
    sizes("shape", "M x K x N: the input is M x K, and the other matrix K x N.", (256, 512, 384)),
    tensors.DTYPE,
    choice(
        "layout", "Memory order of the input. column_major: a transposed matrix.", *tensors.MATRIX_LAYOUTS
    ),
    choice(
        "other_layout",
        "Memory order of the other matrix. A Linear's weight is column_major.",
        *tensors.MATRIX_LAYOUTS,
    ),
    tensors.MODE,
    tensors.VALUES,
    switch("bias", "Add a bias, as Linear does.", False),
    replace(
        choice(
            "library",
            "The GPU's BLAS library. On ROCm, cublas is rocBLAS and cublaslt is hipBLASLt.",
            *("default", "cublas", "cublaslt", "ck"),
        ),
        gpu_only=True,
        selects_kernels=True,
    ),
    replace(switch("tf32", "Allow TF32 arithmetic in float32.", False), gpu_only=True, selects_kernels=True),
    whole_number("batch", "This many products in one call.", None, advanced=False),
    whole_number("lead", "Leading dimension of the input, which is then a slice of a wider matrix.", None),
    whole_number("other_lead", "Leading dimension of the other matrix.", None),
    *(axis for axis in tensors.INPUT_DETAILS if axis.name != "strides"),
    *COMMON_AXES,
)
# The function and its arguments, by whether the case has a batch and whether it has a bias.
_FUNCTIONS = {
    (False, False): ("torch.mm", "input", "other"),
    (True, False): ("torch.bmm", "input", "other"),
    (False, True): ("torch.nn.functional.linear", "input", "other.mT", "bias"),
    (True, True): ("torch.baddbmm", "bias", "input", "other"),
}
_PREFERRED = "torch.backends.cuda.preferred_blas_library"
_ROCM_NAMES = {"cublas": "rocBLAS", "cublaslt": "hipBLASLt", "ck": "Composable Kernel"}
_CUDA_NAMES = {"cublas": "cuBLAS", "cublaslt": "cuBLASLt"}
# `@`, matmul, linear and einsum all end in these, and so do their backward passes.
_TARGET = RemedyTarget(
    "matrix products", kernels=tuple(f"aten.{n}.default" for n in ("mm", "addmm", "bmm", "baddbmm"))
)
MOST_ROWS = 1 << 16  # in each slice, in the workaround for very tall products


def _library_setting(name: str) -> Setting:
    return Setting(f"{_PREFERRED}()", name, f"{_PREFERRED}({{}})", only_on="gpu")


def _tf32_setting(allowed: bool) -> Setting:
    return Setting("torch.backends.cuda.matmul.allow_tf32", allowed, only_on="gpu")


def _with_lead(spec: TensorSpec, case: Case, prefix: str) -> TensorSpec:
    """Give a matrix the leading dimension that the case asks for, if any. `prefix` starts its axes' names."""
    lead, layout = case.get(f"{prefix}lead"), case[f"{prefix}layout"]
    if lead is None:
        return spec
    rows, columns = spec.shape[-2:]
    if layout == "column_major":
        least, steps = rows, (lead * columns, 1, lead)
    else:
        least, steps = columns, (lead * rows, lead, 1)
    if layout == "strided" or lead < least:
        raise LabError(f"{prefix}lead must be at least {least}, and its layout cannot be strided")
    return replace(spec, strides=steps[-len(spec.shape) :])


def call(case: Case) -> Call:
    """Describe the call that a case stands for. Raise LabError if there is none."""
    tensors.require_rank(case, 3, 3, "M x K x N")
    (rows, inner, columns), training = case["shape"], case["mode"] == "train"
    batch = (case["batch"],) if case.get("batch") else ()
    # Scaled as a layer's weight is, so that the output stays as large as the input.
    values = Values("uniform" if case["values"] == "uniform" else "normal", float(f"{inner**-0.5:.2g}"))
    other = tensors.tensor(case, (*batch, inner, columns), case["other_layout"], values)
    specs = {
        "input": _with_lead(tensors.main_input(case, (*batch, rows, inner)), case, ""),
        "other": _with_lead(other, case, "other_"),
    }
    if case["bias"]:
        specs["bias"] = tensors.tensor(case, (columns,))
    if training:
        specs = {name: replace(spec, requires_grad=True) for name, spec in specs.items()}
        specs["grad"] = tensors.gradient(case, (*batch, rows, columns), "contiguous")
    function, *arguments = _FUNCTIONS[bool(batch), case["bias"]]
    settings = [_tf32_setting(case["tf32"])]
    if case["library"] != "default":
        settings.append(_library_setting(case["library"]))
    return Call(function, specs, tuple(map(Code, arguments)), settings=tuple(settings))


def _find_backend(prepared: PreparedCall, *arguments: object) -> None:
    """Record the library that torch prefers. It may still pass a product on to another."""
    if prepared.device.type != "cuda":
        return
    if prepared.case["library"] == "ck" and not torch.version.hip:  # torch accepts it, and runs cuBLAS
        raise LabError("only a ROCm build has Composable Kernel")
    preferred = getattr(torch.backends.cuda, "preferred_blas_library", None)
    name = preferred().name.lower() if preferred else "cublas"
    prepared.backend = (_ROCM_NAMES if torch.version.hip else _CUDA_NAMES).get(name, name)
    if prepared.case["library"] not in ("default", name):
        prepared.notes.append(
            f"torch did not take the library {prepared.case['library']}, and kept {prepared.backend}."
        )


def _unsupported_reason(prepared: PreparedCall, error: Exception) -> str:
    """Return why an exception means only that the call is unsupported. It is empty for a finding."""
    refused = re.search(r"Cannot set preferred|Unknown input value|Ck backend", str(error), re.IGNORECASE)
    return (
        f"this build cannot use the library {prepared.case['library']}: {one_line(error)}" if refused else ""
    )


def _sliced_product_snippet() -> str:
    """Return the snippet that multiplies MOST_ROWS rows, or matrices of a batch, at a time."""
    body = [
        "*added, a, b = args",
        f"if len(a) <= {MOST_ROWS}:",
        "    return original(*args, **kwargs)",
        "added = [t.expand(*a.shape[:-1], b.shape[-1]) for t in added]",
        f"cuts = [slice(at, at + {MOST_ROWS}) for at in range(0, len(a), {MOST_ROWS})]",
        "parts = [(*(t[cut] for t in added), a[cut], b[cut] if b.dim() == 3 else b) for cut in cuts]",
        "return torch.cat([original(*part, **kwargs) for part in parts])",
    ]
    return remedies.wrapper_snippet(_TARGET, body)


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    """Yield the other libraries and settings, and then the general remedies."""
    case = result.case
    if machine.kind != "cpu":
        for name, title in (_ROCM_NAMES if machine.kind == "rocm" else _CUDA_NAMES).items():
            if title != result.backend:
                change = f"Use {title} for matrix products"
                yield replace(remedies.global_remedy(change, [_library_setting(name)]), without=("library",))
        if case["tf32"]:
            yield replace(remedies.global_remedy("Turn TF32 off", [_tf32_setting(False)]), without=("tf32",))
    if case.get("batch", case["shape"][0]) > MOST_ROWS:
        yield Remedy(f"Multiply at most {MOST_ROWS:,} rows or matrices at a time", _sliced_product_snippet())
    yield from remedies.general_remedies(_TARGET, call, machine)
    if machine.kind == "cpu":
        yield remedies.global_remedy("Turn oneDNN off for every operator", remedies.vendor_off(machine)[1:])
    # A fault above the kernels, such as a library that replaces the function, is out of their reach.
    name = call.function.rpartition(".")[2]
    itself = RemedyTarget(name, (call.function,), dtype=remedies.AS_UNDER_AUTOCAST)
    yield from (replace(remedy, last_resort=True) for remedy in remedies.conversion_remedies(itself, call))


def _forward_bytes(case: Case) -> int:
    """Return the size of the operands and the output."""
    rows, _, columns = case["shape"]
    operands = sum(spec.nbytes for name, spec in call(case).tensors.items() if name != "grad")
    return int(operands + case.get("batch", 1) * rows * columns * ITEM_BYTES[case["dtype"]])


def _product_count(case: Case) -> int:
    """Return how many products a case makes: training adds one for each matrix's gradient."""
    return 3 if case["mode"] == "train" else 1


def _shrinkable_numbers(case: Case) -> list[ShrinkableNumber]:
    return [
        knob for name in ("batch", "shape", "lead", "other_lead") for knob in shrinkable_numbers(case, name)
    ]


_FLOAT32, *_NARROW = in_three_dtypes("matmul", "Matrix product", shape=(96, 128, 80), bias=True)
OPERATORS = (
    Operator(
        "matmul",
        "Matrix product: mm, bmm and linear",
        AXES,
        call,
        judge=judge.judge,
        backends=Backends(from_arguments=_find_backend),
        errors=ExpectedErrors(unsupported_reason=_unsupported_reason),
        costs=Costs(
            bytes_moved=lambda prepared: _forward_bytes(prepared.case) * _product_count(prepared.case),
            memory=lambda case: _forward_bytes(case) * (2 if case["mode"] == "train" else 1),
            judged_at_once=lambda case: judge.PIECE + _forward_bytes(case) // 32,  # and a copy of each tensor
            multiplications=lambda case: (
                math.prod(case["shape"]) * case.get("batch", 1) * _product_count(case)
            ),
        ),
        remedies=_remedies,
        shrink_rules=ShrinkRules(_shrinkable_numbers, lambda case: (), {"mode": "eval"}),
        smoke=(_FLOAT32._replace(first=True), *_NARROW),
        panel={"dtype": ["float32", "float16", "bfloat16"], "other_layout": ["contiguous", "column_major"]},
        variables=("TORCH_BLAS_PREFER_HIPBLASLT", "ROCBLAS_USE_HIPBLASLT", "PYTORCH_TUNABLEOP_ENABLED"),
        unusual_features=(
            UnusualFeature("very tall input", lambda case: case.get("shape", (0,))[0] > MOST_ROWS, {}),
            axis_feature("TF32", "tf32", (True,), False),
            axis_feature("a bias", "bias", (True,), False),
        ),
        reads=READS,
        logs=logs.LOGS,
    ),
)
