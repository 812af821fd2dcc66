"""The text that a notebook's cells printed.

Only the values that hold such text are parsed, each by itself. So plots cost no memory, and damage to the
file costs only the line that it is in.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from rocmlab.diagnosis.escapes import CUT_ESCAPE, numbered

_NOTEBOOK = re.compile(
    r"\ufeff?\s*(?:(?:```|//)[^\n]*\n\s*)?"  # as pasted from a forum
    r'\{\s*"(?:cells"\s*:\s*\[|nbformat(?:_minor)?"\s*:|metadata"\s*:\s*\{.*?"(?:cells|nbformat)"\s*:)',
    re.DOTALL,
)
# The keys of an output that hold text, and what follows each of their strings.
_PRINTED = {"text": "", "text/plain": "", "traceback": "\n", "ename": ": ", "evalue": "\n"}
_IN_OUTPUTS = ("outputs", "output_type")
_WIDGET = "_model_module"  # its saved state may have outputs too, from any earlier run
_KEY = re.compile(rf'"({"|".join((*_PRINTED, *_IN_OUTPUTS, _WIDGET, "cell_type", "source"))})" ?:')
_HIGH, _LOW = r"\\u[dD][89abAB]\w\w", r"\\u[dD][c-fC-F]\w\w"
_UNFINISHED = re.compile(rf'(?:"[\w/\\]*"? ?|(?:{_HIGH})?(?:\\(?:u\w{{0,3}})?)?)\Z')
_LONGEST_UNFINISHED = 16
_BAD_ESCAPE = re.compile(rf"\\(?![bfnrt]|u[0-9a-fA-F]{{4}})|{_HIGH}(?!{_LOW})|(?<!{_HIGH}){_LOW}")
_INDENT = re.compile(rb'\A[^"\[\]]+')
_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_LONGEST_STRING = 2**16  # the parser holds a string until it ends


def is_notebook(head: str) -> bool:
    return _NOTEBOOK.match(head) is not None


def _recut(pieces: Iterable[str]) -> Iterator[str]:
    """With no key and no escape in two pieces."""
    held = ""
    for piece in pieces:
        text = numbered(held + piece).replace(r"\/", "/")
        unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_UNFINISHED))
        text, held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        yield text
    yield CUT_ESCAPE.sub("", held)


def _members(pieces: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    """A count of the keys so far, the last of them, and a piece of what follows it."""
    count, key = 0, ""
    for piece in _recut(pieces):
        first, *others = _KEY.split(piece)
        yield count, key, first
        for key, text in zip(others[::2], others[1::2]):
            count += 1
            yield count, key, text


def _lines(pieces: Iterable[str]) -> Iterator[bytes]:
    """Without what JSON forbids in a string. An editor or a hard wrap may have put it there."""
    for piece in pieces:
        data = _BAD_ESCAPE.sub("", piece).replace("\x1b", r"\u001b").encode(errors="replace")
        yield from (line.translate(_CONTROLS) for line in data.splitlines())


class _Parser:
    """Of one string, or one list of strings."""

    def __init__(self, start: bytes = b"") -> None:
        import ijson

        self._events, self._error = ijson.sendable_list(), ijson.JSONError
        self._parser = ijson.basic_parse_coro(self._events)
        self.opening = b""
        self.held = 0  # bytes since the last string
        self.ended = self.broken = False
        self.read(start)

    def read(self, data: bytes) -> list[str]:
        """The strings that end in `data`."""
        try:
            if data:  # to ijson, no bytes are the end
                self._parser.send(data)
        except self._error:
            self.broken = True
        strings = []
        for kind, value in self._events:
            if kind == "start_array" and not self.opening:
                self.opening = b"["
                continue
            if kind == "string":
                strings.append(value)
            self.ended = kind != "string" or not self.opening
            if self.ended:
                break
        self.held = 0 if self._events else self.held + len(data)
        self._events.clear()
        return strings


def _strings(lines: Iterable[bytes], after: str) -> Iterator[str]:
    parser = _Parser()
    for line in chain(lines, [b'"']):  # a file that is cut may end inside a string
        strings = parser.read(line)
        if parser.broken and not (strings or parser.ended):  # the damage may lie before the line's string
            parser = _Parser(parser.opening)
            strings = parser.read(_INDENT.sub(b"", line))
        yield from (string + after for string in strings)
        if parser.ended:
            return
        if parser.broken:
            parser = _Parser(parser.opening)
        elif parser.held > _LONGEST_STRING:
            yield from parser.read(b'"')
            parser = _Parser(parser.opening + b'"')


def notebook_outputs(pieces: Iterable[str]) -> Iterator[str]:
    """Streams, results and tracebacks. Sources are left out: code that names an error has not raised it."""
    printing = in_widget = False
    for (_, key), value in groupby(_members(pieces), itemgetter(0, 1)):
        if key in _IN_OUTPUTS:
            printing = not in_widget
        elif key not in _PRINTED:
            printing, in_widget = False, key == _WIDGET
        elif printing:
            yield from _strings(_lines(text for *_, text in value), _PRINTED[key])
            yield "" if _PRINTED[key] else "\n"
