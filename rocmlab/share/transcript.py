"""What a program printed, as a terminal would have been left by it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from rocmlab.views.sharing import plain

_UP = "\x1b[A"  # tqdm draws an inner bar on the next line, and comes back with this
_MOVES = re.compile(r"(\n|\r|\x08+|\x1b\[A)")
_BAR = re.compile(r"\d%\||\dit \[\d")


@dataclass
class _Stream:
    lines: list[tuple[int, str]] = field(default_factory=lambda: [(0, "")])  # when each was last written
    row: int = 0
    returned: bool = False  # the next text replaces the line

    def write(self, piece: str, now: int) -> None:
        when, line = self.lines[self.row]
        if piece == "\n":
            if self.row == len(self.lines) - 1:
                self.lines[self.row] = (when or now, line)
                self.lines.append((0, ""))
            self.row, self.returned = self.row + 1, True
        elif piece == _UP:
            self.row, self.returned = max(self.row - 1, 0), True
        elif piece == "\r":
            self.returned = True
        elif piece.startswith("\b"):
            self.lines[self.row] = (now, line[: -len(piece)])
        else:
            self.lines[self.row], self.returned = (now, piece if self.returned else line + piece), False


def transcript(chunks: Iterable[tuple[str, str]]) -> str:
    """Each chunk is a stream's name and its text. A progress bar on one stream spares the other's lines."""
    streams: defaultdict[str, _Stream] = defaultdict(_Stream)
    clock = count(1)
    for name, text in chunks:
        stream = streams[name]
        # JupyterLab saves each drawing of a bar without the carriage return before it.
        stream.returned |= bool(_BAR.search(stream.lines[stream.row][1]))
        for piece in filter(None, _MOVES.split(text)):
            stream.write(piece, next(clock))
    lines = sorted(line for stream in streams.values() for line in stream.lines if line[0])
    return "\n".join(plain(text).rstrip() for _, text in lines).strip("\n")
