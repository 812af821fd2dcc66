"""A program's convolutions, forward and backward. Each result is cut so that its sums stay whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rocmlab.model.case import Case
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.conv.watch import case_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import WHOLE, Aim, Named, Piece, Reader, Reading, present, spaced, wanted

HELD, WORK = 4, 256  # elements of input and output, and multiplications, for each that a piece may have
_ALL = slice(None)


def chosen(x: Any, weight: Any, bias: Any, *shape: Any) -> tuple[str, str]:
    """The library that torch takes, and its own name for the path."""
    path = torch._C._select_conv_backend(x, weight, bias, *shape).name.lower()
    vendor = next((name for name in ("miopen", "cudnn", "mkldnn") if path.startswith(name)), "native")
    return vendor.replace("mkldnn", "onednn"), path


def _cut(g: Geometry, name: str, tensor: Any, batch: slice, groups: slice, ins: slice, outs: slice) -> Any:
    def channels(tensor: Any, dim: int, within: slice) -> Any:
        return tensor.unflatten(dim, (g.groups, -1))[(*[_ALL] * dim, groups, within)].flatten(dim, dim + 1)

    if name.endswith("weight"):
        return channels(tensor[:, outs], 0, ins) if g.transposed else channels(tensor[:, ins], 0, outs)
    if name.endswith("bias"):
        return channels(tensor, 0, outs)
    return channels(tensor[batch], 1, ins if name.endswith("input") else outs)


def _cropped(g: Geometry, piece: Piece, row: int, most: int) -> Piece:
    """The output's rows around this one, and the padded input that they read."""
    x, length = piece.tensors["input"], g.output[2]
    rows = max(1, length * most // x.numel())
    start = min(max(0, row - rows // 2), length - rows)
    first = start * g.stride[0] - g.padding[0]
    end = first + (rows - 1) * g.stride[0] + g.dilation[0] * (g.kernel[0] - 1) + 1
    inside = x[:, :, max(0, first) : max(0, end)].cpu()
    before = min(max(0, -first), end - first)
    zeros = (*[0] * 2 * (x.dim() - 3), before, end - first - before - inside.shape[2])
    x = torch.nn.functional.pad(inside, zeros)
    axes = {**piece.axes, "shape": tuple(x.shape), "padding": (0, *g.padding[1:])}
    got = {"output": piece.got["output"][:, :, start : start + rows]}
    return Piece(axes, {**piece.tensors, "input": x}, got, False)


def _piece(reading: Reading, g: Geometry, got: Named, aim: Aim) -> Piece:
    name, result = next(iter(got.items()))
    at, (ins, outs) = aim.through(result), (g.input[1] // g.groups, g.output[1] // g.groups)
    # Of the batch, the groups, and the channels in and out of one: where it passes, or None for all of it.
    through: tuple[int | None, ...]
    if name == "output":
        through = (at[0], at[1] // outs, None, at[1] % outs)
    elif name == "grad_input":
        through = (at[0], at[1] // ins, at[1] % ins, None)
    elif name == "grad_bias":
        through = (None, at[0] // outs, 0, at[0] % outs)
    else:
        through = (
            (None, at[0] // ins, at[0] % ins, at[1])
            if g.transposed
            else (None, at[0] // outs, at[1], at[0] % outs)
        )
    sizes, (area_in, area_out) = (
        (g.input[0], g.groups, ins, outs),
        (math.prod(s[2:]) for s in (g.input, g.output)),
    )

    def fits(*kept: int) -> bool:
        batch, groups, ins, outs = (
            size if place is None else n for size, place, n in zip(sizes, through, kept)
        )
        work = ins * outs * math.prod(g.kernel) * (area_in if g.transposed else area_out)
        return batch * groups * max((ins * area_in + outs * area_out) // HELD, work // WORK) <= aim.most

    free = [1 if place is None else size for size, place in zip(sizes, through)]
    cuts = spaced(free, [place or 0 for place in through], fits)
    tensors = {name: _cut(g, name, tensor, *cuts) for name, tensor in reading.tensors.items()}
    groups, weight = len(range(g.groups)[cuts[1]]), tensors["weight"]
    axes = {"shape": tuple(tensors["input"].shape), "groups": groups, "strides": None}
    axes["out_channels"] = weight.shape[1] * groups if g.transposed else len(weight)
    got = {name: _cut(g, name, tensor, *cuts) for name, tensor in got.items()}
    piece = Piece(axes, tensors, got, all(cut.step == 1 for cut in cuts))
    if name == "output" and not g.transposed and tensors["input"].numel() > 2 * HELD * aim.most:
        return _cropped(g, piece, at[2], HELD * aim.most)
    return piece


def _pieces(reading: Reading, got: Named, aim: Aim) -> Iterator[Piece]:
    g = Geometry.of(Case("conv", reading.axes))
    for names in (("output",), ("grad_input",), ("grad_weight", "grad_bias")):
        if some := {name: got[name] for name in names if name in got}:
            piece = _piece(reading, g, some, aim)
            if max(tensor.numel() for tensor in piece.tensors.values()) <= WHOLE:
                yield piece


def _read(given: Named) -> Reading | None:
    x, weight, grad = given["input"], given["weight"], given.get("grad_output")
    shape = [given[n] for n in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    mask = given.get("output_mask")
    bias = weight.new_zeros(grad.shape[1]) if grad is not None and mask and mask[2] else given.get("bias")
    call = case_of(x, weight, bias, *shape)
    if call.problem:
        return None
    outputs = ["output"] if grad is None else wanted(("grad_input", "grad_weight", "grad_bias"), mask)
    axes = {**call.axes, "mode": "eval" if grad is None else "train"}
    tensors = present(input=x, weight=weight, bias=bias, grad=grad)
    return Reading(axes, tensors, outputs, _pieces, chosen(x, weight, bias, *shape)[0])


READS: dict[str, Reader] = dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _read)
