"""What `diagnose` and `replay` take as a log: its text, its file, or the name of a shipped example."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.resources import DATA

if TYPE_CHECKING:
    from rocmlab.diagnosis.reader import Source

_LONGEST_PATH = 4096
_ROOT = re.compile(r"(?:[A-Za-z]:|~\w*|\.\.?|%\w+%|\$[\w:]+)?[/\\]")
_NOT_IN_A_PATH = re.compile(r'[\n\r<>|"]|:\s|:$|\s[/\\]|\s[A-Za-z]:')
_EXTENSION = re.compile(r"\.[a-z][a-z\d]{0,4}$|\.[oe]\d+$")  # a PBS job's too; but not torch.OutOfMemoryError
_LOG_EXTENSION = re.compile(
    r"\.(?:log|txt|out|err|gz|bz2|xz|ipynb|jsonl?|csv)(?:[.-][\d_-]+|\.old|\.bak)?$", re.I
)
_COMMAND = re.compile(r"\s--?[A-Za-z]|,\S*,")  # flags, or fields as the matrix libraries log them
_PROSE = re.compile(
    r"(?:^| )(?:not?|can't|cannot|is|was|has|in|to|see|failed|missing|denied|killed|exited|fault)(?: |$)",
    re.I,
)


def as_log_source(source: Any) -> Source:
    """Return what a user gave as a log in a form that the reader takes, or refuse it."""
    if isinstance(source, str):
        return named_file(source) or source
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if isinstance(source, io.TextIOBase):  # its bytes, since the encoding that it assumed may be wrong
        return source.buffer if hasattr(source, "buffer") else source.read()
    if not isinstance(source, os.PathLike) and not hasattr(source, "read"):
        raise LabError(f"a log is text, bytes, a path or an open file, not {type(source).__name__}")
    path_or_file: Source = source
    return path_or_file


def named_file(text: str) -> Path | None:
    """Return the file that `text` names, even if there is no such file. Return None for a log's own text.

    Diagnosing a mistyped file name as if it were the log would report that all is well.
    """
    if len(text) > _LONGEST_PATH:
        return None
    unquoted = text.strip().strip('"')  # Explorer's "Copy as path" adds quotes
    # Path raises for "~someone" and for a name that is too long, and either may be text.
    paths = [os.path.expanduser(name) for name in (text, unquoted)]  # noqa: PTH111
    for path in paths:
        if os.path.exists(path):  # noqa: PTH110
            return Path(path)
    return Path(paths[-1]) if _looks_like_a_path(unquoted) else None


def _looks_like_a_path(text: str) -> bool:
    """Return whether a text that names no file is more like a file's name than like a message."""
    if _NOT_IN_A_PATH.search(text) or _COMMAND.search(text):
        return False
    *folders, name = re.split(r"[/\\]", text)
    word_count, has_root = len(text.split()), _ROOT.match(text)
    if _LOG_EXTENSION.search(name):
        return bool(has_root or word_count <= 3 or not _PROSE.search(text))
    if word_count == 1:
        return bool(folders or _EXTENSION.search(name))
    if has_root:
        return not _PROSE.search(name)
    return bool(folders and _EXTENSION.search(name) and not _PROSE.search(text))


def example_logs() -> dict[str, Path]:
    """Return the shipped logs by name. They were written for this project, in the real tools' wording."""
    return {path.stem: path for path in sorted((DATA / "examples").glob("*.log"))}


def example_log(name: str) -> Path:
    """Return the shipped log of this name, or raise LabError with the nearest name."""
    logs = example_logs()
    if name not in logs:
        raise unknown_name("example", name, logs)
    return logs[name]
