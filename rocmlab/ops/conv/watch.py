"""A live convolution as the axes of a case."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.model.case import show
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import allows_tf32
from rocmlab.ops.core.watch import LiveCall, Watches, input_axes, layout, needs_grad

_FUNCTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]


def _short(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes[:1] if len(set(sizes)) == 1 else sizes)


def case_of(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *settings: bool,
) -> LiveCall:
    """The arguments are those of `aten::convolution`: batched, padded and cast as the kernel gets them."""
    first, second = weight.shape[:2]
    channels, out = (first, second * groups) if transposed else (second * groups, first)
    named, backward = layout(x), needs_grad(x, weight, bias)
    weight_layout = layout(weight, either=named if named != "strided" else "contiguous")
    sizes = {"kernel": weight.shape[2:], "stride": stride, "padding": padding, "dilation": dilation}
    axes = {
        **input_axes(x, named),
        "weight_layout": "same" if weight_layout == named else weight_layout,
        "mode": "train" if backward else "eval",
        "vendor": (torch.backends.cudnn if x.is_cuda else torch.backends.mkldnn).enabled,
        "out_channels": out,
        **{name: _short(values) for name, values in sizes.items()},
        "groups": groups,
        "transposed": transposed,
        "output_padding": _short(output_padding) if transposed else (0,),
        "bias": bias is not None,
        "tf32": x.is_cuda and x.dtype == torch.float32 and allows_tf32(torch.backends.cudnn, "conv"),
    }
    problem = ""
    if x.dim() != weight.dim() or x.shape[1] != channels or (bias is not None and bias.shape != (out,)):
        problem = f"its {show(tuple(weight.shape))} weight or its bias does not fit the input"
    elif odd := [t.dtype for t in (weight, bias) if t is not None and t.dtype != x.dtype]:
        problem = f"it has a {odd[0]} parameter beside {x.dtype} input"
    return LiveCall("conv", axes, {"input": x, "weight": weight, "bias": bias}, {}, problem, backward)


WATCHES = Watches(
    "convolution",
    forward=dict.fromkeys(("convolution", "_convolution"), case_of),
    backward={"convolution_backward": (0, 1, 2)},
    trained={"mode": "train"},
    builtins={f"nn.functional.{name}": f"_C._VariableFunctions.{name}" for name in _FUNCTIONS},
)
