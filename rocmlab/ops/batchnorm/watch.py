"""A live batch norm call as the axes of a case."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.watch import LiveCall, Watches, input_axes, layout, needs_grad


def case_of(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> LiveCall:
    """The arguments are those of `torch.nn.functional.batch_norm`."""
    named = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    given = [tensor for tensor in named.values() if tensor is not None]
    narrow = input.element_size() == 2 and any(tensor.dtype == input.dtype for tensor in given)
    backward = needs_grad(input, weight, bias)
    axes = {
        **input_axes(input, layout(input)),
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
    return LiveCall("batchnorm", axes, {"input": input, **named}, loose, problem, backward, by_channel=True)


def _of_kernel(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> LiveCall:
    return case_of(x, mean, variance, weight, bias, *rest)


WATCHES = Watches(
    "batch norm",
    forward=dict.fromkeys(
        ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"), _of_kernel
    ),
    backward={
        "native_batch_norm_backward": (0, 1, 2),
        "cudnn_batch_norm_backward": (1, 0, 2),
        "miopen_batch_norm_backward": (1, 0, 2),
    },
    trained={"backward": True},
    copies_gradient=True,  # the vendor libraries get it in the input's layout
    functions={"nn.functional.batch_norm": case_of},
)
