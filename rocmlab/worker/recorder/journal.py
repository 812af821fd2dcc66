"""What one process of a program tells the lab. A crash loses none of it.

Rare things are events, a line of JSON each. What changes with every call is a number in a mapped file, since
a write for each would cost more than the call. A *distinct call* stands for the calls of one operator with
like arguments, and a *step* for those of one operator at one site.

Each event is known by its first key:

    process                  the start of this journal
    call, step               a new distinct call, or a new step, with its number
    judged, origin           a verdict; the start of a NaN or an infinity
    raised, invalid          a call's exception; an input that its kernel does not take
    stray                    a tensor that a kernel changed, and was not given
    noticed, enough          something about the whole program; the limit on calls
    ranked, hardest, called  in a capture: a new case, its hardest input so far, a line that calls it
    saved, unsaved           in a capture: the file of a case's tensors, or why there is none
"""

from __future__ import annotations

import json
import mmap
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocmlab.worker import miopen_search, wire

MOST_THREADS, MOST_CALLS, MOST_STEPS = 256, 16_384, 32_768

# The file's numbers are doubles. First come those of the process:
# Every call; those beyond MOST_CALLS distinct ones; whether events were lost.
CALLS, UNLISTED, LOST = range(3)
# then for each thread: its call in flight, the step of that, a serial number, what it is doing, and its id.
THREADS, THREAD = 3, 5
CALL, STEP, SERIAL, DOING, IDENT = range(THREAD)
# WAITING is for what the GPU was given before this call. INVALID is calling, with an index out of range or
# the like. OUTSIDE is running a Triton kernel or an extension, which has a step but no call.
IDLE, CALLING, JUDGING, WAITING, INVALID, OUTSIDE = range(6)
# For each distinct call: how often it was made, the time of the first, and how many later ones took how long.
DISTINCT, ONE_CALL = THREADS + THREAD * MOST_THREADS, 4
COUNT, FIRST_S, TIMED, TIMED_S = range(ONE_CALL)
# For each step: COUNT, its largest finite output, how many of its NaNs and infinities are unabsorbed, and
# how many of those have reached a result.
STEPS, ONE_STEP = DISTINCT + ONE_CALL * MOST_CALLS, 4
PEAK, UNABSORBED, REACHED = 1, 2, 3
SIZE = STEPS + ONE_STEP * MOST_STEPS
NO_ROOM = "full"  # the file that a process leaves, if it could not make its journal


class Journal:
    """Writes one process's events and counters to files that the lab reads, and that outlive a crash.

    On a full disk it records nothing, and the program goes on.
    """

    def __init__(self, folder: str) -> None:
        name = Path(folder, f"{time.time_ns()}-{os.getpid()}")
        self._events: int | None = None
        self._lock = threading.Lock()
        try:
            with name.with_suffix(".numbers").open("w+b", buffering=0) as file:
                # A page that finds no room later is a bus error.
                wire.write_all(file.fileno(), bytes(8 * SIZE))
                memory = mmap.mmap(file.fileno(), 0)
            flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._events = os.open(name.with_suffix(".events"), flags)
            # Not at exit, when other threads may still be writing.
            weakref.finalize(self, os.close, self._events).atexit = False
        except OSError:
            memory = mmap.mmap(-1, 8 * SIZE)
            with suppress(OSError):
                name.with_suffix(".numbers").rename(Path(folder, NO_ROOM))
                os.truncate(Path(folder, NO_ROOM), 0)
        self.numbers: Any = memoryview(memory).cast("d")
        self.write(process=os.getpid(), rank=os.environ.get("RANK", ""), searches=miopen_search.is_possible())

    def write(self, **event: Any) -> None:
        """Append an event. After a failed write the journal is marked as lost, and takes no more."""
        line = json.dumps(event).encode() + b"\n"
        with self._lock:
            try:
                if self._events is not None:
                    wire.write_all(self._events, line)
            except OSError:
                self._events, self.numbers[LOST] = None, 1
