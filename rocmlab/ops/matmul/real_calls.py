"""A program's products, as calls of matmul. The device only points at suspects; float64 judges them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.ops.core.budget import slices_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import (
    Named,
    Piece,
    RankedReader,
    Reader,
    Reading,
    SliceChoice,
    dtype_of,
    present,
    products_allow_tf32,
    spaced_slices,
)
from rocmlab.ops.matmul import judge

OPERAND, WORK = 8, 512  # elements of an operand, and multiplications, for each that a piece may have
SEARCHED = 4  # the products of a batch that are searched for suspects


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, copy=True)


def _worst(scores: torch.Tensor) -> Any:
    """Return the places of the largest scores. A NaN counts as the largest."""
    return scores.cpu().topk(min(len(scores), judge.WORST_ROWS)).indices.to(scores.device)


def suspects(a: Any, b: Any, got: Any, bias: Any) -> tuple[Any, Any]:
    """Return the worst rows, by random projections that read every element, and their worst columns."""
    rows = _worst(judge.projected_errors(a, b, got, bias, 0, _in_float32))
    left, scores = _in_float32(a[rows]), []
    for cut in slices_of(b.shape[1], max(1, judge.PIECE // len(b))):
        right = _in_float32(b[:, cut])
        true = left @ right + (0 if bias is None else bias[cut])
        size = left.square() @ right.square_() + true.square() + torch.finfo(torch.float32).tiny
        scores.append(((got[:, cut][rows] - true).square_() / size).amax(0))
    return rows, _worst(torch.cat(scores))


def _piece(a: Any, b: Any, got: Any, bias: Any, whole: bool = False) -> Piece:
    axes = {"shape": (*a.shape[1:], b.shape[2]), "batch": len(a), "lead": None, "other_lead": None}
    return Piece(axes, present(input=a, other=b, bias=bias), {"output": got}, whole)


def spaced_piece(shape: Sequence[int], inner: int, at: Sequence[int], choice: SliceChoice) -> list[slice]:
    """Return the items, rows and columns to judge, of an output whose sums have `inner` terms."""

    def fits(items: int, rows: int, columns: int) -> bool:
        held = max(rows * columns, inner * max(rows, columns) // OPERAND, rows * inner * columns // WORK)
        return items * held <= choice.most

    return spaced_slices(shape, at, fits)


def _pieces(reading: Reading, results: Named, choice: SliceChoice) -> Iterator[Piece]:
    """Yield a piece of evenly spaced rows and columns, and then, if asked, pieces of the suspect ones."""
    matrices = (reading.tensors["input"], reading.tensors["other"], results["output"])
    a, b, got = (matrix if matrix.dim() == 3 else matrix[None] for matrix in matrices)
    bias, at = reading.tensors.get("bias"), choice.through(got)
    items, rows, columns = spaced_piece(got.shape, a.shape[2], at, choice)
    part = got[items, rows, columns]
    whole = part.shape == got.shape
    yield _piece(a[items, rows], b[items, :, columns], part, None if bias is None else bias[columns], whole)
    if choice.thorough and not whole:
        (searched,) = spaced_slices(got.shape[:1], at, lambda items: items <= SEARCHED)
        for left, right, product in zip(a[searched], b[searched], got[searched]):
            rows, columns = suspects(left, right, product, bias)
            added = None if bias is None else bias[columns]
            yield _piece(left[None, rows], right[None, :, columns], product[rows][None, :, columns], added)


def _layout_axes(matrix: torch.Tensor, prefix: str) -> dict[str, Any]:
    """Return an operand's layout and, if it is a slice of a wider matrix, its leading dimension."""
    if matrix.stride(-1) == 1:
        layout, lead, length = "contiguous", matrix.stride(-2), matrix.shape[-1]
    elif matrix.stride(-2) == 1:
        layout, lead, length = "column_major", matrix.stride(-1), matrix.shape[-2]
    else:
        return {f"{prefix}layout": "strided"}
    axes = {f"{prefix}layout": layout}
    return {**axes, f"{prefix}lead": lead} if lead > length else axes


def _read(arguments: Named) -> Reading | None:
    *added, a, b = (value for value in arguments.values() if torch.is_tensor(value))
    bias = added[0] if added else None
    if bias is not None and (bias.shape != b.shape[-1:] or arguments["beta"] != 1 or arguments["alpha"] != 1):
        return None
    if a.dim() not in (2, 3) or a.dim() != b.dim() or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        return None
    axes = {
        "shape": (*a.shape[-2:], b.shape[-1]),
        "dtype": dtype_of(a),
        **_layout_axes(a, ""),
        **_layout_axes(b, "other_"),
        "mode": "eval",
        "bias": bias is not None,
        "tf32": a.is_cuda and a.dtype == torch.float32 and products_allow_tf32(),
    }
    if a.dim() == 3:
        axes["batch"] = len(a)
    return Reading(axes, present(input=a, other=b, bias=bias), ("output",), _pieces)


# The backward pass of a product is more products, so each of those is a case like any other.
READS: dict[str, Reader] = dict.fromkeys(
    ("mm", "addmm", "bmm", "baddbmm"), RankedReader(_read, "matrix product", is_frequent=True)
)
