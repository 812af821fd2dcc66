"""Lists in sentences."""

from __future__ import annotations

from collections.abc import Iterable


def listed(words: Iterable[str], conjunction: str) -> str:
    """`a, b or c`, with each named once."""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
