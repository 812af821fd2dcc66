"""A program's convolutions, forward and backward. Each result is cut so that its sums stay whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import one_line
from rocmlab.ops.conv.cropping import Crop
from rocmlab.ops.conv.geometry import Geometry, shortest_form
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import (
    MOST_UNCUT,
    Named,
    Piece,
    RankedReader,
    Reader,
    Reading,
    SliceChoice,
    allows_tf32,
    fits_within,
    input_axes,
    layout_name,
    present,
    spaced_slices,
    wanted_outputs,
)

HELD, WORK = 4, 256  # elements of input and output, and multiplications, for each that a piece may have
SAMPLE = 4096  # elements that show the size of the numbers around a cropped piece
_ALL = slice(None)
_SHAPE_ARGUMENTS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_FUNCTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]


def chosen_backend(x: Any, weight: Any, bias: Any, *shape: Any) -> tuple[str, str]:
    """Return the library that torch takes for a convolution, and torch's own name for the path."""
    path = torch._C._select_conv_backend(x, weight, bias, *shape).name.lower()
    vendor = next((name for name in ("miopen", "cudnn", "mkldnn") if path.startswith(name)), "native")
    return vendor.replace("mkldnn", "onednn"), path


def _cut(g: Geometry, name: str, tensor: Any, batch: slice, groups: slice, ins: slice, outs: slice) -> Any:
    """Return a tensor's part for some samples and groups, and some channels in and out of each group."""

    def channels(tensor: Any, dim: int, within: slice) -> Any:
        return tensor.unflatten(dim, (g.groups, -1))[(*[_ALL] * dim, groups, within)].flatten(dim, dim + 1)

    if name.endswith("weight"):
        return channels(tensor[:, outs], 0, ins) if g.transposed else channels(tensor[:, ins], 0, outs)
    if name.endswith("bias"):
        return channels(tensor, 0, outs)
    return channels(tensor[batch], 1, ins if name.endswith("input") else outs)


def _places(g: Geometry, name: str, at: Sequence[int]) -> tuple[int | None, ...]:
    """Return the sample, the group, and its channel in and channel out, of one element of a result.

    None stands for a dimension that the element sums over, which cannot be cut.
    """
    ins, outs = g.input[1] // g.groups, g.output[1] // g.groups
    if name == "output":
        return at[0], at[1] // outs, None, at[1] % outs
    if name == "grad_input":
        return at[0], at[1] // ins, at[1] % ins, None
    if name == "grad_bias":
        return None, at[0] // outs, 0, at[0] % outs
    if g.transposed:
        return None, at[0] // ins, at[0] % ins, at[1]
    return None, at[0] // outs, at[1], at[0] % outs


