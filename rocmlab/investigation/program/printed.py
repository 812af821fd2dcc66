"""Reading what a program prints: its failure pattern, the errors that it caught, and its usage message."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rocmlab.engine.log import decoded
from rocmlab.investigation.program.program import parse_pattern

LONGEST_LINE = 16 << 10
MOST_EXCERPTS, EXCERPT_BYTES = 16, 32 << 10
RECENT_BYTES = 64 << 10
_TRACEBACK = "Traceback (most recent call last):"
_GPU_FAULT = re.compile(
    r"Memory access fault by GPU.*|HW Exception by GPU.*|HSA_STATUS_ERROR_\w+.*"
    r"|\b(HIP|CUDA) error: (?!out of memory).*"
)
_ERROR_SIGNS = r"Traceback \(| by GPU|HSA_STATUS_ERROR|HIP error|CUDA error"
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
_OWN_FILE = r".*rocmlab.worker.(recorder.\w+|observe|guard|traffic).py"
_OWN_FRAMES = re.compile(
    r"^(Current t|T)hread .*\n  File .* in (show_where_it_hangs|pass_on_interrupt|_keep_file_current)\n\n?"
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
    the failure pattern. `log_errors` are the patterns of an application's own lines about an error.
    """

    def __init__(self, pattern: str, log_errors: Sequence[str], matches: list[str]) -> None:
        self._pattern = parse_pattern(pattern) if pattern else None
        self._matches, self._log_errors = matches, log_errors
        self._signs = [re.compile(sign.encode(), re.MULTILINE) for sign in (_ERROR_SIGNS, *log_errors)]
        self._unfinished_line = b""
        # The last places with a sign of error, each after its offset in the stream.
        self._excerpts: deque[tuple[int, bytearray]] = deque(maxlen=MOST_EXCERPTS)
        self._recent = bytearray()
        self.size = 0  # of the stream so far
        self.start = 0  # the offset before which an error does not count: a server was only starting then
        self.closed = False  # the program is being stopped, and what it says to that is no failure

    def __call__(self, data: bytes) -> None:
        if self.closed:
            return
        tail = self.tail
        if self._excerpts and len(self._excerpts[-1][1]) < EXCERPT_BYTES:
            self._excerpts[-1][1].extend(data)
        elif any(sign.search(tail[-100:] + data) for sign in self._signs):
            self._excerpts.append((self.size - len(tail), bytearray(tail + data)))
        self._recent += data
        del self._recent[:-RECENT_BYTES]
        self.size += len(data)
        self._search_lines(data)

    @property
    def tail(self) -> bytes:
        """The last few lines."""
        return bytes(self._recent[-400:])

    @property
    def since_start(self) -> str:
        """The end of what was printed after `start`."""
        return decoded(bytes(self._recent[max(0, len(self._recent) - self.size + self.start) :]))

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
        """The text round the last signs of error after `start`."""
        return _joined(excerpt[max(0, self.start - offset) :] for offset, excerpt in list(self._excerpts))

    @property
    def caught_error(self) -> str:
        """The first error that the program has printed after `start`, or nothing."""
        return self._first_error_in(self.errors)

    @property
    def error_at_start(self) -> str:
        """The first error that it has printed before that, also a missing package, or nothing."""
        early = (excerpt[: max(0, self.start - offset)] for offset, excerpt in list(self._excerpts))
        text = _joined(early)
        return self._first_error_in(text) or next(exceptions_in(text), "")

    def _first_error_in(self, text: str) -> str:
        serious = (exception for exception in exceptions_in(text) if not _HARMLESS.match(exception))
        matches = (re.search(line, text, re.MULTILINE) for line in self._log_errors)
        return (
            next(serious, "")
            or gpu_fault_in(text)
            or next((match[1][:400] for match in matches if match), "")
        )


def _joined(excerpts: Iterable[bytearray]) -> str:
    return "\n".join(decoded(bytes(excerpt)) for excerpt in excerpts if excerpt)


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
