"""The ATen calls that a library of products serves, and what AMD's lose in them by design."""

from __future__ import annotations

import math
import re

from rocmlab.ops.conv.rounding import weight_roundings
from rocmlab.ops.core import hardware
from rocmlab.ops.core.budget import narrow
from rocmlab.ops.core.trial import Trial

MULTIPLIES = re.compile(
    r"(^|_|add|b|sp)(mm|mv)(_|$)|matmul|einsum|dot|conv(?!ert)|rnn|^(lstm|gru)|(^|_)(bi|tri)?linear(?!\dd)"
    r"|attention|transformer|cdist|linalg_(?!vector)"
)
_CONVOLVES = re.compile(r"conv(?!ert)")
_OWN_KERNELS = re.compile(r"(flash|efficient|cudnn)_attention")


def roughness(trial: Trial, result: str, terms: float) -> float:
    """The further error allowed in a result, over the size of its partial sums."""
    name, arch = trial.case["function"].split(".")[1], hardware.arch(trial.device)
    given = [t for t in trial.tensors.values() if t.is_floating_point() and t.dim()]
    if not (given and arch.startswith("gfx") and MULTIPLIES.search(name)) or _OWN_KERNELS.search(name):
        return 0.0
    dtype, rough, convolves = given[0].dtype, 0.0, bool(_CONVOLVES.search(name))
    gradient = result.startswith("grad_") or "backward" in name
    if convolves and gradient and narrow(dtype):
        hardware.allow(trial, "16-bit sums")
        rough = narrow(dtype) * math.sqrt(weight_roundings(arch, dtype, len(given[0]), terms))
    if not hardware.is_mi200_float16(trial, dtype):
        return rough + hardware.rdna3_error(trial, dtype, terms)
    cut = hardware.cuts_factors(hardware.ROCBLAS, gradient or trial.in_backward)
    if convolves:  # to MIOpen a transposed one is a gradient
        transposed = "transpose" in name or trial.call.arguments[6:7] == (True,)
        cut = cut or hardware.cuts_factors(hardware.MIOPEN, gradient or transposed)
    if not cut:  # the rule for 16-bit intermediates covers what flushing usually loses
        return rough
    hardware.allow(trial, "bfloat16 factors")
    return rough + hardware.CUT_ERROR
