"""Batch norm, 1-D to 3-D, forward and backward."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

from rocmlab.model.axes import choice, real, sizes, switch
from rocmlab.model.case import Case, show
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops.batchnorm import dispatch, driver, watch
from rocmlab.ops.core import tensors
from rocmlab.ops.core.budget import Comparison, malformed, sum_error
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.moments import CAP, Moments, channel_pieces, channel_size, rows
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Trial

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (20, 100, 35, 45)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.MODE,
    tensors.VALUES,
    tensors.VENDOR,
    choice(
        "param_dtype", "mixed: float32 parameters beside 16-bit input, as under autocast.", "mixed", "same"
    ),
    tensors.GRAD_LAYOUT,
    switch("affine", "Learn a weight and a bias.", True),
    switch("backward", "Run the backward pass too.", True, advanced=True),
    switch("running_stats", "Keep a running mean and variance.", True, advanced=True),
    choice("buffers", "Layout of the parameters and statistics.", "contiguous", "strided", advanced=True),
    real("eps", "Added to the variance.", 1e-5, least=1e-30),
    real("momentum", "Weight of this batch in the running statistics.", 0.1, least=0),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_BACKENDS = {"CudnnBatchNorm": "cudnn", "MiopenBatchNorm": "miopen", "NativeBatchNorm": "native"}


def validate(case: Case) -> None:
    tensors.validate_input(case, 2, 5, "N x C and up to three spatial sizes")
    shape = case["shape"]
    if case["mode"] == "train" and math.prod(shape) == shape[1]:
        raise LabError(f"shape {show(shape)} has one value per channel, and training needs at least two")
    if case["mode"] == "eval" and not case["running_stats"]:
        raise LabError("mode eval needs running_stats on; a layer without them always runs as in train")


def backend_that_ran(output: torch.Tensor) -> str | None:
    """Read from the autograd graph, which names the kernel's family."""
    nodes: list[Any] = [output.grad_fn]
    for node in nodes:
        if node is not None:
            family = node.name().partition("Backward")[0]
            if family in _BACKENDS:
                return _BACKENDS[family]
            nodes.extend(after for after, _ in node.next_functions if after not in nodes)
    return "tensor operations" if output.grad_fn else None


