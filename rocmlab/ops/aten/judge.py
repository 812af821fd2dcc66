"""The judge of any ATen call in a worker.

Most calls go to the general judge. This module says when that method does not apply, and what products and
iterative solvers may lose beyond it. An operator that draws random numbers is judged by whether they look
like their distribution.
"""

from __future__ import annotations

import math
import re
from contextlib import ExitStack, suppress
from typing import Any

from rocmlab.model.call import Call
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, one_line
from rocmlab.model.result import Check
from rocmlab.ops.aten import product_judge
from rocmlab.ops.aten.product_references import OFFSETS_POSITION, PRODUCT_REFERENCES
from rocmlab.ops.conv.rounding import weight_roundings
from rocmlab.ops.core import general_judge, hardware
from rocmlab.ops.core.budget import DEVIATIONS, Comparison, Unjudged, check_mean, narrow_eps, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.real_calls import Named

# The operators that a library of products serves.
PRODUCT_NAME = re.compile(
    r"(^|_|add|b|sp)(mm|mv)(_|$)|matmul|einsum|dot|conv(?!ert)|rnn|^(lstm|gru)|(^|_)(bi|tri)?linear(?!\dd)"
    r"|attention|transformer|cdist|linalg_(?!vector)"
)
# These add `beta` times their first argument to a product. With a `beta` of 0 it may hold anything.
ADDS_INPUT = r"_?(b?add(b?mm|mv|r))(_activation)?"
_CONVOLUTION_NAME = re.compile(r"conv(?!ert)")
_FUSED_ATTENTION_NAME = re.compile(r"(flash|efficient|cudnn)_attention")

SOLVER_LIMIT = 20  # in units of eps, as in LAPACK's own tests
_GENERAL_EIG_NAME = re.compile(r"linalg_eig(vals)?$")
_JACOBI_NAME = re.compile(r"svd|linalg_(eigh|eigvalsh|pinv|cond)|nuclear_norm")

LEAST_FOR_VARIANCE = 256  # the fewest numbers whose variance is judged

# Why the float64 method cannot judge an operator, by a pattern for its name.
_UNJUDGED_REASONS = {
    r"(new_)?empty\w*|resize(_as)?_|_resize_output_?": "its output is memory that nothing has written",
    r"\w*as_strided\w*|_reshape_alias\w*|set_?|view(_copy)?\.dtype|is_set_to|(sym_)?(stride|storage_offset)"
    r"|is_contiguous": "its result depends on how the numbers lie in memory, which copies do not keep",
    r"nextafter_?|hash_tensor": "its result depends on the dtype's own bits",
}
# Torch's ways of saying that it has no such kernel.
NO_SUCH_KERNEL = re.compile(
    r"NotImplementedError|not (currently |yet )?(supported|implemented)|[Uu]nsupported|n.t support"
    r"|only supports?|[Ee]xpected .*(dtype|type)|must (be|have) .*(dtype|type)"
    r"|requires? .*(compiling|MAGMA|LAPACK)|without overflow|powers of two"
)
# The signs that a library beneath torch has failed, or torch itself.
LIBRARY_FAILURE = re.compile(
    r"MKL|BLAS_|SOLVER_|FFT_|CUDNN_|miopen|(HIP|CUDA) error|AcceleratorError|INTERNAL ASSERT"
)


def _product_error(prepared: PreparedCall, result: str, terms: float) -> float:
    """Return what AMD's libraries of products lose by design, over the size of a result's partial sums."""
    name = prepared.case["function"].split(".")[1]
    arch = hardware.arch(prepared.device)
    operands = [t for t in prepared.tensors.values() if t.is_floating_point() and t.dim()]
    if not (operands and arch.startswith("gfx") and PRODUCT_NAME.search(name)):
        return 0.0
    if _FUSED_ATTENTION_NAME.search(name):  # these have kernels of their own
        return 0.0
    dtype = operands[0].dtype
    is_convolution = bool(_CONVOLUTION_NAME.search(name))
    is_gradient = result.startswith("grad_") or "backward" in name
    error = 0.0
    if is_convolution and is_gradient and narrow_eps(dtype):
        hardware.note_allowance(prepared, "16-bit sums")
        error = narrow_eps(dtype) * math.sqrt(weight_roundings(arch, dtype, len(operands[0]), terms))
    if not hardware.is_mi200_float16(prepared, dtype):
        return error + hardware.rdna3_error(prepared, dtype, terms)
    cut = hardware.cuts_factors(hardware.ROCBLAS_ALT_VARIABLE, is_gradient or prepared.in_backward)
    if is_convolution:  # to MIOpen a transposed one is a gradient
        transposed = "transpose" in name or prepared.call.arguments[6:7] == (True,)
        cut = cut or hardware.cuts_factors(hardware.MIOPEN_ALT_VARIABLE, is_gradient or transposed)
    if not cut:  # the rule for 16-bit intermediates covers what flushing usually loses
        return error
    hardware.note_allowance(prepared, "bfloat16 factors")
    return error + hardware.CUT_ERROR


