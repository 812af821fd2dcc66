"""A start script's bytes as text, in such a way that a copy can be written with the same bytes."""

from __future__ import annotations

import re
from pathlib import Path

from rocmlab.engine.encoding import OWN_PAGES, decoded_lines, unicode_form
from rocmlab.model.errors import LabError


def script_text(path: Path) -> str:
    """Return a script with one character for each byte, and without a byte order mark.

    All of a shell's syntax is ASCII. UTF-16, which no shell reads, becomes UTF-8.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from None
    if (form := unicode_form(data)) != "utf-8":
        data = data.decode(form, "replace").encode()
    return data.removeprefix(b"\xef\xbb\xbf").decode("latin-1")


def readable(text: str) -> str:
    """Return a piece of a `script_text` as its author meant it."""
    return decoded_lines(text.encode("latin-1"), OWN_PAGES)


def with_edits(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Return a text with new pieces from a start to an end. An edit inside an earlier one is dropped."""
    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: (edit[0], edit[0] != edit[1], -edit[1])):
        if start >= done:
            pieces += [text[done:start], new]
            done = end
    return "".join(pieces) + text[done:]


def line_end(text: str) -> str:
    """Return the line end that a text uses."""
    found = re.search(r"\r?\n", text)
    return found[0] if found else ""
