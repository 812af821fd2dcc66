"""A launch's memory as the interpreter sees it: pages that the program sends when they are first touched.

Each storage has an address of its own, far from the others. So a pointer tells which argument it came from,
and no access of the kernel's ever reaches this process's real memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Callable

import numpy as np

from rocmlab.worker.triton_kernels.interpreter.formats import Array
from rocmlab.worker.triton_kernels.interpreter.run_state import CannotInterpret, RunState, TooMuchEffort
from rocmlab.worker.triton_kernels.messages import PAGE, PageRequest, StorageLayout, StrayAccess

_SPACING = 48  # bits between two storages' addresses
FETCHED_WHOLE = 16  # pages; a storage up to this size comes at once
MOST_FETCHED = 1 << 28  # bytes of one storage
Fetch = Callable[[PageRequest], bytes]


def address_of(storage: int, offset: int = 0) -> int:
    """Return the address of a byte of a storage."""
    return ((storage + 1) << _SPACING) + offset


def _storage_at(address: Array) -> Array:
    return ((address + (1 << _SPACING - 1)) >> _SPACING) - 1


class PagedStorage:
    """The pages of one storage that have been touched."""

    def __init__(self, number: int, layout: StorageLayout, fetch: Fetch) -> None:
        self.number, self.layout, self.fetch = number, layout, fetch
        self.slots = np.full(-(-layout.size // PAGE), -1)  # where each page is in the pool
        self.pool: Array = np.zeros(0, np.uint8)
        self.used = 0
        self.originals: list[tuple[Array, Array]] = []  # what this run has overwritten, with its places

    def _add_pages(self, pages: Array) -> None:
        if len(self.slots) <= FETCHED_WHOLE:
            pages = np.arange(len(self.slots))
        if (self.used + len(pages)) * PAGE > MOST_FETCHED:
            raise TooMuchEffort("its programs touch too much memory for the interpreter")
        spans = np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1)
        data = self.fetch(PageRequest(self.number, [(int(span[0]), int(span[-1]) + 1) for span in spans]))
        start, end = self.used * PAGE, (self.used + len(pages)) * PAGE
        if end > len(self.pool):
            pool = np.zeros(min(2 * end, len(self.slots) * PAGE), np.uint8)
            pool[:start] = self.pool[:start]
            self.pool = pool
        self.pool[start : start + len(data)] = np.frombuffer(data, np.uint8)
        self.slots[pages] = np.arange(self.used, self.used + len(pages))
        self.used += len(pages)

    def _in_pool(self, places: Array, size: int) -> Array:
        """Return where the elements of `size` bytes at these places are in the pool, once they are there."""
        per_page = PAGE // size
        pages = places >> (per_page.bit_length() - 1)
        slots = self.slots[pages]
        if slots.min(initial=0) < 0:
            self._add_pages(np.unique(pages[slots < 0]))
            slots = self.slots[pages]
        return slots * per_page + (places & (per_page - 1))

    def read(self, places: Array, size: int) -> Array:
        """Return the bits of elements of `size` bytes, as signed whole numbers."""
        at = self._in_pool(places, size)
        return self.pool.view(f"i{size}")[at]

    def write(self, places: Array, bits: Array) -> None:
        """Overwrite elements until `restore`."""
        at = self._in_pool(places, bits.itemsize)
        elements = self.pool.view(bits.dtype)
        self.originals.append((at, elements[at]))
        elements[at] = bits

    def restore(self) -> None:
        """Undo every write."""
        while self.originals:
            at, bits = self.originals.pop()
            self.pool.view(bits.dtype)[at] = bits


class LaunchMemory:
    """All the storages of one launch."""

    def __init__(self, layouts: Sequence[StorageLayout], fetch: Fetch) -> None:
        self.storages = [PagedStorage(number, layout, fetch) for number, layout in enumerate(layouts)]

    def locate(
        self, run: RunState, pointers: Array, mask: Array, size: int, is_write: bool
    ) -> Iterator[tuple[PagedStorage, Array, Array]]:
        """Yield each storage that the pointers reach, with the lanes that do and their elements' places.

        A lane that points outside its storage is left out, and noted.
        """
        run.spend(4 * pointers.size)
        addresses = pointers.reshape(-1).view(np.int64)
        lanes = np.arange(addresses.size)
        if not mask.all():
            lanes = np.flatnonzero(np.broadcast_to(mask, pointers.shape))
            addresses = addresses[lanes]
        if not lanes.size:
            return
        first, last = _storage_at(int(addresses.min())), _storage_at(int(addresses.max()))
        if first < 0 or last >= len(self.storages):
            raise CannotInterpret("it follows addresses that come from no tensor argument")
        if first == last:
            yield self._inside(run, self.storages[first], lanes, addresses, size, is_write)
            return
        owners = _storage_at(addresses)
        for number in np.unique(owners):
            own = owners == number
            yield self._inside(run, self.storages[number], lanes[own], addresses[own], size, is_write)

    def _inside(
        self, run: RunState, storage: PagedStorage, lanes: Array, addresses: Array, size: int, is_write: bool
    ) -> tuple[PagedStorage, Array, Array]:
        offsets = addresses - address_of(storage.number)
        if np.bitwise_or.reduce(offsets) % size:
            raise CannotInterpret("one of its pointers is not aligned to its dtype")
        if offsets.min() < 0 or offsets.max() + size > storage.layout.size:
            inside = (offsets >= 0) & (offsets + size <= storage.layout.size)
            if not any(stray.is_write == is_write for stray in run.reply.strays):
                outside = offsets[~inside]
                furthest = int(outside[np.abs(outside).argmax()])
                run.reply.strays.append(StrayAccess(storage.number, furthest, is_write, run.line()))
            lanes, offsets = lanes[inside], offsets[inside]
        return storage, lanes, offsets >> (size.bit_length() - 1)

    def restore(self) -> None:
        """Make every storage as it was before the launch."""
        for storage in self.storages:
            storage.restore()
