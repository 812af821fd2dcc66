"""What torch looks at to choose batch norm's backend."""

from __future__ import annotations

from rocmlab.model.call import strides_of
from rocmlab.model.case import Case
from rocmlab.ops.conv import dispatch as conv
from rocmlab.ops.core.dispatch import (
    EITHER,
    FLOATS,
    MIOPEN_FACTS,
    Dispatch,
    Facts,
    input_strides,
    suggests_channels_last,
)


def _facts(case: Case) -> Facts:
    strides = input_strides(case)
    suggested = "channels_last" if suggests_channels_last(case["shape"], strides) else "contiguous"
    mixed = case["param_dtype"] == "mixed" and case["dtype"] != "float64"
    return {
        "suggested": suggested,
        "plain": strides == strides_of(case["shape"], suggested),
        "weight_dtype": "float32" if mixed else case["dtype"],
        "conv_switch_set": case.env.get(conv.DISPATCH.switch) is not None,
    }


DISPATCH = Dispatch(
    {
        **MIOPEN_FACTS,
        "affine": EITHER,
        "backward": EITHER,
        "weight_dtype": FLOATS,  # of the parameters
        "plain": EITHER,  # the input has exactly the strides of the suggested layout
        "conv_switch_set": EITHER,  # convolution's variable is set
    },
    _facts,
    switch="PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM",
    compiles="batchnorm",
)
