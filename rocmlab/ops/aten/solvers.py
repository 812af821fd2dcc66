"""The ATen calls that an iterative solver serves. Their error grows faster with the size than a sum's."""

from __future__ import annotations

import math
import re

from rocmlab.ops.core import hardware
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.trial import Trial

LIMIT = 20  # eps, as in LAPACK's own tests
_GENERAL = re.compile(r"linalg_eig(vals)?$")
_ROTATES = re.compile(r"svd|linalg_(eigh|eigvalsh|pinv|cond)|nuclear_norm")


def roughness(trial: Trial) -> float:
    """The further error allowed in a result, over its size."""
    name = trial.case["function"].split(".")[1]
    general = bool(_GENERAL.search(name))
    if not (general or (_ROTATES.search(name) and hardware.arch(trial.device))):
        return 0.0
    matrix = next((t for t in trial.tensors.values() if t.dim() > 1), None)
    if matrix is None or not (matrix.is_floating_point() or matrix.is_complex()):
        return 0.0
    n: int = min(matrix.shape[-2:])
    limit: float = LIMIT * min(torch.finfo(matrix.dtype).eps, 2.0**-23)
    if general:  # the limit is relative to the matrix's norm, which is some √n of its elements
        return limit * math.sqrt(n)
    hardware.allow(trial, "Jacobi rotations")  # each sweep turns every vector n times
    return limit * n
