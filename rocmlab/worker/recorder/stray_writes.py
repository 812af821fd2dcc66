"""Finding a kernel that changes a tensor that it was not given, as one does that writes out of bounds.

Each other tensor on its device gets a checksum before the kernel and after it.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from rocmlab.model.work_kinds import CUSTOM, EXTENSION
from rocmlab.ops.core.lazy import torch

# The search may take this many seconds, and then this share of the time.
ALLOWED_S, SHARE = 1.0, 0.02
MOST_TENSORS = 512  # the nearest in memory
MOST_BYTES = {"cuda": 1 << 32, "cpu": 1 << 27}
MOST_UNALIGNED = 1 << 22  # bytes of a tensor whose checksum needs a wider copy
LOWEST_ADDRESS = 1 << 24  # a smaller number is taken for a size
LONGEST_TABLE = 1 << 16  # of addresses, in a tensor
_MAY_HOLD_ADDRESSES = ctypes.Structure, ctypes.Array, type(ctypes.byref(ctypes.c_int()))


class Extent(NamedTuple):
    """The addresses from a tensor's first element to just beyond its last."""

    start: int
    end: int

    @classmethod
    def of(cls, tensor: Any) -> Extent:
        """Return the extent of a dense tensor."""
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return cls(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())

    def distance(self, other: Extent) -> int:
        """Return the bytes between two extents, or a negative number if they overlap."""
        return max(self.start - other.end, other.start - self.end)


def _has_plain_memory(tensor: Any) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    try:
        return bool(is_plain and tensor.numel() and tensor.data_ptr() and tensor.untyped_storage().nbytes())
    except RuntimeError:  # such as vmap's, which have no memory of their own
        return False


def live_tensors() -> list[Any]:
    """Return the tensors that Python refers to, and that have memory of their own."""
    kinds = torch.Tensor, torch.nn.Parameter
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds and _has_plain_memory(found)]


def raw_addresses(arguments: Iterable[Any]) -> list[int]:
    """Return the numbers that may be addresses, among these arguments and in their tensors of integers."""
    numbers: list[Any] = []
    for leaf in torch.utils._pytree.tree_leaves(list(arguments)):
        if isinstance(leaf, torch.Tensor):
            if leaf.dtype.itemsize == 8 and "int" in str(leaf.dtype) and leaf.numel() <= LONGEST_TABLE:
                numbers += leaf.flatten().tolist()
        elif isinstance(leaf, ctypes._Pointer):
            numbers.append(ctypes.cast(leaf, ctypes.c_void_p).value)
        else:
            numbers.append(leaf.value if isinstance(leaf, ctypes._SimpleCData) else leaf)
    return [number for number in numbers if type(number) is int and number >= LOWEST_ADDRESS]


def points_into_a_tensor(addresses: list[int]) -> bool:
    """Return whether one of these addresses lies in a live tensor."""
    extents = map(Extent.of, live_tensors()) if addresses else ()
    return any(extent.start <= address < extent.end for extent in extents for address in addresses)


def _checksums(tensors: list[Any]) -> list[int]:
    sums = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        start = tensor.data_ptr() - storage.data_ptr()
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        memory = memory[start : start + tensor.nbytes]
        is_aligned = not (start % 8 or tensor.nbytes % 8)
        sums.append((memory.view(torch.int64) if is_aligned else memory[:MOST_UNALIGNED]).sum())
    return torch.stack(sums).tolist() if sums else []


def _version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _name(tensor: Any) -> str:
    """Return what the program calls a tensor: its path in a model, its variable, or else its shape."""
    modules = gc.get_referrers(*_subclasses(torch.nn.Module))
    names = [
        name
        for module in modules
        if issubclass(type(module), torch.nn.Module) and "_modules" in vars(module)
        for name, held in (*module.named_parameters(), *module.named_buffers())
        if held is tensor
    ]
    names = names or [name for name, held in vars(sys.modules["__main__"]).items() if held is tensor]
    shape = "x".join(map(str, tensor.shape))
    return max(
        names, key=len, default=f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {shape}"
    )


def _subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(below for child in children for below in _subclasses(child))]


