"""Convolution, 1-D to 3-D, plain or transposed, forward and backward."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from inspect import isbuiltin
from typing import Any, Callable

from rocmlab.model.axes import choice, sizes, switch, whole
from rocmlab.model.case import Case
from rocmlab.model.result import Check
from rocmlab.ops.conv import dispatch, driver, watch
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.conv.taps import Taps
from rocmlab.ops.core import tensors
from rocmlab.ops.core.budget import Comparison, malformed, sum_error, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Trial

AXES = (
    sizes("shape", "N x C, then one to three spatial sizes.", (8, 32, 28, 28)),
    tensors.DTYPE,
    tensors.LAYOUT,
    choice("weight_layout", "Layout of the weight.", "same", *tensors.LAYOUTS),
    tensors.MODE,
    tensors.VALUES,
    tensors.VENDOR,
    whole("out_channels", "Channels out. Default: as many as in.", None, advanced=False),
    sizes("kernel", "Kernel size: 3, or one for each dimension, as in 1x3x3.", (3,)),
    sizes("stride", "Stride.", (1,)),
    sizes("padding", "Zeros added on each side.", (0,), least=0),
    sizes("dilation", "Dilation.", (1,), advanced=True),
    whole("groups", "Groups of channels.", 1),
    switch("transposed", "A transposed convolution.", False),
    sizes("output_padding", "Added to a transposed convolution's output size.", (0,), least=0, advanced=True),
    switch("bias", "Add a bias.", True, advanced=True),
    switch("tf32", "Allow TF32 arithmetic, as torch does by default on GPUs that have it.", False),
    tensors.GRAD_LAYOUT,
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
# Vendor libraries use Winograd's algorithm and the FFT. Their transforms round a few hundred times, and
# for 4x4 tiles they multiply by coefficients of up to 8, which enlarges the partial sums as much.
TRANSFORM_STEPS, TRANSFORM_GAIN = 256, 8
# TF32 cuts each factor to 10 bits. The products' errors walk, so eight of these units cover them.
TF32_ERROR = 8 * 2.0**-11
PIECE = 1 << 21  # elements of input and output judged at a time


def validate(case: Case) -> None:
    tensors.validate_input(case, 3, 5, "N x C and one to three spatial sizes")
    Geometry.of(case)


def footprint(case: Case) -> int:
    geometry = Geometry.of(case)
    rest = (math.prod(geometry.output) + math.prod(geometry.weight)) * tensors.ITEM_BYTES[case["dtype"]]
    return (tensors.input_bytes(case) + rest) * (2 if case["mode"] == "train" else 1)


def _level(tensor: torch.Tensor) -> float:
    """The root mean square of the largest channel."""
    squares = tensor.nan_to_num(0).square_().transpose(0, 1).flatten(1)
    return float(squares.mean(1).max().sqrt())


def _watching(name: str, see: Callable[..., None]) -> AbstractContextManager[Any]:
    """Shows `see` the input, weight and bias with which torch's own function `name` is called."""

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "") == name:
                see(*args[:3])
            return func(*args, **(kwargs or {}))

    return Watcher()


