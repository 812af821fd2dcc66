"""Group norm, forward and backward."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import sizes, switch, whole
from rocmlab.model.call import Call, Code
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops import layernorm
from rocmlab.ops.core import norms, remedies, tensors
from rocmlab.ops.core.budget import narrow, sum_error
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.smaller import Knob, Smaller, knobs_of, with_groups, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Operator, in_three_dtypes
from rocmlab.ops.core.trial import Tensors, Trial

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (2, 64, 32, 32)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.MODE,
    tensors.VALUES,
    whole(
        "groups", "Groups of channels. Default: the largest divisor of 32 that fits.", None, advanced=False
    ),
    switch("affine", "Learn a weight and a bias.", True),
    tensors.GRAD_LAYOUT,
    tensors.EPS,
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_TARGET = replace(
    layernorm.TARGET, what="group norm", functions=("torch.nn.functional.group_norm",), images=True
)


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = input.reshape(len(input), num_groups, -1)
    var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    y = ((x - mean) * (var + eps).rsqrt()).view(input.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1)


def _groups(case: Case) -> int:
    return int(case.get("groups") or math.gcd(32, case["shape"][1]))


def call(case: Case) -> Call:
    tensors.require_rank(case, 2, 5, "N x C and up to three spatial sizes")
    channels, groups = case["shape"][1], _groups(case)
    if channels % groups:
        raise LabError(f"{channels} channels cannot be split into {groups} groups")
    if math.prod(case["shape"]) == groups:
        raise LabError(f"with {groups} groups each has one value, and torch needs at least two")
    parameters = (Code("weight"), Code("bias")) if case["affine"] else (None, None)
    specs = layernorm.specs(case, (channels,), "weight", "bias")
    return Call(
        _TARGET.functions[0], specs, (Code("input"), groups, *parameters, case["eps"]), definition=group_norm
    )


def _budgets(trial: Trial, size: int, piece: Tensors) -> norms.Budgets:
    dtype, (batch, channels) = trial.tensors["input"].dtype, piece["input"].shape[:2]
    x, each = piece["input"].view(batch, channels // size, size, -1), (1, -1, size, 1)
    weight = piece.get("weight", x.new_ones(channels)).view(each)
    moments = norms.Moments(x, (2, 3), trial.case["eps"], dtype, block=norms.BLOCK)
    # The operator returns its statistics in the input's dtype, and GPUs normalise with those.
    normal = norms.Normalised.of(moments, (2, 3), dtype, narrow(dtype))
    bias = piece["bias"].view(each) if "bias" in piece else 0 * weight
    yield from norms.output_budget(normal, weight, bias, sum_error(0, dtype))
    if "grad" in piece:
        grad = piece["grad"].view(x.shape)
        yield from norms.gradient_budgets(normal, weight, grad, dtype, x.numel() // channels)


def judge(trial: Trial, got: Tensors) -> list[Check]:
    """A few whole groups at a time."""
    size = trial.case["shape"][1] // _groups(trial.case)
    along = dict.fromkeys(("weight", "bias", "grad_weight", "grad_bias"), 0)
    along.update(dict.fromkeys(("input", "grad", "output", "grad_input"), 1))

    def of_piece(x: Any, groups: int, *rest: Any) -> Any:
        return group_norm(x, x.shape[1] // size, *rest)

    return norms.judge_in_pieces(trial, got, along, partial(_budgets, trial, size), size, of_piece)


def _knobs(case: Case) -> list[Knob]:
    groups = _groups(case)
    return [Knob(groups, 1, partial(with_groups, case, "groups", groups)), *knobs_of(case, "shape")]


OPERATORS = (
    Operator(
        "groupnorm",
        "Group norm",
        AXES,
        call,
        judge=judge,
        bytes_moved=norms.bytes_moved,
        remedies=partial(remedies.usual_remedies, target=_TARGET),
        smaller=Smaller(
            _knobs,
            partial(without_a_dimension, first=2),
            {"mode": "eval", "affine": False},
            last=("affine",),
        ),
        smoke=in_three_dtypes("groupnorm", "Group norm", shape=(2, 64, 16, 16)),
        judged_at_once=lambda case: math.prod(case["shape"]) // _groups(case),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "float16", "bfloat16"]},
    ),
)
