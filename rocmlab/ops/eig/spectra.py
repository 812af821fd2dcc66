"""The judge of an eigendecomposition. Each measure gives an error for each matrix, and scripts print it."""

from __future__ import annotations

import math
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import scalar_check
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


def batch(t: Any, dims: int = 2) -> Any:
    return t.detach().to("cpu", torch.complex128).reshape(-1, *t.shape[-dims:])


def normalised(input: Any, eigenvalues: Any) -> Any:
    """Return the matrices and their eigenvalues over the Frobenius norm, in double precision on the CPU."""
    a = batch(input)
    if not eigenvalues.is_complex():  # a Hermitian solver reads only the lower triangle
        a = a.tril(-1) + a.tril(-1).mH + a.diagonal(0, 1, 2).real.diag_embed()
    size = a.abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
    size = size * (a / size).norm(dim=(1, 2), keepdim=True).clamp_min(1)  # so that no square overflows
    return a / size, batch(eigenvalues, 1) / size[:, 0]


def _residual(a: Any, values: Any, v: Any) -> Any:
    norm = torch.linalg.matrix_norm
    return norm(a @ v - v * values[:, None], 1) / (norm(a, 1) * norm(v, 1)).clamp_min(1e-300)


def residual(input: Any, eigenvalues: Any, eigenvectors: Any, budget: float) -> Any:
    (a, values), v = normalised(input, eigenvalues), batch(eigenvectors)
    error = _residual(a, values, v)
    # A general solver first evens out the rows and columns, and is only stable for that similar matrix.
    for _ in range(BALANCING_STEPS if eigenvalues.is_complex() and error.max() > budget else 0):
        factor = (a.norm(dim=2) / a.norm(dim=1)).nan_to_num(1, 1).clamp(1e-8, 1e8) ** 0.25
        a, v = a * factor[:, None] / factor[..., None], v / factor[..., None]
    return error.fmin(_residual(a, values, v / v.norm(dim=1, keepdim=True)))


def orthogonality(eigenvectors: Any) -> Any:
    v = batch(eigenvectors)
    return torch.linalg.matrix_norm(v.mH @ v - torch.eye(v.shape[-1]), 1)


def unit_vectors(eigenvectors: Any) -> Any:
    return (batch(eigenvectors).norm(dim=1) - 1).abs().amax(1)


def _distance_to_singular(a: Any, values: Any) -> Any:
    """Return the smallest change to `a` that makes each of `values` an exact eigenvalue."""
    return torch.linalg.svdvals(a[:, None] - values[..., None, None] * torch.eye(a.shape[-1]))[..., -1]


def backward_error(input: Any, eigenvalues: Any, budget: float) -> Any:
    a, values = normalised(input, eigenvalues)
    if not values.isfinite().all():
        return values.abs().amax(1)
    if a.shape[-1] <= SMALL:
        return torch.cat([*map(_distance_to_singular, a.split(64), values.split(64))]).amax(1)
    # Any unit vector's residual bounds that distance. The float64 solver only proposes the vectors.
    known, v = torch.linalg.eig(a)
    residuals = (a @ v - v * known[:, None]).norm(dim=1) / v.norm(dim=1)
    bounds = ((values[..., None] - known[:, None]).abs() + residuals[:, None]).amin(-1)
    for matrix, row, bound in zip(a, values, bounds):
        if bound.max() > budget:  # ill-conditioned eigenvalues are far from the true ones, and still right
            worst = bound.topk(DOUBTFUL).indices
            bound[bound > budget] = 0
            bound[worst] = _distance_to_singular(matrix[None], row[None, worst])[0]
    return bounds.amax(1)


def complete(input: Any, eigenvalues: Any) -> Any:
    # Residuals would pass one eigenpair returned twice. The traces of A and A^2 need every eigenvalue.
    a, values = normalised(input, eigenvalues)
    first = values.sum(1) - a.diagonal(0, 1, 2).sum(1)
    return first.abs().maximum((values.square().sum(1) - (a * a.mT).sum((1, 2))).abs() / 2)


def swallowed_nan(eigenvalues: Any) -> Any:
    return eigenvalues.isfinite().all()


MEASURES: dict[str, Any] = {
    **{measure.__name__: measure for measure in (residual, orthogonality, unit_vectors, complete)},
    "eigenvalues": backward_error,
    "nan_in_nan_out": swallowed_nan,
}


def _check(name: str, errors: torch.Tensor, budget: float) -> Check:
    note = f"worst in matrix {int(errors.argmax())}" if len(errors) > 1 else ""
    return scalar_check(name, errors.max().item(), budget, note)


def judge(a: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor | None) -> list[Check]:
    """Return the checks of a decomposition. None is on the order: cuSOLVER's does not always ascend."""
    if not normalised(a, values)[0].isfinite().all():
        swallowed = bool(swallowed_nan(values))
        return [
            Check(
                "nan_in_nan_out",
                not swallowed,
                note="finite eigenvalues of a NaN matrix" if swallowed else "",
            )
        ]
    n, eps, hermitian = a.shape[-1], torch.finfo(a.dtype).eps, not values.is_complex()
    limit = (HERMITIAN if hermitian else GENERAL) * eps * math.sqrt(max(1, n / TESTED_SIZE))
    if vectors is None:
        checks = [_check("eigenvalues", backward_error(a, values, limit), limit)]
    else:
        checks = [_check("residual", residual(a, values, vectors, limit), limit)]
        if hermitian:
            checks.append(_check("orthogonality", orthogonality(vectors), limit * n))
        else:  # a norm sums n squares, whose roundings can all fall the same way
            checks.append(_check("unit_vectors", unit_vectors(vectors), limit + n * eps / 2))
    # A general solver's errors walk. Jacobi's rotations shrink or grow every eigenvalue the same way.
    return [*checks, _check("complete", complete(a, values), limit * (n if hermitian else math.sqrt(n)))]
