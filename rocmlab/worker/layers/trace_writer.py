"""Writing one process's layer trace, a line of JSON for each event, while the program runs.

["process", rank]
["step", name, role, site, backward, output, function, line mark]      they are numbered from 0
["tensor", step, turn, dtype, size, sources, fingerprint or checksum, constants, key]      these too
["result", tensor]
["own draws"], ["thinned"], ["error", message]
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocmlab.model.layer_trace import TraceStep, pack
from rocmlab.ops.core.lazy import torch
from rocmlab.worker import wire
from rocmlab.worker.layers.fingerprints import Fingerprinter, checksum

SUFFIX = ".layers"
MOST_TENSORS = 100_000  # beyond these, only each step's first turns are written
FIRST_TURNS = 4
MOST_PENDING, PENDING_S = 512, 0.5


class TraceWriter:
    """Numbers steps and tensors, and writes them once their fingerprints have come from the device."""

    def __init__(self, folder: str) -> None:
        self.fingerprinter = Fingerprinter()
        self._path = Path(folder, f"{time.time_ns()}-{os.getpid()}{SUFFIX}")
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0))
        self._steps: dict[TraceStep, list[int]] = {}  # each with its number, and its turns so far
        self._events: list[list[Any]] = [["process", os.environ.get("RANK", "")]]
        self._pending: list[tuple[list[Any], Any, bytes | None]] = []  # events, their sums, a checksum's key
        self._noted: set[tuple[Any, ...]] = set()
        self._count, self._written_at, self._lock = 0, time.monotonic(), threading.RLock()

    def note(self, *event: Any) -> None:
        """Write an event, unless it has been written before."""
        with self._lock:
            if event not in self._noted:
                self._noted.add(event)
                self._events.append(list(event))

    def add(self, step: TraceStep, tensor: Any, dtype: str, sources: list[int], constants: int = 0) -> int:
        """Write a tensor, and return its place."""
        with self._lock:
            if step not in self._steps:
                self._steps[step] = [len(self._steps), 0]
                self._events.append(["step", *step])
            counts = self._steps[step]
            counts[1] += 1
            sums, key = self.fingerprinter.sums_of(tensor), self.fingerprinter.key
            event = ["tensor", *counts, dtype, tensor.numel(), sources, None, constants, checksum(key, "")]
            is_whole = not (tensor.is_floating_point() or tensor.is_complex())
            self._events.append(event)
            self._pending.append((event, sums, key if is_whole else None))
            self._count += 1
            if len(self._pending) >= MOST_PENDING or time.monotonic() > self._written_at + PENDING_S:
                self.flush()
            return self._count - 1

    def has_room_for(self, step: TraceStep) -> bool:
        """Return whether a step's next turn is to be written."""
        if self._count < MOST_TENSORS or self._steps.get(step, (0, 0))[1] < FIRST_TURNS:
            return True
        self.note("thinned")
        return False

    def flush(self) -> None:
        """Fetch the fingerprints, and write all events so far. After a failure the trace ends there."""
        with self._lock:
            events, pending, self._events, self._pending = self._events, self._pending, [], []
            file, self._file, self._written_at = self._file, None, time.monotonic()
            if file is None:
                return
            alike = defaultdict(list)
            for entry in pending:
                alike[entry[1].device, entry[1].dtype].append(entry)
            for entries in alike.values():
                for (event, _, key), sums in zip(entries, torch.stack([e[1] for e in entries]).tolist()):
                    event[6] = pack(sums) if key is None else checksum(key, [value + 0.0 for value in sums])
            with suppress(OSError):
                wire.write_all(file, "".join(f"{json.dumps(event)}\n" for event in events).encode())
                self._file = file
