"""The text that a notebook's cells printed. `json.load` would hold every plot in memory as well."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

_NOTEBOOK = re.compile(
    r'\ufeff?\s*\{\s*"(?:cells"\s*:\s*\[|nbformat(?:_minor)?"\s*:|metadata"\s*:\s*\{.*?"(?:cells|nbformat)"\s*:)',
    re.DOTALL,
)
_STRUCTURE = re.compile(r'["{}\[\],]')
_STRING_PART = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]){1,4096}')
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_ESCAPE = len(r"\u0000")
_LONGEST_KEY = 64
_MAX_DEPTH = 1000  # far beyond any notebook; it bounds memory on a file of brackets

# The keys of an output that hold text, and what follows each of their strings.
_PRINTED = {"text": "", "text/plain": "", "traceback": "\n", "ename": ": ", "evalue": "\n"}


def is_notebook(head: str) -> bool:
    return _NOTEBOOK.match(head) is not None


def _tokens(pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Punctuation as (mark, ""), and a string as any number of ("part", text) followed by ("end", "")."""
    rest, inside = "", False
    for piece in pieces:
        text, at = rest + piece, 0
        while at < len(text):
            if not inside:
                mark = _STRUCTURE.search(text, at)
                at = mark.end() if mark else len(text)
                if mark and mark[0] == '"':
                    inside = True
                elif mark:
                    yield mark[0], ""
            elif text[at] == '"':
                inside, at = False, at + 1
                yield "end", ""
            elif part := _STRING_PART.match(text, at):
                at = part.end()
                yield "part", part[0]
            elif len(text) - at < _LONGEST_ESCAPE:
                break
            else:
                at += 1  # a backslash that escapes nothing
        rest = text[at:]


def notebook_outputs(pieces: Iterable[str]) -> Iterator[str]:
    """Streams, results and tracebacks. Sources are left out: code that names an error has not raised it."""
    path: list[str] = []  # the current key of each open object; "[" for an array
    key: str | None = None  # the key being read, if one is
    after: str | None = None  # what follows a string here; None where it is not printed
    for kind, text in _tokens(pieces):
        if kind == "part" and key is not None:
            key = (key + text)[:_LONGEST_KEY]
        elif kind == "part":
            if after is not None:
                yield _DECODER.raw_decode(f'"{text}"')[0]
        elif kind == "end" and key is not None:
            path[-1], key = key.replace("\\/", "/"), None
            after = _PRINTED.get(path[-1]) if path[:3] == ["cells", "[", "outputs"] else None
        elif kind == "end":
            if after:
                yield after
        elif kind in "{[" and len(path) < _MAX_DEPTH:
            path.append(kind)
            key = "" if kind == "{" else None
        elif kind == ",":
            key = "" if path and path[-1] != "[" else None
        elif kind in "}]" and path:
            if after == "":
                yield "\n"
            path.pop()
            key = after = None
