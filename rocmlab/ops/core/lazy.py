"""torch, imported on first use. The lab reads an operator's axes from its module without loading torch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["real_torch", "torch"]


def real_torch() -> Any:
    """Return the torch module itself, for code that cannot do with the stand-in."""
    return import_module("torch")


if TYPE_CHECKING:
    import torch
else:

    class _LazyTorch:
        """A stand-in for the torch module, which imports it when an attribute is first read."""

        def __getattr__(self, name: str) -> Any:
            return getattr(sys.modules.get("torch") or real_torch(), name)

    torch = _LazyTorch()
