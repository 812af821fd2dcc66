"""What torch looks at to choose a convolution's backend."""

from __future__ import annotations

import math

from rocmlab.model.call import strides_of
from rocmlab.model.case import Case
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core.dispatch import (
    EITHER,
    MIOPEN_FACTS,
    Dispatch,
    Facts,
    input_strides,
    suggests_channels_last,
)

INT32_MAX = 2**31 - 1


def _facts(case: Case) -> Facts:
    geometry, strides = Geometry.of(case), input_strides(case)
    weight = geometry.weight
    steps = strides_of(weight, case["layout" if case["weight_layout"] == "same" else "weight_layout"])
    if len(weight) == 3:  # torch makes 1-D input contiguous, and gives the weight a height of 1
        weight, steps = (*weight[:2], 1, weight[2]), (*steps[:2], steps[2] * weight[2], steps[2])
    last = suggests_channels_last(geometry.input, strides) or suggests_channels_last(weight, steps)
    return {
        "suggested": "channels_last" if last else "contiguous",
        "grouped": geometry.groups > 1,
        "dilated": max(geometry.dilation) > 1,
        "wide_index": max(math.prod(geometry.input[1:]), math.prod(geometry.output[1:])) > INT32_MAX,
    }


DISPATCH = Dispatch(
    {
        **MIOPEN_FACTS,
        "grouped": EITHER,  # groups is over 1
        "dilated": EITHER,  # a dilation is over 1
        "wide_index": EITHER,  # one sample of the input or the output has over INT32_MAX elements
    },
    _facts,
    switch="PYTORCH_MIOPEN_SUGGEST_NHWC",
)
