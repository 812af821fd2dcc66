"""A program's products, as calls of matmul. The device only points at suspects; float64 judges them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rocmlab.ops.core.budget import cuts
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Aim, Named, Piece, Reader, Reading, allows_tf32, present, spaced
from rocmlab.ops.core.watch import dtype_of
from rocmlab.ops.matmul import judge

OPERAND, WORK = 8, 512  # elements of an operand, and multiplications, for each that a piece may have
SEARCHED = 4  # the products of a batch that are searched for suspects


def _single(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, copy=True)


def _worst(scores: torch.Tensor) -> Any:
    return scores.cpu().topk(min(len(scores), judge.SUSPECTS)).indices.to(scores.device)  # NaN leads


def _suspects(a: Any, b: Any, got: Any, bias: Any) -> tuple[Any, Any]:
    """The worst rows by random projections, which read every element, and the worst columns of those."""
    rows = _worst(judge.projected_errors(a, b, got, bias, 0, _single))
    left, scores = _single(a[rows]), []
    for cut in cuts(b.shape[1], max(1, judge.PIECE // len(b))):
        right = _single(b[:, cut])
        true = left @ right + (0 if bias is None else bias[cut])
        size = left.square() @ right.square_() + true.square() + torch.finfo(torch.float32).tiny
        scores.append(((got[:, cut][rows] - true).square_() / size).amax(0))
    return rows, _worst(torch.cat(scores))


def _piece(a: Any, b: Any, got: Any, bias: Any, whole: bool = False) -> Piece:
    axes = {"shape": (*a.shape[1:], b.shape[2]), "batch": len(a), "lead": None, "other_lead": None}
    return Piece(axes, present(input=a, other=b, bias=bias), {"output": got}, whole)


def _pieces(reading: Reading, results: Named, aim: Aim) -> Iterator[Piece]:
    given = (reading.tensors["input"], reading.tensors["other"], results["output"])
    (a, b, got), bias = (t if t.dim() == 3 else t[None] for t in given), reading.tensors.get("bias")
    inner = a.shape[2]

    def fits(items: int, rows: int, columns: int) -> bool:
        held = max(rows * columns, inner * max(rows, columns) // OPERAND, rows * inner * columns // WORK)
        return items * held <= aim.most

    at = aim.through(got)
    items, rows, columns = spaced(got.shape, at, fits)
    part = got[items, rows, columns]
    whole = part.shape == got.shape
    yield _piece(a[items, rows], b[items, :, columns], part, None if bias is None else bias[columns], whole)
    if aim.thorough and not whole:
        (searched,) = spaced(got.shape[:1], at, lambda items: items <= SEARCHED)
        for left, right, seen in zip(a[searched], b[searched], got[searched]):
            rows, columns = _suspects(left, right, seen, bias)
            added = None if bias is None else bias[columns]
            yield _piece(left[None, rows], right[None, :, columns], seen[rows][None, :, columns], added)


def _order(matrix: torch.Tensor, prefix: str) -> dict[str, Any]:
    by_column = matrix.stride(-1) != 1 and matrix.stride(-2) == 1
    if not by_column and matrix.stride(-1) != 1:
        return {f"{prefix}layout": "strided"}
    lead, length = (
        (matrix.stride(-1), matrix.shape[-2]) if by_column else (matrix.stride(-2), matrix.shape[-1])
    )
    layout = {f"{prefix}layout": "column_major" if by_column else "contiguous"}
    return {**layout, f"{prefix}lead": lead} if lead > length else layout


def _read(given: Named) -> Reading | None:
    *added, a, b = (value for value in given.values() if torch.is_tensor(value))
    bias = added[0] if added else None
    if bias is not None and (bias.shape != b.shape[-1:] or given["beta"] != 1 or given["alpha"] != 1):
        return None
    if a.dim() not in (2, 3) or a.dim() != b.dim() or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        return None
    axes = {
        "shape": (*a.shape[-2:], b.shape[-1]),
        "dtype": dtype_of(a),
        **_order(a, ""),
        **_order(b, "other_"),
        "mode": "eval",
        "bias": bias is not None,
        "tf32": a.is_cuda and a.dtype == torch.float32 and allows_tf32(torch.backends.cuda.matmul),
        **({"batch": len(a)} if a.dim() == 3 else {}),
    }
    return Reading(axes, present(input=a, other=b, bias=bias), ("output",), _pieces)


READS: dict[str, Reader] = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _read)
