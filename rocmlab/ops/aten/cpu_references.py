"""Plain-torch definitions of the kernels that the CPU lacks, or takes other arguments for.

Each has the arguments of the kernel that it stands for, and repro scripts print it.
"""

from __future__ import annotations

from typing import Any, Callable

from rocmlab.ops.aten.product_references import PRODUCT_REFERENCES
from rocmlab.ops.aten.rnn_references import CELL_REFERENCES, LAYER_REFERENCES
from rocmlab.ops.attention.operator import attention
from rocmlab.ops.batchnorm.operator import batch_norm
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.rmsnorm import rms_norm


def gradients(function: Any, inputs: Any, grad: Any) -> Any:
    """Return the gradients of `function` at these inputs, for this upstream gradient."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    return list(torch.autograd.grad(function(*leaves), leaves, grad))


def softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    """Stand for `_softmax`, whose `half_to_float` the CPU refuses."""
    return x.softmax(dim)


def log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    """Stand for `_log_softmax`, whose `half_to_float` the CPU refuses."""
    return x.log_softmax(dim)


def log_sigmoid_backward(grad: Any, x: Any, buffer: Any) -> Any:
    """Compute the gradient without `buffer`, which differs between devices."""
    return grad * (-x).sigmoid()


def vendor_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """Stand for cuDNN's and MIOpen's kernel. `rest` is training, momentum and eps."""
    return [batch_norm(x, mean, var, weight, bias, *rest)]


def vendor_batch_norm_backward(x: Any, grad: Any, weight: Any, *rest: Any) -> Any:
    """Stand for their backward kernel. `rest` is the running and the saved statistics, and eps."""
    return torch.ops.aten.native_batch_norm_backward(grad, x, weight, *rest[:4], True, rest[4], [True] * 3)


def cudnn_convolution(
    x: Any, weight: Any, padding: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Any:
    """Stand for cuDNN's kernel, without the last arguments, which only choose an algorithm."""
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


def miopen_convolution(x: Any, weight: Any, bias: Any, padding: Any, stride: Any, *rest: Any) -> Any:
    """Stand for MIOpen's kernel. `rest` starts with the dilation and the groups."""
    return torch.convolution(x, weight, bias, stride, padding, rest[0], False, [0], rest[1])


def fused_rms_norm(x: Any, shape: Any, weight: Any, eps: Any) -> Any:
    """Stand for the fused kernel. Its default eps is float32's, whatever the input's dtype."""
    return [rms_norm(x, shape, weight, 2.0**-23 if eps is None else eps)]


def fused_rms_norm_backward(grad: Any, x: Any, shape: Any, rstd: Any, weight: Any, wanted: Any) -> Any:
    """Return the gradients of the input and the weight, each only if it is `wanted`."""
    y = x * rstd
    pull = grad if weight is None else grad * weight
    grad_x = (pull - y * (pull * y).mean([*range(-len(shape), 0)], keepdim=True)) * rstd
    return [grad_x if wanted[0] else None, (grad * y).sum_to_size(shape) if wanted[1] else None]


def flash_attention(
    q: Any, k: Any, v: Any, p: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> Any:
    """Stand for the flash kernel.

    Its causal mask ends at the last key, where the other kernels' starts at the first.
    """
    mask = q.new_ones(q.shape[-2], k.shape[-2]).tril(k.shape[-2] - q.shape[-2]).bool() if causal else None
    return [attention(q, k, v, mask, p, False, scale, True)]


def biased_attention(
    q: Any, k: Any, v: Any, bias: Any, with_sums: bool, *rest: Any, scale: Any = None
) -> Any:
    """Stand for the efficient kernel and cuDNN's. `rest` may have the dropout and the causal flag."""
    dropout = rest[0] if rest else 0
    causal = len(rest) > 1 and rest[1]
    return [attention(q, k, v, bias, dropout, causal, scale, True)]


def attention_gradients(forward: Any, inputs: Any, output: Any, grad: Any) -> Any:
    """Return the gradients of an attention, once `output` is seen to be its result.

    The sums that a kernel saved are in its own units, so they are computed anew.
    """
    if (forward(*inputs) - output).norm() > 0.1 * output.norm():
        raise ValueError("its `out` is not the attention of its query, key and value")
    return gradients(forward, inputs, grad)


def flash_attention_backward(
    grad: Any, q: Any, k: Any, v: Any, out: Any, *rest: Any, scale: Any = None
) -> Any:
    """Stand for the flash backward kernel. Of `rest`, only the dropout and the causal flag matter."""
    return attention_gradients(
        lambda *t: flash_attention(*t, *rest[5:7], scale=scale)[0], (q, k, v), out, grad
    )


def efficient_attention_backward(grad: Any, q: Any, k: Any, v: Any, *rest: Any, scale: Any = None) -> Any:
    """Stand for the efficient backward kernel, which has its bias and `out` among `rest`."""
    bias, out, dropout, causal = rest[0], rest[1], rest[5], len(rest) > 7 and rest[7]
    return attention_gradients(
        lambda q, k, v: attention(q, k, v, bias, dropout, causal, scale), (q, k, v), out, grad
    )


def cudnn_attention_backward(
    grad: Any, q: Any, k: Any, v: Any, out: Any, *rest: Any, scale: Any = None
) -> Any:
    """Stand for cuDNN's backward kernel, which has its bias among `rest`."""
    bias, dropout, causal = rest[3], rest[8], rest[9]
    return attention_gradients(
        lambda q, k, v: attention(q, k, v, bias, dropout, causal, scale, True), (q, k, v), out, grad
    )


# By the name of the ATen operator.
CPU_REFERENCES: dict[str, Callable[..., Any]] = {
    "_softmax": softmax,
    "_log_softmax": log_softmax,
    "log_sigmoid_backward": log_sigmoid_backward,
    "cudnn_batch_norm": vendor_batch_norm,
    "miopen_batch_norm": vendor_batch_norm,
    "cudnn_batch_norm_backward": vendor_batch_norm_backward,
    "miopen_batch_norm_backward": vendor_batch_norm_backward,
    "cudnn_convolution": cudnn_convolution,
    "miopen_convolution": miopen_convolution,
    "miopen_depthwise_convolution": miopen_convolution,
    "_fused_rms_norm": fused_rms_norm,
    "_fused_rms_norm_backward": fused_rms_norm_backward,
    **PRODUCT_REFERENCES,
    **LAYER_REFERENCES,
    **CELL_REFERENCES,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_efficient_attention": biased_attention,
    "_scaled_dot_product_cudnn_attention": biased_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_attention_backward,
}
