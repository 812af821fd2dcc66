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
_SIGNS = (b"Traceback (", b" by GPU", b"HSA_STATUS_ERROR", b"HIP error", b"CUDA error", b"!!! Exception")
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
        self._pattern, self._matches, self._held = pattern and parse_pattern(pattern), matches, b""
        self.excerpts: deque[bytearray] = deque(maxlen=MOST_EXCERPTS)
        self.tail = b""
        self.closed = False  # the program is being stopped, and what it says to that is no failure

    def __call__(self, data: bytes) -> None:
        if self.closed:
            return
        if self.excerpts and len(self.excerpts[-1]) < EXCERPT_BYTES:
            self.excerpts[-1] += data
        elif any(sign in self.tail[-32:] + data for sign in _SIGNS):
            self.excerpts.append(bytearray(self.tail + data))
        self.tail = (self.tail + data)[-400:]
        if self._pattern and not self._matches:
            *lines, self._held = re.split(rb"[\r\n]", self._held + data)
            if not data or len(self._held) > LONGEST_LINE:
                lines.append(self._held)
                self._held = self._held[-LONGEST_LINE // 16 :]
            texts = (decoded(line) for line in lines if line)
            self._matches += [text.strip()[:400] for text in texts if self._pattern.search(text)][:1]

    @property
    def errors(self) -> str:
        return "\n".join(decoded(bytes(excerpt)) for excerpt in list(self.excerpts))


def exceptions_in(text: str) -> Iterator[str]:
    """Yield the last exception of each traceback, also where a logger has put a prefix before every line."""
    lines = text.splitlines()
    for at, line in enumerate(lines):
        prefix, found, _ = line.partition(_TRACEBACK)
        if not found or "Exception ignored" in "".join(lines[at - 1 : at]):
            continue
        rest = [
            other[len(prefix) :] if other[:1] == prefix[:1] else other for other in lines[at + 1 : at + 2000]
        ]
        end = next((number for number, other in enumerate(rest) if other[:1].strip()), None)
        named = end is not None and _EXCEPTION.fullmatch(rest[end].rstrip())
        if named and end and not _CHAINED.match("\n".join(rest[end + 1 : end + 4])):
            yield named[1][:400]


def gpu_fault_in(text: str) -> str:
    found = _GPU_FAULT.search(text)
    return found[0].strip()[:400] if found else ""


def caught_error_in(text: str) -> str:
    """Return the first error that a program printed and outlived, or nothing."""
    serious = (exception for exception in exceptions_in(text) if not _HARMLESS.match(exception))
    return next(serious, "") or gpu_fault_in(text) or "".join(_COMFYUI_ERROR.findall(text)[:1])[:400]


def crashed_threads(log: str) -> set[int]:
    """Return the Python threads that a crash happened in. None is named for a thread of native code."""
    return {int(ident, 16) for ident in _CURRENT_THREAD.findall(log)}


def usage_message(log: str, stdout: str, raised: bool) -> str:
    """Return what a failed program said about its command line, if that was its complaint."""
    if _LACKS_ARGUMENT.search(log):
        return "It reads an argument that it was not given."
    for text in () if raised else (log, stdout):
        if found := _USAGE.search(text):
            return text[found.start() :].strip()[-2000:]
    return ""


def cleaned(log: str, scratch: Path) -> str:
    """Return a log without rocmlab's own frames, and with file names as they are spelt."""

    def unescaped(frame: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda code: chr(int(code[code.lastindex or 0], 16)), frame[0])

    return _OWN_FRAMES.sub("", _CRASH_FRAME.sub(unescaped, log).replace(f"{scratch}{os.sep}", ""))
