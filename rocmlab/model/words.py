"""Parts of sentences."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable


def listed(words: Iterable[str], conjunction: str) -> str:
    """`a, b or c`, with each named once."""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def option(name: str, value: str | None = None) -> str:
    """How this user gives an option: `--device cpu` in a terminal, and `device="cpu"` in a notebook."""
    if "ipykernel" in sys.modules:
        return f"`{name}`" if value is None else f"{name}={json.dumps(value, ensure_ascii=False)}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None else f"{flag} {value}"