class Conv(Trial):
    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        self.override(torch.backends.cudnn, "allow_tf32", case["tf32"])
        self.geometry = g = Geometry.of(case)
        inputs = tensors.Inputs(case, device)
        self.x = inputs.input()
        drawn = inputs.randn(*g.weight) / math.sqrt(g.terms["output"])
        layout = case["layout" if case["weight_layout"] == "same" else "weight_layout"]
        self.weight = inputs.place("weight", drawn.to(inputs.dtype), layout)
        bias = inputs.place("bias", inputs.randn(g.output[1]).to(inputs.dtype))
        self.bias = bias if case["bias"] else None
        self.grad = inputs.gradient(g.output) if case["mode"] == "train" else None
        self.leaves = [t for t in (self.x, self.weight, self.bias) if t is not None]
        for leaf in self.leaves:
            leaf.requires_grad_(self.grad is not None)
        once = self.x.nbytes + self.weight.nbytes + math.prod(g.output) * self.x.itemsize
        self.bytes_moved = once * (1 if self.grad is None else 3)
        self.function = f"conv{'_transpose' if g.transposed else ''}{len(g.kernel)}d"
        self.options = {"stride": g.stride, "padding": g.padding, "dilation": g.dilation, "groups": g.groups}
        self.options.update({"output_padding": g.output_padding} if g.transposed else {})
        self._select(self.x, self.weight, self.bias)
        # A pasted workaround picks its own tensors and switches, and so the backend, which sets the budget.
        self.unseen = not isbuiltin(getattr(torch.nn.functional, self.function))

    def _select(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        g = self.geometry
        shape: Any = (g.stride, g.padding, g.dilation, g.transposed, g.output_padding, g.groups)
        chosen = torch._C._select_conv_backend(x, weight, bias, *shape).name.lower()
        vendor = next((name for name in ("miopen", "cudnn", "mkldnn") if chosen.startswith(name)), "native")
        self.backend = vendor.replace("mkldnn", "onednn")
        self.details["path"] = chosen

    def call(self) -> tuple[torch.Tensor, ...]:
        with _watching(self.function, self._select) if self.unseen else nullcontext():
            y = getattr(torch.nn.functional, self.function)(self.x, self.weight, self.bias, **self.options)
        self.unseen = False
        if self.grad is None or y.shape != self.grad.shape:
            return (y,)
        return (y, *torch.autograd.grad(y, self.leaves, self.grad, allow_unused=True))

    def judge(self, outputs: tuple[torch.Tensor, ...]) -> list[Check]:
        g = self.geometry
        got = dict(zip(("output", "grad_input", "grad_weight", "grad_bias"), outputs))
        for (name, tensor), shape in zip(got.items(), (g.output, g.input, g.weight, g.output[1:2])):
            if wrong := malformed(name, tensor, shape, self.x.dtype):
                return [wrong]
        comparisons = {name: Comparison(name, self.x.dtype) for name in got}

        def compare(name: str, part: slice, true: torch.Tensor, level: float, bias: Any = 0.0) -> None:
            seen = wide(got[name][part])
            budget = self._budget(name, true, level * math.sqrt(g.terms[name]))
            if true.isnan().any() or (name == "grad_weight" and self.case["values"] == "nan"):
                # Fast algorithms spread a NaN over their whole tile, and may skip a product with padding.
                spread = seen.isnan() if name == "output" else seen.isnan() | true.isnan()
                seen[spread] = true[spread] = math.nan
            comparisons[name].add(seen, true + bias, budget + torch.finfo(self.x.dtype).eps * abs(bias))

        weight = wide(self.weight)
        taps, weight_level = Taps(g, weight), _level(weight)
        bias = 0.0 if self.bias is None else wide(self.bias).view(-1, *[1] * len(g.kernel))
        grad_weight, grad_bias = torch.zeros_like(weight), weight.new_zeros(g.output[1])
        product_level = grad_level = 0.0
        step = max(1, PIECE * g.input[0] // (math.prod(g.input) + math.prod(g.output)))
        for part in (slice(start, start + step) for start in range(0, g.input[0], step)):
            x = wide(self.x[part])
            compare("output", part, taps.output(x), _level(x) * weight_level, bias)
            if self.grad is not None:
                grad = wide(self.grad[part])
                compare("grad_input", part, taps.grad_input(grad), _level(grad) * weight_level)
                grad_weight += taps.grad_weight(x, grad)
                grad_bias += grad.transpose(0, 1).flatten(1).sum(1)
                grad_level = max(grad_level, _level(grad))
                product_level = max(product_level, _level(x) * grad_level)
        for name, true, level in (
            ("grad_weight", grad_weight, product_level),
            ("grad_bias", grad_bias, grad_level),
        ):
            if name in got:
                compare(name, slice(None), true, level)
        return [*(comparison.check for comparison in comparisons.values()), self._layout(outputs[0])]

    def _budget(self, name: str, true: torch.Tensor, typical: float) -> torch.Tensor:
        """`typical` is how far a sum of this many products wanders."""
        dtype = self.x.dtype
        relative = sum_error(self.geometry.terms[name], dtype)
        if self.backend != "native" and max(self.geometry.kernel) > 1 and name != "grad_bias":
            relative = TRANSFORM_GAIN * relative + sum_error(0, dtype, TRANSFORM_STEPS)
        if dtype.itemsize == 2:
            # A sum may pass through the output's dtype once. torch's own kernels keep it there by design,
            # adding one kernel position at a time, or for the parameters one sample or one level of a tree.
            parts: float = math.prod(self.geometry.kernel)
            if name in ("grad_weight", "grad_bias"):
                parts = self.x.shape[0] + math.log2(self.geometry.terms[name])
            relative += torch.finfo(dtype).eps * math.sqrt(parts if self.backend == "native" else 1)
        elif dtype == torch.float32 and self.case["tf32"] and self.device.type == "cuda":
            relative += TF32_ERROR
        return (true.abs() + typical) * relative

    def _layout(self, output: torch.Tensor) -> Check:
        """Only a note: several backends return a contiguous output by design."""
        given = {tensors.layout_of(self.x), tensors.layout_of(self.weight)}
        self.details["output_layout"] = kept = tensors.layout_of(output)
        if "channels_last" in given and kept == "contiguous":
            self.notes.append("channels_last went in and the output is contiguous.")
        return Check("layout", True, note=f"{kept} out")


OPERATORS = (
    Operator(
        "conv",
        "Convolution, 1-D to 3-D",
        AXES,
        Conv,
        validate,
        footprint,
        judged_at_once=lambda case: max(math.prod(s[1:]) for s in (case["shape"], Geometry.of(case).output)),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "bfloat16"]},
        gpu_axes=("tf32",),
        variables=("PYTORCH_MIOPEN_SUGGEST_NHWC", "MIOPEN_FIND_MODE"),
        watches=watch.WATCHES,
        logs=driver.LOGS,
        dispatch=dispatch.DISPATCH,
    ),
)
