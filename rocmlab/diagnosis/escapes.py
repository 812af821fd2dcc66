"""JSON's escapes, in text that comes in pieces and need not be valid JSON as a whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

_CUT_ESCAPE = re.compile(r"\\(?:u\w{0,3})?\Z")
_MEMBER = re.compile(r'" ?: ?["\[]')
_NESTED_MEMBER = re.compile(r"\\u0022 ?: ?(?:\\u0022|\[)")
_ITEM = re.compile(r'\n *\[?"(?![A-Za-z]:\\[^\\u]).*"[,\]]?\r?$', re.MULTILINE)  # but not "C:\temp"
_DOCKER = re.compile(r'\{"log":"([^"]*?)(?:\\n)?","stream":"std(?:out|err)",.*')
_MAX_LAYERS = 3  # a server's answer, in a client's log, in Docker's


def _numbered(text: str) -> str:
    """The same JSON, in which each backslash begins an escape and each quote mark bounds a string."""
    return text.replace("\0", "").replace("\\\\", r"\u005c").replace(r"\"", r"\u0022")


def _has_json(text: str) -> bool:
    return bool(_MEMBER.search(text) or _ITEM.search(f"\n{text}"))


def _line(line: str, layers: int = _MAX_LAYERS) -> str:
    text = _CUT_ESCAPE.sub("", _numbered(line))
    if wrapped := _DOCKER.match(text):
        text = wrapped[1]
    try:
        plain: str = json.loads('"' + text.replace('"', r"\"") + '"', strict=False)
    except ValueError:  # a Windows path, in a line that only looked like JSON
        return line
    if layers > 1 and _NESTED_MEMBER.search(text):
        return _lines(plain, layers - 1)
    return plain.encode(errors="replace").decode()  # half of a surrogate pair cannot be printed


def _lines(text: str, layers: int = _MAX_LAYERS) -> str:
    if "\\" not in text or not _has_json(text):
        return text
    return "\n".join(
        _line(one, layers) if "\\" in one and _has_json(one) else one for one in text.split("\n")
    )


def unescaped(chunks: Iterable[str]) -> Iterator[str]:
    """With the lines that are JSON as their program wrote them. Other lines stay as they are."""
    inside = False  # a line of JSON that is longer than a chunk
    for chunk in chunks:
        rest, end, others = chunk.partition("\n") if inside else ("", "", chunk)
        yield _line(rest) + end + _lines(others)
        inside = (inside and not end) or _has_json(chunk[chunk.rfind("\n") + 1 :])