def _slices(g: Geometry, places: Sequence[int | None], most: int) -> list[slice]:
    """Return the slices for `_cut` that include these places, and leave a piece small enough."""
    sizes = (g.input[0], g.groups, g.input[1] // g.groups, g.output[1] // g.groups)
    area_in, area_out = math.prod(g.input[2:]), math.prod(g.output[2:])

    def fits(*kept: int) -> bool:
        batch, groups, ins, outs = (size if at is None else n for size, at, n in zip(sizes, places, kept))
        work = ins * outs * math.prod(g.kernel) * (area_in if g.transposed else area_out)
        return batch * groups * max((ins * area_in + outs * area_out) // HELD, work // WORK) <= most

    free = [1 if place is None else size for size, place in zip(sizes, places)]
    return spaced_slices(free, [place or 0 for place in places], fits)


def _piece(reading: Reading, g: Geometry, got: Named, choice: SliceChoice) -> Piece:
    first_name, first_result = next(iter(got.items()))
    at = choice.through(first_result)
    axes: Named = {}
    if crop := Crop.around(g, first_name, at[2:], HELD * choice.most):
        g, axes = crop.geometry, crop.axes
    cuts = _slices(g, _places(g, first_name, at), choice.most)

    def part(name: str, tensor: Any) -> Any:
        if not crop:
            return _cut(g, name, tensor, *cuts)
        return crop.padded(name, _cut(g, name, crop.inside(name, tensor), *cuts))

    tensors = {name: part(name, tensor) for name, tensor in reading.tensors.items()}
    groups, weight = len(range(g.groups)[cuts[1]]), tensors["weight"]
    axes.update(shape=tuple(tensors["input"].shape), groups=groups, strides=None)
    axes["out_channels"] = weight.shape[1] * groups if g.transposed else len(weight)
    got = {name: part(name, tensor) for name, tensor in got.items()}
    if not crop:
        return Piece(axes, tensors, got, all(cut.step == 1 for cut in cuts))
    # Fast algorithms bring errors into the window from the rest of the tensor that is read.
    read = reading.tensors["input" if first_name == "output" else "grad"]
    sample = spaced_slices(read.shape, [0] * read.dim(), fits_within(read.numel(), read.shape, SAMPLE))
    return Piece(axes, tensors, got, False, {"surroundings": read[tuple(sample)]})


def _pieces(reading: Reading, got: Named, choice: SliceChoice) -> Iterator[Piece]:
    """Yield a piece for the output, one for the input's gradient, and one for the parameters' gradients."""
    g = Geometry.of(Case("conv", reading.axes))
    for names in (("output",), ("grad_input",), ("grad_weight", "grad_bias")):
        if results := {name: got[name] for name in names if name in got}:
            piece = _piece(reading, g, results, choice)
            if max(tensor.numel() for tensor in piece.tensors.values()) <= MOST_UNCUT:
                yield piece


def _channels(arguments: Named) -> tuple[int, int]:
    """Return the channels in and out that the weight is for."""
    (first, second), groups = arguments["weight"].shape[:2], arguments["groups"]
    return (first, second * groups) if arguments["transposed"] else (second * groups, first)


def _problem(arguments: Named, bias: Any) -> str:
    """Return why no case has this weight and bias, or nothing."""
    x, weight, (channels, out) = arguments["input"], arguments["weight"], _channels(arguments)
    if x.dim() != weight.dim() or x.shape[1] != channels or (bias is not None and bias.shape != (out,)):
        return f"its {format_value(tuple(weight.shape))} weight or its bias does not fit the input"
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype:
            return f"it has a {parameter.dtype} parameter beside {x.dtype} input"
    return ""


def _axes(arguments: Named, has_bias: bool) -> dict[str, Any]:
    x, weight, transposed = arguments["input"], arguments["weight"], arguments["transposed"]
    layout = layout_name(x)
    weight_layout = layout_name(weight, either=layout if layout != "strided" else "contiguous")
    return {
        **input_axes(x, layout),
        "weight_layout": "same" if weight_layout == layout else weight_layout,
        "mode": "train" if "grad_output" in arguments else "eval",
        "vendor": (torch.backends.cudnn if x.is_cuda else torch.backends.mkldnn).enabled,
        "out_channels": _channels(arguments)[1],
        "kernel": shortest_form(weight.shape[2:]),
        **{name: shortest_form(arguments[name]) for name in ("stride", "padding", "dilation")},
        "groups": arguments["groups"],
        "transposed": transposed,
        "output_padding": shortest_form(arguments["output_padding"]) if transposed else (0,),
        "bias": has_bias,
        "tf32": x.is_cuda and x.dtype == torch.float32 and allows_tf32(torch.backends.cudnn, "conv"),
    }


def _read(arguments: Named) -> Reading:
    """Read a forward or a backward call. It is batched, padded and cast as the kernel gets it."""
    x, weight, grad = arguments["input"], arguments["weight"], arguments.get("grad_output")
    bias, mask = arguments.get("bias"), arguments.get("output_mask")
    if grad is not None and mask and mask[2]:  # the backward kernel is given only the bias's size
        bias = weight.new_zeros(grad.shape[1])
    axes, tensors = _axes(arguments, bias is not None), present(input=x, weight=weight, bias=bias, grad=grad)
    if problem := _problem(arguments, bias):
        return Reading(axes, tensors, problem=problem)
    try:
        backend, _ = chosen_backend(x, weight, bias, *(arguments[name] for name in _SHAPE_ARGUMENTS))
    except RuntimeError as refusal:
        return Reading(axes, tensors, problem=one_line(refusal))
    outputs = ["output"] if grad is None else wanted_outputs(("grad_input", "grad_weight", "grad_bias"), mask)
    return Reading(axes, tensors, outputs, _pieces, backend)


READS: dict[str, Reader] = dict.fromkeys(
    ("convolution", "_convolution", "convolution_backward"),
    RankedReader(
        _read,
        "convolution",
        trained={"mode": "train"},
        builtins={f"nn.functional.{name}": f"_C._VariableFunctions.{name}" for name in _FUNCTIONS},
    ),
)
