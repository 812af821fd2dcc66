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

PIECE = 1 << 20  # elements of each matrix that are judged at a time
SIDE = 1 << 10  # the side of a square piece
EXACT_WORK = 1 << 31  # up to this many multiplications, every element is judged
# Each row is projected on random signs, in blocks of columns so that healthy rounding hides less.
BLOCKS, PROBES = 16, 4
WORST_ROWS = 32  # how many rows of a large product are judged exactly


def projected_errors(a: Any, b: Any, got: Any, bias: Any, seed: int, widen: Callable[[Any], Any]) -> Any:
    """Return a score for each row: how far `got @ r` is from `a @ (b @ r)`, for random signs `r`.

    It is relative to what the size of the row's elements explains. `widen` copies a piece to the dtype and
    the device on which this is computed.
    """
    columns, seeded, like = b.shape[1], torch.Generator().manual_seed(seed), widen(b[:0])
    blocks = torch.nn.functional.one_hot(torch.arange(columns) * BLOCKS // columns, BLOCKS).to(like)
    signs = (torch.randint(2, (columns, 1, PROBES), generator=seeded) * 2 - 1).to(like)
    probes, step = (blocks[..., None] * signs).flatten(1), max(1, PIECE // max(b.shape))
    pieces = (widen(b[cut]) for cut in slices_of(len(b), step))
    projected, squares = map(torch.cat, zip(*((p @ probes, p.square_() @ blocks) for p in pieces)))
    added = 0.0 if bias is None else widen(bias) @ probes
    least = torch.finfo(like.dtype).tiny
    scores = []
    for cut in slices_of(len(a), step):
        left, actual = widen(a[cut]), widen(got[cut])
        apart = (actual @ probes - left @ projected - added).view(-1, BLOCKS, PROBES).square_().sum(2)
        scores.append((apart / (left.square_() @ squares + actual.square_() @ blocks + least)).amax(1))
    return torch.cat(scores)


@dataclass(frozen=True)
class _Product:
    """One product to judge: `got` should be `a @ b + bias`.

    All are on the CPU, and the matrices have a batch.
    """

    comparison: Comparison
    got: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    relative: float  # the error allowed, over the size of an element's partial sums
    batched: bool  # the call's own tensors have the batch too
    prepared: PreparedCall
    cut: bool | None  # whether an MI200 cuts the factors; None on other hardware

    def _reference(self, a: torch.Tensor, b: torch.Tensor, columns: slice, step: int) -> tuple[Any, Any, Any]:
        """Return the true elements of `a @ b + bias` in these columns, their budgets, and their sums' size.

        It takes `step` terms of each sum at a time.
        """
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

    def _compare(self, part: tuple[slice, slice, slice], true: Any, budget: Any, size: Any) -> None:
        actual, at = wide(self.got[part]), slice(None) if self.batched else 0
        self.comparison.add(actual[at], true[at], budget[at], part if self.batched else part[1:], size[at])

    def judge_exactly(self) -> None:
        """Compare every element, a tile at a time."""
        (batch, rows, inner), columns = self.a.shape, self.b.shape[-1]
        m = min(rows, PIECE // min(SIDE, max(inner, columns)))
        n = min(columns, PIECE // max(m, min(SIDE, inner)))
        k = min(inner, PIECE // max(m, n))
        together = max(1, PIECE // max(m * k, k * n, m * n))
        for part in itertools.product(slices_of(batch, together), slices_of(rows, m), slices_of(columns, n)):
            self._compare(part, *self._reference(self.a[part[:2]], self.b[part[0]], part[2], k))

    def judge_worst_rows(self) -> None:
        """Compare the rows that random projections find worst, and every row whose score is not finite.

        The projections only choose rows. The verdict comes from those rows, element by element.
        """
        scores = torch.stack(
            [
                projected_errors(a, b, got, self.bias, item, wide)
                for item, (a, b, got) in enumerate(zip(self.a, self.b, self.got))
            ]
        )
        chosen = ~scores.isfinite()
        chosen.view(-1)[scores.masked_fill(chosen, -1).view(-1).topk(WORST_ROWS).indices] = True
        step = max(1, PIECE // max(self.b.shape[1:]))
        for item, mask in enumerate(chosen):
            if not mask.any():
                continue
            for rows in mask.nonzero()[:, 0].split(step):
                reference = self._reference(self.a[item, rows], self.b[item], slice(None), step)
                for number, row in enumerate(rows.tolist()):
                    part = (slice(item, item + 1), slice(row, row + 1), slice(None))
                    self._compare(part, *(t[None, number : number + 1] for t in reference))
        self.comparison.ceiling = None  # the other rows' budgets are not known

    @property
    def is_large(self) -> bool:
        """Whether projecting saves work. A thin product costs no more to compute than to project."""
        (batch, rows, inner), columns = self.a.shape, self.b.shape[-1]
        return batch * rows * inner * columns > EXACT_WORK and min(rows, inner, columns) > 2 * BLOCKS * PROBES


def _relative_error(prepared: PreparedCall, terms: int) -> float:
    """Return the error allowed in a sum of this many products, over the size of its partial sums."""
    dtype = prepared.tensors["input"].dtype
    relative = sum_error(terms, dtype) + hardware.rdna3_error(prepared, dtype, terms)
    if dtype == torch.float32 and prepared.case["tf32"] and hardware.has_tf32(prepared.device):
        relative += TF32_ERROR
    # cuBLAS may add the parts of a long sum in 16 bits, unless told not to. torch asks ROCm for float32.
    if prepared.device.type == "cuda" and not torch.version.hip:
        relative += narrow_eps(dtype)
    return relative


def _check_bias_gradient(got: torch.Tensor, grad: torch.Tensor, dtype: torch.dtype) -> Check:
    """Check that `got` is the sum of the rows of the upstream gradient."""
    rows = grad.flatten(0, 1)
    pieces = (wide(rows[cut]) for cut in slices_of(len(rows), max(1, PIECE // rows.shape[1])))
    true, squares = sum(torch.stack((piece.sum(0), piece.square().sum(0))) for piece in pieces)  # type: ignore[misc]
    size = true.abs() + squares.sqrt()
    budget = sum_error(len(rows), dtype) * size
    return Comparison("grad_bias", dtype).add(wide(got), true, budget, size=size).check


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Check a product and its gradients against float64. Each matrix's gradient is a product too."""
    x, other = prepared.tensors["input"], prepared.tensors["other"]
    if malformed := first_malformed_check(prepared.tensors, got, (*x.shape[:-1], other.shape[-1])):
        return [malformed]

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
        actual = matrices(got[name])
        product = _Product(comparison, actual, left, right, added, relative, x.dim() == 3, prepared, cut)
        if product.is_large:
            product.judge_worst_rows()
            prepared.notes.append(
                f"Every row was checked by random projections, and the {WORST_ROWS} worst exactly."
            )
        else:
            product.judge_exactly()
        checks.append(comparison.check)
    if "grad_bias" in got:
        checks.append(_check_bias_gradient(got["grad_bias"], grad, x.dtype))
    return checks
