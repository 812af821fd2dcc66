"""The calls that a GPU graph has captured, written down so that they can be made again outside it.

No tensor is held, since that would change which memory the graph uses. Each is known by its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.budget import Unjudged, spacing
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.recorder.stray_writes import points_into_a_tensor, raw_addresses

Storages = dict["Memory", Any]


class Memory:
    """The storage of some tensors, which the program is free to let go of."""

    def __init__(self, storage: Any, is_graphs_own: bool) -> None:
        self._weak = import_module("torch.multiprocessing.reductions").StorageWeakRef(storage)
        self.device, self.address, self.nbytes = storage.device, storage.data_ptr(), storage.nbytes()
        self.is_graphs_own = is_graphs_own  # it was allocated during the capture

    def storage(self) -> Any:
        """Return the storage, or None if it has been freed."""
        return torch.UntypedStorage._new_with_weak_ptr(self._weak.cdata)


@dataclass(frozen=True)
class Place:
    """Where a tensor's numbers lie."""

    memory: Memory
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor_in(self, storage: Any) -> Any:
        """Return the tensor at this place of a storage."""
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class CapturedCall:
    """One call in a graph. Its arguments and outputs have a `Place` for each tensor."""

    name: str
    line: str
    function: Callable[..., Any]
    arguments: Any  # the positional ones, and the keywords
    outputs: list[Any]  # flat
    traits: Traits | None  # of an operator; None for a Triton kernel or an extension's function

    @property
    def places(self) -> list[Place]:
        """The places of all its tensors."""
        leaves = torch.utils._pytree.tree_leaves((self.arguments, self.outputs))
        return [leaf for leaf in leaves if isinstance(leaf, Place)]


@dataclass
class CapturedCalls:
    """All the calls of one capture."""

    calls: list[CapturedCall] = field(default_factory=list)
    memories: dict[int, Memory] = field(default_factory=dict)  # by the address of torch's object
    results: dict[Place, CapturedCall] = field(default_factory=dict)  # each with its last writer
    obstacle: str = ""  # why the calls cannot be made again

    def _place(self, value: Any, is_output: bool = False) -> Any:
        """Return a tensor's place. Any other value stays as it is."""
        if isinstance(value, torch.Generator):
            self.obstacle = "it draws random numbers from a generator of its own"
        if not isinstance(value, torch.Tensor):
            if isinstance(getattr(value, "base", None), torch.Tensor):
                self.obstacle = "one of its kernels takes a tensor's descriptor"
            return value
        if value.is_cpu and not value.dim() and not value.is_pinned():  # the graph has its number for good
            return value.clone()
        if value.layout != torch.strided or value.is_nested or value.is_conj() or value.is_neg():
            self.obstacle = "its tensors are not plain ones"
            return None
        storage = value.untyped_storage()
        if storage._cdata not in self.memories:
            self.memories[storage._cdata] = Memory(storage, is_output)
        memory = self.memories[storage._cdata]
        memory.nbytes = max(memory.nbytes, storage.nbytes())
        return Place(memory, value.dtype, int(value.storage_offset()), tuple(value.shape), value.stride())

    def add(
        self, name: str, line: str, function: Any, args: Any, kwargs: Mapping[str, Any], output: Any
    ) -> None:
        """Write down a call that has just been captured. For an operator, `function` is its traits."""
        pytree, traits = torch.utils._pytree, function if isinstance(function, Traits) else None
        given, made = tensors_in(pytree.tree_leaves((args, kwargs))), pytree.tree_leaves(output)
        arguments = pytree.tree_map(self._place, (tuple(args), dict(kwargs)))
        outputs = [self._place(leaf, is_output=True) for leaf in made]
        if traits and traits.passive:
            return
        results = [*tensors_in(made), *given]  # only an ATen operator is sure to say what it writes
        if traits and traits.is_aten:
            named = traits.by_name(args, kwargs)
            results = traits.results(named, output)[: 1 if traits.has_statistics else None]
            results = tensors_in([*results, *map(named.get, traits.writes)])
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            self.obstacle = f"{name} may need the other ranks"
        call = CapturedCall(name, line, traits.run if traits else function, arguments, outputs, traits)
        self.calls.append(call)
        for place in map(self._place, results):
            if isinstance(place, Place) and 0 not in place.shape:
                self.results.pop(place, None)
                self.results[place] = call

    def forget_freed_results(self) -> None:
        """Keep only the results that the program can still read."""
        self.results = {
            place: call
            for place, call in self.results.items()
            if not place.memory.is_graphs_own or place.memory.storage() is not None
        }


class Rerun:
    """One run of captured calls outside their graph. It writes only to memory of its own."""

    def __init__(self, captured: CapturedCalls, inputs: Storages, written: Iterable[Memory]) -> None:
        """Start from the `inputs`, with copies of those that are `written`."""
        self.captured = captured
        self.storages = {**inputs, **{memory: inputs[memory].clone() for memory in written}}
        self.blank = 0.0  # what new memory holds
        self.rounds_otherwise = False  # each output is moved by one rounding

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, Place):
            return value
        if value.memory not in self.storages:
            size = -(-value.memory.nbytes // value.dtype.itemsize)
            blank = self.blank if value.dtype.is_floating_point else 0
            new = torch.full((size,), blank, dtype=value.dtype, device=value.memory.device)
            self.storages[value.memory] = new.untyped_storage()
        return value.tensor_in(self.storages[value.memory])

    def _keep(self, place: Place, tensor: Any) -> None:
        """Put a call's new output where later calls will look for it."""
        if place.memory in self.storages:
            return
        if (tensor.storage_offset(), tensor.stride()) == (place.offset, place.strides):
            self.storages[place.memory] = tensor.untyped_storage()
        else:
            self._tensor(place).copy_(tensor)

    def _make(self, call: CapturedCall, run_operator: Callable[[Traits, Any, Any], Any] | None) -> None:
        pytree = torch.utils._pytree
        args, kwargs = pytree.tree_map(self._tensor, call.arguments)
        is_aten = call.traits is not None and call.traits.is_aten
        if not is_aten and points_into_a_tensor(raw_addresses([args, kwargs])):
            raise Unjudged(f"{call.name} is given addresses, so it cannot be run on copies")
        if run_operator and call.traits:
            output = run_operator(call.traits, args, kwargs)
        else:
            output = call.function(*args, **kwargs)
        for place, tensor in zip(call.outputs, pytree.tree_leaves(output)):
            if isinstance(place, Place) and torch.is_tensor(tensor):
                is_new = place.memory not in self.storages
                if self.rounds_otherwise and has_numbers(tensor) and is_new and tensor.is_contiguous():
                    steps = torch.arange(tensor.numel(), device=tensor.device).mul_(2654435761) >> 15 & 1
                    moved = tensor * (1 + spacing(tensor.dtype) * steps.view(tensor.shape).double())
                    tensor.copy_(moved.where(moved.abs() <= torch.finfo(tensor.dtype).max, tensor))
                self._keep(place, tensor)

    def run(self, run_operator: Callable[[Traits, Any, Any], Any] | None = None) -> dict[Place, Any]:
        """Make the calls, the operators through `run_operator` if there is one, and return the results."""
        calls, results = self.captured.calls, self.captured.results
        last_use = {place.memory: call for call in calls for place in call.places}
        kept = {place.memory for place in results}
        with torch.no_grad(), torch._C._DisableAutocast():
            for call in calls:
                self._make(call, run_operator)
                for place in call.places:
                    if last_use[place.memory] is call and place.memory not in kept:
                        self.storages.pop(place.memory, None)
            return {place: self._tensor(place) for place in results}
