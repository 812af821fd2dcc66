"""Logs that come as JSON: what a notebook's cells printed, and lines that a server or Docker has escaped.

The text comes in pieces, and need not be valid JSON as a whole.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

_NOTEBOOK = re.compile(
    r"\ufeff?\s*(?:(?:```|//)[^\n]*\n\s*)?"  # as pasted from a forum
    r'\{\s*"(?:cells"\s*:\s*\[|nbformat(?:_minor)?"\s*:|metadata"\s*:\s*\{.*?"(?:cells|nbformat)"\s*:)',
    re.DOTALL,
)
# The keys of an output that hold text, and what follows each of their strings.
_PRINTED = {"text": "", "text/plain": "", "traceback": "\n", "ename": ": ", "evalue": "\n"}
_CELL_SOURCE = re.compile(r'"source": ?\[?(?:\s*"[^"\\]*(?:\\.[^"\\]*)*"(?!:),?)*')
_LONGEST_STRING = 5 * 2**20  # the parser holds a string until it ends; plotly.js, saved inline, is shorter

_CUT_ESCAPE = re.compile(r"\\(?:u\w{0,3})?\Z")
_MEMBER = re.compile(r'" ?: ?["\[]')
_NESTED_MEMBER = re.compile(r"\\u0022 ?: ?(?:\\u0022|\[)")
_ITEM = re.compile(r'\n *\[?"(?![A-Za-z]:\\[^\\u]).*"[,\]]?\r?$', re.MULTILINE)  # but not "C:\temp"
_DOCKER = re.compile(r'\{"log":"([^"]*?)(?:\\n)?","stream":"std(?:out|err)",.*')
_MAX_LAYERS = 3  # a server's answer, in a client's log, in Docker's


def is_notebook(head: str) -> bool:
    """Return whether a text that begins with `head` is a saved notebook."""
    return _NOTEBOOK.match(head) is not None


def notebook_outputs(pieces: Iterator[str]) -> Iterator[str]:
    """Yield the streams, results and tracebacks of a notebook's cells.

    Sources are left out: code that names an error has not raised it. From where the file is not valid JSON,
    it is passed on as any other log with JSON in it.
    """
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    keys: list[str] = []
    unread: list[str] = []
    with suppress(ijson.JSONError, UnicodeError):
        for piece in filter(None, pieces):  # ijson would take an empty piece for the end
            unread.append(piece)
            parser.send(piece.strip("\0\ufeff").encode())
            if events:
                yield from _printed_text(events, keys)
                events.clear()
                unread.clear()
            elif sum(map(len, unread)) > _LONGEST_STRING:
                break
        else:
            parser.send(b'"')  # a file that is cut may end inside a string
            yield from _printed_text(events, keys)
            return
    held_back = (unread.pop(0) for _ in range(len(unread)))  # popping frees each piece once it is read
    yield from (_CELL_SOURCE.sub("", piece) for piece in chain(held_back, pieces))


def _printed_text(events: Iterable[tuple[str, Any]], keys: list[str]) -> Iterator[str]:
    """Yield the printed text among the parser's events.

    `keys` is the way to the place that the events have reached, and is kept up to date for the next call.
    """
    for kind, value in events:
        # A saved widget has outputs too, in the notebook's metadata.
        is_printed = bool(keys) and keys[-1] in _PRINTED and "outputs" in keys and keys[0] != "metadata"
        if kind == "string" and is_printed:
            yield value + _PRINTED[keys[-1]]
        elif kind == "start_map":
            keys.append("")
        elif kind in ("map_key", "end_map"):
            if is_printed and not _PRINTED[keys[-1]]:
                yield "\n"
            del keys[-1:]
            if kind == "map_key":
                keys.append(value)


def unescape_json(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the chunks with each line of JSON as its program wrote it. Other lines stay as they are."""
    in_long_line = False  # of JSON, which began in an earlier chunk
    for chunk in chunks:
        if in_long_line:
            rest_of_line, line_break, other_lines = chunk.partition("\n")
            yield _unescape_line(rest_of_line) + line_break + _unescape_lines(other_lines)
            if not line_break:
                continue
        else:
            yield _unescape_lines(chunk)
        in_long_line = _has_json(chunk[chunk.rfind("\n") + 1 :])


def _has_json(text: str) -> bool:
    return bool(_MEMBER.search(text) or _ITEM.search(f"\n{text}"))


def _unescape_lines(text: str, layers: int = _MAX_LAYERS) -> str:
    """Undo up to `layers` rounds of escaping, in those lines of `text` that hold JSON."""
    if "\\" not in text or not _has_json(text):
        return text
    lines = text.split("\n")
    return "\n".join(
        _unescape_line(line, layers) if "\\" in line and _has_json(line) else line for line in lines
    )


def _unescape_line(line: str, layers: int = _MAX_LAYERS) -> str:
    """Undo the escapes of one line, or return it unchanged if they are not JSON's."""
    text = _CUT_ESCAPE.sub("", _with_numbered_escapes(line))
    if from_docker := _DOCKER.match(text):
        text = from_docker[1]
    try:
        plain: str = json.loads('"' + text.replace('"', r"\"") + '"', strict=False)
    except ValueError:  # a Windows path, in a line that only looked like JSON
        return line
    if layers > 1 and _NESTED_MEMBER.search(text):
        return _unescape_lines(plain, layers - 1)
    return plain.encode(errors="replace").decode()  # half of a surrogate pair cannot be printed


def _with_numbered_escapes(text: str) -> str:
    """Return the same JSON, in which each backslash begins an escape and each quote mark bounds a string."""
    return text.replace("\0", "").replace("\\\\", r"\u005c").replace(r"\"", r"\u0022")
