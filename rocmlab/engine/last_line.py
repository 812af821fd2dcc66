"""A terminal's last line, which holds the progress and gives way to all that is printed.

It is placed with carriage returns and spaces alone. So it needs nothing of a legacy Windows console, and
there is no hidden cursor to restore when the lab is killed.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any, TextIO, cast

from rocmlab.engine import activity

QUIET_S = 1.0  # after other output, so that the line does not flicker between a program's own
MARGIN = 4  # room for the ^C that a terminal echoes: a line that has wrapped cannot be erased


class LastLine:
    """The line of progress at the foot of a terminal. Any thread may draw it or write past it."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self._lock = threading.RLock()
        self._cells = 0  # how many it covers now
        self._activities = activity.stack()
        self._unended_during: str | None = None  # the activity during which output stopped in mid-line
        self._quiet_from = 0.0
        self._lent = False

    @property
    def width(self) -> int:
        """The number of cells that the line may cover."""
        with suppress(OSError, ValueError):
            return max(1, (os.get_terminal_size(self.terminal.fileno()).columns or 80) - MARGIN)
        return 80 - MARGIN

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # the terminal has been closed
            self.terminal.write(text)
            self.terminal.flush()

    def _doing(self) -> str:
        """Return what the thread that took the line is doing. The slice is safe while that thread goes on."""
        return "".join(current.doing for current in self._activities[-1:])

    def show(self, line: str, cells: int) -> None:
        """Draw `line`, which is `cells` wide, unless other output has just been written.

        An unended line, such as a program's prompt or its own bar, is left alone until the next activity.
        """
        with self._lock:
            if self._lent or time.monotonic() < self._quiet_from or self._unended_during == self._doing():
                return
            start = "\r" if self._unended_during is None else "\n"
            self._write(start + line + " " * (min(self._cells, self.width) - cells))
            self._cells, self._unended_during = max(cells, self._cells), None

    def erase(self) -> None:
        with self._lock:
            if self._cells:
                self._write(f"\r{' ' * (min(self._cells, self.width) + MARGIN - 1)}\r")
            self._cells = 0

    def let_through(self, stream: IO[Any], data: Any) -> int:
        """Erase the line, write other output to `stream`, and return how much was written.

        It is erased for a pipe too, which may end on this terminal, as with `| grep`.
        """
        with self._lock:
            if data:
                self.erase()
            count = stream.write(data)
            stream.flush()
            if data:
                self._quiet_from = time.monotonic() + QUIET_S
                if stream.isatty():
                    self._unended_during = None if data[-1:] in ("\n", b"\n") else self._doing()
            return count

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Erase the line, and draw nothing until the block ends."""
        with self._lock:
            self.erase()
            self._lent = True
        try:
            yield
        finally:
            with self._lock:  # nobody knows where the program has left the cursor
                self._lent, self._unended_during = False, self._doing()


class _ErasingStream:
    """A stream that erases the line before it writes."""

    def __init__(self, stream: IO[Any], line: LastLine) -> None:
        self._stream, self.last_line = stream, line

    def write(self, data: Any) -> int:
        return self.last_line.let_through(self._stream, data)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)
        return _ErasingStream(attribute, self.last_line) if name == "buffer" else attribute


@contextmanager
def last_line() -> Iterator[LastLine]:
    """Take the last line of standard error's terminal, and route all printing past it, for the block."""
    line = LastLine(sys.stderr)
    out, err = (cast(TextIO, _ErasingStream(stream, line)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield line
        finally:
            line.erase()


@contextmanager
def terminal_lent() -> Iterator[None]:
    """Draw no progress during the block, so that a program can write to the terminal directly."""
    if isinstance(sys.stderr, _ErasingStream):
        with sys.stderr.last_line.lent():
            yield
    else:
        yield
