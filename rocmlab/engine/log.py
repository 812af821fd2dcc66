"""Collecting what a program prints, or a worker for each request, in bounded memory."""

from __future__ import annotations

import queue
import re
import threading
from pathlib import Path
from typing import IO

from rocmlab.engine.encoding import OWN_PAGES, decoded_lines
from rocmlab.worker.wire import END_OF_LOG

# A compiler's first error is near the start, and the traceback at the end.
HEAD_BYTES = TAIL_BYTES = 32 << 10
_DRAIN_S = 2.0  # a grandchild can keep a dead worker's pipe open
_REST_OF_A_CHARACTER = bytes(range(0x80, 0xC0))
_GAP = b"\n[... %d bytes left out ...]\n"
_CUT_LINE_AND_GAP = re.compile(r".*\n\[\.\.\. \d+ bytes left out \.\.\.\]\n")
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")


def without_colour(text: str) -> str:
    """Return text without its colour codes.

    Jupyter's kernel tells every tool to use them, even into a pipe.
    """
    return _COLOUR.sub("", text)


def decoded(output: bytes) -> str:
    """Return what a program on this machine printed, as plain text."""
    return without_colour(decoded_lines(output, OWN_PAGES)).replace("\r\n", "\n")


def head_and_tail(log: str) -> tuple[str, str]:
    """Return the parts of a log before and after the bytes that were left out, if any were.

    The head is without its last line, which was cut. A whole log is all head.
    """
    head, *tail = _CUT_LINE_AND_GAP.split(log, maxsplit=1)
    return head, "".join(tail)


def whole_lines_from(path: Path, offset: int) -> list[bytes]:
    """Return the lines after `offset` of a file that is still being written, each with its newline."""
    with path.open("rb") as file:
        file.seek(offset)
        return [line + b"\n" for line in file.read().split(b"\n")[:-1]]


class LogReader:
    """Reads a pipe in a thread, and keeps the head and the tail of each request's log."""

    def __init__(self, pipe: IO[bytes], head: int = HEAD_BYTES) -> None:
        self._head = head
        self._kept = bytearray()
        self._dropped = 0
        self._lock = threading.Lock()
        self._finished: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def take(self) -> str:
        """Return the log of the request that has just ended."""
        try:
            log = self._finished.get(timeout=_DRAIN_S if self._reader.is_alive() else 0)
        except queue.Empty:
            with self._lock:
                log = self._cut(len(self._kept))
        return decoded(log)  # here, where the time that chardet takes to load cannot miss the deadline

    def so_far(self) -> str:
        """Return what has been read, and leave it."""
        with self._lock:
            kept, dropped = self._kept[:], self._dropped
            text = self._cut(len(self._kept))
            self._kept, self._dropped = kept, dropped
        return decoded(text) if text or self._finished.empty() else self.take()

    def _cut(self, end: int) -> bytes:
        """Remove the log that ends at `end` from what is kept, and return it with a mark where bytes are
        missing.
        """
        self._trim(end)
        end = min(end, self._head + TAIL_BYTES)
        gap = _GAP % self._dropped if self._dropped else b""
        text = bytes(self._kept[:end])
        del self._kept[: end + len(END_OF_LOG)]
        self._dropped = 0
        tail = text[self._head :].lstrip(_REST_OF_A_CHARACTER if gap else b"")
        return text[: self._head] + gap + tail

    def _trim(self, end: int) -> None:
        """Drop the middle of the log that ends at `end`, so that only its head and its tail stay."""
        excess = end - self._head - TAIL_BYTES
        if excess > 0:
            del self._kept[self._head : self._head + excess]
            self._dropped += excess

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(1 << 16):
                with self._lock:
                    self._kept += data
                    while (end := self._kept.find(END_OF_LOG)) >= 0:
                        self._finished.put(self._cut(end))
                    self._trim(len(self._kept))
        with self._lock:
            self._finished.put(self._cut(len(self._kept)))
