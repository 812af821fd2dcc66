"""Stand-ins for AMD's kernels, which round on the CPU as their source says that they do on the GPU.

Nothing here was measured. A worker runs this file's text, so it imports only torch.
"""

import os
import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

F, aten = torch.nn.functional, torch.ops.aten
NARROW = (torch.float16, torch.bfloat16)


@contextmanager
def gpu(arch, *kernels, library="Miopen"):
    """The judge takes the CPU for this GPU. Each of `kernels` is a dict of replacements by ATen name."""
    registry = torch.library.Library("aten", "IMPL")
    with ExitStack() as stack:
        stack.callback(registry._destroy)
        stack.enter_context(patch("rocmlab.ops.core.hardware.arch", lambda device: arch))
        chosen = SimpleNamespace(name=library)
        stack.enter_context(patch.object(torch._C, "_select_conv_backend", lambda *_: chosen))
        for name, kernel in (item for some in kernels for item in some.items()):
            if name == "miopen_batch_norm":
                stack.enter_context(patch.object(F, "batch_norm", _to_miopen(F.batch_norm)))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                registry.impl(name, _with_real(name, kernel), "CPU", with_keyset=True)
        yield


def _with_real(name, kernel):
    real = None if name.startswith("miopen") else torch.library.get_kernel(getattr(aten, name).default, "CPU")
    return lambda keys, *args, **kw: kernel(lambda *given: real.call_boxed(keys, *given, **kw), *args)


def cut(x, bits=16):
    """The upper bits of its float32 form: 16 are bfloat16, and 19 are TF32."""
    return (x.float().contiguous().view(torch.int32) & -(1 << (32 - bits))).view(torch.float32)


def mi200(x, variable, backward):
    """The alternate kernels cut a factor. The others flush a subnormal one."""
    if {"0": False, "1": True}.get(os.environ.get(variable), backward):
        return cut(x)
    return x.float().masked_fill(x.abs() < torch.finfo(torch.float16).tiny, 0)


def rocblas(x):
    return mi200(x, "ROCBLAS_INTERNAL_FP16_ALT_IMPL", torch._C._current_graph_task_id() != -1)


def products(factor=rocblas, dtype=torch.float16, fault=lambda y: y):
    def kernel(real, *args):
        *added, a, b = args
        if a.dtype != dtype:
            return real(*args)
        return fault(real(*(t.double() for t in (*added, factor(a), factor(b))))).to(dtype)

    return dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm"), kernel)


def leaning_products(fault=lambda y: y):
    """RDNA 3's: with each term, the sum so far loses a quarter of float32's roundoff, towards zero."""

    def kernel(real, a, b):
        if a.dtype not in NARROW:
            return real(a, b)
        sums = (a.double()[:, :, None] * b.double()).cumsum(1)
        return fault(sums[:, -1] - 2.0**-26 * sums.sum(1)).to(a.dtype)

    return {"mm": kernel}


def convolutions(solver, dtypes=NARROW, fault=lambda name, y: y):
    """`solver(direction, compute, a, b)` gives a result. `compute(a, b)` is that in float64."""

    def solved(name, direction, compute, a, b):
        exact = lambda a, b: compute(a.double(), b.double())  # noqa: E731
        return fault(name, solver(direction, exact, a, b)).to(a.dtype)

    def forward(real, x, weight, bias, *shape):
        if x.dtype not in dtypes:
            return real(x, weight, bias, *shape)
        direction = "data" if shape[3] else "forward"
        y = solved("output", direction, lambda x, w: real(x, w, None, *shape), x, weight)
        return y if bias is None else y + bias.view(-1, *[1] * (y.dim() - 2))

    def backward(real, grad, x, weight, sizes, *shape):
        if x.dtype not in dtypes:
            return real(grad, x, weight, sizes, *shape)

        def gradient(at, grad, x, weight):
            return real(grad, x.double(), weight.double(), sizes, *shape[:-1], [at == i for i in range(3)])[
                at
            ]

        direction = "forward" if shape[3] else "data"
        return (
            solved("grad_input", direction, lambda g, w: gradient(0, g, x, w), grad, weight),
            solved("grad_weight", "weights", lambda g, x: gradient(1, g, x, weight), grad, x),
            grad.double().sum([0, *range(2, grad.dim())]).to(x.dtype),
        )

    return {"convolution": forward, "convolution_backward": backward}


def alternate(direction, compute, a, b):
    """MIOpen on an MI200."""
    variable = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
    return compute(*(mi200(t, variable, direction != "forward") for t in (a, b)))


