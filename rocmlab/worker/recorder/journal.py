"""What one process of a program tells the lab. A crash loses none of it.

Rare things are events, a line of JSON each. What changes with every call is a number in a mapped file, since
a write for each would cost more than the call.
"""

from __future__ import annotations

import json
import mmap
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from rocmlab.worker import search, wire

MOST_THREADS, MOST_CALLS, MOST_STEPS = 256, 16_384, 32_768

# The file's numbers are doubles. First come those of the process,
CALLS, UNLISTED = range(2)  # every call; those beyond MOST_CALLS distinct ones
# then for each thread: its call in flight, the step of that, a serial number, and what it is doing,
THREADS, THREAD = 2, 4
CALL, STEP, SERIAL, DOING = range(THREAD)
IDLE, CALLING, JUDGING, WAITING = range(4)  # the last: for what the GPU was given before this call
# for each distinct call: how often it was made, the time of the first, and how many later ones took how long,
DISTINCT, ONE_CALL = THREADS + THREAD * MOST_THREADS, 4
COUNT, FIRST_S, TIMED, TIMED_S = range(ONE_CALL)
# and for each step: COUNT, its largest finite output, and how many of its NaNs and infinities are at large.
STEPS, ONE_STEP = DISTINCT + ONE_CALL * MOST_CALLS, 3
PEAK, AT_LARGE = 1, 2
SIZE = STEPS + ONE_STEP * MOST_STEPS


class Journal:
    def __init__(self, folder: str) -> None:
        name = Path(folder, f"{time.time_ns()}-{os.getpid()}")
        with name.with_suffix(".numbers").open("w+b") as file:
            file.truncate(8 * SIZE)
            self.numbers: Any = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._events = os.open(
            name.with_suffix(".events"), os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
        )
        weakref.finalize(self, os.close, self._events).atexit = False  # other threads may still be writing
        self._lock = threading.Lock()
        self.write(process=os.getpid(), rank=os.environ.get("RANK", ""), searches=search.is_possible())

    def write(self, **event: Any) -> None:
        line = json.dumps(event).encode() + b"\n"
        with self._lock:
            wire.write_all(self._events, line)
