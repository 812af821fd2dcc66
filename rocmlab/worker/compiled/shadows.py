"""The *shadows* of a repeat's tensors: wider copies, which are kept beside their storages.

A view of a tensor has the same view of its shadow. A tensor that is exact as it is, such as a weight, has no
shadow, and is widened for one call at a time. So a model is never widened whole.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, finalize

from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.kept_inputs import is_plain, spare_bytes, view_of


def copy_into(target: Any, values: Any) -> Any:
    """Copy numbers into a tensor, which may be an expanded one, and return that tensor."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once].copy_(values[once])
    return target


def _give_back(spare: dict[Any, int], device: Any, size: int) -> None:
    spare[device] += size


class Shadows:
    """The shadows of one repeat, in the `wide` dtype. They take no more than a share of the free memory."""

    def __init__(self, wide: Any) -> None:
        self.wide = wide
        self._shadows: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()  # with the real dtype
        self._spare: dict[Any, int] = {}

    def has_one(self, tensor: Any) -> bool:
        """Return whether a tensor has a shadow."""
        return is_plain(tensor) and tensor.untyped_storage() in self._shadows

    def wider(self, dtype: Any) -> Any:
        """Return the dtype of such a tensor's shadow."""
        if dtype.is_complex:
            return torch.promote_types(dtype, self.wide)
        return self.wide if dtype.is_floating_point and 1 < dtype.itemsize < self.wide.itemsize else dtype

    def _view(self, tensor: Any) -> Any:
        """Return a tensor's part of its storage's shadow, or None if there is none of its dtype."""
        if not is_plain(tensor) or not (found := self._shadows.get(storage := tensor.untyped_storage())):
            return None
        (dtype, shadow), wider = found, self.wider(tensor.dtype)
        size = storage.nbytes() // tensor.dtype.itemsize * wider.itemsize
        if dtype.to_real() != tensor.dtype.to_real() or shadow.nbytes() != size:
            return None
        view = view_of(shadow, wider, tensor.storage_offset(), tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        return view._neg_view() if tensor.is_neg() else view

    def of(self, tensor: Any) -> Any:
        """Return a tensor's wide numbers. They may be the tensor itself."""
        view = self._view(tensor)
        return tensor.detach().to(self.wider(tensor.dtype)) if view is None else view

    def _take_memory(self, device: Any, size: int) -> None:
        if device not in self._spare:
            self._spare[device] = spare_bytes(device)
        self._spare[device] -= size
        if self._spare[device] < 0 < size:
            raise Unjudged(NO_MEMORY)

    def store(self, tensor: Any, values: Any, is_new: bool) -> None:
        """Make `values` a tensor's shadow. Their memory is taken over, if the tensor `is_new` and alike."""
        if (view := self._view(tensor)) is None:
            storage, wider = tensor.untyped_storage(), self.wider(tensor.dtype)
            size = storage.nbytes() // tensor.dtype.itemsize * wider.itemsize
            layouts = [(t.stride(), t.storage_offset(), t.is_conj()) for t in (tensor, values)]
            is_alike = is_new and layouts[0] == layouts[1] and values.dtype == wider
            is_alike = is_alike and values.untyped_storage().nbytes() == size
            self._take_memory(tensor.device, size)
            shadow = values if is_alike else view_of(storage, tensor.dtype).to(wider, copy=True)
            self._shadows[storage] = tensor.dtype, shadow.untyped_storage()
            finalize(storage, _give_back, self._spare, tensor.device, size)
            if is_alike:
                return
            view = self._view(tensor)
        copy_into(view, values)

    def give_up(self, storage: Any) -> None:
        """Round a storage's shadow into it, and keep that no longer."""
        if found := self._shadows.pop(storage, None):
            view_of(storage, found[0]).copy_(view_of(found[1], self.wider(found[0])))
