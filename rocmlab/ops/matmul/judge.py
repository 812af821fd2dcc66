"""The judge of a product. A large one is checked whole for about the cost of reading it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Callable

from rocmlab.model.result import Check
from rocmlab.ops.core import hardware
from rocmlab.ops.core.budget import (
    TF32_ERROR,
    Comparison,
    first_malformed_check,
    narrow_eps,
    slices_of,
    sum_error,
    wide,
)
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

PIECE, SIDE = 1 << 20, 1 << 10  # elements of each matrix judged at a time, and a square of them
EXACT_WORK = 1 << 31  # up to this many multiplications, every element is judged
# Each row is projected on random signs, in blocks of columns so that healthy rounding hides less.
BLOCKS, PROBES = 16, 4
WORST_ROWS = 32  # the rows that are judged exactly


def projected_errors(a: Any, b: Any, got: Any, bias: Any, seed: int, widen: Callable[[Any], Any]) -> Any:
    """For each row, how far `got @ r` is from `a @ (b @ r)`, over what its elements' size explains."""
    columns, seeded, like = b.shape[1], torch.Generator().manual_seed(seed), widen(b[:0])
    blocks = torch.nn.functional.one_hot(torch.arange(columns) * BLOCKS // columns, BLOCKS).to(like)
    signs = (torch.randint(2, (columns, 1, PROBES), generator=seeded) * 2 - 1).to(like)
    probes, step = (blocks[..., None] * signs).flatten(1), max(1, PIECE // max(b.shape))
    pieces = (widen(b[cut]) for cut in slices_of(len(b), step))
    projected, squares = map(torch.cat, zip(*((p @ probes, p.square_() @ blocks) for p in pieces)))
    added, least = 0.0 if bias is None else widen(bias) @ probes, torch.finfo(like.dtype).tiny
    scores = []
    for cut in slices_of(len(a), step):
        left, seen = widen(a[cut]), widen(got[cut])
        apart = (seen @ probes - left @ projected - added).view(-1, BLOCKS, PROBES).square_().sum(2)
        scores.append((apart / (left.square_() @ squares + seen.square_() @ blocks + least)).amax(1))
    return torch.cat(scores)


@dataclass(frozen=True)
class _Product:
    """`got` should be `a @ b + bias`. All are on the CPU, and the matrices have a batch."""

    comparison: Comparison
    got: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    relative: float  # the error allowed, over the size of an element's partial sums
    batched: bool
    prepared: PreparedCall
    cut: bool | None  # whether an MI200 cuts the factors; None on other hardware

    def _true(self, a: torch.Tensor, b: torch.Tensor, columns: slice, step: int) -> tuple[Any, Any, Any]:
        """The elements, their budgets, and the size of their partial sums."""
        true: Any = 0.0
        squares: Any = 0.0
        lost: Any = 0.0
        for cut in slices_of(a.shape[-1], step):
            left, right = wide(a[..., cut]), wide(b[..., cut, columns])
            if self.cut is False:
                lost = lost + hardware.flush_loss(torch.matmul, left, right)
            true, squares = true + left @ right, squares + left.square_() @ right.square_()
        size = squares.sqrt_().add_(true.abs())
        rough = 0.0 if self.cut is None else hardware.mi200_error(self.prepared, self.cut, size, lost)
        if self.bias is None:
            return true, self.relative * size + rough, size
        bias, stored = (
            wide(self.bias[columns]),
            narrow_eps(self.got.dtype) / 2,
        )  # the product may be stored first
        size += bias.abs()
        return true + bias, self.relative * size + stored * true.abs() + rough, size

    def _add(self, part: tuple[slice, slice, slice], true: Any, budget: Any, size: Any) -> None:
        seen, at = wide(self.got[part]), slice(None) if self.batched else 0
        self.comparison.add(seen[at], true[at], budget[at], part if self.batched else part[1:], size[at])

    def judge_exactly(self) -> None:
        (batch, rows, inner), columns = self.a.shape, self.b.shape[-1]
        m = min(rows, PIECE // min(SIDE, max(inner, columns)))
        n = min(columns, PIECE // max(m, min(SIDE, inner)))
        k = min(inner, PIECE // max(m, n))
        together = max(1, PIECE // max(m * k, k * n, m * n))
        for part in itertools.product(slices_of(batch, together), slices_of(rows, m), slices_of(columns, n)):
            self._add(part, *self._true(self.a[part[:2]], self.b[part[0]], part[2], k))

    def judge_suspects(self) -> None:
        """The projections only choose rows. The verdict is theirs, element by element."""
        scores = torch.stack(
            [
                projected_errors(*one, self.bias, item, wide)
                for item, one in enumerate(zip(self.a, self.b, self.got))
            ]
        )
        chosen = ~scores.isfinite()
        chosen.view(-1)[scores.masked_fill(chosen, -1).view(-1).topk(WORST_ROWS).indices] = True
        step = max(1, PIECE // max(self.b.shape[1:]))
        for item, mask in enumerate(chosen):
            for rows in mask.nonzero()[:, 0].split(step) if mask.any() else ():
                found = self._true(self.a[item, rows], self.b[item], slice(None), step)
                for at, row in enumerate(rows.tolist()):
                    part = (slice(item, item + 1), slice(row, row + 1), slice(None))
                    self._add(part, *(t[None, at : at + 1] for t in found))
        self.comparison.ceiling = None  # the other rows' budgets are not known

    @property
    def is_large(self) -> bool:
        """A thin product costs no more to compute than to project."""
        (batch, rows, inner), columns = self.a.shape, self.b.shape[-1]
        return batch * rows * inner * columns > EXACT_WORK and min(rows, inner, columns) > 2 * BLOCKS * PROBES


def _relative_error(prepared: PreparedCall, terms: int) -> float:
    dtype, gpu = prepared.tensors["input"].dtype, prepared.device.type == "cuda"
    relative = sum_error(terms, dtype) + hardware.rdna3_error(prepared, dtype, terms)
    if dtype == torch.float32 and prepared.case["tf32"] and hardware.has_tf32(prepared.device):
        relative += TF32_ERROR
    # cuBLAS may add the parts of a long sum in 16 bits, unless told not to. torch asks ROCm for float32.
    return relative + narrow_eps(dtype) if gpu and not torch.version.hip else relative


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    x, other = prepared.tensors["input"], prepared.tensors["other"]
    if wrong := first_malformed_check(prepared.tensors, got, (*x.shape[:-1], other.shape[-1])):
        return [wrong]

    def matrices(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu() if x.dim() == 3 else tensor.detach().cpu()[None]

    a, b, bias = matrices(x), matrices(other), prepared.tensors.get("bias")
    operands = {"output": (a, b, bias)}
    if "grad" in prepared.tensors:
        grad = matrices(prepared.tensors["grad"])
        operands.update(grad_input=(grad, b.mT, None), grad_other=(a.mT, grad, None))
    checks = []
    for name, (left, right, added) in operands.items():
        comparison, relative = Comparison(name, x.dtype), _relative_error(prepared, left.shape[-1])
        cut = None
        if hardware.is_mi200_float16(prepared, x.dtype):
            cut = hardware.cuts_factors(
                hardware.ROCBLAS_ALT_VARIABLE, name != "output" or prepared.in_backward
            )
        seen = matrices(got[name])
        product = _Product(comparison, seen, left, right, added, relative, x.dim() == 3, prepared, cut)
        if product.is_large:
            product.judge_suspects()
            prepared.notes.append(
                f"Every row was checked by random projections, and the {WORST_ROWS} worst exactly."
            )
        else:
            product.judge_exactly()
        checks.append(comparison.check)
    if "grad_bias" in got:
        rows = grad.flatten(0, 1)
        pieces = (wide(rows[cut]) for cut in slices_of(len(rows), max(1, PIECE // rows.shape[1])))
        true, squares = sum(torch.stack((piece.sum(0), piece.square().sum(0))) for piece in pieces)  # type: ignore[misc]
        size, comparison = true.abs() + squares.sqrt(), Comparison("grad_bias", x.dtype)
        budget = sum_error(len(rows), x.dtype) * size
        checks.append(comparison.add(wide(got["grad_bias"]), true, budget, size=size).check)
    return checks


SUSPECTS = WORST_ROWS  # FORWARD
