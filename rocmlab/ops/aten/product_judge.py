"""The judge of the scaled and the grouped products: each element is a sum, and has a sum's budget."""

from __future__ import annotations

import math
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core import general_judge, hardware
from rocmlab.ops.core.budget import (
    TF32_ERROR,
    Comparison,
    Unjudged,
    malformed_check,
    narrow_eps,
    sum_error,
    wide,
)
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.real_calls import Named

# A GPU's float8 instructions keep about 13 bits of a sum, until the kernel adds it to one in float32.
FLOAT8_SUM_ERROR = 2.0**-8
# With `use_fast_accum` it never does. Each term then loses half of the 13th bit of a sum that is, on average,
# half of the result. Where the terms have both signs, their losses mostly cancel.
FAST_SUM_LEAN, FAST_SUM_WALK = 2.0**-15, 2.0**-17


def offsets_problem(arguments: Named) -> str:
    """Return why a grouped product's offsets do not divide its matrices. The text is empty if they do."""
    a, b = arguments["self"], arguments["mat2"]
    offs: Any = arguments.get("offs")
    if not all(map(torch.is_tensor, (a, b, offs))) or offs.dim() != 1 or min(a.dim(), b.dim()) < 2:
        return ""  # it has none, or torch refuses the call
    length = len(a) if a.dim() < b.dim() else b.shape[-1] if b.dim() < a.dim() else len(b)
    ends = [0, *offs.tolist(), length]
    return "" if ends == sorted(ends) else f"its offsets do not rise from 0 to at most {length:,}"


def arguments_by_name(prepared: PreparedCall) -> Named:
    """Return an ATen call's arguments by their names in its schema, without the defaults."""
    args, kwargs = prepared.arguments()
    return {**dict(zip((argument.name for argument in prepared.function._schema.arguments), args)), **kwargs}


def _relative_error(prepared: PreparedCall, arguments: Named, output: Any) -> float:
    """Return the error allowed in one element, over the size of its partial sums."""
    dtype, terms = arguments["self"].dtype, arguments["self"].shape[-1]
    # The product may be stored in 16 bits before it is scaled, or its parts or its bias are added.
    relative = sum_error(terms, dtype) + narrow_eps(output.dtype) + (TF32_ERROR if prepared.tf32 else 0)
    if dtype.itemsize == 1 and hardware.arch(prepared.device):
        hardware.note_allowance(prepared, "float8 sums")
        relative += FLOAT8_SUM_ERROR
    return relative


def _fast_sum_error(terms: int, true: Any, norm: Any) -> Any:
    """Return what `use_fast_accum` may lose, over a sum's size. A result that it ruins is a finding."""
    one_sign = (true.abs() / (norm * math.sqrt(terms))).nan_to_num(0, 0)  # 1 if all the terms are alike
    return (terms * (FAST_SUM_WALK + FAST_SUM_LEAN * one_sign)).clamp(max=general_judge.CAP)


def judge(prepared: PreparedCall, got: Tensors, extra_error: general_judge.ExtraError) -> list[Check]:
    """Check a product against its definition. `extra_error` is what the hardware may lose by design."""
    arguments, output = arguments_by_name(prepared), got["output_0"]
    if arguments["self"].dtype == torch.float64 and prepared.device.type == "cpu":
        raise Unjudged(general_judge.SAME_KERNEL)
    if arguments.get("scale_result") is not None and float(arguments["scale_result"]) != 1:
        raise Unjudged("it scales its result, which kernels do in different ways")
    inputs = general_judge.reference_inputs(prepared)
    true = prepared.reference(inputs)["output_0"]
    if malformed := malformed_check("output", output, true.shape, output.dtype):
        return [malformed]
    # The definition on the squares of the inputs gives the sum of the squares of each element's terms.
    squares = {name: t.square() if t.is_floating_point() else t for name, t in inputs.items()}
    norm, terms = prepared.reference(squares)["output_0"].sqrt(), arguments["self"].shape[-1]
    size = true.abs() + norm
    relative = _relative_error(prepared, arguments, output) + extra_error(prepared, "output", terms)
    if arguments.get("use_fast_accum") and hardware.arch(prepared.device):
        relative += _fast_sum_error(terms, true, norm)
    actual, comparison = wide(output), Comparison("output_0", output.dtype)
    if output.dtype.itemsize == 1:  # a kernel may saturate a float8 result
        true = true.where(actual.isnan(), true.clamp(comparison.limits.min, comparison.limits.max))
    return [comparison.add(actual, true, relative * size, size=size).check]
