"""What torch's dispatch looks at in a call: the facts that the rules in data/dispatch.toml test."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Union

from rocmlab.model.case import UNSET, Case, Env
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core.tensors import strides_of

Value = Union[bool, int, str]

SWITCHES = {"batchnorm": "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "conv": "PYTORCH_MIOPEN_SUGGEST_NHWC"}
OPS = (*SWITCHES, "eig", "eigvals", "eigh", "eigvalsh")
CPU_SHORTCUT_ROWS = 2048  # where torch up to 2.9 stops solving eig on the CPU
INT32_MAX = 2**31 - 1

_EITHER = (True, False)
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# The values that a rule may ask of each fact. Those without a comment are axes.
LEGAL: Mapping[str, tuple[Value, ...]] = {
    **dict.fromkeys(("vendor", "affine", "backward"), _EITHER),
    "dtype": _FLOATS,
    "mode": ("train", "eval"),
    "via": ("device", "cpu"),
    "library": ("default", "cusolver", "magma"),
    "dimensions": (2, 3, 4, 5),  # of the input
    "weight_dtype": _FLOATS,  # of batch norm's parameters
    "suggested": ("contiguous", "channels_last"),  # by the strides of the input, or of a convolution's weight
    "plain": _EITHER,  # the input has exactly the strides of the suggested layout
    "switch": ("0", "1", UNSET),  # the operator's own channels_last variable
    "switch_ignored": _EITHER,  # that variable is set to something else
    "conv_switch_set": _EITHER,  # convolution's variable is set
    "grouped": _EITHER,  # groups is over 1
    "dilated": _EITHER,  # a dilation is over 1
    "wide_index": _EITHER,  # one sample of the input or the output has over INT32_MAX elements
    "small": _EITHER,  # the matrix has at most CPU_SHORTCUT_ROWS rows
    "magma": _EITHER,  # the build has MAGMA; neither, if that is not known
    "backend": ("miopen", "native", "magma", "hipsolver", "error", "unknown"),  # as already predicted
}


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As `Tensor.suggest_memory_format`, which is not `is_contiguous`: it allows gaps, and breaks ties."""
    if len(shape) not in (4, 5) or not strides[1]:
        return False
    least = 0
    for dimension in (1, *range(len(shape) - 1, 1, -1)):
        if strides[dimension] < least:
            return False
        least = strides[dimension] * shape[dimension]
    return strides[0] >= least != strides[1]


def _layout(channels_last: bool) -> str:
    return "channels_last" if channels_last else "contiguous"


def _batchnorm(case: Case, strides: Sequence[int]) -> dict[str, Value]:
    suggested = _layout(suggests_channels_last(case["shape"], strides))
    mixed = case["param_dtype"] == "mixed" and case["dtype"] != "float64"
    return {
        "suggested": suggested,
        "plain": tuple(strides) == strides_of(case["shape"], suggested),
        "weight_dtype": "float32" if mixed else case["dtype"],
    }


def _conv(case: Case, strides: Sequence[int]) -> dict[str, Value]:
    geometry = Geometry.of(case)
    weight = geometry.weight
    steps = strides_of(weight, case["layout" if case["weight_layout"] == "same" else "weight_layout"])
    if len(weight) == 3:  # torch makes 1-D input contiguous, and gives the weight a height of 1
        weight, steps = (*weight[:2], 1, weight[2]), (*steps[:2], steps[2] * weight[2], steps[2])
    last = suggests_channels_last(geometry.input, strides) or suggests_channels_last(weight, steps)
    return {
        "suggested": _layout(last),
        "grouped": geometry.groups > 1,
        "dilated": max(geometry.dilation) > 1,
        "wide_index": max(math.prod(geometry.input[1:]), math.prod(geometry.output[1:])) > INT32_MAX,
    }


def facts_of(case: Case, env: Env) -> dict[str, Value]:
    shape = case["shape"]
    facts: dict[str, Value] = {**case.axes, "dimensions": len(shape)}
    if case.op not in SWITCHES:
        return {**facts, "small": shape[-1] <= CPU_SHORTCUT_ROWS}
    given = env.get(SWITCHES[case.op])
    strides = case.get("strides") or strides_of(shape, case["layout"])
    return {
        **facts,
        **(_conv if case.op == "conv" else _batchnorm)(case, strides),
        "switch": given if given in ("0", "1") else UNSET,
        "switch_ignored": given not in ("0", "1", None),
        "conv_switch_set": env.get(SWITCHES["conv"]) is not None,
    }
