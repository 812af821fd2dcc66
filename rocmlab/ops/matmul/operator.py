"""The axes of a matrix product."""

from __future__ import annotations

from contextlib import ExitStack

from rocmlab.model.axes import choice, sizes, switch, whole
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core import tensors
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Trial
from rocmlab.ops.matmul import logs

AXES = (
    sizes("shape", "M x K x N.", (64, 64, 64)),
    tensors.DTYPE,
    whole("batch", "A batch of products.", None),
    switch("bias", "Add a bias.", False),
    choice("layout", "Memory order of the input.", "contiguous", "column_major", "strided"),
    choice("other_layout", "Memory order of the other matrix.", "contiguous", "column_major", "strided"),
    whole("lead", "Leading dimension of the input.", None),
    whole("other_lead", "Leading dimension of the other matrix.", None),
    choice("library", "The preferred GPU library.", "default", "cublas", "cublaslt", "ck"),
    switch("tf32", "Allow TF32 arithmetic.", False),
    tensors.MODE,
    tensors.VALUES,
    *COMMON_AXES,
)


def validate(case: Case) -> None:
    tensors.validate_input(case, 3, 3, "M x K x N")


def trial(case: Case, device: torch.device, cleanup: ExitStack) -> Trial:
    raise LabError("matmul cases can be listed, and not run")


OPERATORS = (Operator("matmul", "Matrix product", AXES, trial, validate, lambda case: 0, logs=logs.LOGS),)
