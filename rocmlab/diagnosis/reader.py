"""Reading a log in any of the forms that people bring, in bounded memory."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any, Union

from rocmlab.diagnosis.cleaning import clean
from rocmlab.diagnosis.json_logs import is_notebook, notebook_outputs, unescape_json
from rocmlab.engine.encoding import HOLE, file_decoder, unicode_form
from rocmlab.model.errors import LabError

Source = Union[str, bytes, "os.PathLike[str]", IO[bytes]]

MAX_BYTES = 512 * 2**20  # after decompression; a verbose PyTorch build writes a fraction of this
CHUNK = 2**20  # large enough that the work per chunk is negligible, small enough to stay in cache
_HEAD_LENGTH = 2**14  # what the kind of file is judged from
IN_MEMORY = 16 * 2**20  # a longer pipe goes to a temporary file
_MAX_NESTING = 3  # a browser may compress a download again; an archive that holds itself must end
_MAX_CONTROL_SHARE = 0.02  # random bytes have 0.09, and a log next to none

_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive; unpack it and pass the log inside",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it first",
    b"\x89PNG": "an image; copy the text instead of taking a screenshot",
    b"\xff\xd8\xff": "an image; copy the text instead of taking a screenshot",
    b"%PDF-": "a PDF; copy the text out of it",
    b"\x7fELF": "a binary file, not a log",
}


def read_log(source: Source, *, limit: int = MAX_BYTES) -> Iterator[str]:
    """Yield the text of a log, in chunks, without colour codes, line prefixes or carriage returns.

    A `str` is the text itself, never a file's name. Bytes, a path or a binary stream may be
    compressed, in Unicode or a code page, and JSON or a notebook. A chunk ends with a line, unless
    that line is longer than `CHUNK`. Hard-wrapped lines are not joined.
    """
    pieces = _pieces_of_text(source, limit) if isinstance(source, str) else _decoded_pieces(source, limit)
    first = next(pieces, "")
    pieces = chain([first], pieces)
    if is_notebook(first):
        pieces = notebook_outputs(pieces)
    at_line_start = True
    for chunk in unescape_json(_chunks_of_whole_lines(pieces)):
        yield clean(chunk, at_line_start=at_line_start)
        at_line_start = chunk.endswith(("\n", "\r"))


def too_large(name: str, limit: int) -> LabError:
    """Return the error for a log of more than `limit` bytes."""
    size = f"{limit / 2**20:g} MiB"
    return LabError(f"{name} is too large: the limit is {size}, uncompressed; pass the part near the error")


def _pieces_of_text(text: str, limit: int) -> Iterator[str]:
    if len(text) > limit:
        raise too_large("the text", limit)
    return (text[start : start + CHUNK] for start in range(0, len(text), CHUNK))


def _decoded_pieces(source: bytes | os.PathLike[str] | IO[bytes], limit: int) -> Iterator[str]:
    """Yield the text of a file, a stream or bytes, or raise LabError if it cannot be read as text."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else "the input"
    with ExitStack() as stack:
        try:
            stream = _decompressed(_open_stream(source, stack), name, limit, stack)
            block = _first_block(stream, name)
            _require_text(block[:_HEAD_LENGTH], name)
            decoder = file_decoder(block)
            while block:
                yield decoder.decode(block)
                block = stream.read(CHUNK)
            yield decoder.decode(b"", final=True)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or f"its compressed data is damaged or cut ({error})"
            raise LabError(f"cannot read {name}: {reason}") from None


def _open_stream(source: bytes | os.PathLike[str] | IO[bytes], stack: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, os.PathLike):
        return source
    if Path(source).is_dir():
        raise LabError(f"{os.fspath(source)} is a folder; name the log in it")
    return stack.enter_context(Path(source).open("rb"))


def _decompressed(stream: IO[bytes], name: str, limit: int, stack: ExitStack) -> IO[bytes]:
    """Return a stream of the decompressed bytes, at their start.

    The size is measured before any text is looked at, so that too large a log is refused quickly.
    """
    if not getattr(stream, "seekable", lambda: True)():  # a SpooledTemporaryFile has it from Python 3.11
        stream = _seekable_copy(stream, name, limit, stack)
    start = stream.tell()
    if stream.seek(0, os.SEEK_END) - start > limit:
        raise too_large(name, limit)
    for _ in range(_MAX_NESTING):
        stream.seek(start)
        head = stream.read(8)
        stream.seek(start)
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        if opener is None:
            break
        stream, start = stack.enter_context(opener(stream)), 0
        for _block in _blocks_within_limit(stream, name, limit):
            pass  # only reading it tells how large it is
    stream.seek(start)
    return stream


def _seekable_copy(pipe: IO[bytes], name: str, limit: int, stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY))  # noqa: SIM115
    for block in _blocks_within_limit(pipe, name, limit):
        copy.write(block)
    copy.seek(0)
    return copy


def _blocks_within_limit(stream: IO[bytes], name: str, limit: int) -> Iterator[bytes]:
    size = 0
    while block := stream.read(CHUNK):
        size += len(block)
        if size > limit:
            raise too_large(name, limit)
        yield block


def _first_block(stream: IO[bytes], name: str) -> bytes:
    """Return the first block, after any zeros that a hard reset or logrotate's copytruncate left."""
    block = stream.read(max(CHUNK, _HEAD_LENGTH))
    if not block.startswith(HOLE):
        return block
    while not (block := block.lstrip(b"\0")):
        if not (block := stream.read(CHUNK)):
            raise LabError(f"{name} is a binary file with nothing but zeros, as a hard reset can leave a log")
    return block + stream.read(_HEAD_LENGTH)


def _require_text(head: bytes, name: str) -> None:
    """Raise LabError, saying what the file is, unless it begins as text does."""
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise LabError(f"{name} is {what}")
    text = head.replace(HOLE, b"").decode(unicode_form(head), "replace")
    controls = (
        len(_CONTROL_CHARACTER.findall(text)) - 1
    )  # one stray key press does not make a short log binary
    if controls > len(text) * _MAX_CONTROL_SHARE:
        raise LabError(f"{name} is a binary file, not a log")


def _chunks_of_whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Regroup the pieces into chunks of about `CHUNK` characters, which end with a line if they can."""
    held = ""
    for piece in pieces:
        held += piece
        if len(held) >= CHUNK:
            # Never cut after a final \r, whose \n may be yet to come. With no line break, cut between words.
            cut = held.rfind("\n") + 1 or held.rfind("\r", 0, -1) + 1 or held.rfind(" ") + 1 or len(held)
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held
