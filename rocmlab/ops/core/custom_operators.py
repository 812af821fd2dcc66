"""Running a custom operator on copies of its tensors: in a wider dtype, or on the CPU.

The judge does that for its reference, and a workaround for every call. Snippets print these functions.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from rocmlab.model.call import Code
from rocmlab.model.work_kinds import PROGRAM
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.remedies import Remedy, with_private_names
from rocmlab.ops.core.source import literals, printed


def package_of(function: Any) -> str:
    """Return the package that has added an operator, or PROGRAM. Ask during a call of the operator."""
    defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(function._schema.name)
    # A namespace such as `_C` says nothing, but the package's own function calls the operator.
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = [defined._init_fn.__module__] if defined else [function.namespace, *callers]
    for package in (str(module).partition(".")[0] for module in modules):
        if package not in ("torch", "rocmlab") and package in sys.modules:
            is_installed = "-packages" in str(getattr(sys.modules[package], "__file__", ""))
            return package if is_installed or hasattr(sys.modules[package], "__path__") else PROGRAM
    return PROGRAM


def span_of(tensor: Any) -> int:
    """Return how many elements of its storage lie between a tensor's first and its last, with those."""
    steps = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return 1 + sum(steps) if tensor.numel() else 0


def strided_copy(tensor: Any, dtype: Any, device: Any) -> Any:
    """Return a copy with the very same strides, which a kernel may assume or be told in other arguments."""
    memory = tensor.detach().as_strided((span_of(tensor),), (1,))
    return memory.to(device, dtype, copy=True).as_strided(tensor.shape, tensor.stride())


def widened_dtype(dtype: Any, wide: Any) -> Any:
    """Return `wide` for a narrower floating dtype. float8 stays: it is a format that a kernel expects."""
    return wide if dtype.is_floating_point and 1 < dtype.itemsize < wide.itemsize else dtype


def call_kernel(op: Any, device: str, args: Any, kwargs: Any) -> Any:
    """Call an operator's kernel for a kind of device, past autograd, modes and workarounds."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device))
    if not op.has_kernel_for_dispatch_key(key):
        key = torch._C.DispatchKey.CompositeExplicitAutograd
    if not op.has_kernel_for_dispatch_key(key):
        raise NotImplementedError(f"{op} has no kernel for {device}")
    return op._op_dk(key, *args, **kwargs)


def run_on_copies(label: str, narrow: Any, wide: Any, on_cpu: bool, dtypes: Sequence[Any]) -> None:
    """Have each call of an operator that has a `narrow` tensor run on `wide` copies, in every thread.

    The operator need not be defined yet. Its floating outputs get these `dtypes` again, or else `narrow`.
    """
    space, name, overload = label.split(".")
    tree = torch.utils._pytree

    def kernel(*args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(getattr(torch.ops, space), name), overload)
        given = {id(t): t for t in tree.tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        device = next((t.device for t in given.values() if not t.is_cpu), torch.device("cpu"))
        if device.type not in ("cpu", "cuda") or all(t.dtype != narrow for t in given.values()):
            return call_kernel(op, device.type, args, kwargs)
        copies = {}
        for key, t in given.items():
            dtype, place = widened_dtype(t.dtype, wide), torch.device("cpu") if on_cpu else t.device
            copies[key] = t if (dtype, place) == (t.dtype, t.device) else strided_copy(t, dtype, place)
        converted = tree.tree_map(lambda t: copies.get(id(t), t), (args, kwargs))
        output = call_kernel(op, "cpu" if on_cpu else device.type, *converted)
        for at, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                for t in tree.tree_leaves(args[at] if at < len(args) else kwargs.get(argument.name)):
                    if torch.is_tensor(t) and copies[id(t)] is not t:
                        t.copy_(copies[id(t)])
        originals = {id(copy): given[key] for key, copy in copies.items()}
        outputs, structure = tree.tree_flatten(output)
        for at, y in enumerate(outputs):
            if id(y) in originals:
                outputs[at] = originals[id(y)]
            elif torch.is_tensor(y):
                dtype = y.dtype if y.dtype != wide else dtypes[at] if at < len(dtypes) else narrow
                outputs[at] = y.to(device if on_cpu else y.device, dtype)
        return tree.tree_unflatten(outputs, structure)

    libraries = vars(torch.library).setdefault("mended_operators", {})
    if label in libraries:  # an operator takes only one such kernel
        libraries[label]._destroy()
    libraries[label] = torch.library.Library(space, "IMPL")  # type: ignore[no-untyped-call]
    libraries[label].impl(f"{name}.{overload}".removesuffix(".default"), kernel, "BackendSelect")


def remedy_on_copies(label: str, narrow: str, wide: str, on_cpu: bool, dtypes: Sequence[str]) -> Remedy:
    """Return the change that runs the operator `label`, as in `space.name.default`, on converted copies."""
    narrow_dtype, wide_dtype, *outputs = (Code(f"torch.{name}") for name in (narrow, wide, *dtypes))
    call = f"run_on_copies({literals((label, narrow_dtype, wide_dtype, on_cpu, outputs))})"
    how = " ".join(filter(None, ("on the CPU" * on_cpu, f"in {wide}" * (wide != narrow))))
    name = "::".join(label.split(".")[:2])
    return Remedy(f"Run {name} {how}", with_private_names(printed(run_on_copies), call))
