"""A live call as the axes of a case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rocmlab.model.case import show
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.tensors import layout_of, strides_of


@dataclass
class Call:
    op: str
    axes: dict[str, Any]  # what makes it distinct
    tensors: dict[str, Any]  # under the names that the `data` axis reads; None where there is none
    loose: dict[str, Any] = field(default_factory=dict)  # axes that drift from call to call
    problem: str = ""  # why no case can stand for it
    backward: bool = False  # whether autograd may come back for it


def layout(tensor: torch.Tensor, either: str = "contiguous") -> str:
    """Where size-1 dimensions make both layouts fit, torch goes by their strides, and so does this."""
    found = layout_of(tensor)
    if found != "either":
        return found
    exact = [n for n in ("contiguous", "channels_last") if strides_of(tensor.shape, n) == tensor.stride()]
    return exact[0] if len(exact) == 1 else either


def _input(x: torch.Tensor, named: str) -> dict[str, Any]:
    axes = {"shape": tuple(x.shape), "dtype": str(x.dtype).removeprefix("torch."), "layout": named}
    return axes if x.stride() == strides_of(x.shape, named) else {**axes, "strides": x.stride()}


def _needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def batchnorm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    """The arguments are those of `torch.nn.functional.batch_norm`."""
    named = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    given = [tensor for tensor in named.values() if tensor is not None]
    narrow = input.element_size() == 2 and any(tensor.dtype == input.dtype for tensor in given)
    backward = _needs_grad(input, weight, bias)
    axes = {
        **_input(input, layout(input)),
        "mode": "train" if training else "eval",
        "vendor": torch.backends.cudnn.enabled,
        "param_dtype": "same" if narrow else "mixed",
        "affine": weight is not None or bias is not None,
        "backward": backward,
        "running_stats": running_mean is not None,
        "buffers": "contiguous" if all(tensor.is_contiguous() for tensor in given) else "strided",
        "eps": float(eps),
    }
    expected = torch.float32 if input.element_size() == 2 and not narrow else input.dtype
    problem = ""
    if any(tensor.shape != input.shape[1:2] for tensor in given):
        problem = f"its parameters have {given[0].numel()} channels"
    elif odd := [tensor.dtype for tensor in given if tensor.dtype != expected]:
        problem = f"it has a {odd[0]} parameter beside {input.dtype} input"
    # With momentum=None a layer passes 1/n on its nth call.
    loose = {"momentum": float(momentum)} if training else {}
    return Call("batchnorm", axes, {"input": input, **named}, loose, problem, backward)


def _tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # it refuses to answer once the script has used the newer setting
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _short(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes[:1] if len(set(sizes)) == 1 else sizes)


def conv(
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
) -> Call:
    """The arguments are those of `aten::convolution`: batched, padded and cast as the kernel gets them."""
    first, second = weight.shape[:2]
    channels, out = (first, second * groups) if transposed else (second * groups, first)
    named, backward = layout(x), _needs_grad(x, weight, bias)
    weight_layout = layout(weight, either=named if named != "strided" else "contiguous")
    sizes = {"kernel": weight.shape[2:], "stride": stride, "padding": padding, "dilation": dilation}
    axes = {
        **_input(x, named),
        "weight_layout": "same" if weight_layout == named else weight_layout,
        "mode": "train" if backward else "eval",
        "vendor": (torch.backends.cudnn if x.is_cuda else torch.backends.mkldnn).enabled,
        "out_channels": out,
        **{name: _short(values) for name, values in sizes.items()},
        "groups": groups,
        "transposed": transposed,
        "output_padding": _short(output_padding) if transposed else (0,),
        "bias": bias is not None,
        "tf32": x.is_cuda and x.dtype == torch.float32 and _tf32(),
    }
    problem = ""
    if x.dim() != weight.dim() or x.shape[1] != channels or (bias is not None and bias.shape != (out,)):
        problem = f"its {show(tuple(weight.shape))} weight or its bias does not fit the input"
    elif odd := [t.dtype for t in (weight, bias) if t is not None and t.dtype != x.dtype]:
        problem = f"it has a {odd[0]} parameter beside {x.dtype} input"
    return Call("conv", axes, {"input": x, "weight": weight, "bias": bias}, {}, problem, backward)


def eig(op: str, a: torch.Tensor, triangle: str = "L") -> Call:
    by_column = a.dim() > 1 and a.mT.is_contiguous()
    axes = _input(a, "contiguous" if a.is_contiguous() else "column_major" if by_column else "strided")
    if a.is_cuda:
        preferred: Any = torch.backends.cuda.preferred_linalg_library()
        axes["library"] = preferred.name.lower()
    # A case reads the lower triangle.
    return Call(op, axes, {"input": a.mH if triangle.upper() == "U" and a.dim() > 1 else a})