def _solver_error(prepared: PreparedCall) -> float:
    """Return what an iterative solver may lose, over a result's size.

    Its error grows faster with the size of the matrix than a sum's does.
    """
    name = prepared.case["function"].split(".")[1]
    general = bool(_GENERAL_EIG_NAME.search(name))
    if not (general or (_JACOBI_NAME.search(name) and hardware.arch(prepared.device))):
        return 0.0
    matrix = next((t for t in prepared.tensors.values() if t.dim() > 1), None)
    if matrix is None or not (matrix.is_floating_point() or matrix.is_complex()):
        return 0.0
    n: int = min(matrix.shape[-2:])
    limit: float = SOLVER_LIMIT * min(torch.finfo(matrix.dtype).eps, 2.0**-23)
    if general:  # the limit is relative to the matrix's norm, which is some √n of its elements
        return limit * math.sqrt(n)
    hardware.note_allowance(prepared, "Jacobi rotations")  # each sweep turns every vector n times
    return limit * n


def _extra_error(prepared: PreparedCall, result: str, terms: float) -> float:
    return _product_error(prepared, result, terms) + _solver_error(prepared)


def _require_kernel(function: str) -> None:
    """Raise LabError, with the overloads that it does have, if this torch has no such tensor operator."""
    _, name, overload = function.split(".")
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    # TorchScript's own operators, on lists and text, share the namespace and have no kernels.
    known = [other for other in overloads if torch._C._dispatch_has_kernel(getattr(packet, other).name())]
    if overload not in known:
        others = f"; it has {', '.join(f'aten.{name}.{other}' for other in known)}" if known else ""
        raise LabError(f"torch {torch.__version__} has no tensor operator {function}{others}")


def prepare(case: Case, call: Call, device: torch.device, cleanup: ExitStack) -> PreparedCall:
    """Build the call's inputs, once this torch is seen to have its operator."""
    _require_kernel(case["function"])
    prepared = PreparedCall(case, call, device, cleanup)
    if case["function"].split(".")[1] in OFFSETS_POSITION:
        with suppress(KeyError):  # torch refuses a call that lacks a matrix
            if problem := product_judge.offsets_problem(product_judge.arguments_by_name(prepared)):
                raise LabError(f"{problem}, and a kernel would read outside its matrices")
    return prepared


def why_unjudged(function: str) -> str:
    """Return why the float64 method cannot judge this operator. The text is empty if it can."""
    name, with_overload = function.split(".")[1], function.partition(".")[2]
    for pattern, reason in _UNJUDGED_REASONS.items():
        if re.fullmatch(pattern, name) or re.fullmatch(pattern, with_overload):
            return reason
    return ""


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Check a call's results with the general judge, or raise Unjudged where that would prove nothing."""
    function = prepared.case["function"]
    if why := why_unjudged(function):
        raise Unjudged(why)
    if re.match(r"aten\._[cp]dist_backward", function) and math.inf in prepared.call.arguments:
        raise Unjudged("it looks for the difference that equals a rounded distance, which float64 never does")
    outputs = [value for name, value in got.items() if name.startswith("output_")]
    if any(
        t.layout != torch.strided or t.is_nested or t.is_quantized for t in filter(torch.is_tensor, outputs)
    ):
        raise Unjudged("its output is not a dense tensor")
    if not prepared.call.judged_form:  # a workaround in a wider dtype converts the outputs back to these
        prepared.details["dtypes"] = [str(getattr(t, "dtype", "")).removeprefix("torch.") for t in outputs]
    name = function.split(".")[1]
    if name in PRODUCT_REFERENCES and not prepared.call.leaves:
        return product_judge.judge(prepared, got, _extra_error)
    if re.fullmatch(ADDS_INPUT, name.rstrip("_")) and prepared.call.keywords.get("beta") == 0:
        prepared.unread = [*prepared.tensors][:1]
    pointwise = torch.Tag.pointwise in prepared.function.tags
    return general_judge.judge(prepared, got, pointwise and not prepared.call.leaves, _extra_error)


