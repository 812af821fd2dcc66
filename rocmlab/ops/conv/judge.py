"""The judge of a convolution, a few samples at a time."""

from __future__ import annotations

import math
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.conv.rounding import Rounding, may_split_bfloat16
from rocmlab.ops.conv.taps import Taps
from rocmlab.ops.core import hardware, tensors
from rocmlab.ops.core.budget import (
    TF32_ERROR,
    Comparison,
    first_malformed_check,
    narrow_eps,
    rms,
    slices_of,
    sum_error,
    wide,
)
from rocmlab.ops.core.hardware import SPLIT_SUMS, explain_failures
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

# Vendor libraries use Winograd's algorithm and the FFT. Their transforms round a few hundred times, and
# for 4x4 tiles they multiply by coefficients of up to 8, which enlarges the partial sums as much.
TRANSFORM_STEPS, TRANSFORM_GAIN = 256, 8
TILE = 7  # the furthest that Winograd's largest tile carries a NaN
PIECE = 1 << 21  # elements of input and output judged at a time


def _level(tensor: torch.Tensor) -> float:
    """Return the root mean square of the largest channel."""
    squares = tensor.nan_to_num(0, 0, 0).square_().transpose(0, 1).flatten(1)
    return float(squares.mean(1).max().sqrt())


def _relative(prepared: PreparedCall, g: Geometry, name: str) -> float:
    """Return the error allowed in one element, over the size of its partial sums."""
    dtype = prepared.tensors["input"].dtype
    relative = sum_error(g.terms[name], dtype)
    if prepared.backend != "native" and max(g.kernel) > 1 and name != "grad_bias":
        relative = TRANSFORM_GAIN * relative + sum_error(0, dtype, TRANSFORM_STEPS)
    # A sum may pass through a 16-bit output's dtype once. torch's own kernels keep it there by design,
    # adding one kernel position at a time, or for the parameters one sample or one level of a tree.
    parts: float = math.prod(g.kernel)
    if name in ("grad_weight", "grad_bias"):
        parts = g.input[0] + math.log2(g.terms[name])
    relative += narrow_eps(dtype) * math.sqrt(parts if prepared.backend == "native" else 1)
    tf32 = dtype == torch.float32 and prepared.case["tf32"] and hardware.has_tf32(prepared.device)
    return relative + TF32_ERROR if tf32 else relative


def _near(nan: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements within a tile of these, in the same sample and channel."""
    pool = getattr(torch.nn.functional, f"max_pool{nan.dim() - 2}d")
    widths = [2 * min(TILE, size - 1) + 1 for size in nan.shape[2:]]
    near: torch.Tensor = pool(nan.float(), widths, 1, [width // 2 for width in widths]).bool()
    return near


def _layout(prepared: PreparedCall, output: torch.Tensor) -> Check:
    """Note the output's layout in a check that passes: several backends make it contiguous by design."""
    given = {tensors.layout_of(prepared.tensors[name]) for name in ("input", "weight")}
    prepared.details["output_layout"] = kept = tensors.layout_of(output)
    if "channels_last" in given and kept == "contiguous":
        prepared.notes.append("channels_last went in and the output is contiguous.")
    return Check("layout", True, note=f"{kept} out")


def _compared(prepared: PreparedCall, got: Tensors, split: bool = False) -> list[Check]:
    """Compare each result with float64. `split` also allows for a weight gradient summed in bfloat16."""
    g, given = Geometry.of(prepared.case), prepared.tensors
    dtype = given["input"].dtype
    comparisons = {name: Comparison(name, dtype) for name in got}
    roundings = {name: rounding for name in got if (rounding := Rounding.of(prepared, g, name, split))}
    sums: dict[str, Any] = {}  # for those, of the piece at hand

    def compare(name: str, part: slice, true: torch.Tensor, level: float, bias: Any = 0.0) -> None:
        seen, comparison = wide(got[name][part]), comparisons[name]
        size = true.abs() + level * math.sqrt(g.terms[name])
        budget = size * _relative(prepared, g, name) + torch.finfo(dtype).eps * abs(bias)
        if name in roundings:
            error, own = roundings[name].error(true, sums.pop(name))
            budget, size = budget + error, size.maximum(own)
        spread = None
        if (nan := true.isnan()).any():
            if name == "grad_weight" and g.transposed and any(g.padding):
                # A NaN times the padding's zero is a product that a kernel may skip.
                seen[nan], comparison.ceiling = math.nan, None
            if (
                prepared.backend != "native" and true.dim() > 2
            ):  # a stray NaN is wrong, but it only adds to others
                spread = _near(nan) & seen.isnan()
        comparison.add(seen, true + bias, budget, (part,), size, spread)

    def computed(name: str, a: torch.Tensor, b: torch.Tensor) -> Any:
        """Return a result from its two factors. The second is the weight, except for its own gradient."""

        def product(a: torch.Tensor, other: torch.Tensor) -> Any:
            if name == "grad_weight":
                return taps.grad_weight(a, other)
            return getattr(taps if other is weight else Taps(g, other), name)(a)

        if name in roundings:
            sums[name] = sums.get(name, 0) + roundings[name].sums(product, a, b)
        return product(a, b)

    weight = wide(given["weight"])
    taps, weight_level = Taps(g, weight), _level(weight)
    bias = wide(given["bias"]).view(-1, *[1] * len(g.kernel)) if "bias" in given else 0.0
    grad_weight, grad_bias = torch.zeros_like(weight), weight.new_zeros(g.output[1])
    product_level = grad_level = 0.0
    around = rms(wide(given["surroundings"])) if "surroundings" in given else 0.0  # of a cropped piece
    step = max(1, PIECE * g.input[0] // (math.prod(g.input) + math.prod(g.output)))
    for part in slices_of(g.input[0], step):
        x = wide(given["input"][part])
        if "output" in got:
            compare(
                "output", part, computed("output", x, weight), max(_level(x), around) * weight_level, bias
            )
        if "grad" in given:
            grad = wide(given["grad"][part])
            if "grad_input" in got:
                compare(
                    "grad_input",
                    part,
                    computed("grad_input", grad, weight),
                    max(_level(grad), around) * weight_level,
                )
            if "grad_weight" in got:
                grad_weight += computed("grad_weight", x, grad)
            grad_bias += grad.transpose(0, 1).flatten(1).sum(1)
            grad_level = max(grad_level, _level(grad))
            product_level = max(product_level, _level(x) * grad_level)
    for name, true, level in (
        ("grad_weight", grad_weight, product_level),
        ("grad_bias", grad_bias, grad_level),
    ):
        if name in got:
            compare(name, slice(None), true, level)
    return [comparison.check for comparison in comparisons.values()]


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Return the checks of a convolution's output and gradients."""
    if wrong := first_malformed_check(prepared.tensors, got, Geometry.of(prepared.case).output):
        return [wrong]
    checks = _compared(prepared, got)
    if "grad_weight" in got and may_split_bfloat16(prepared):
        gradient = {"grad_weight": got["grad_weight"]}
        checks = explain_failures(prepared, checks, SPLIT_SUMS, lambda: _compared(prepared, gradient, True))
    return [*checks, _layout(prepared, got["output"])] if "output" in got else checks
