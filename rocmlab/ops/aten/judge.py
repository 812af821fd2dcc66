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
from rocmlab.ops.aten import products, solvers
from rocmlab.ops.core import spread
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.trial import Tensors, Trial

_UNJUDGED = {
    r"(new_)?empty\w*|resize(_as)?_|_resize_output_?": "its output is memory that nothing has written",
    r"\w*as_strided\w*|_reshape_alias\w*|set_?|view(_copy)?\.dtype|is_set_to|(sym_)?(stride|storage_offset)"
    r"|is_contiguous": "its result depends on how the numbers lie in memory, which copies do not keep",
    r"nextafter_?|hash_tensor": "its result depends on the dtype's own bits",
}
# Torch's ways of saying that it has no such kernel.
REFUSED = re.compile(
    r"NotImplementedError|not (currently |yet )?(supported|implemented)|[Uu]nsupported|n.t support"
    r"|only supports?|[Ee]xpected .*(dtype|type)|must (be|have) .*(dtype|type)"
    r"|requires? .*(compiling|MAGMA|LAPACK)|without overflow|powers of two"
)
LIBRARY = re.compile(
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


def trial(case: Case, call: Call, device: torch.device, cleanup: ExitStack) -> Trial:
    _require_kernel(case["function"])
    return Trial(case, call, device, cleanup)


def why_unjudged(function: str) -> str:
    names = (function.split(".")[1], function.partition(".")[2])
    return next((why for form, why in _UNJUDGED.items() if any(re.fullmatch(form, n) for n in names)), "")


def _roughness(trial: Trial, result: str, terms: float) -> float:
    return products.roughness(trial, result, terms) + solvers.roughness(trial)


def judge(trial: Trial, got: Tensors) -> list[Check]:
    function = trial.case["function"]
    if why := why_unjudged(function):
        raise Unjudged(why)
    if re.match(r"aten\._[cp]dist_backward", function) and math.inf in trial.call.arguments:
        raise Unjudged("it looks for the difference that equals a rounded distance, which float64 never does")
    outputs = [value for name, value in got.items() if name.startswith("output_") and torch.is_tensor(value)]
    if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in outputs):
        raise Unjudged("its output is not a dense tensor")
    if not trial.call.then:
        trial.details["dtypes"] = [
            str(getattr(value, "dtype", "")).removeprefix("torch.")
            for name, value in got.items()
            if name.startswith("output_")
        ]
    pointwise = torch.Tag.pointwise in trial.function.tags
    return spread.judge(trial, got, pointwise and not trial.call.leaves, _roughness)


def excuse(trial: Trial, error: Exception) -> str:
    """An exception is a finding only if the call is valid, or if a library fails beneath it."""
    said = one_line(error)
    if LIBRARY.search(said):
        return ""
    if REFUSED.search(said):
        return said
    try:
        trial.reference(spread.copies(trial))
    except Exception:
        return f"torch refuses this call, in float64 on the CPU too: {said}"
    return ""
