"""Calling a custom operator again, on copies, so that it can harm nothing of the program's."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Callable

from rocmlab.model.errors import OUT_OF_MEMORY, one_line
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.custom_operators import call_kernel, strided_copy, widened_dtype
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named
from rocmlab.ops.core.work import Tensors
from rocmlab.worker.recorder.custom_effects import RANDOM, STATEFUL, Conduct, Refused, why_not_repeated
from rocmlab.worker.recorder.mode import passed_to

_ALLOCATES = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?")


class KernelRaised(Exception):
    """The operator has no kernel for these copies, or that kernel refuses them."""


@dataclass(frozen=True)
class Route:
    """Where and in which dtype an operator is run again."""

    on_cpu: bool  # else each tensor stays where it is
    wide: Any = None  # the dtype for narrower floating tensors; None leaves them as they are

    def dtype_for(self, dtype: Any) -> Any:
        """Return the dtype of a copy."""
        return widened_dtype(dtype, self.wide) if self.wide else dtype


def blank_of(dtype: Any) -> Any:
    """Return what a rerun's new memory holds until it is written."""
    return torch.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max - 6


def named_results(traits: Traits, arguments: Named, output: Any) -> Tensors:
    """Return a call's outputs, and the arguments that its schema says it writes."""
    leaves = torch.utils._pytree.tree_leaves
    results = {f"output_{at}": leaf for at, leaf in enumerate(leaves(output)) if torch.is_tensor(leaf)}
    for name in traits.writes:
        written = tensors_in([arguments.get(name)])
        results.update({name if len(written) == 1 else f"{name}[{at}]": t for at, t in enumerate(written)})
    return results


class GuardedRerun:
    """One further call of an operator. Its ATen calls may write only to the copies, and to new tensors.

    A kernel that takes wider elements than it was written for may count its bytes wrongly. So each tensor
    that has not been widened has `room` times the memory that it needs.
    """

    def __init__(self, traits: Traits, room: int) -> None:
        self.traits, self.room = traits, room
        self.has_tf32_call = self.has_compiled_kernel = False
        self._own: set[int] = set()  # storages

    def _is_foreign(self, tensor: Any) -> bool:
        return tensor.untyped_storage()._cdata not in self._own

    def _adopt(self, tensor: Any, needs_room: bool) -> Any:
        storage = tensor.untyped_storage()
        self._own.add(storage._cdata)
        if needs_room and self.room > 1 and tensor.element_size() < 8:
            storage.resize_(storage.nbytes() * self.room)
        return tensor

    def _handle(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make one of the operator's inner calls, unless it would reach outside the rerun."""
        arguments = traits.by_name(args, kwargs)
        if not (traits.is_aten or traits.passive) and (why := why_not_repeated(traits, arguments)):
            raise Refused(why)
        if any(isinstance(value, torch.Generator) for value in arguments.values()):
            raise Refused(RANDOM)
        if any(map(self._is_foreign, tensors_in(arguments.get(name) for name in traits.writes))):
            raise Refused(STATEFUL)
        self.has_tf32_call |= traits.is_tf32_by_default
        output = traits.run(*args, **kwargs)
        given = {tensor.untyped_storage()._cdata for tensor in tensors_in(arguments.values())}
        is_new = bool(_ALLOCATES.fullmatch(traits.stem))
        for tensor in tensors_in([output]):
            if tensor.untyped_storage()._cdata not in given or traits.stem == "lift_fresh":
                self._adopt(tensor, needs_room=is_new)
                if (
                    is_new
                    and "empty" in traits.stem
                    and (tensor.dtype.is_signed or tensor.dtype == torch.uint8)
                ):
                    tensor.fill_(blank_of(tensor.dtype))
        return output

    def run(self, arguments: Named, device: Any, copy: Callable[[Any], Any]) -> Tensors:
        """Call the kernel for `device` with a `copy` of each tensor, and return its results.

        Raise KernelRaised if it raises, and Unjudged if it must not be repeated.
        """
        copies = {id(t): t for t in tensors_in(arguments.values())}
        for key, tensor in copies.items():
            made = copy(tensor)
            copies[key] = self._adopt(made, needs_room=made.element_size() == tensor.element_size())
        given = torch.utils._pytree.tree_map(lambda value: copies.get(id(value), value), dict(arguments))
        conduct, call = Conduct(self._is_foreign), self.traits.as_arguments(given)
        try:
            gpus = [device] if device.type == "cuda" else []
            with torch.random.fork_rng(gpus), conduct.observed(device), passed_to(self._handle):
                output = call_kernel(self.traits.function, device.type, call.positional, call.keywords)
            if gpus:
                torch.cuda.synchronize(device)
        except Refused as reason:
            raise Unjudged(str(reason)) from None
        except Exception as error:
            if isinstance(error, Unjudged) or OUT_OF_MEMORY.search(one_line(error)):
                raise
            raise KernelRaised(one_line(error)) from None
        if conduct.obstacle:
            raise Unjudged(conduct.obstacle)
        self.has_compiled_kernel = conduct.has_compiled_kernel
        return named_results(self.traits, given, output)


def checks_its_dtypes(traits: Traits, arguments: Named, device: Any, route: Route) -> bool:
    """Return whether a compiled kernel refuses a dtype that it does not know, and so cannot misread one.

    It is offered unsigned integers of the wider size, which no such kernel takes. They are zeros, and so are
    harmless however they are read.
    """
    signed, unsigned = (
        (torch.int32, torch.uint32) if route.wide.itemsize == 4 else (torch.int64, torch.uint64)
    )

    def copy(tensor: Any) -> Any:
        place = "cpu" if route.on_cpu else tensor.device
        if route.dtype_for(tensor.dtype) == tensor.dtype:
            return strided_copy(tensor, tensor.dtype, place)
        zeros = strided_copy(tensor, signed, place)
        zeros.untyped_storage().fill_(0)
        return zeros.view(unsigned)

    rerun = GuardedRerun(traits, route.wide.itemsize // 2)
    try:
        rerun.run(arguments, device, copy)
    except KernelRaised:
        return True
    return not rerun.has_compiled_kernel
