"""Parts of sentences."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from rocmlab.model import shell

YES, ALWAYS, NO = "yes", "always", "no"  # the answers to a question before another run
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FLAG_NAMES = {"list_only": "list"}  # where a keyword is not named as its flag
_ASCII_SIGNS = str.maketrans({"µ": "u", "→": "->", "·": "|", "×": "x", "…": "...", "–": "-", "≈": "~"})


def join_words(words: Iterable[str], conjunction: str) -> str:
    """`a, b or c`, with each named once."""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def last_line(text: str, most: int | None = 400) -> str:
    """Of what a program printed, cut to `most` characters. Empty if it printed nothing."""
    return "".join(text.strip().splitlines()[-1:])[:most]


def is_in_notebook() -> bool:
    """Whatever starts a kernel imports ipykernel too, but not this part of it."""
    return "ipykernel.kernelapp" in sys.modules


def spell_command(name: str) -> str:
    """How this user calls something that is both a command and a function."""
    return f"`rocmlab.{name}()`" if is_in_notebook() else f"`{shell.rocmlab_command(name)}`"


def spell_option(name: str, value: str | int | None = None) -> str:
    """How this user gives an option: `--device cpu` in a terminal, and `device="cpu"` in a notebook.

    True and False are a flag: `--timing` and `--no-timing`. A worker cannot tell whom it serves.
    """
    if is_in_notebook():
        literal = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        return f"`{name}`" if value is None else f"{name}={literal}"
    flag = f"--{'no-' if value is False else ''}{_FLAG_NAMES.get(name) or name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return flag
    return f"{flag} {shell.quote(str(value))}"


def ascii_signs(text: str) -> str:
    """With rocmlab's own signs in ASCII."""
    return text.translate(_ASCII_SIGNS)


def printable(text: str, ascii_only: bool = False) -> str:
    """Without the control codes by which a log or a stranger's file could drive a terminal."""
    text = _CONTROL_CODES.sub("?", text)
    return ascii_signs(text).encode("ascii", "backslashreplace").decode() if ascii_only else text


def relative_if_inside(path: Path, folder: Path) -> Path:
    """Return a path from `folder` if it lies in that folder, and else as it is."""
    return path.relative_to(folder) if path.is_relative_to(folder) else path


command = spell_command  # FORWARD
in_notebook = is_in_notebook  # FORWARD
listed = join_words  # FORWARD
option = spell_option  # FORWARD
plain_signs = ascii_signs  # FORWARD
