"""An ATen call in a worker: looking it up, and saying when the float64 method does not apply."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack
from typing import Any

from rocmlab.model.call import Call
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, one_line
from rocmlab.model.result import Check
from rocmlab.ops.conv.rounding import weight_roundings
from rocmlab.ops.core import general_judge, hardware
from rocmlab.ops.core.budget import Comparison, Unjudged, narrow_eps, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Named
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

PRODUCT_NAME = re.compile(
    r"(^|_|add|b|sp)(mm|mv)(_|$)|matmul|einsum|dot|conv(?!ert)|rnn|^(lstm|gru)|(^|_)(bi|tri)?linear(?!\dd)"
    r"|attention|transformer|cdist|linalg_(?!vector)"
)
_CONVOLUTION_NAME = re.compile(r"conv(?!ert)")
_FUSED_ATTENTION_NAME = re.compile(r"(flash|efficient|cudnn)_attention")


def _product_error(prepared: PreparedCall, result: str, terms: float) -> float:
    """The further error allowed in a result, over the size of its partial sums."""
    name, arch = prepared.case["function"].split(".")[1], hardware.arch(prepared.device)
    given = [t for t in prepared.tensors.values() if t.is_floating_point() and t.dim()]
    if not (given and arch.startswith("gfx") and PRODUCT_NAME.search(name)) or _FUSED_ATTENTION_NAME.search(
        name
    ):
        return 0.0
    dtype, rough, convolves = given[0].dtype, 0.0, bool(_CONVOLUTION_NAME.search(name))
    gradient = result.startswith("grad_") or "backward" in name
    if convolves and gradient and narrow_eps(dtype):
        hardware.note_allowance(prepared, "16-bit sums")
        rough = narrow_eps(dtype) * math.sqrt(weight_roundings(arch, dtype, len(given[0]), terms))
    if not hardware.is_mi200_float16(prepared, dtype):
        return rough + hardware.rdna3_error(prepared, dtype, terms)
    cut = hardware.cuts_factors(hardware.ROCBLAS_ALT_VARIABLE, gradient or prepared.in_backward)
    if convolves:  # to MIOpen a transposed one is a gradient
        transposed = "transpose" in name or prepared.call.arguments[6:7] == (True,)
        cut = cut or hardware.cuts_factors(hardware.MIOPEN_ALT_VARIABLE, gradient or transposed)
    if not cut:  # the rule for 16-bit intermediates covers what flushing usually loses
        return rough
    hardware.note_allowance(prepared, "bfloat16 factors")
    return rough + hardware.CUT_ERROR


SOLVER_LIMIT = 20  # eps, as in LAPACK's own tests
_GENERAL_EIG_NAME = re.compile(r"linalg_eig(vals)?$")
_JACOBI_NAME = re.compile(r"svd|linalg_(eigh|eigvalsh|pinv|cond)|nuclear_norm")


def _solver_error(prepared: PreparedCall) -> float:
    """The further error allowed in a result, over its size."""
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
LIBRARY_FAILURE = re.compile(
    r"MKL|BLAS_|SOLVER_|FFT_|CUDNN_|miopen|(HIP|CUDA) error|AcceleratorError|INTERNAL ASSERT"
)


def _require_kernel(function: str) -> None:
    _, name, overload = function.split(".")
    packet: Any = getattr(torch.ops.aten, name, None)
    known = packet.overloads() if hasattr(packet, "overloads") else []
    # TorchScript's own operators, on lists and text, share the namespace and have no kernels.
    known = [one for one in known if torch._C._dispatch_has_kernel(getattr(packet, one).name())]
    if overload not in known:
        others = f"; it has {', '.join(f'aten.{name}.{one}' for one in known)}" if known else ""
        raise LabError(f"torch {torch.__version__} has no tensor operator {function}{others}")


def prepare(case: Case, call: Call, device: torch.device, cleanup: ExitStack) -> PreparedCall:
    _require_kernel(case["function"])
    return PreparedCall(case, call, device, cleanup)


def why_unjudged(function: str) -> str:
    names = (function.split(".")[1], function.partition(".")[2])
    return next(
        (why for form, why in _UNJUDGED_REASONS.items() if any(re.fullmatch(form, n) for n in names)), ""
    )


def _extra_error(prepared: PreparedCall, result: str, terms: float) -> float:
    return _product_error(prepared, result, terms) + _solver_error(prepared)


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    function = prepared.case["function"]
    if why := why_unjudged(function):
        raise Unjudged(why)
    if re.match(r"aten\._[cp]dist_backward", function) and math.inf in prepared.call.arguments:
        raise Unjudged("it looks for the difference that equals a rounded distance, which float64 never does")
    outputs = [value for name, value in got.items() if name.startswith("output_") and torch.is_tensor(value)]
    if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in outputs):
        raise Unjudged("its output is not a dense tensor")
    if not prepared.call.then:
        prepared.details["dtypes"] = [
            str(getattr(value, "dtype", "")).removeprefix("torch.")
            for name, value in got.items()
            if name.startswith("output_")
        ]
    pointwise = torch.Tag.pointwise in prepared.function.tags
    return general_judge.judge(prepared, got, pointwise and not prepared.call.leaves, _extra_error)


def unsupported_reason(prepared: PreparedCall, error: Exception) -> str:
    """An exception is a finding only if the call is valid, or if a library fails beneath it."""
    said = one_line(error)
    if LIBRARY_FAILURE.search(said):
        return ""
    if NO_SUCH_KERNEL.search(said):
        return said
    try:
        prepared.reference(general_judge.reference_inputs(prepared))
    except Exception:
        return f"torch refuses this call, in float64 on the CPU too: {said}"
    return ""


DEVIATIONS = 8  # of a sample's mean. Chance exceeds that about once in 1e15 samples
LEAST_FOR_VARIANCE = 256  # numbers, for their spread to be judged


def _check_mean(name: str, numbers: Any, mean: float, deviation: float, rounding: float) -> Check:
    # The second term is for few numbers, or rare ones, whose mean is not yet normal.
    budget = DEVIATIONS * deviation / math.sqrt(len(numbers)) + DEVIATIONS**2 / 2 / len(numbers) + rounding
    seen = float(numbers.mean())
    if not math.isfinite(seen):
        return Check(name, False, note="not finite")
    passed = abs(seen - mean) <= budget
    return Check(
        name, passed, abs(seen - mean), budget, "" if passed else f"{seen:.3g} where {mean:.3g} is right"
    )


def _check_share_of_ones(numbers: Any, p: float) -> Check:
    return _check_mean("share of ones", numbers.flatten(), p, math.sqrt(p * (1 - p)), 2.0**-8)


def _check_dropout(given: Named, results: list[Any]) -> list[Check]:
    output, kept = results[0], results[1].cpu()
    p = given["p"] if given["train"] is not False else 0.0
    true = wide(given["input"]) * kept * (1 / (1 - p) if p < 1 else 0)
    comparison = Comparison("output", output.dtype)
    return [
        comparison.add(wide(output), true, comparison.limits.eps * true.abs()).check,
        _check_share_of_ones(kept.double(), 1 - p),
    ]


def _check_integers(drawn: Any, low: int, high: int) -> list[Check]:
    shares = (drawn.cpu().double().flatten() - low + 0.5) / (high - low)
    inside = bool(shares.min() >= 0 and shares.max() <= 1)
    return [_range_check(inside), _check_mean("mean", shares, 0.5, 1 / math.sqrt(12), 0)]


def _range_check(inside: bool) -> Check:
    return Check("range", inside, note="" if inside else "a number lies outside its distribution")


def judge_random(stem: str, given: Named, results: list[Any]) -> list[Check]:
    """`given` has every argument by name."""
    if stem == "native_dropout":
        return _check_dropout(given, results)
    kind, drawn = stem.removesuffix("_like"), results[0]
    if kind == "bernoulli" and isinstance(given.get("p"), float):
        return [_check_share_of_ones(wide(drawn), given["p"])]
    if kind in ("uniform", "rand"):
        start, width = given.get("from", 0.0), given.get("to", 1.0) - given.get("from", 0.0)
        mean, deviation, fourth, reach = start + width / 2, width / math.sqrt(12), 1.8, math.sqrt(3)
    elif kind == "randint":
        return _check_integers(drawn, given.get("low", 0), given["high"])
    elif kind == "random" and given.get("to") is not None:
        return _check_integers(drawn, given.get("from", 0), given["to"])
    elif kind in ("normal", "randn"):
        mean, deviation, fourth, reach = given.get("mean", 0.0), given.get("std", 1.0), 3.0, DEVIATIONS
    else:
        raise Unjudged("it draws random numbers")
    if torch.is_tensor(mean) or torch.is_tensor(deviation) or not deviation or not drawn.is_floating_point():
        raise Unjudged("it draws random numbers")
    limits, numbers = torch.finfo(drawn.dtype), (wide(drawn).flatten() - mean) / deviation
    rounding = 2 * limits.eps * (abs(mean) + reach * deviation + limits.tiny) / deviation
    checks = [_range_check(bool(numbers.abs().max() <= reach + rounding))]
    checks.append(_check_mean("mean", numbers, 0, 1, rounding))
    if len(numbers) >= LEAST_FOR_VARIANCE:
        checks.append(
            _check_mean("variance", numbers.square(), 1, math.sqrt(fourth - 1), rounding * (2 + rounding))
        )
    return checks


LIBRARY = LIBRARY_FAILURE  # FORWARD
