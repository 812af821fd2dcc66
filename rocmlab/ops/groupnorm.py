"""Group norm, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import sizes, switch, whole_number
from rocmlab.model.call import Call, Code
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops import layernorm
from rocmlab.ops.core import norms, remedies, tensors
from rocmlab.ops.core.budget import narrow_eps, sum_error
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.real_calls import (
    Named,
    Piece,
    Reading,
    SliceChoice,
    fits_within,
    input_axes,
    layout_name,
    present,
    spaced_slices,
    wanted_outputs,
)
from rocmlab.ops.core.simplify import (
    ShrinkableNumber,
    ShrinkRules,
    shrinkable_numbers,
    with_groups,
    without_a_dimension,
)
from rocmlab.ops.core.spec import COMMON_AXES, Costs, Operator, in_three_dtypes

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (2, 64, 32, 32)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.MODE,
    tensors.VALUES,
    whole_number(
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
    """Compute group norm in plain torch, with the arguments of torch's own function."""
    x = input.reshape(len(input), num_groups, -1)
    var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    y = ((x - mean) * (var + eps).rsqrt()).view(input.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1)


def _group_count(case: Case) -> int:
    return int(case.get("groups") or math.gcd(32, case["shape"][1]))


def call(case: Case) -> Call:
    """Describe the call that a case stands for. Raise LabError if there is none."""
    tensors.require_rank(case, 2, 5, "N x C and up to three spatial sizes")
    channels, groups = case["shape"][1], _group_count(case)
    if channels % groups:
        raise LabError(f"{channels} channels cannot be split into {groups} groups")
    if math.prod(case["shape"]) == groups:
        raise LabError(f"with {groups} groups each has one value, and torch needs at least two")
    parameters = (Code("weight"), Code("bias")) if case["affine"] else (None, None)
    specs = layernorm.tensor_specs(case, (channels,), "weight", "bias")
    return Call(
        _TARGET.functions[0], specs, (Code("input"), groups, *parameters, case["eps"]), definition=group_norm
    )


def _budgets(prepared: PreparedCall, group_size: int, piece: Tensors) -> norms.Budgets:
    """Yield the budget of each result, for the float64 copies of a few whole groups."""
    dtype, (batch, channels) = prepared.tensors["input"].dtype, piece["input"].shape[:2]
    x, by_channel = piece["input"].view(batch, channels // group_size, group_size, -1), (1, -1, group_size, 1)
    weight = piece.get("weight", x.new_ones(channels)).view(by_channel)
    moments = norms.Moments(x, (2, 3), prepared.case["eps"], dtype, block=norms.BLOCK)
    # The operator returns its statistics in the input's dtype, and GPUs normalise with those.
    normal = norms.Normalised.of(moments, (2, 3), dtype, narrow_eps(dtype))
    bias = piece["bias"].view(by_channel) if "bias" in piece else 0 * weight
    yield from norms.output_budget(normal, weight, bias, sum_error(0, dtype))
    if "grad" in piece:
        grad = piece["grad"].view(x.shape)
        yield from norms.gradient_budgets(normal, weight, grad, dtype, x.numel() // channels)


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Check the results against float64, a few whole groups at a time."""
    group_size = prepared.case["shape"][1] // _group_count(prepared.case)
    along = dict.fromkeys(("weight", "bias", "grad_weight", "grad_bias"), 0)
    along.update(dict.fromkeys(("input", "grad", "output", "grad_input"), 1))

    def truth_of_piece(x: Any, groups: int, *rest: Any) -> Any:
        return group_norm(x, x.shape[1] // group_size, *rest)

    return norms.judge_in_pieces(
        prepared, got, along, partial(_budgets, prepared, group_size), group_size, truth_of_piece
    )


def _pieces(invstd: Any, reading: Reading, got: Named, aim: SliceChoice) -> Iterator[Piece]:
    """Yield the slice of a program's call that is judged: some groups of some samples.

    The parameters' gradients need the whole batch.
    """
    x, groups = reading.tensors["input"], reading.axes["groups"]
    first: Any = got.get("output", got.get("grad_input", x))
    element = aim.through(first)
    sizes = (1 if got.keys() & {"grad_weight", "grad_bias"} else len(x), groups)
    fits = fits_within(x.numel(), sizes, norms.LIVE_PIECE_FACTOR * aim.most)
    batch, kept_groups = spaced_slices(sizes, (element[0], element[1] * groups // x.shape[1]), fits)

    def cut(tensor: Any) -> Any:
        if tensor.dim() == 1:
            return tensor.unflatten(0, (groups, -1))[kept_groups].flatten()
        return tensor[batch].unflatten(1, (groups, -1))[:, kept_groups].flatten(1, 2)

    inputs = {name: cut(tensor) for name, tensor in reading.tensors.items()}
    got = {name: cut(tensor) for name, tensor in got.items()}
    axes = {"shape": tuple(inputs["input"].shape), "groups": len(range(groups)[kept_groups]), "strides": None}
    if invstd is not None:
        axes["eps"] = norms.infer_eps(inputs["input"], invstd.view(len(x), -1)[batch, kept_groups], True)
    yield Piece(axes, inputs, got, axes["shape"] == x.shape)


def _read_real_call(arguments: Named) -> Reading | None:
    """Read a program's call of the kernel, forward or backward. It is None if no case stands for it."""
    x, grad = arguments["input"], arguments.get("grad_out")
    if x.shape[:2] != (arguments["N"], arguments["C"]):
        return None
    parameters = layernorm.parameters_of(arguments, x.shape[1:2], ("weight", "bias"))
    axes = {
        **input_axes(x, layout_name(x)),
        "mode": "eval" if grad is None else "train",
        "groups": arguments["group"],
        "affine": bool(parameters),
        "eps": arguments.get("eps", 1e-5) or 1e-30,
    }
    gradients = wanted_outputs(
        [f"grad_{name}" for name in ("input", *parameters)], arguments.get("output_mask")
    )
    inputs, pieces = present(input=x, **parameters, grad=grad), partial(_pieces, arguments.get("rstd"))
    return Reading(axes, inputs, ["output"] if grad is None else gradients, pieces)


def _shrinkable_numbers(case: Case) -> list[ShrinkableNumber]:
    groups = _group_count(case)
    return [
        ShrinkableNumber(groups, 1, partial(with_groups, case, "groups", groups)),
        *shrinkable_numbers(case, "shape"),
    ]


OPERATORS = (
    Operator(
        "groupnorm",
        "Group norm",
        AXES,
        call,
        judge=judge,
        costs=Costs(
            bytes_moved=norms.bytes_moved,
            judged_at_once=lambda case: math.prod(case["shape"]) // _group_count(case),
        ),
        remedies=partial(remedies.usual_remedies, target=_TARGET),
        shrink_rules=ShrinkRules(
            _shrinkable_numbers,
            partial(without_a_dimension, first=2),
            {"mode": "eval", "affine": False},
            last=("affine",),
        ),
        smoke=in_three_dtypes("groupnorm", "Group norm", shape=(2, 64, 16, 16)),
        reads=dict.fromkeys(("native_group_norm", "native_group_norm_backward"), _read_real_call),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "float16", "bfloat16"]},
    ),
)