def _added_in_16_bits(parts, dtype):
    total = 0
    for part in parts:
        total = (total + part.to(dtype).double()).to(dtype).double()
    return total


def by_sample(direction, compute, a, b):
    """GemmWrwUniversal: one product for each sample, added into the gradient."""
    if direction != "weights":
        return compute(a, b)
    return _added_in_16_bits((compute(*pair) for pair in zip(a.split(1), b.split(1))), a.dtype)


def split_sums(direction, compute, a, b):
    """The implicit GEMM solvers: each part of the channels, or of the rows, is added by a 16-bit atomic."""
    if direction == "weights":
        rows = zip(a.split(1, 2), b.unfold(2, b.shape[2] - a.shape[2] + 1, 1).unbind(2))
        parts = (compute(grad, x.transpose(2, 3)) for grad, x in rows)
    else:
        blocks = torch.arange(a.shape[1]).view(-1, 1, 1) // 16
        parts = (compute(a * (blocks == block), b) for block in blocks.unique())
    return _added_in_16_bits(parts, a.dtype)


def split_weight_sums(direction, compute, a, b):
    return split_sums(direction, compute, a, b) if direction == "weights" else compute(a, b)


def winograd(sums_in_16_bits=False):
    """F(2,3) for a forward 3x3 kernel without padding. Its transforms are in 16 bits, and Fury's sums too."""

    def data(d0, d1, d2, d3):
        return d0 - d2, d1 + d2, d2 - d1, d1 - d3

    def taps(g0, g1, g2):
        return g0, (g0 + g2 + g1) / 2, (g0 + g2 - g1) / 2, g2

    def result(m0, m1, m2, m3):
        return m0 + m1 + m2, m1 - m2 - m3

    def both_ways(transform, t):
        for dim in (-1, -2):
            t = torch.stack(transform(*t.unbind(dim)), dim)
        return t

    def solver(direction, compute, x, weight):
        if direction != "forward":
            return compute(x, weight)
        tiles, filters = both_ways(data, x.unfold(2, 4, 2).unfold(3, 4, 2)), both_ways(taps, weight)
        pairs = zip(tiles.double().split(16, 1), filters.double().split(16, 1))
        parts = [torch.einsum("nchwij,kcij->nkhwij", *pair) for pair in pairs]
        total = _added_in_16_bits(parts, x.dtype).to(x.dtype) if sums_in_16_bits else sum(parts)
        return both_ways(result, total).transpose(3, 4).flatten(4).flatten(2, 3)

    return solver


def _to_miopen(native):
    def batch_norm(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
        if x.dim() < 3 or weight is None or not training or not torch.backends.cudnn.enabled:
            return native(x, mean, var, weight, bias, training, momentum, eps)
        return torch.miopen_batch_norm(x, weight, bias, mean, var, training, momentum, eps)[0]

    return batch_norm


def batch_norms(fault=lambda name, y: y):
    """MIOpenBatchNormFwdTrainSpatial, and a backward kernel that takes its statistics."""

    def each(x, *vectors):
        return (0, *range(2, x.dim())), *(t.view(-1, *[1] * (x.dim() - 2)) for t in vectors)

    def forward(_, given, weight, bias, running_mean, running_var, training, momentum, eps):
        x, (dims, weight, bias) = given.float(), each(given, weight, bias)
        mean, count = x.mean(dims, True), x.numel() // x.shape[1]
        variance = (x.square().mean(dims, True).double() - mean.double().square()).float().clamp(min=0)
        invstd = fault("invstd", (variance + eps).rsqrt())
        if running_mean is not None:
            running_mean.lerp_(mean.flatten(), momentum)
            running_var.lerp_(variance.flatten() * count / (count - 1), momentum)
        y = fault("output", (x - mean) * invstd * weight + bias)
        return y.to(given.dtype), mean.flatten(), invstd.flatten()

    def backward(_, x, grad, weight, running_mean, running_var, mean, invstd, eps):
        (dims, weight, mean, invstd), grad = each(x, weight, mean, invstd), grad.float()
        y = (x.float() - mean) * invstd
        pulled = grad - grad.mean(dims, True) - y * (grad * y).mean(dims, True)
        return fault("grad_input", pulled * invstd * weight).to(x.dtype), (grad * y).sum(dims), grad.sum(dims)

    return {"miopen_batch_norm": forward, "miopen_batch_norm_backward": backward}
