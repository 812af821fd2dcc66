"""Finding the signs in a log, and choosing the one that it is about."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import get_args

from rocmlab.diagnosis.phrases import Pattern, Squashed, find, phrase
from rocmlab.diagnosis.scan import CONTEXT, is_quoted, line_span
from rocmlab.diagnosis.symptoms.catalog import FATAL, PLAIN, Sign, Voice, kinds
from rocmlab.diagnosis.symptoms.lines import is_chance, is_exception, is_source, voice_of

_TRIES = 50  # of one phrase in a chunk: more than the ranks of a node repeat a line of source
_ENDING = 2**15  # characters at the end of a log in which to see how the program fared
_ASIDE = 10  # the score of a sign that was said too mildly
_LAST_WORDS = 4  # lines that may follow one of those

_LAST_FRAME = re.compile(
    r'File ".{1,400}\n(?:(?!\s*File ").{0,400}\n){0,6}?([\w.]{0,80}(?:Error|Exception)\b.{0,200})'
)
_RAISED = re.compile(  # an exception, unless its class is mostly a program's own
    r"(?:(?:Error(?<!KeyError)(?<!IndexError)(?<!TypeError)(?<!FileNotFoundError)|Exception(?: Message)?)\**:"
    r"|during processing ?!!!) .{1,300}"
)
_FOLDERS = re.compile(r"(?<!\S)[^\s/\\]*[/\\]\S*[/\\]")  # whose names say nothing of the failure
_OWN_ERROR = re.compile(
    r"(?i)shape|size|dimension|same (?:device|dtype)|should be the same|expected scalar|state_dict"
)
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


def _holds(sign: Sign, lines: str) -> bool:
    return not sign.line or any(map(sign.line.search, {lines.replace("\n", joint) for joint in ("", " ")}))


def _went_on(text: str) -> bool:
    return bool(_WORKING.search(text) or _READY.search(text))


def _is_anew(known: Sighting, text: str, start: int, offset: int) -> bool:
    """Whether the program may have outlived the first time that it said this."""
    return offset + start - known.position > CONTEXT or _went_on(text[known.position - offset : start])


class SignReader:
    """Takes a log chunk by chunk."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], Sighting] = {}
        self._quoted: deque[str] = deque(maxlen=_TRIES)  # the latest lines that held a sign
        self._read = 0
        self.ending = ""

    def feed(self, squashed: Squashed, offset: int) -> None:
        """`offset` is where in the log the text begins, which may overlap the last."""
        text = squashed.text
        for match in sorted(find(_patterns(), squashed.data, most=_TRIES), key=lambda match: match.start):
            index = int(match.key.partition(" ")[0])
            sign = _signs()[index][1]
            if sign.score >= FATAL and (index, sign.score) in self._seen:
                continue
            start, end = squashed.origin(match.start), squashed.origin(match.end - 1) + 1
            low, high = line_span(text, start, end)
            if offset + end > self._read and not is_chance(text, start, end) and _holds(sign, text[low:high]):
                self._note(index, text, start, end, offset)
        self.ending = (self.ending + text[self._read - offset :][-_ENDING:])[-_ENDING:]
        self._read = offset + len(text)

    def _note(self, index: int, text: str, start: int, end: int, offset: int) -> None:
        name, sign = _signs()[index]
        low, high = line_span(text, start, end)
        if is_source(text[low:start]):
            return
        voice = voice_of(text[low:high], end + 1 - low)
        milder = get_args(Voice).index(sign.voice) - get_args(Voice).index(voice)
        score = _ASIDE if milder == 1 else sign.score
        self._quoted.append(text[low:high].strip())
        known = self._seen.get((index, score))
        if milder < 2 and (not known or (score < FATAL and _is_anew(known, text, start, offset))):
            context = text[max(0, start - CONTEXT) : end + CONTEXT]
            self._seen[index, score] = Sighting(
                name, sign, score, offset + start, text[low:high].strip(), context, voice == "warning"
            )

    def _read_ending(self) -> None:
        text, offset = self.ending, self._read - len(self.ending)
        frames = [found for found in _LAST_FRAME.finditer(text) if not _OWN_ERROR.search(found[1])]
        raised = {
            found: _FOLDERS.sub("", found[0])
            for found in _RAISED.finditer(text)
            if not _OWN_ERROR.search(found[0])
        }
        for index, (_, sign) in enumerate(_signs()):
            matches = [found for found in frames if sign.traceback and sign.traceback.search(found[0])]
            if sign.raised:
                matches += (
                    found for found, said in raised.items() if all(p.search(said) for p in sign.raised)
                )
            matches += sign.ending.finditer(text) if sign.ending else ()
            for match in matches[-_TRIES:]:
                self._note(index, text, *match.span(), offset)

    def _is_outlived(self, seen: Sighting, other_error: bool) -> bool:
        if seen.score >= FATAL:
            return False
        after = self.ending[max(0, seen.position - (self._read - len(self.ending))) :]
        if seen.score >= PLAIN:
            ready = _READY.search(after)
            failed_later = ready and any(map(is_exception, after[ready.end() :].splitlines()))
            return bool(failed_later or _WORKING.search(after))
        if seen.score == _ASIDE and after.strip().count("\n") > _LAST_WORDS:
            return True
        return other_error or (not seen.sign.lasting and _went_on(after))

    def ranked(self, errors: Sequence[str], platform: str | None) -> list[Sighting]:
        """Once the log has ended: its sightings, the likeliest first. `errors` are its first ones."""
        if platform not in ("amd", None):
            return []
        self._read_ending()
        other_error = any(is_exception(error) and not is_quoted(error, self._quoted) for error in errors)
        overall_status = (
            seen
            for seen in self._seen.values()
            if (platform or kinds()[seen.kind].any_gpu or not _NVIDIA.search(seen.lines))
            and not self._is_outlived(seen, other_error)
        )
        return sorted(overall_status, key=lambda seen: (-seen.score, seen.position))
