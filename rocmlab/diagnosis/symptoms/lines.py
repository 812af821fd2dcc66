"""How a line of a log says a phrase: as an error, as a warning, in source code, or by chance."""

from __future__ import annotations

import re

_SOURCE = re.compile(
    r"""^\s*(?:raise|except|def|class|\#|//)\s
    | ^\s+(?:if|elif|assert|return|import|from|with|for)\s
    | ^\W{0,12}\d+\ *[|│] | ^│\W{0,9}\d+\  | ^-*>\ *\d+\  | ^\ +\d+\ {4}  # a quoted, numbered line
    | \b(?:raise\ [\w.]+|print|warn|warning|info|error|debug)\(\s*f?(?:"[^"]*|'[^']*)$
    | ^\s+f?"[^"]*$ | File\ "[^"]*$ | \bgrep\b
    | (?:^|\s)--?[A-Za-z][\w=-]*$ | \s--$  # a flag""",
    re.VERBOSE,
)
_VOICES = re.compile(
    r"""(?P<error>(?:Error|Exception)(?:\ Message)?\**:|!!!\ Exception|what\(\))
    | (?P<plain>\bERROR\b|\b(?:error|fatal):)
    | (?P<warning>[Ww]arning\b|WARN|\b(?:INFO|DEBUG)\b|\bnote:|\[W\d)""",
    re.VERBOSE,
)
_EXCUSE = re.compile(
    r"(?i)(?:proceed|process|continu)ing without|fall(?:ing|s)? ?back|\boptional|\bignor(?:ed|ing)|retrying"
    r"|skipping|disabling|will not be|won't be|not be available|available because"
    r"|using default|using \w+ \w+ instead|monitor disabled|unavailable_reason|dso_loader"
)
_EXCEPTION = re.compile(r"\s*(?:[\w.]*(?:Error|Exception)(?::|$)|\W*Exception Message|!!! Exception)")
_JOINED_EXCEPTION = re.compile(r"\) +[\w.]+(?:Error|Exception): ")
_NEW_SENTENCE = re.compile(r"\n\s*[A-Z][a-z]")


def is_source(before: str) -> bool:
    """From the line up to the phrase: whether it only quotes code or a command."""
    return bool(_SOURCE.search(_JOINED_EXCEPTION.split(before)[-1]))


def is_exception(line: str) -> bool:
    return bool(_EXCEPTION.match(line))


def voice_of(line: str, upto: int) -> str:
    """Of the last such word before the phrase, since a log may have lost its line breaks."""
    if _EXCUSE.search(line) and not is_exception(line):
        return "warning"
    return ["plain", *(word.lastgroup or "" for word in _VOICES.finditer(line, 0, upto))][-1]


def is_chance(text: str, start: int, end: int) -> bool:
    """Without spaces, a phrase may be the tail of a word, or run from one message into the next."""
    inside_word = text[max(0, start - 1) : start].isalpha() and text[start].islower()
    return inside_word or bool(_NEW_SENTENCE.search(text, start, end))