def unsupported_reason(prepared: PreparedCall, error: Exception) -> str:
    """Return why an exception means only that the call is unsupported. It is empty for a finding.

    An exception is a finding only if the call is valid, or if a library fails beneath it.
    """
    message = one_line(error)
    if LIBRARY_FAILURE.search(message):
        return ""
    if NO_SUCH_KERNEL.search(message):
        return message
    try:
        prepared.reference(general_judge.reference_inputs(prepared))
    except Exception:
        return f"torch refuses this call, in float64 on the CPU too: {message}"
    return ""


def _check_share_of_ones(numbers: Any, p: float) -> Check:
    return check_mean("share of ones", numbers.flatten(), p, math.sqrt(p * (1 - p)), 2.0**-8)


def _check_dropout(arguments: Named, results: list[Any]) -> list[Check]:
    """Check that the output follows from the mask, and that the mask keeps the right share."""
    output, kept = results[0], results[1].cpu()
    p = arguments["p"] if arguments["train"] is not False else 0.0
    true = wide(arguments["input"]) * kept * (1 / (1 - p) if p < 1 else 0)
    comparison = Comparison("output", output.dtype)
    return [
        comparison.add(wide(output), true, comparison.limits.eps * true.abs()).check,
        _check_share_of_ones(kept.double(), 1 - p),
    ]


def _check_integers(drawn: Any, low: int, high: int) -> list[Check]:
    """Check that whole numbers look uniform from `low` up to, but without, `high`."""
    shares = (drawn.cpu().double().flatten() - low + 0.5) / (high - low)
    inside = bool(shares.min() >= 0 and shares.max() <= 1)
    return [_range_check(inside), check_mean("mean", shares, 0.5, 1 / math.sqrt(12), 0)]


def _range_check(inside: bool) -> Check:
    return Check("range", inside, note="" if inside else "a number lies outside its distribution")


def _check_sample(drawn: Any, mean: Any, deviation: Any, kurtosis: float, reach: float) -> list[Check]:
    """Check a floating sample's range, mean and variance. No number lies beyond `reach` deviations."""
    if torch.is_tensor(mean) or torch.is_tensor(deviation) or not deviation or not drawn.is_floating_point():
        raise Unjudged("it draws random numbers")
    limits = torch.finfo(drawn.dtype)
    numbers = (wide(drawn).flatten() - mean) / deviation
    rounding = 2 * limits.eps * (abs(mean) + reach * deviation + limits.tiny) / deviation
    checks = [
        _range_check(bool(numbers.abs().max() <= reach + rounding)),
        check_mean("mean", numbers, 0, 1, rounding),
    ]
    if len(numbers) >= LEAST_FOR_VARIANCE:
        square_rounding = rounding * (2 + rounding)
        checks.append(check_mean("variance", numbers.square(), 1, math.sqrt(kurtosis - 1), square_rounding))
    return checks


def judge_random(stem: str, arguments: Named, results: list[Any]) -> list[Check]:
    """Check that a random operator's numbers look like their distribution, or raise Unjudged.

    `stem` is the operator's name without an in-place form's underscore. `arguments` has them all by name.
    """
    if stem == "native_dropout":
        return _check_dropout(arguments, results)
    kind, drawn = stem.removesuffix("_like"), results[0]
    if kind == "bernoulli" and isinstance(arguments.get("p"), float):
        return [_check_share_of_ones(wide(drawn), arguments["p"])]
    if kind in ("uniform", "rand"):
        start = arguments.get("from", 0.0)
        width = arguments.get("to", 1.0) - start
        return _check_sample(drawn, start + width / 2, width / math.sqrt(12), 1.8, math.sqrt(3))
    if kind == "randint":
        return _check_integers(drawn, arguments.get("low", 0), arguments["high"])
    if kind == "random" and arguments.get("to") is not None:
        return _check_integers(drawn, arguments.get("from", 0), arguments["to"])
    if kind in ("normal", "randn"):
        return _check_sample(drawn, arguments.get("mean", 0.0), arguments.get("std", 1.0), 3.0, DEVIATIONS)
    raise Unjudged("it draws random numbers")
