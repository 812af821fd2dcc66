"""Cutting a scaled or a grouped product into small products of some rows and columns of one group.

Each is a call of `_scaled_mm` or `_grouped_mm`, whichever form and layout of scales the real call had.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rocmlab.ops.aten.product_judge import offsets_problem
from rocmlab.ops.aten.product_references import (
    OFFSETS_POSITION,
    group_places,
    group_scales,
    scale_grid,
    scale_places,
    scaled,
)
from rocmlab.ops.aten.real_call import RealCall
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, SliceChoice, spaced_slices
from rocmlab.ops.matmul.real_calls import spaced_piece, suspects

GROUPS = 8  # that are judged at a time
MOST_SEARCHED = 1 << 27  # elements of a float8 matrix that is widened on its device, to search for suspects
_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # its magnitudes, by their bits
_UNKNOWN_SCALES = "its scales lie in a way that rocmlab does not know"


def _is_float4(matrix: Any) -> bool:
    return "float4" in str(matrix.dtype)


@dataclass(frozen=True)
class _Side:
    """One operand, with the summed dimension last, and the scales of its blocks."""

    matrix: Any
    grid: Any = None

    def rows(self, index: Any) -> _Side:
        """Return these rows on the CPU, each with scales of its own. float4 becomes float8."""
        matrix = self.matrix
        if self.grid is None:
            return _Side(matrix[index.to(matrix.device)].cpu())
        bits = matrix.view(torch.uint8)[index.to(matrix.device)].cpu()  # not every torch indexes float8
        if _is_float4(matrix):  # two to a byte, the first in the low bits
            values = torch.tensor([*_FLOAT4, *(-size for size in _FLOAT4)])
            rows = values[torch.stack((bits & 15, bits >> 4), -1).flatten(1).long()].to(torch.float8_e4m3fn)
        else:
            rows = bits.view(matrix.dtype)
        return _Side(
            rows, self.grid[scale_places(len(matrix), len(self.grid))[index].to(self.grid.device)].cpu()
        )

    @property
    def is_searchable(self) -> bool:
        """Whether `widened` can be had."""
        return self.grid is None or (self.matrix.numel() <= MOST_SEARCHED and not _is_float4(self.matrix))

    def widened(self) -> Any:
        """Return the matrix with its scales applied, on its device. It only serves to point at suspects."""
        return self.matrix if self.grid is None else scaled(self.matrix.bfloat16(), self.grid.bfloat16())


def _block_grid(scale: Any, matrix: Any, is_swizzled: bool) -> Any:
    """Return 8-bit scales as a float32 grid. One that is a power of two serves 32 numbers, and another 16."""
    rows, inner = len(matrix), matrix.shape[1] * (2 if _is_float4(matrix) else 1)
    blocks = -(-inner // (32 if "e8m0" in str(scale.dtype) else 16))
    down, across = -(-rows // 128), -(-blocks // 4)
    if not scale.is_contiguous() or scale.numel() != (down * across * 512 if is_swizzled else rows * blocks):
        raise Unjudged(_UNKNOWN_SCALES)
    if not is_swizzled:
        return scale.float().view(rows, blocks)
    tiles = scale.float().view(down, across, 32, 4, 4)  # a tile has 128 rows, in four interleaved runs of 32
    return tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, :blocks]


def _scaled_side(arguments: Named, side: str, matrix: Any) -> _Side:
    """Return the side `a` or `b` of a scaled product, in its older or its newer form."""
    given = arguments[f"scale_{side}"]
    is_newer = isinstance(given, list)
    scale, *overall = given if is_newer else [given]
    if scale is None or arguments.get("contraction_dim"):
        raise Unjudged(_UNKNOWN_SCALES)
    if scale.element_size() == 1:
        by_default = matrix.is_cuda and not torch.version.hip
        grid = _block_grid(scale, matrix, any(arguments[f"swizzle_{side}"][:1]) if is_newer else by_default)
    elif is_newer:
        grid = scale_grid(scale, arguments[f"recipe_{side}"][0], matrix.shape[1])
    elif scale.dim() == 2:
        grid = scale.mT if side == "b" else scale
    else:
        grid = scale.reshape(-1, 1)
    return _Side(matrix, grid * overall[0].reshape(()) if overall else grid)


def _groups(real: RealCall, choice: SliceChoice) -> tuple[list[tuple[_Side, _Side, Any]], bool]:
    """Return the operands and the output of evenly spaced groups, and whether those are all."""
    arguments, output = real.before, real.output
    a, b = arguments["self"], arguments["mat2"]
    if real.traits.name not in OFFSETS_POSITION:
        return [(_scaled_side(arguments, "a", a), _scaled_side(arguments, "b", b.mT), output)], True
    if problem := offsets_problem(arguments):
        raise Unjudged(problem)
    scales = [arguments.get(f"scale_{side}") for side in "ab"]
    scale_a, scale_b = (scale[0] if isinstance(scale, list) else scale for scale in scales)
    if arguments.get("bias") is not None or (scale_a is not None and scale_a.element_size() == 1):
        raise Unjudged(_UNKNOWN_SCALES)
    places = [*enumerate(group_places(a, b, arguments.get("offs")))]
    places = [(at, place) for at, place in places if output[place[2]].numel()]
    first = choice.through(real.results[0])[1 if a.dim() > b.dim() else 0]
    if a.dim() != b.dim():  # that is a row or a column, and not yet its group
        ends = arguments["offs"].tolist()
        first = sum(ends[at] <= first for at, _ in places)
    (chosen,) = spaced_slices([len(places)], [first], lambda count: count <= GROUPS)
    groups = []
    for at, (in_a, in_b, in_output) in places[chosen]:
        sides = _Side(a[in_a]), _Side(b[in_b].mT)
        if scale_a is not None:
            left = group_scales(scale_a, in_a, at, len(sides[0].matrix), a.dim() < b.dim())
            right = group_scales(scale_b, in_b, at, len(sides[1].matrix), b.dim() < a.dim())
            sides = replace(sides[0], grid=left[:, None]), replace(sides[1], grid=right[:, None])
        groups.append((*sides, output[in_output]))
    return groups, chosen.step == 1


def _part(real: RealCall, left: _Side, right: _Side, output: Any, rows: Any, columns: Any) -> RealCall:
    """Return the call that computes these rows and columns of one group's output."""
    a, b, given = left.rows(rows), right.rows(columns), real.before
    bits = output.view(torch.uint8) if output.element_size() == 1 else output
    got = bits[rows.to(output.device)[:, None], columns.to(output.device)].cpu().view(output.dtype)
    if a.grid is None:
        arguments = {"self": a.matrix[None], "mat2": b.matrix.mT[None]}
        return RealCall(real.traits, arguments, arguments, got[None])
    bias = given.get("bias")
    arguments = {"self": a.matrix, "mat2": b.matrix.mT, "scale_a": a.grid, "scale_b": b.grid.mT}
    arguments["bias"] = None if bias is None else bias.cpu().flatten()[columns]
    arguments.update(scale_result=given.get("scale_result"), out_dtype=output.dtype)
    arguments["use_fast_accum"] = given.get("use_fast_accum", False)
    return RealCall(Traits(torch.ops.aten._scaled_mm.default), arguments, arguments, got)


def product_parts(real: RealCall, choice: SliceChoice) -> Iterator[RealCall]:
    """Yield, for some groups, evenly spaced rows and columns, and then, if asked, the suspect ones."""
    if not torch.is_tensor(real.output):
        raise Unjudged(_UNKNOWN_SCALES)  # torch 2.3 has another form
    groups, has_all = _groups(real, choice)
    each = replace(choice, most=choice.most // max(1, len(groups) // 2))
    for left, right, output in groups:
        _, *cuts = spaced_piece((1, *output.shape), left.matrix.shape[1], (0, *each.through(output)), each)
        rows, columns = (torch.arange(size)[cut] for size, cut in zip(output.shape, cuts))
        is_whole = all(cut.step == 1 for cut in cuts)
        yield replace(_part(real, left, right, output, rows, columns), whole=is_whole and has_all)
        is_searchable = left.is_searchable and right.is_searchable and left.matrix.numel()
        if choice.thorough and not is_whole and is_searchable and output.element_size() > 1:
            bias = real.before.get("bias")
            found = suspects(
                left.widened(), right.widened().mT, output, bias if bias is None else bias.flatten()
            )
            yield replace(_part(real, left, right, output, *(index.cpu() for index in found)), whole=False)
