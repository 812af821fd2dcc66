"""The exception that users are meant to see, and the wording of any exception in one line."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches

OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|not enough memory")
DEVICE_ERROR = re.compile(
    r"AcceleratorError|(HIP|CUDA)( driver)? error|Error \[(HIP|CUDA)\]|hipError"
    r"|No (HIP|CUDA) GPUs|NVIDIA driver"
)


class LabError(ValueError):
    """rocmlab cannot do what was asked. The message is one line that names the cause."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class UnusableTorch(LabError):
    """A Python's torch cannot be imported. `missing` says that it has none."""

    def __init__(self, cause: str, advice: str = "", missing: bool = False) -> None:
        super().__init__("; ".join(filter(None, (cause, advice))))
        self.cause, self.missing = cause, missing

    def _render_traceback_(self) -> list[str]:
        return [f"LabError: {self}"]


def exception_line(name: str, message: str) -> str:
    """Return an exception's name and the first line of its message, cut to 400 characters."""
    lines = message.strip().splitlines()
    return f"{name}: {lines[0][:400].rstrip()}" if lines else name


def one_line(error: BaseException) -> str:
    """Return this exception's class and the first line of its message."""
    return exception_line(type(error).__name__, str(error))


def message_for_user(error: Exception) -> str:
    """Return what a widget says of an exception in its thread, which has no cell to raise into."""
    if isinstance(error, (LabError, OSError)):
        return str(error)
    return f"internal error, please report it: {one_line(error)}"


def unknown_name(what: str, given: object, legal: Iterable[str]) -> LabError:
    """Return the error for a name that is not one of `legal`. It suggests the nearest one."""
    names = list(legal)
    near = get_close_matches(str(given), names, n=1)
    hint = f" (did you mean {near[0]}?)" if near else ""
    return LabError(f"unknown {what} {given!r}{hint}; choose from {', '.join(names)}")
