"""RMS norm, forward and backward: layer norm without the mean or a bias."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.call import Call, Code
from rocmlab.model.case import Case
from rocmlab.ops import layernorm
from rocmlab.ops.core import remedies
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import in_three_dtypes

_TARGET = remedies.RemedyTarget("RMS norm", ("torch.nn.functional.rms_norm",))


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """Compute RMS norm in plain torch, with the arguments of torch's own function."""
    square = input.square().mean([*range(-len(normalized_shape), 0)], keepdim=True)
    y = input * (square + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def call(case: Case) -> Call:
    """Describe the call that a case stands for. Raise LabError if there is none."""
    shape = layernorm.normalised_shape(case)
    arguments = (Code("input"), shape, Code("weight") if case["affine"] else None, case["eps"])
    return Call(
        _TARGET.functions[0], layernorm.tensor_specs(case, shape, "weight"), arguments, definition=rms_norm
    )


OPERATORS = (
    replace(
        layernorm.OPERATOR,
        name="rmsnorm",
        title="RMS norm",
        call=call,
        judge=partial(layernorm.judge, centred=False),
        remedies=partial(remedies.usual_remedies, target=_TARGET),
        reads=dict.fromkeys(
            ("_fused_rms_norm", "_fused_rms_norm_backward"), partial(layernorm.read_real_call, False)
        ),
        smoke=in_three_dtypes("rmsnorm", "RMS norm", shape=(4, 40, 96)),
    ),
)
