"""The record of one run's loads and stores, from which come its results and its races."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rocmlab.worker.triton_kernels.interpreter.formats import FORMATS, Array, decode, encode
from rocmlab.worker.triton_kernels.interpreter.memory import PagedStorage
from rocmlab.worker.triton_kernels.interpreter.run_state import RunState
from rocmlab.worker.triton_kernels.messages import WrittenElements

SHARED = "its programs read what others write, so its result may depend on their order"


class _LoggedStore(NamedTuple):
    places: Array
    bits: Array
    values: Array  # before they were rounded
    program: int
    line: int
    is_atomic: bool


class _LoggedLoad(NamedTuple):
    offsets: Array  # bytes
    program: int


def _as_own_dtype(storage: PagedStorage, places: Array, size: int) -> Array:
    """Return the places of the storage's own elements that elements of `size` bytes overlap."""
    own = FORMATS[storage.layout.dtype].size
    return np.unique((places[:, None] * size + np.arange(0, size, own)) // own)


def _each(stores: list[_LoggedStore], values: list[int]) -> Array:
    """Return one value of each store, repeated for each of its elements."""
    return np.repeat(values, [store.places.size for store in stores])


def _varies(values: Array, starts: Array) -> Array:
    """Return whether the values differ, in each of the groups that begin at `starts`."""
    return np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)


class AccessLog:
    """What the programs of one run have read and written."""

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.stores: dict[tuple[PagedStorage, str], list[_LoggedStore]] = defaultdict(list)
        self.loads: dict[PagedStorage, list[_LoggedLoad]] = defaultdict(list)
        self.since_barrier: dict[PagedStorage, list[Array]] = defaultdict(list)  # the offsets of each store

    def _look_for_missing_barrier(self, storage: PagedStorage, offsets: Array) -> None:
        """Note an access that meets an earlier store in other lanes, which other threads may run."""
        for stored in self.since_barrier[storage]:
            self.run.spend(offsets.size)
            if not np.array_equal(stored, offsets) and np.isin(offsets, stored).any():
                self.run.reply.missing_barrier = self.run.reply.missing_barrier or self.run.line()

    def add_barrier(self) -> None:
        """Note that the program's threads have waited for each other, or that another program begins."""
        self.since_barrier.clear()

    def add_load(self, storage: PagedStorage, places: Array, size: int) -> None:
        """Record that the running program has read these elements."""
        self.run.reply.read.add(storage.number)
        if self.run.request.finds_races:
            self.loads[storage].append(_LoggedLoad(places * size, self.run.program))
            self._look_for_missing_barrier(storage, places * size)

    def add_store(
        self, storage: PagedStorage, dtype: str, places: Array, bits: Array, values: Array, is_atomic: bool
    ) -> None:
        """Record that the running program has written these elements."""
        if not places.size:
            return
        if (target := self.run.request.until_written) and target[0] == storage.number:
            self.run.reply.has_reached_target |= target[1] // bits.itemsize in places
        if self.run.request.finds_races and not is_atomic:
            self._look_for_missing_barrier(storage, places * bits.itemsize)
            self.since_barrier[storage].append(places * bits.itemsize)
        if (
            dtype not in FORMATS and storage.layout.dtype in FORMATS
        ):  # floats as bits, as `tl.atomic_max` does
            dtype, places = storage.layout.dtype, _as_own_dtype(storage, places, bits.itemsize)
            bits = storage.read(places, FORMATS[dtype].size)
            values = decode(bits, dtype)
        elif dtype not in FORMATS:
            dtype = f"int{8 * bits.itemsize}"
        line = self.run.note_line(self.run.reply.lines)
        self.stores[storage, dtype].append(
            _LoggedStore(places, bits, values, self.run.program, line, is_atomic)
        )

    def _final(self, storage: PagedStorage, dtype: str, stores: list[_LoggedStore]) -> WrittenElements:
        """Return what a storage holds at the end, wherever these stores went."""
        places = np.concatenate([store.places for store in stores])
        order = np.argsort(places, kind="stable")
        places, bits = places[order], np.concatenate([store.bits for store in stores])[order]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        lasts = order[np.append(starts[1:], len(places)) - 1]
        atomic = _each(stores, [store.is_atomic for store in stores])[order]
        programs = _each(stores, [store.program for store in stores])[order]
        numbers = _each(stores, list(range(len(stores))))[order]
        in_one_store = np.append(False, (np.diff(places) == 0) & (np.diff(numbers) == 0))
        has_rivals = _varies(programs, starts) | np.logical_or.reduceat(in_one_store, starts)
        contested = has_rivals & _varies(bits, starts) & ~np.logical_and.reduceat(atomic, starts)
        if self.run.request.finds_races:
            self._look_for_sharing(storage, places[starts] * bits.itemsize, programs[starts])
        final = storage.read(places[starts], bits.itemsize)
        values = final.astype(np.int64)
        if dtype in FORMATS:  # a store of another dtype may have come later
            values = np.concatenate([store.values for store in stores])[lasts]
            values = np.where(encode(values, dtype) == final, values, decode(final, dtype))
        lines = _each(stores, [store.line for store in stores])[lasts].astype(np.int64)
        writers = _each(stores, [store.program for store in stores])[lasts].astype(np.int64)
        arrays = places[starts], values, lines, writers, np.logical_or.reduceat(atomic, starts), contested
        return WrittenElements(storage.number, dtype, *(array.tobytes() for array in arrays))

    def _look_for_sharing(self, storage: PagedStorage, offsets: Array, writers: Array) -> None:
        for load in self.loads[storage]:
            at = np.searchsorted(offsets, load.offsets).clip(max=len(offsets) - 1)
            if ((offsets[at] == load.offsets) & (writers[at] != load.program)).any():
                self.run.doubt(SHARED)

    def written(self) -> list[WrittenElements]:
        """Return all that the run has written."""
        return [self._final(storage, dtype, stores) for (storage, dtype), stores in self.stores.items()]
