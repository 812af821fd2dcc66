"""Reading what a program prints: its failure pattern, the errors that it caught, and its usage message."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rocmlab.engine.log import decoded
from rocmlab.investigation.program.program import parse_pattern

LONGEST_LINE = 16 << 10
MOST_EXCERPTS, EXCERPT_BYTES = 16, 32 << 10
_TRACEBACK = "Traceback (most recent call last):"
_GPU_FAULT = re.compile(
    r"Memory access fault by GPU.*|HW Exception by GPU.*|HSA_STATUS_ERROR_\w+.*"
    r"|\b(HIP|CUDA) error: (?!out of memory).*"
)
_COMFYUI_ERROR = re.compile(r"!!! Exception during processing ?!!! *(.+)")
_ERROR_SIGNS = (
    b"Traceback (",
    b" by GPU",
    b"HSA_STATUS_ERROR",
    b"HIP error",
    b"CUDA error",
    b"!!! Exception",
)
# A program goes on well without an optional package, or without a client that has left.
_HARMLESS = re.compile(
    r"(ImportError|ModuleNotFoundError|PackageNotFoundError|KeyboardInterrupt|SystemExit|CancelledError"
    r"|BrokenPipeError|(Client)?Connection(Reset|Aborted)Error)\b"
)
_CHAINED = re.compile(r"\s*.{0,80}?(During handling of the above|The above exception was the direct)")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(\w+(?:: .*)?)")
CRASH = re.compile(r"Fatal Python error: (Segm|Abort|Bus|Illegal|Floating)")
_CURRENT_THREAD = re.compile(r"^Current thread (0x[0-9a-f]+)", re.MULTILINE)
_USAGE = re.compile(r"^\s*usage: ", re.IGNORECASE | re.MULTILINE)
_LACKS_ARGUMENT = re.compile(r"sys\.argv.*\n([ ~^]*\n)?(IndexError|ValueError: not enough values).*\s*\Z")
# In the stacks that a crash or a hang prints: the launcher's threads, and its frames.
_OWN_FILE = r".*rocmlab.worker.(recorder.\w+|observe|guard).py"
_OWN_FRAMES = re.compile(
    r"^(Current t|T)hread .*\n  File .* in (show_where_it_hangs|pass_on_interrupt)\n\n?"
    rf'|^  File "(site.sitecustomize.py|{_OWN_FILE})", line \d+ in .*\n'
    rf'|^  File "{_OWN_FILE}", line \d+, in .*\n(    .*\n)*',
    re.MULTILINE,
)
_CRASH_FRAME = re.compile(r'^  File ".*", line \d+ in .*', re.MULTILINE)
# How faulthandler spells a letter beyond ASCII. A Windows folder such as \x86 is no such letter.
_ESCAPE = re.compile(r"\\(?:x([a-f][0-9a-f])|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")


class OutputScanner:
    """Searches a program's standard output or error, as it comes, for the failure pattern and for errors.

    It sees all of the stream, of which the log keeps only the ends. `matches` gets the first line that has
    the failure pattern. `excerpts` has the last places with a sign of error.
    """

    def __init__(self, pattern: str, matches: list[str]) -> None:
        self._pattern = parse_pattern(pattern) if pattern else None
        self._matches = matches
        self._unfinished_line = b""
        self.excerpts: deque[bytearray] = deque(maxlen=MOST_EXCERPTS)
        self.tail = b""
        self.closed = False  # the program is being stopped, and what it says to that is no failure

    def __call__(self, data: bytes) -> None:
        if self.closed:
            return
        if self.excerpts and len(self.excerpts[-1]) < EXCERPT_BYTES:
            self.excerpts[-1] += data
        elif any(sign in self.tail[-32:] + data for sign in _ERROR_SIGNS):
            self.excerpts.append(bytearray(self.tail + data))
        self.tail = (self.tail + data)[-400:]
        self._search_lines(data)

    def _search_lines(self, data: bytes) -> None:
        """Look for the failure pattern in each line that `data` completes. Empty data ends the last line."""
        if not self._pattern or self._matches:
            return
        *lines, self._unfinished_line = re.split(rb"[\r\n]", self._unfinished_line + data)
        if not data or len(self._unfinished_line) > LONGEST_LINE:
            lines.append(self._unfinished_line)
            self._unfinished_line = self._unfinished_line[-LONGEST_LINE // 16 :]
        for line in map(decoded, filter(None, lines)):
            if self._pattern.search(line):
                self._matches.append(line.strip()[:400])
                return

    @property
    def errors(self) -> str:
        """The text round the last signs of error."""
        return "\n".join(decoded(bytes(excerpt)) for excerpt in list(self.excerpts))


def _exception_after(frames: list[str]) -> str:
    """Return the exception that follows a traceback's frames, unless another one is chained to it."""
    end = next((number for number, line in enumerate(frames) if line[:1].strip()), 0)
    if not end or _CHAINED.match("\n".join(frames[end + 1 : end + 4])):
        return ""
    match = _EXCEPTION.fullmatch(frames[end].rstrip())
    return match[1][:400] if match else ""


def exceptions_in(text: str) -> Iterator[str]:
    """Yield the last exception of each traceback, also where a logger has put a prefix before every line."""
    lines = text.splitlines()
    for at, line in enumerate(lines):
        prefix, starts_traceback, _ = line.partition(_TRACEBACK)
        if not starts_traceback or (at > 0 and "Exception ignored" in lines[at - 1]):
            continue
        following = lines[at + 1 : at + 2000]
        frames = [later[len(prefix) :] if later[:1] == prefix[:1] else later for later in following]
        if exception := _exception_after(frames):
            yield exception


def gpu_fault_in(text: str) -> str:
    """Return the first line in which a GPU's runtime reports a fault, or nothing."""
    match = _GPU_FAULT.search(text)
    return match[0].strip()[:400] if match else ""


def caught_error_in(text: str) -> str:
    """Return the first error that a program printed and outlived, or nothing."""
    serious = (exception for exception in exceptions_in(text) if not _HARMLESS.match(exception))
    if error := next(serious, "") or gpu_fault_in(text):
        return error
    match = _COMFYUI_ERROR.search(text)
    return match[1][:400] if match else ""


def crashed_threads(log: str) -> set[int]:
    """Return the Python threads that a crash happened in. None is named for a thread of native code."""
    return {int(ident, 16) for ident in _CURRENT_THREAD.findall(log)}


def usage_message(log: str, stdout: str, raised: bool) -> str:
    """Return what a failed program said about its command line, if that was its complaint.

    `raised` says that an exception ended it. A usage message is then not why it failed.
    """
    if _LACKS_ARGUMENT.search(log):
        return "It reads an argument that it was not given."
    if raised:
        return ""
    for text in (log, stdout):
        if match := _USAGE.search(text):
            return text[match.start() :].strip()[-2000:]
    return ""


def without_own_frames(log: str, scratch: Path) -> str:
    """Return a log without rocmlab's own frames, and with file names as they are spelt."""

    def unescaped(frame: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda code: chr(int(code[code.lastindex or 0], 16)), frame[0])

    return _OWN_FRAMES.sub("", _CRASH_FRAME.sub(unescaped, log).replace(f"{scratch}{os.sep}", ""))
