"""What the doctor asks of a torch that imports."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch


def build() -> dict[str, Any]:
    """This starts no GPU runtime. `torch.cuda.get_arch_list` would, and is empty when that fails."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return {"targets": (flags or "").replace(";", " ").split(), "magma": bool(torch.cuda.has_magma)}
