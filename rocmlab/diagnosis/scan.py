"""One pass over a log: which phrases it holds, what it says of the machine, and its first errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rocmlab.diagnosis.facts import FactReader, Facts
from rocmlab.diagnosis.phrases import REACH, Pattern, Span, Squashed, find, phrase

_OVERLAP = 8 * REACH  # of one chunk, searched again with the next; squashing leaves far more than 1/8
_MARGIN = 200  # characters of a very long line to quote on each side of a match
CONTEXT = 4000  # characters before and after a match that a rule's `nearby` sees: a traceback
_ERRORS_KEPT = 8  # enough to get past those that findings cite
_ERROR_TRIES = 200  # in a chunk, so that a flood of look-alikes stays cheap

_ERROR = Pattern(
    (
        (
            *(
                b"%brror%b" % (e, end)
                for e in (b"e", b"E")
                for end in (b": ", b":\n", b"! ", b" C2", b" LNK")
            ),
            *(b"CMake Error", b"): Error [", b"Error\n", b"ERROR: ", b"Exception: ", b"Exception Message:"),
            *(b"Fatal error", b"fatal exception: ", b"Segmentation fault", b"(core dumped)"),
        ),
    )
)
_NOT_AN_ERROR = re.compile(
    r"(?:raise|except|class|def|print|#|\d+ \|)[ (]|.*?(?:[Ww]arning: |Exception Type:)"
    r"|(?:\[[ \d.]+\] )?(?:kernel: )?(?:ACPI|tpm|usb|ata\d|Bluetooth|iwlwifi|RAS:|mce:)"  # as Linux boots
)


@dataclass(frozen=True)
class Hit:
    position: int
    lines: str
    context: str


@dataclass(frozen=True)
class Scan:
    hits: dict[str, Hit]  # the first of each phrase
    facts: Facts
    errors: tuple[str, ...]
    empty: bool


def line_span(text: str, start: int, end: int) -> Span:
    """The lines that hold this span, cut short where they are long."""
    low, high = max(0, start - _MARGIN), end + _MARGIN
    before, after = text.rfind("\n", low, start), text.find("\n", end, high)
    return before + 1 if before >= 0 else low, after if after >= 0 else high


def is_quoted(line: str, quotes: Iterable[str]) -> bool:
    """Either may have been cut short, or hold several lines."""
    return any(line in quote or quote in line for quote in quotes)


def _lines(text: str, start: int, end: int) -> str:
    return text[slice(*line_span(text, start, end))].strip()


def _errors(text: str) -> list[str]:
    found = []
    for match in find({"error": _ERROR}, text.encode("ascii", "replace"), most=_ERROR_TRIES):
        line = _lines(text, match.start, match.end - 1)
        if line.endswith(":"):  # CMake says what is wrong on the next line
            line = _lines(text, match.start, max(match.end, text.find("\n", match.start) + 2))
        if not _NOT_AN_ERROR.match(line):
            found.append(line)
    return found


def scan(chunks: Iterable[str], phrases: Iterable[str], also: Callable[[Squashed, int], None]) -> Scan:
    """`also` is shown each piece that is searched, and where it begins."""
    wanted = {text: phrase(text) for text in phrases}
    hits: dict[str, Hit] = {}
    facts = FactReader()
    errors: list[str] = []
    tail, offset, empty = "", 0, True
    for chunk in chunks:
        empty = empty and not chunk.strip()
        text = tail + chunk
        squashed = Squashed(text)
        for match in find(wanted, squashed.data):
            start, end = squashed.origin(match.start), squashed.origin(match.end - 1) + 1
            context = text[max(0, start - CONTEXT) : end + CONTEXT]
            hits[match.key] = Hit(offset + start, _lines(text, start, end), context)
            del wanted[match.key]
        facts.feed(text)
        also(squashed, offset)
        if len(errors) < _ERRORS_KEPT:
            errors = list(dict.fromkeys([*errors, *_errors(chunk)]))[:_ERRORS_KEPT]
        tail = text[-_OVERLAP:]
        offset += len(text) - len(tail)
    return Scan(hits, facts.facts(), tuple(errors), empty)
