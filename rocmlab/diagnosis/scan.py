"""One pass over a log: which phrases it holds, what it says of the machine, and its first errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rocmlab.diagnosis.facts import FactReader, Facts
from rocmlab.diagnosis.phrases import (
    REACH,
    AnchoredPattern,
    Span,
    SquashedText,
    compile_phrase,
    find_patterns,
)

_OVERLAP = 8 * REACH  # of one chunk, searched again with the next; squashing leaves far more than 1/8
_MARGIN = 200  # characters of a very long line to quote on each side of a match
CONTEXT = 4000  # characters before and after a match that a rule's `nearby` sees: a traceback
_ERRORS_KEPT = 8  # enough to get past those that findings cite
_ERROR_TRIES = 200  # in a chunk, so that a flood of look-alikes stays cheap

_ERROR_WORDS = (
    *(word + end for word in (b"error", b"Error") for end in (b": ", b":\n", b"! ", b" C2", b" LNK")),
    *(b"CMake Error", b"): Error [", b"Error\n", b"ERROR: ", b"Exception: ", b"Exception Message:"),
    *(b"Fatal error", b"fatal exception: ", b"Segmentation fault", b"(core dumped)"),
)
_ERROR = AnchoredPattern((_ERROR_WORDS,))
_NOT_AN_ERROR = re.compile(
    r"(?:raise|except|class|def|print|#|\d+ \|)[ (]|.*?(?:[Ww]arning: |Exception Type:)"
    r"|(?:\[[ \d.]+\] )?(?:kernel: )?(?:ACPI|tpm|usb|ata\d|Bluetooth|iwlwifi|RAS:|mce:)"  # as Linux boots
)


@dataclass(frozen=True)
class PhraseHit:
    """The first place where a log holds a phrase."""

    position: int  # in characters, from the start of the log
    lines: str  # those that hold the phrase
    context: str  # the text around it


@dataclass(frozen=True)
class ScannedLog:
    """What one pass over a log found."""

    hits: dict[str, PhraseHit]  # by phrase
    facts: Facts
    errors: tuple[str, ...]  # the first few lines that report an error
    empty: bool


def scan_log(
    chunks: Iterable[str], phrases: Iterable[str], on_text: Callable[[SquashedText, int], None]
) -> ScannedLog:
    """Read a log once, and return the phrases, the facts and the first errors that it holds.

    `on_text` is called with each piece that is searched, and the place in the log where that piece begins.
    """
    wanted = {phrase: compile_phrase(phrase) for phrase in phrases}
    hits: dict[str, PhraseHit] = {}
    fact_reader = FactReader()
    errors: list[str] = []
    overlap, offset, empty = "", 0, True
    for chunk in chunks:
        empty = empty and not chunk.strip()
        text = overlap + chunk
        squashed = SquashedText(text)
        for match in find_patterns(wanted, squashed.data):
            start, end = squashed.original_span(match.start, match.end)
            lines = lines_at(text, start, end)
            hits[match.key] = PhraseHit(offset + start, lines, context_at(text, start, end))
            del wanted[match.key]
        fact_reader.feed(text)
        on_text(squashed, offset)
        if len(errors) < _ERRORS_KEPT:
            errors = list(dict.fromkeys([*errors, *_error_lines(chunk)]))[:_ERRORS_KEPT]
        overlap = text[-_OVERLAP:]
        offset += len(text) - len(overlap)
    return ScannedLog(hits, fact_reader.facts(), tuple(errors), empty)


def _error_lines(text: str) -> list[str]:
    """Return the lines that report an error, without code or warnings that only mention one."""
    errors = []
    for match in find_patterns({"error": _ERROR}, text.encode("ascii", "replace"), most=_ERROR_TRIES):
        line = lines_at(text, match.start, match.end - 1)
        if line.endswith(":"):  # CMake says what is wrong on the next line
            line = lines_at(text, match.start, max(match.end, text.find("\n", match.start) + 2))
        if not _NOT_AN_ERROR.match(line):
            errors.append(line)
    return errors


def line_span(text: str, start: int, end: int) -> Span:
    """Return the span of the lines that hold this span, cut short where they are long."""
    earliest, latest = max(0, start - _MARGIN), end + _MARGIN
    break_before, break_after = text.rfind("\n", earliest, start), text.find("\n", end, latest)
    line_start = break_before + 1 if break_before >= 0 else earliest
    line_end = break_after if break_after >= 0 else latest
    return line_start, line_end


def lines_at(text: str, start: int, end: int) -> str:
    """Return the lines that hold this span, as they are quoted to the reader."""
    line_start, line_end = line_span(text, start, end)
    return text[line_start:line_end].strip()


def context_at(text: str, start: int, end: int) -> str:
    """Return this span with enough text on each side to hold its traceback."""
    return text[max(0, start - CONTEXT) : end + CONTEXT]


def is_quoted(line: str, quotes: Iterable[str]) -> bool:
    """Return whether `line` is one of the `quotes`. Either may have been cut short, or hold several lines."""
    return any(line in quote or quote in line for quote in quotes)
