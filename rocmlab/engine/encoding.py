"""From bytes to text. Every encoding is chardet's guess, among those that the caller can meet."""

from __future__ import annotations

import codecs
import ctypes
import sys
from collections.abc import Sequence
from statistics import mode

# What Windows and its consoles write. With every page that chardet knows, a name in a path is misread more.
PAGES = tuple(f"cp{page}" for page in (437, 850, 852, 857, 866, 874, 932, 936, 949, 950, *range(1250, 1259)))
if sys.platform == "win32":
    OWN_PAGES = (f"cp{ctypes.windll.kernel32.GetACP()}", f"cp{ctypes.windll.kernel32.GetOEMCP()}")
else:
    OWN_PAGES = PAGES
HOLE = bytes(8)  # a hard reset leaves zeros in place of what had not reached the disk

_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_START_BYTES = 64  # bytes; further on, PowerShell's >> may have appended UTF-16
_END_LINES = 32  # lines; a guess takes a hundred times as long as reading the line
_CONTROLS = bytes(range(32))


def _guess(sample: bytes, among: Sequence[str]) -> str:
    """Return the likeliest encoding of `sample`: UTF-8, or one `among` those given."""
    if sample.isascii() and 0 not in sample:
        return "utf-8"  # as chardet would say, after the 0.1 s that it takes to load
    import chardet

    detected = chardet.detect(
        sample,
        max_bytes=len(sample),
        include_encodings=("utf-8", *among),
        no_match_encoding="utf-8",
        compat_names=False,
    )
    return detected["encoding"] or "utf-8"


def unicode_form(start: bytes) -> str:
    """Return which of UTF-8, -16 and -32 a file that starts so is in."""
    return _guess(start[:_START_BYTES].partition(HOLE)[0], _WIDE)


def _foreign_words(line: bytes) -> bytes:
    """Return the words of a line that tell code pages apart.

    English words would outweigh those few, and colour codes look binary.
    """
    return b" ".join(word for word in line.split() if not word.isascii()).translate(None, _CONTROLS)


def decoded_lines(data: bytes, pages: Sequence[str] = PAGES) -> str:
    """Decode each line in its own encoding, since a Python, its children and their libraries share one pipe.

    Of very many lines, those in the middle get the encoding that is usual at the ends.
    """
    if data.isascii():
        return data.decode()
    lines = data.splitlines(keepends=True)
    foreign = [line for line in lines if not line.isascii()]
    ends = foreign[:_END_LINES] + foreign[_END_LINES:][-_END_LINES:]
    guessed = {line: _guess(_foreign_words(line), pages) for line in ends}
    usual = mode(guessed[line] for line in ends)
    return "".join([line.decode(guessed.get(line, usual), "replace") for line in lines])


class LineDecoder(codecs.BufferedIncrementalDecoder):
    """A decoder that works as `decoded_lines` does, on pieces that may end inside a character."""

    def __init__(self, pages: Sequence[str] = PAGES) -> None:
        super().__init__()
        self._pages = pages

    def _buffer_decode(self, data: bytes, errors: str, final: bool) -> tuple[str, int]:  # type: ignore[override]
        whole = len(data) - len(data[-3:]) + codecs.utf_8_decode(data[-3:], "ignore", final)[1]
        return decoded_lines(data[:whole], self._pages), whole


def file_decoder(start: bytes) -> codecs.IncrementalDecoder:
    """Return the decoder for a file that starts so."""
    form = unicode_form(start)
    return LineDecoder() if form == "utf-8" else codecs.getincrementaldecoder(form)("replace")
