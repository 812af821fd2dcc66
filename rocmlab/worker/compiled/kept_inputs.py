"""The tensors that a call was given, kept as they were, and stand-ins for them that a repeat may change."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.lazy import torch

MOST_KEPT = 1 << 28  # bytes of inputs that are copied, although the call is not known to overwrite them
_CPU_MEMORY = 1 << 33  # bytes that are taken to be free, where the system does not say


def spare_bytes(device: Any) -> int:
    """Return how much of a device's memory a judgement may take: half of what is free."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    free = []
    with suppress(OSError, IndexError):
        free.append(
            int(Path("/proc/meminfo").read_text("ascii").partition("MemAvailable:")[2].split()[0]) << 10
        )
    with suppress(OSError, ValueError):  # a container's limit, if it has one
        limit, usage = (
            Path("/sys/fs/cgroup", name).read_text("ascii") for name in ("memory.max", "memory.stat")
        )
        free.append(int(limit) - int(usage.split()[1]))  # the first figure is of the memory that has no file
    return min(free, default=_CPU_MEMORY) // 2


@contextmanager
def giving_memory_back() -> Iterator[None]:
    """Free the GPU memory that the block has reserved, if that is much. Libraries need some too."""
    uses_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    before = torch.cuda.memory_reserved() if uses_gpu else 0
    try:
        yield
    finally:
        if uses_gpu and torch.cuda.memory_reserved() - before > MOST_KEPT * 4:
            torch.cuda.empty_cache()


def is_plain(tensor: Any) -> bool:
    """Return whether a tensor is ordinary numbers in one storage."""
    is_odd = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    return not (is_odd or has_own_dispatch) and torch._C._has_storage(tensor)


