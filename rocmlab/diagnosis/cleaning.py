"""Removing what terminals, launchers and forums add to a log. The program's own words stay as they are."""

from __future__ import annotations

import html
import re
from collections import Counter

# A hard wrap may fall inside a colour code, and a browser shows its escape as a symbol or drops it.
_ESCAPE = re.compile(r"\x1b(?:\n?\[[0-9;?\n]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_SPELT_ESCAPES = ("\\x1b[", "\\u001b[", "\\033[", "^[[", "␛[", "←[", "\ufffd[")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,8}m(?![a-z]{0,2}\])")
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos|nbsp|#\d{2,3}|#x[0-9a-fA-F]{2});")
_FENCE = re.compile(r"\n {0,8}```[\w-]{0,12} {0,8}(?=\n|\Z)")

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_STAMP = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T _]|\d\d[-/]\d\d(?:/\d{{4}})? )?{_TIME}"
_DAY = r"[A-Z][a-z]{2} [ \d]\d"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL)"
_KNOWN_PREFIXES = "|".join(
    (
        rf"{_STAMP}(?: [-|] | )?(?:{_LEVEL}(?: +[-|] |:? ))?",
        rf"\[(?:{_STAMP}(?: {_LEVEL})?|(?:[A-Z][a-z]{{2}} )?{_DAY} {_TIME}(?: \d{{4}})?)\]:? ?",
        r"\[ *\d+\.\d{6}\] ?",  # dmesg
        r"\[(?:[Rr]ank ?|default)\d+\]:? ?",  # torchrun
        r"\[\d+,\d+\]<std(?:out|err)>: ?",  # mpirun
        r"\([\w .:=-]{0,60}pid=\d+[^()\n]{0,40}\) ?",  # Ray, vLLM
        rf"{_LEVEL} {_STAMP} \[?[\w./]{{1,80}}:\d+\] ?",  # vLLM
        rf"{_DAY} {_TIME} (?:[\w.-]{{1,64}} [\w.-]{{1,64}}(?:\[\d+\])?: )?",  # syslog
        r"#\d+ \d+\.\d+ ",  # docker build
    )
)
_PREFIX = re.compile(rf"\n(?=[\d\[(#>A-Z ])(?: {{0,3}}(?:{_KNOWN_PREFIXES}|> ?)|E {{3}}){{1,8}}")
_INLINE_PREFIX = re.compile(rf" (?=[\d\[(#A-Z])(?:{_KNOWN_PREFIXES}){{1,8}}")
_JOINED_LINE_LENGTH = 300  # above this mean length, lines were probably joined, prefixes and all

# srun, docker compose, nix and others. The rest of a wrapped line can begin this way by chance,
# so these are removed only where several lines share one. A number before a flag is a value.
_POSSIBLE_PREFIX = re.compile(
    r"\n( {0,3}(?!\d+ +\|)(?:\d+(?:\.\d+(?! --)|:)|[\w.+-]{1,40}(?: {1,30}\||>)|\[[\w .:,/=-]{1,40}\]:?) )"
)
_SAMPLE_LENGTH = 2**14
_SHARED_BY = 3  # lines; or half of those in a short log
_MAX_LAYERS = 3  # of prefixes, as when a launcher's output passes through another's


def clean(text: str, *, at_line_start: bool = True) -> str:
    """Return `text` without colour codes, fences, quote marks, timestamps and ranks, in \\n lines.

    `at_line_start` is False for a chunk that begins inside a line, and so with no prefix.
    """
    text = text.replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "&" in text:  # each such test is many times faster than the regex that it saves
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    lead = "\n" if at_line_start else ""  # the patterns know the start of a line by the break before it
    text = _without_colours(lead + text)
    text = _without_prefixes(text)
    if "\x1b" in text:  # a code that a wrap and a prefix had split
        text = _ESCAPE.sub("", text).replace("\x1b", "")
    if "`" in text:
        text = _FENCE.sub("\n", text)
    return text[len(lead) :]


def _without_prefixes(text: str) -> str:
    """Return `text` without what loggers and launchers put before each line."""
    for _ in range(_MAX_LAYERS):
        text = _PREFIX.sub("\n", text)
        shared = _shared_prefix(text[:_SAMPLE_LENGTH])
        if shared is None:
            break
        text = shared.sub("\n", text)
    if len(text) > _JOINED_LINE_LENGTH * text.strip().count("\n"):
        text = _INLINE_PREFIX.sub(" ", text)
    return text


def _without_colours(text: str) -> str:
    """Return `text` without colour codes, even those whose escape was spelt out or dropped."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if "0m" not in text and not _BARE_COLOUR.search(text, 0, _SAMPLE_LENGTH):  # a colour is always reset
        return text
    for spelt in _SPELT_ESCAPES:
        text = text.replace(spelt, "[")
    return _BARE_COLOUR.sub("", text)


def _shared_prefix(sample: str) -> re.Pattern[str] | None:
    """Return a pattern for the prefixes that several lines of `sample` share, numbers aside, or None."""
    prefixes = _POSSIBLE_PREFIX.findall(sample)
    shapes = Counter(re.sub(r"\d+", r"\\d+", re.escape(prefix.strip())) for prefix in prefixes)
    needed = min(_SHARED_BY, max(2, sample.count("\n") // 2))
    shared = [shape for shape, line_count in shapes.most_common(_MAX_LAYERS) if line_count >= needed]
    if not shared:
        return None
    return re.compile(rf"\n {{0,3}}(?:{'|'.join(shared)})(?: |(?=\n))")