@dataclass
class Bystanders:
    """The tensors that a kernel has no reason to change, as they were before it."""

    tensors: list[Any]
    versions: list[int | None]
    sums: list[int]

    def name_of_changed(self, saw_other_calls: bool) -> str:
        """Return the name of a tensor that has changed since, though no operator wrote to it, or nothing."""
        try:
            tensor = self._changed(saw_other_calls)
            return "" if tensor is None else _name(tensor)
        except RuntimeError:  # its memory has been taken from it
            return ""

    def _changed(self, saw_other_calls: bool) -> Any:
        changed, written = [], []
        for tensor, version, old, new in zip(
            self.tensors, self.versions, self.sums, _checksums(self.tensors)
        ):
            if version != _version(tensor) or (version is None and saw_other_calls):
                written.append(Extent.of(tensor))
            elif old != new:
                changed.append(tensor)
        unexplained = [t for t in changed if all(Extent.of(t).distance(extent) >= 0 for extent in written)]
        return max(unexplained, key=lambda t: (isinstance(t, torch.nn.Parameter), -t.numel()), default=None)


class StrayWrites:
    """Looks for stray writes around kernels that are no ATen calls, within an allowance of time."""

    def __init__(self) -> None:
        self._start, self._spent_s = perf_counter(), 0.0
        self._given_to: dict[int, set[str]] = {}  # by address: the extensions' functions that were given it

    def before(self, kind: str, label: str, device: Any, arguments: list[Any]) -> Bystanders | None:
        """Return the state of the tensors that are not among a kernel's `arguments`, if there is time."""
        began = perf_counter()
        # Another rank may write at any time, and waiting for the whole GPU could wait for that rank.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if has_ranks or self._spent_s > ALLOWED_S + SHARE * (began - self._start):
            return None
        try:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            tensors = self._bystanders(kind, label, device, arguments)
            return Bystanders(tensors, [*map(_version, tensors)], _checksums(tensors))
        except RuntimeError:  # no memory
            return None
        finally:
            self._spent_s += 2 * (perf_counter() - began)

    def _bystanders(self, kind: str, label: str, device: Any, arguments: list[Any]) -> list[Any]:
        leaves, live = torch.utils._pytree.tree_leaves(arguments), live_tensors()
        if any(isinstance(leaf, _MAY_HOLD_ADDRESSES) for leaf in leaves):
            return []
        # A descriptor of Triton's holds its tensor.
        leaves = [leaf if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None) for leaf in leaves]
        given = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and _has_plain_memory(leaf)]
        addresses = set(raw_addresses(arguments))
        addresses.update(raw_addresses(tensor for tensor in live if tensor.data_ptr() in addresses))
        extents = [*map(Extent.of, given), *(Extent(at, at + 1) for at in addresses)]
        storages = {tensor.untyped_storage().data_ptr() for tensor in given}
        if kind == EXTENSION:
            for extent in extents:
                self._given_to.setdefault(extent.start, set()).add(label)
        if not 0 < len(extents) <= MOST_TENSORS:
            return []

        nearby = []
        for tensor in live:
            extent = Extent.of(tensor)
            if tensor.device != device or extent.end - extent.start != tensor.nbytes:
                continue
            if (tensor.is_cpu and tensor.is_shared()) or self._given_to.get(extent.start, set()) - {label}:
                continue  # another process may write to it, or the extension may have kept it for that
            # An operator may keep a cache of its own, and a view may only say where a larger buffer starts.
            may_be_meant = kind == CUSTOM or tensor.untyped_storage().data_ptr() in storages
            if may_be_meant and not (isinstance(tensor, torch.nn.Parameter) and tensor.numel() > 1):
                continue
            if (distance := min(map(extent.distance, extents))) >= 0:
                nearby.append((distance, tensor))
        nearby.sort(key=lambda pair: pair[0])
        chosen, room = [], MOST_BYTES.get(device.type, 0)
        for _, tensor in nearby[:MOST_TENSORS]:
            if tensor.nbytes <= room:
                chosen.append(tensor)
                room -= tensor.nbytes
        return chosen