def view_of(storage: Any, dtype: Any, offset: int = 0, *layout: Any) -> Any:
    """Return a tensor in a storage: with these sizes and strides, or else all of it in one dimension."""
    layout = layout or ((storage.nbytes() // dtype.itemsize,), (1,))
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, *layout)


class _Form(NamedTuple):
    """All that makes up a tensor, at one time."""

    tensor: Any
    storage: Any
    dtype: Any
    layout: tuple[Any, ...]  # its offset, sizes and strides
    requires_grad: bool
    grad_fn: Any
    output_nr: int
    grad: Any
    version: int | None


def _version_of(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _form_of(tensor: Any) -> _Form:
    if not is_plain(tensor):
        raise Unjudged("it takes a tensor that is sparse, quantized or wrapped in another")
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    autograd = tensor.requires_grad, tensor.grad_fn, tensor.output_nr, tensor.grad if tensor.is_leaf else None
    return _Form(tensor, tensor.untyped_storage(), tensor.dtype, layout, *autograd, _version_of(tensor))


class KeptInputs:
    """A call's tensors by name, with copies of those that it overwrites, and of the smallest of the rest."""

    def __init__(self, tensors: Mapping[str, Any], written: Collection[int]) -> None:
        """Copy them now. `written` has the ids of those that the call is known to overwrite."""
        self.forms = {name: _form_of(tensor) for name, tensor in tensors.items()}
        self.by_id = {id(form.tensor): form for form in self.forms.values()}
        self.copies: dict[Any, Any] = {}  # of storages
        spare = {device: spare_bytes(device) for device in {t.device for t in tensors.values()}}
        room = MOST_KEPT
        for form in sorted(
            self.forms.values(), key=lambda f: (id(f.tensor) not in written, f.storage.nbytes())
        ):
            storage, is_written = form.storage, id(form.tensor) in written
            if storage in self.copies:
                continue
            spare[storage.device] -= 2 * storage.nbytes()  # each repeat makes a copy of the copy
            if is_written and spare[storage.device] < 0:
                raise Unjudged(NO_MEMORY)
            room -= 0 if is_written else storage.nbytes()
            if is_written or min(room, spare[storage.device]) >= 0:
                try:
                    self.copies[storage] = storage.clone()
                except torch.cuda.OutOfMemoryError:
                    raise Unjudged(NO_MEMORY) from None

    def overwritten(self, tensors: Mapping[str, Any]) -> set[str]:
        """Return the names of those that are seen to have changed. `tensors` has them, or their stand-ins."""

        def has_changed(form: _Form, now: _Form) -> bool:
            if now.layout != form.layout or (copy := self.copies.get(form.storage)) is None:
                return now.layout != form.layout
            word = torch.uint8 if copy.nbytes() % 8 else torch.int64  # a GPU takes a byte for each
            return not torch.equal(view_of(now.storage, word), view_of(copy, word))

        return {name for name, form in self.forms.items() if has_changed(form, _form_of(tensors[name]))}

    def name_at_edge(self, node: Any, number: int) -> str | None:
        """Return the name of the one whose gradient autograd hands to this input of a node."""
        for name, form in self.forms.items():
            is_leaf = form.grad_fn is None and getattr(node, "variable", None) is form.tensor
            if is_leaf or (form.grad_fn is node and form.output_nr == number):
                return name
        return None

    @contextmanager
    def wound_back(self) -> Iterator[None]:
        """Give the real tensors their earlier numbers for the block, and afterwards their present ones."""
        present = {storage: storage.clone() for storage in self.copies}
        try:
            for storage, copy in self.copies.items():
                storage.copy_(copy)
            yield
        finally:
            for storage, copy in present.items():
                storage.copy_(copy)


@functools.cache
def _inner_node() -> Any:
    """Return a function that gives a tensor's memory to one that is no leaf, and may be written in place."""
    methods = {"forward": lambda ctx, leaf: leaf.detach(), "backward": lambda ctx, grad: grad}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("InnerNode", (torch.autograd.Function,), members)


class StandIns:
    """The tensors of one repeat of a call. They alias each other as the real ones did, but have no history.

    One that is too large to copy shares the real one's memory, and must not be written.
    """

    def __init__(self, inputs: KeptInputs) -> None:
        self._inputs = inputs
        self._storages: dict[Any, Any] = {}
        self._made: dict[int, tuple[Any, Any]] = {}  # by the real one's id: it, and its stand-in
        self.leaves: dict[int, Any] = {}  # by the real one's id: what its gradient is taken of
        self.may_write: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # each storage of the repeat
        self._room = MOST_KEPT

    def _storage_for(self, form: _Form) -> Any:
        real, copy = form.storage, self._inputs.copies.get(form.storage)
        if real not in self._storages:
            is_input = id(form.tensor) in self._inputs.by_id
            if copy is None and is_input and _version_of(form.tensor) != form.version:
                raise Unjudged("an input that is too large to copy has changed since")
            if copy is None and not is_input and real.nbytes() <= self._room:
                copy, self._room = real, self._room - real.nbytes()
            self._storages[real] = real[:] if copy is None else copy.clone()
            self.may_write[self._storages[real]] = copy is not None
        return self._storages[real]

    def of(self, tensor: Any) -> Any:
        """Return the stand-in for a real tensor. A tensor of the repeat stands for itself."""
        if id(tensor) in self._made:
            return self._made[id(tensor)][1]
        with torch._C.DisableTorchFunction():
            if not torch._C._has_storage(tensor) or tensor.untyped_storage() in self.may_write:
                return tensor
            with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
                return self._make(self._inputs.by_id.get(id(tensor)) or _form_of(tensor))

    def made_for(self, tensor: Any) -> Any:
        """Return a real tensor's stand-in if it has one by now, and else that tensor."""
        return self._made.get(id(tensor), (None, tensor))[1]

    def _make(self, form: _Form) -> Any:
        real, made = form.tensor, view_of(self._storage_for(form), form.dtype, *form.layout)
        torch._C._set_conj(made, real.is_conj())
        torch._C._set_neg(made, real.is_neg())
        made = torch.Tensor._make_subclass(type(real), made, form.requires_grad)
        if form.requires_grad:
            self.leaves[id(real)] = made
        if form.grad_fn is not None:
            made = super(torch.autograd.Function, _inner_node()).apply(made)  # type: ignore[misc]
        vars(made).update(vars(real))
        self._made[id(real)] = real, made
        if form.grad is not None:
            made.grad = self.of(form.grad)
        return made

    def in_place_of(self, values: Any) -> Any:
        """Return arguments with a stand-in for each real tensor, also inside lists, tuples and slices."""
        kind = type(values)
        if issubclass(kind, torch.Tensor):
            return self.of(values)
        if kind in (list, tuple):
            return kind(map(self.in_place_of, values))
        if kind is dict:
            return {key: self.in_place_of(value) for key, value in values.items()}
        if kind is slice:
            return slice(*self.in_place_of((values.start, values.stop, values.step)))
        return values
