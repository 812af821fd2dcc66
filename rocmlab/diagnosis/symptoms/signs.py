"""Finding the signs in a log, and choosing the one that it is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import get_args

from rocmlab.diagnosis.scan import CONTEXT, line_span
from rocmlab.diagnosis.search import Pattern, Squashed, find, phrase
from rocmlab.diagnosis.symptoms.catalog import FATAL, PLAIN, Sign, Voice, kinds

_TRIES = 50  # of one phrase in a chunk: more than the ranks of a node repeat a line of source
_ENDING = 2**15  # characters at the end of a log in which to see how the program fared
_HINT = 30  # the score of a sign that was said too mildly

# Each is tried on a line up to the sign.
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
    r"|skipping|disabling|will not be|won't be|not be available"
)
_EXCEPTION = re.compile(r"\s*(?:[\w.]*(?:Error|Exception)(?::|$)|\W*Exception Message|!!! Exception)")
_NEW_SENTENCE = re.compile(r"\n\s*[A-Z][a-z]")
_NVIDIA = re.compile(
    r"\bCUDA|(?i:cu(?:da[a-z]|blas|dnn|fft|solver|sparse)|libcud|_cuda|nccl|nv(?:idia|cc|ml))"
)
_WORKING = re.compile(r"got prompt|100%\||\b[Ll]oss\W{1,4}\d")
_READY = re.compile(r"(?i)Starting server|Running on (?:local|http)|startup (?:time|complete)|Model loaded")


@dataclass(frozen=True)
class Sighting:
    kind: str
    sign: Sign
    score: int
    position: int
    lines: str
    context: str
    mild: bool  # it was only a warning


@cache
def _signs() -> list[tuple[str, Sign]]:
    return [(name, sign) for name, kind in kinds().items() for sign in kind.signs]


@cache
def _patterns() -> dict[str, Pattern]:
    return {f"{index} {text}": phrase(text) for index, (_, sign) in enumerate(_signs()) for text in sign.any}


def _voice(line: str, upto: int) -> str:
    """Of the last such word before the sign, since a log may have lost its line breaks."""
    if _EXCUSE.search(line) and not _EXCEPTION.match(line):
        return "warning"
    return ["plain", *(word.lastgroup or "" for word in _VOICES.finditer(line, 0, upto))][-1]


def _is_chance(text: str, start: int, end: int) -> bool:
    """Without spaces, a phrase may be the tail of a word, or run from one message into the next."""
    inside_word = text[max(0, start - 1) : start].isalpha() and text[start].islower()
    return inside_word or bool(_NEW_SENTENCE.search(text, start, end))


def _holds(sign: Sign, lines: str, after: str) -> bool:
    joined = {lines.replace("\n", joint) for joint in ("", " ")}
    return (not sign.line or any(map(sign.line.search, joined))) and (
        not sign.then or bool(sign.then.search(after))
    )


def _went_on(text: str) -> bool:
    return bool(_WORKING.search(text) or _READY.search(text))


def _is_anew(known: Sighting, text: str, start: int, offset: int) -> bool:
    """Whether the program may have outlived the first time that it said this."""
    return offset + start - known.position > CONTEXT or _went_on(text[known.position - offset : start])


class SignReader:
    """Takes a log chunk by chunk."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], Sighting] = {}
        self._read = 0
        self.ending = ""

    def feed(self, squashed: Squashed, offset: int) -> None:
        """`offset` is where in the log the text begins, which may overlap the last."""
        text = squashed.text
        for match in sorted(find(_patterns(), squashed.data, most=_TRIES), key=lambda match: match.start):
            index = int(match.key.partition(" ")[0])
            start, end = squashed.origin(match.start), squashed.origin(match.end - 1) + 1
            low, high = line_span(text, start, end)
            if (
                offset + end > self._read
                and not _is_chance(text, start, end)
                and _holds(_signs()[index][1], text[low:high], text[end : end + CONTEXT])
            ):
                self._note(index, text, start, end, offset)
        self.ending = (self.ending + text[self._read - offset :][-_ENDING:])[-_ENDING:]
        self._read = offset + len(text)

    def _note(self, index: int, text: str, start: int, end: int, offset: int) -> None:
        name, sign = _signs()[index]
        low, high = line_span(text, start, end)
        if not sign.then and _SOURCE.search(text[low:start]):
            return
        voice = _voice(text[low:high], end + 1 - low)
        milder = get_args(Voice).index(sign.voice) - get_args(Voice).index(voice)
        score = min(sign.score, _HINT) if milder == 1 else sign.score
        known = self._seen.get((index, score))
        if milder < 2 and (not known or (score < FATAL and _is_anew(known, text, start, offset))):
            context = text[max(0, start - CONTEXT) : end + CONTEXT]
            self._seen[index, score] = Sighting(
                name, sign, score, offset + start, text[low:high].strip(), context, voice == "warning"
            )

    def _is_outlived(self, seen: Sighting, other_error: bool) -> bool:
        if seen.score >= FATAL:
            return False
        after = self.ending[max(0, seen.position - (self._read - len(self.ending))) :]
        if seen.score >= PLAIN:
            ready = _READY.search(after)
            failed_later = ready and any(map(_EXCEPTION.match, after[ready.end() :].splitlines()))
            return bool(failed_later or _WORKING.search(after))
        return other_error or (not seen.sign.lasting and _went_on(after))

    def ranked(self, errors: Sequence[str], platform: str | None) -> list[Sighting]:
        """Once the log has ended: its sightings, the likeliest first. `errors` are its first ones."""
        if platform not in ("amd", None):
            return []
        for index, (_, sign) in enumerate(_signs()):
            for match in list(sign.ending.finditer(self.ending))[-_TRIES:] if sign.ending else ():
                self._note(index, self.ending, *match.span(), self._read - len(self.ending))
        other_error = any(
            _EXCEPTION.match(line) and not find(_patterns(), Squashed(line).data) for line in errors
        )
        standing = (
            seen
            for seen in self._seen.values()
            if (platform or not _NVIDIA.search(seen.lines)) and not self._is_outlived(seen, other_error)
        )
        return sorted(standing, key=lambda seen: (-seen.score, seen.position))
