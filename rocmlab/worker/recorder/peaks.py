"""The largest values of a GPU's outputs, left on the GPU and read many at a time, so that it never waits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rocmlab.ops.core.lazy import torch

MOST = 4096  # unread; each takes 512 bytes of the GPU


class Peaks:
    def __init__(self) -> None:
        core: Any = torch._C
        self._norm, self._stream = (
            core._linalg.linalg_vector_norm,
            getattr(core, "_cuda_getCurrentRawStream", None),
        )
        self._queues: dict[Any, tuple[Any, list[Any], list[Any]]] = {}
        self.count = 0

    def add(self, owner: Any, tensors: list[Any], device: int | None) -> None:
        if len(tensors) > 2 and len({(t.dtype, t.device) for t in tensors}) == 1:
            norms = [torch.stack(torch._foreach_norm(tensors, math.inf)).amax()]
        else:
            norms = [self._norm(tensor, math.inf) for tensor in tensors]
        for norm in norms:
            key = norm.dtype, norm.get_device(), self._stream(device)  # type: ignore[misc]
            queue = self._queues.get(key) or self._queues.setdefault(
                key, (torch.cuda.current_stream(key[1]), [], [])
            )
            queue[1].append((self.count, owner))
            queue[2].append(norm)
            self.count += 1

    def read(self) -> Iterator[tuple[Any, float]]:
        """In the order of the calls."""
        queues, self._queues, self.count = self._queues, {}, 0
        found: list[Any] = []
        for stream, owners, norms in queues.values():
            stream.synchronize()
            found += zip(owners, torch.stack(norms).tolist())
        return ((owner, size) for (_, owner), size in sorted(found, key=lambda one: one[0][0]))
