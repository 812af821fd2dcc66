"""The text that a notebook's cells printed."""

from __future__ import annotations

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
_SOURCE = re.compile(r'"source": ?\[?(?:\s*"[^"\\]*(?:\\.[^"\\]*)*"(?!:),?)*')
_LONGEST_STRING = 5 * 2**20  # the parser holds a string until it ends; plotly.js, saved inline, is shorter


def is_notebook(head: str) -> bool:
    return _NOTEBOOK.match(head) is not None


def _printed(events: Iterable[tuple[str, Any]], keys: list[str]) -> Iterator[str]:
    """`keys` is the way to the place that the events have reached. A saved widget has outputs too."""
    for kind, value in events:
        printing = bool(keys) and keys[-1] in _PRINTED and "outputs" in keys and keys[0] != "metadata"
        if kind == "string" and printing:
            yield value + _PRINTED[keys[-1]]
        elif kind == "start_map":
            keys.append("")
        elif kind in ("map_key", "end_map"):
            if printing and not _PRINTED[keys[-1]]:
                yield "\n"
            keys[-1:] = [value] if kind == "map_key" else []


def notebook_outputs(pieces: Iterator[str]) -> Iterator[str]:
    """Streams, results and tracebacks. Sources are left out: code that names an error has not raised it.

    From where it is not valid JSON, the file is passed on as any other log with JSON in it.
    """
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    keys: list[str] = []
    unread: list[str] = []
    with suppress(ijson.JSONError, UnicodeError):
        for piece in filter(None, pieces):  # to ijson, no bytes are the end
            unread.append(piece)
            parser.send(piece.strip("\0\ufeff").encode())
            if events:
                yield from _printed(events, keys)
                events.clear()
                unread.clear()
            elif sum(map(len, unread)) > _LONGEST_STRING:
                break
        else:
            parser.send(b'"')  # a file that is cut may end inside a string
            yield from _printed(events, keys)
            return
    released = (unread.pop(0) for _ in range(len(unread)))
    yield from (_SOURCE.sub("", piece) for piece in chain(released, pieces))
