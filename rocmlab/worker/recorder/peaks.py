"""The largest values of a GPU's outputs, left on the GPU and read many at a time, so that it never waits.

Starting a kernel for each output would cost more than the rest of the watching. So new outputs are held for
a moment, and one kernel measures them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from rocmlab.ops.core.lazy import torch

MOST = 4096  # calls that are unread
HELD = 1 / 64  # of the GPU's memory


@dataclass
class _OutputQueue:
    """The unread outputs of one dtype and stream.

    It has parallel lists, since a tuple for each output would soon set off a full garbage collection.
    """

    stream: Any
    held: list[Any] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)  # the number of each one's call
    measured: list[tuple[list[int], Any]] = field(default_factory=list)  # those numbers, and the norms


class Peaks:
    """Holds a GPU's new outputs, measures them in batches, and gives their peaks when asked."""

    def __init__(self) -> None:
        self._stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._queues: dict[Any, _OutputQueue] = {}
        self._tensor, self._floating = torch.Tensor, {torch.float32, torch.bfloat16, torch.half, torch.double}
        self.owners: list[Any] = []  # for each call
        self.held = self._room = 0.0  # bytes
        self.missed = False  # some could not be measured

    def add(self, owner: Any, outputs: Iterable[Any]) -> None:
        """Hold one call's outputs. `read` gives their peak together with `owner`."""
        number, last = len(self.owners), None
        for tensor in outputs:
            if isinstance(tensor, self._tensor) and (dtype := tensor.dtype) in self._floating:
                if (device := tensor.get_device()) < 0 or not (size := tensor.nbytes):
                    continue
                if last is None:
                    self.owners.append(owner)
                if (dtype, device) != last:
                    last, key = (dtype, device), (dtype, device, self._stream(device))
                    queue = self._queues.get(key) or self._new_queue(key)
                queue.held.append(tensor.data)  # autograd would copy a gradient that is itself referred to
                queue.calls.append(number)
                # A view may keep a larger block alive than its own size shows, so it is measured at once.
                self.held += math.inf if tensor.storage_offset() else size
        if self.held > self._room:
            self.measure()

    def add_list(self, owner: Any, tensors: list[Any]) -> None:
        """Measure an optimizer's tensors at once, since they are too many to look at one by one."""
        first = tensors[0]
        if first.dtype in self._floating and (device := first.get_device()) >= 0:
            key = first.dtype, device, self._stream(device)
            self._measure(
                self._queues.get(key) or self._new_queue(key), tensors, [len(self.owners)] * len(tensors)
            )
            self.owners.append(owner)

    def _measure(self, queue: _OutputQueue, tensors: list[Any], calls: list[int]) -> None:
        try:
            queue.measured.append((calls, torch.stack(torch._foreach_norm(tensors, math.inf))))
        except (RuntimeError, TypeError):  # no memory, or a kind of tensor that has no norm
            self.missed = True

    def _new_queue(self, key: tuple[Any, int, int]) -> _OutputQueue:
        self._room = self._room or HELD * torch.cuda.get_device_properties(key[1]).total_memory
        return self._queues.setdefault(key, _OutputQueue(torch.cuda.current_stream(key[1])))

    def measure(self) -> None:
        """Start measuring the held outputs, and let go of them. Call it before any may be written."""
        self.held = 0
        for (_, device, stream), queue in [*self._queues.items()]:
            held, calls, queue.held, queue.calls = queue.held, queue.calls, [], []
            if not all(map(self._tensor.data_ptr, held)):  # FSDP frees the memory under a tensor
                calls = [call for call, tensor in zip(calls, held) if tensor.data_ptr()]
                held = [tensor for tensor in held if tensor.data_ptr()]
            if held:
                with nullcontext() if stream == self._stream(device) else torch.cuda.stream(queue.stream):
                    self._measure(queue, held, calls)

    def read(self) -> Iterator[tuple[Any, float]]:
        """Wait for the GPU, and return each queued call's owner and peak, in their order."""
        self.measure()
        queues, owners, self._queues, self.owners = self._queues, self.owners, {}, []
        sizes = [0.0] * len(owners)
        for queue in queues.values():
            queue.stream.synchronize()
            measured = queue.measured[:]
            try:
                values = torch.cat([norms for _, norms in measured]).tolist() if measured else []
            except torch.cuda.OutOfMemoryError:
                self.missed, values = True, []
            for call, size in zip(chain.from_iterable(calls for calls, _ in measured), values):
                if call < len(sizes) and (size > sizes[call] or math.isnan(size)):
                    sizes[call] = size
        return zip(owners, sizes)
