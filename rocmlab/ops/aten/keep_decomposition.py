"""Operators that torch takes apart differently while a dispatch mode is on, kept to their usual way.

It cannot know that a mode wants no gradient, so it has these compute the vectors too, with another kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rocmlab.ops.core.lazy import torch

USUAL: dict[str, Any] = {
    "linalg_eigvals": lambda a: torch.ops.aten._linalg_eigvals(a),
    "linalg_eigvalsh": lambda a, UPLO="L": torch.ops.aten._linalg_eigh(a, UPLO, False)[0],
    "linalg_svdvals": lambda a, driver=None: torch.ops.aten._linalg_svd(a, False, False, driver=driver)[1],
}


def in_parts(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a composite operator, as the calls that it is made of."""
    usual = USUAL.get(function.name().removeprefix("aten::"))
    learning = usual and torch.is_grad_enabled() and args[0].requires_grad
    if usual and not learning and torch.autograd.forward_ad._current_level < 0:
        return usual(*args, **kwargs)
    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def unbent() -> Iterator[None]:
    """Outside inference mode they are taken apart at autograd's key, before a mode sees them."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in USUAL:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, functools.partial(in_parts, getattr(torch.ops.aten, name).default), key)
    try:
        yield
    finally:
        library._destroy()
