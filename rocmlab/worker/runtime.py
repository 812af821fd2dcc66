"""What the doctor asks of a torch that imports."""

from __future__ import annotations

from typing import Any

from rocmlab.model.errors import LabError
from rocmlab.ops.core.lazy import torch

_SIDE = 64  # whole numbers below 8 then sum to less than 2^24, so float32 must be exact


def build() -> dict[str, Any]:
    """This starts no GPU runtime. `torch.cuda.get_arch_list` would, and is empty when that fails."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return {"targets": (flags or "").replace(";", " ").split(), "magma": bool(torch.cuda.has_magma)}


def matmul(device: str) -> None:
    """One of torch's own kernels, then one of the BLAS library's."""
    a, b = torch.randint(7, (2, _SIDE, _SIDE), generator=torch.Generator().manual_seed(0))
    product = (a.float().to(device) + 1) @ b.float().to(device)
    if not torch.equal(product.cpu(), ((a + 1) @ b).float()):
        raise LabError("the product of two matrices of small whole numbers is wrong")
