"""The judge of an eigendecomposition. All tensors are float64 or complex128, on the CPU."""

from __future__ import annotations

import math

from rocmlab.model.result import Check
from rocmlab.ops.core.lazy import torch

# The limits of LAPACK's own tests, in units of the dtype's eps.
GENERAL, HERMITIAN = 20, 50
# Those tests stop at about this size. Beyond it the roundings walk further, as the square root of n.
TESTED_SIZE = 20
# Up to this size every eigenvalue gets an SVD of its own; all n of them cost n**4.
SMALL = 24
# Above it, only this many of the eigenvalues that no witness clears get one.
DOUBTFUL = 8
BALANCING_STEPS = 20  # each one halves the logarithm of the imbalance


def _check(name: str, errors: torch.Tensor, budget: float) -> Check:
    error = errors.max().item()
    if not math.isfinite(error):
        return Check(name, False, note="not finite")
    matrix = int(errors.reshape(len(errors), -1).amax(1).argmax())
    note = f"worst in matrix {matrix}" if error > budget and len(errors) > 1 else ""
    return Check(name, error <= budget, error, budget, note)


def _norm1(m: torch.Tensor) -> torch.Tensor:
    return m.abs().sum(-2).amax(-1).clamp_min(torch.finfo(torch.float64).tiny)


def _residual(a: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return _norm1(a @ vectors - vectors * values[:, None]) / (_norm1(a) * _norm1(vectors))


def _balanced_residual(a: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """A general solver first evens out the rows and columns, and is only stable for that similar matrix."""
    for _ in range(BALANCING_STEPS):
        factor = (a.norm(dim=2) / a.norm(dim=1)).nan_to_num(1, 1).clamp(1e-8, 1e8) ** 0.25
        a, vectors = a * factor[:, None] / factor[..., None], vectors / factor[..., None]
    return _residual(a, values, vectors / vectors.norm(dim=1, keepdim=True))


def _distance_to_singular(a: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The smallest change to `a` that makes each of `values` an exact eigenvalue."""
    shifted = a[:, None] - values[..., None, None] * torch.eye(a.shape[-1])
    smallest: torch.Tensor = torch.linalg.svdvals(shifted)[..., -1]
    return smallest


def _backward_errors(a: torch.Tensor, values: torch.Tensor, budget: float) -> torch.Tensor:
    if not values.isfinite().all():
        return values.abs()
    if a.shape[-1] <= SMALL:
        return torch.cat(
            [_distance_to_singular(*pair) for pair in zip(torch.split(a, 64), torch.split(values, 64))]
        )
    # Any unit vector's residual bounds that distance. The float64 solver only proposes the vectors.
    known, vectors = torch.linalg.eig(a)
    residuals = (a @ vectors - vectors * known[:, None]).norm(dim=-2) / vectors.norm(dim=-2)
    bounds: torch.Tensor = ((values[..., None] - known[:, None]).abs() + residuals[:, None]).amin(-1)
    for matrix, row, bound in zip(a, values, bounds):
        if bound.max() > budget:  # ill-conditioned eigenvalues are far from the true ones, and still right
            worst = bound.topk(DOUBTFUL).indices
            bound[bound > budget] = 0
            bound[worst] = _distance_to_singular(matrix[None], row[None, worst])[0]
    return bounds


def judge(
    a: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor | None, eps: float, hermitian: bool
) -> list[Check]:
    n = a.shape[-1]
    a, values = a.reshape(-1, n, n), values.reshape(-1, n)
    size = a.abs().amax((1, 2)).clamp_min(torch.finfo(torch.float64).tiny)
    size = size * (a / size[:, None, None]).norm(dim=(1, 2)).clamp_min(1)  # Frobenius, without overflow
    checks = []  # none is on the order: cuSOLVER's repeated eigenvalues do not always ascend
    a, values = (a / size[:, None, None]).to(torch.complex128), (values / size[:, None]).to(torch.complex128)
    limit = (HERMITIAN if hermitian else GENERAL) * eps * math.sqrt(max(1, n / TESTED_SIZE))

    if vectors is None:
        checks.append(_check("eigenvalues", _backward_errors(a, values, limit), limit))
    else:
        v = vectors.reshape(-1, n, n).to(torch.complex128)
        residual = _residual(a, values, v)
        if not hermitian and residual.max() > limit:
            residual = torch.minimum(residual, _balanced_residual(a, values, v))
        checks.append(_check("residual", residual, limit))
        if hermitian:
            checks.append(_check("orthogonality", _norm1(v.mH @ v - torch.eye(n)), limit * n))
        else:
            # A norm sums n squares, whose roundings can all fall the same way.
            checks.append(_check("unit_vectors", (v.norm(dim=-2) - 1).abs(), limit + n * eps / 2))

    # Residuals would pass one eigenpair returned twice. The traces of A and A^2 need every eigenvalue.
    first = values.sum(-1) - a.diagonal(dim1=1, dim2=2).sum(-1)
    second = (values.square().sum(-1) - (a * a.mT).sum((1, 2))) / 2
    # A general solver's errors walk. Jacobi's rotations shrink or grow every eigenvalue the same way.
    spread = n if hermitian else math.sqrt(n)
    checks.append(_check("complete", torch.maximum(first.abs(), second.abs()), limit * spread))
    return checks