class BatchNorm(Trial):
    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        inputs = tensors.Inputs(case, device)
        channels = case["shape"][1]
        # With no parameter and no statistic nothing is float32, and the call is that of param_dtype=same.
        has_parameters = case["affine"] or case["running_stats"]
        mixed = case["param_dtype"] == "mixed" and has_parameters and inputs.dtype != torch.float64
        self.param_dtype = torch.float32 if mixed else inputs.dtype
        self.training = case["mode"] == "train"

        def parameter(name: str, drawn: torch.Tensor) -> torch.Tensor:
            return inputs.place(name, drawn.to(self.param_dtype), case["buffers"])

        self.x = inputs.input()
        weight, bias = (
            parameter("weight", inputs.rand(channels) + 0.5),
            parameter("bias", inputs.randn(channels)),
        )
        mean = parameter("running_mean", inputs.randn(channels))
        variance = parameter("running_var", inputs.rand(channels) + 0.5)
        self.affine = [weight, bias] if case["affine"] else []
        self.running = [mean, variance] if case["running_stats"] else []
        self.before = [statistic.clone() for statistic in self.running]
        self.grad = inputs.gradient(case["shape"]) if case["backward"] else None
        for leaf in (self.x, *self.affine):
            leaf.requires_grad_(case["backward"])
        self.bytes_moved = self.x.nbytes * (5 if case["backward"] else 2)
        select = getattr(torch._C, "_select_batch_norm_backend", None)
        if device.type == "cuda" and self.affine:  # the vendor libraries need a weight and a bias
            arguments = (self.x, weight, bias, mean, variance, self.training, case["eps"])
            self.backend = select(*arguments).name.lower() if select else ""

    def reset(self) -> None:
        for statistic, before in zip(self.running, self.before):
            statistic.copy_(before)

    def call(self) -> tuple[torch.Tensor, ...]:
        mean, variance = self.running or (None, None)
        weight, bias = self.affine or (None, None)
        y = torch.nn.functional.batch_norm(
            self.x, mean, variance, weight, bias, self.training, self.case["momentum"], self.case["eps"]
        )
        if self.grad is None or y.shape != self.grad.shape:
            return (y,)
        return (y, *torch.autograd.grad(y, (self.x, *self.affine), self.grad, allow_unused=True))

    def judge(self, outputs: tuple[torch.Tensor, ...]) -> list[Check]:
        self.backend = backend_that_ran(outputs[0]) or self.backend
        got = dict(zip(("output", "grad_input", "grad_weight", "grad_bias"), outputs))
        for (name, tensor), like in zip(got.items(), (self.x, self.x, *self.affine)):
            if wrong := malformed(name, tensor, like.shape, like.dtype):
                return [wrong]
        got.update(zip(("running_mean", "running_var"), self.running))
        comparisons = {name: Comparison(name, tensor.dtype) for name, tensor in got.items()}
        for channels in channel_pieces(self.x.shape):
            for name, true, budget in self._reference(channels):
                if name in got:
                    comparisons[name].add(rows(got[name], channels), true, budget)
        return [*(comparison.check for comparison in comparisons.values()), *self._layout(outputs[0])]

    def _layout(self, output: torch.Tensor) -> list[Check]:
        given, kept = tensors.layout_of(self.x), tensors.layout_of(output)
        self.details["output_layout"] = kept
        # torch has a channels_last format only in 4-D and 5-D, and knows it by the exact strides.
        known = self.x.dim() > 3 and self.x.stride() == tensors.strides_of(self.x.shape, "channels_last")
        if given == "strided" or (given == "channels_last" and not known):
            return []
        return [Check("layout", kept == given, note="" if kept == given else f"{given} in, {kept} out")]

    def _reference(self, channels: slice) -> Any:
        """Yield each output's name, true value and arithmetic budget, for some channels."""
        dtype, eps = self.x.dtype, self.case["eps"]
        x = rows(self.x, channels)
        count = x.shape[1]
        step, long_sum = sum_error(0, dtype), sum_error(count, dtype)
        weight, bias = [rows(p, channels) for p in self.affine] or (x.new_ones(1, 1), x.new_zeros(1, 1))
        before = [rows(statistic, channels) for statistic in self.before]
        # 16-bit parameters mean 16-bit statistics, which the user chose; that rounding is not capped.
        stored = torch.finfo(self.param_dtype).eps if self.param_dtype.itemsize == 2 else 0.0

        # `shift` and `stretch` bound the absolute and the relative error of the normalised input.
        if self.training:
            moments = Moments(x, eps, dtype)
            mean, invstd = moments.mean, moments.invstd
            shift = (moments.mean_error * invstd + step * mean.abs() * invstd).clamp_(max=CAP)
            stretch = moments.invstd_error + 2 * stored
            yield from self._running(moments, before, count, stored)
        else:
            mean, invstd = before[0], (before[1] + eps).rsqrt()
            x -= mean
            shift = (step * mean.abs() * invstd).clamp_(max=CAP)
            stretch = torch.full_like(mean, step + 2 * stored)
            yield from zip(("running_mean", "running_var"), before, (0.0, 0.0))
        shift += stored * mean.abs() * invstd
        normal = x.mul_(invstd)
        slack = normal.abs().mul_(stretch).add_(shift)
        yield "output", normal * weight + bias, (slack * weight.abs()).add_((step + stored) * bias.abs())
        if self.grad is None:
            return

        grad = rows(self.grad, channels)
        products = grad * normal
        grad_bias, grad_weight = grad.sum(1, keepdim=True), products.sum(1, keepdim=True)
        bias_size = grad_bias.abs() + grad.norm(dim=1, keepdim=True)
        weight_size = grad_weight.abs() + products.norm(dim=1, keepdim=True)
        bias_error = long_sum * bias_size
        weight_error = (long_sum + stretch) * weight_size + shift * bias_size
        yield "grad_bias", grad_bias, bias_error
        yield "grad_weight", grad_weight, weight_error

        error = grad.abs().mul_(stretch)
        if self.training:
            error += (bias_error + stretch * grad_bias.abs()) / count
            error.addcmul_(slack, 2 * grad_weight.abs() / count).addcmul_(normal.abs(), weight_error / count)
            grad.sub_(grad_bias / count).addcmul_(normal, -grad_weight / count)
        yield "grad_input", grad.mul_(weight * invstd), error.mul_(weight.abs() * invstd)

    def _running(self, moments: Moments, before: list[torch.Tensor], count: int, stored: float) -> Any:
        momentum, unbiased = self.case["momentum"], count / (count - 1)
        batch = (
            ("running_mean", moments.mean, moments.mean_error),
            ("running_var", moments.variance * unbiased, moments.variance_error * unbiased),
        )
        step = sum_error(0, self.x.dtype) + stored
        for (name, value, error), old in zip(batch, before):
            kept, added = (1 - momentum) * old, momentum * value
            yield name, kept + added, momentum * error + step * (kept.abs() + added.abs())


OPERATORS = (
    Operator(
        "batchnorm",
        "Batch norm, 1-D to 3-D",
        AXES,
        BatchNorm,
        validate,
        footprint=lambda case: tensors.input_bytes(case) * (4 if case["backward"] else 2),
        judged_at_once=channel_size,
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "float16", "bfloat16"]},
        gpu_axes=("vendor",),  # oneDNN takes only its own tensors here
        variables=("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "PYTORCH_MIOPEN_SUGGEST_NHWC"),
        watches=watch.WATCHES,
        logs=driver.LOGS,
        dispatch=dispatch.DISPATCH,
    ),
)
