"""Putting a function in front of one ATen operator, in every thread. Snippets print this."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch


def intercept(op: Any, mend: Any, backward: bool = False) -> None:
    core: Any = torch._C
    key = core.DispatchKey
    op.mends = (*getattr(op, "mends", ()), mend)
    op.library = None  # an operator takes only one Python kernel, and this frees an earlier snippet's
    op.library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]

    def with_all(function: Any) -> Any:
        for one in op.mends:
            function = one(function)
        return function

    def kernel(*args: Any, **kwargs: Any) -> Any:
        keys = core.DispatchKeySet(key.Undefined)
        for t in filter(torch.is_tensor, torch.utils._pytree.tree_leaves((args, kwargs))):
            keys = keys | core._dispatch_keys(t)
        backend = (keys & core._dispatch_keyset_full_after(key.BackendSelect)).highestPriorityTypeId()
        return op._op_dk(torch._ops.resolve_key(op, backend), *args, **kwargs)

    op.library.impl(op, with_all(kernel), "BackendSelect")
    composite = op.has_kernel_for_dispatch_key(key.CompositeImplicitAutograd)  # autograd takes it apart
    above = key.CompositeImplicitAutograd if composite else key.Autograd
    for name in ("AutogradCPU", "AutogradCUDA") if composite or backward else ():
        op.library.impl(op, with_all(lambda *args, **kwargs: op._op_dk(above, *args, **kwargs)), name)
