"""Finding many patterns at once in text whose spacing cannot be trusted.

Wrapping, joining and Markdown change spaces, line breaks, underscores and quote marks, so patterns
are looked for in a squashed copy that has none of them.
"""

from __future__ import annotations

import re
import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, islice
from typing import Generic, TypeVar

from ahocorasick_rs import BytesAhoCorasick, Implementation

GAP = 300  # squashed characters that `...` may stand for: a long path, but not another page
REACH = 3 * GAP  # how far a match may extend from its anchor
MIN_ANCHOR = 5  # shorter ones occur by chance once spaces are gone
MIN_RARE_ANCHOR = 8  # for a phrase with gaps: searching around every "error" of a build log is slow
_TO_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_BLOCK = 256  # characters few enough to count one by one
_DFA_FROM = 2**18  # a DFA searches twice as fast, and takes as long to build as this much does to search

Span = tuple[int, int]
Key = TypeVar("Key")


def _all_bytes_but(kept: str) -> bytes:
    """Return every byte that is neither a letter, nor a digit, nor in `kept`."""
    return bytes(set(range(256)) - set((string.ascii_letters + string.digits + kept).encode()))


DROPPED_FROM_WORDS = _all_bytes_but("")  # for phrases
DROPPED_FROM_VALUES = _all_bytes_but(".+-:/\\=,;()[]>")  # for versions and paths


class SquashedText:
    """A text with its squashed copy, `data`: in lower case, and without the `dropped` characters."""

    def __init__(self, text: str, dropped: bytes = DROPPED_FROM_WORDS) -> None:
        self.text = text
        self._ascii = text.encode("ascii", "replace")  # one byte for each character
        self._dropped = dropped
        self.data = self._ascii.translate(_TO_LOWER_CASE, dropped)

    @cached_property
    def _kept_before(self) -> list[int]:
        """For each block of the text, how many characters before it are in `data`."""
        blocks = (self._ascii[at : at + _BLOCK] for at in range(0, len(self._ascii), _BLOCK))
        return list(accumulate((len(block.translate(None, self._dropped)) for block in blocks), initial=0))

    def origin(self, offset: int) -> int:
        """Return where in `text` the character at `offset` of `data` came from."""
        block = bisect_right(self._kept_before, offset) - 1
        places = range(block * _BLOCK, min((block + 1) * _BLOCK, len(self._ascii)))
        kept = [at for at in places if self._ascii[at] not in self._dropped]
        return kept[offset - self._kept_before[block]]

    def original_span(self, start: int, end: int) -> Span:
        """Return the span of `text` that this span of `data` came from."""
        return self.origin(start), self.origin(end - 1) + 1


@dataclass(frozen=True)
class AnchoredPattern:
    """Something to find in squashed text: fixed strings that are quick to find, and a regex to try there."""

    anchors: tuple[tuple[bytes, ...], ...]  # every match holds one spelling from each of these
    regex: bytes | None = None  # None: an anchor is a match. Compiled on first use, as few ever are


@dataclass(frozen=True)
class PatternMatch(Generic[Key]):
    """A place in squashed text where the pattern under `key` matches."""

    key: Key
    start: int
    end: int
    value: str = ""  # the pattern's first group


def split_phrase(text: str) -> list[str]:
    """Return a phrase's fixed parts, with the `...` or `<n>` that joins them between each two."""
    return re.split(r"(\.\.\.|<n>)", text)


def spellings(part: str) -> list[str]:
    """Return each text that a fixed part of a phrase stands for, with every `{a|b}` chosen."""
    before, brace, rest = part.partition("{")
    if not brace:
        return [part]
    choices, closed, after = rest.partition("}")
    if not closed:
        raise ValueError(f"a brace is not closed in {part!r}")
    return [word for choice in choices.split("|") for word in spellings(before + choice + after)]


@cache
def compile_phrase(text: str) -> AnchoredPattern:
    """Compile the words that a tool prints. `{a|b}` is either, `...` is a gap, and `<n>` is a number."""
    pieces = split_phrase(text)
    parts = [[SquashedText(words).data for words in spellings(part)] for part in pieces[::2]]
    anchors = tuple(tuple(part) for part in parts if min(map(len, part)) >= MIN_ANCHOR)
    needed = MIN_ANCHOR if len(parts) == 1 else MIN_RARE_ANCHOR
    if all(min(map(len, part)) < needed for part in parts):
        raise ValueError(f"{text!r} needs {needed} letters or digits in a row")
    if len(parts) == 1:
        return AnchoredPattern(anchors)
    joints = [rb"\d{1,12}" if joint == "<n>" else rb".{0,%d}?" % GAP for joint in pieces[1::2]]
    groups = (b"(?:%b)%b" % (b"|".join(part), joint) for part, joint in zip(parts, [*joints, b""]))
    return AnchoredPattern(anchors, b"".join(groups))


def find_patterns(
    patterns: Mapping[Key, AnchoredPattern], data: bytes, *, most: int = 1
) -> list[PatternMatch[Key]]:
    """Return the first `most` matches of each pattern, from one pass over `data`."""
    places = _places_of_anchors(patterns.values(), data)
    matches: list[PatternMatch[Key]] = []
    for key, pattern in patterns.items():
        # A build log repeats one part of a phrase a million times; look only around the rarest.
        parts = ([places[word] for word in part if word in places] for part in pattern.anchors)
        rarest_part = min(parts, key=lambda span_lists: sum(map(len, span_lists)))
        spans = sorted(chain.from_iterable(rarest_part))
        if pattern.regex is None:
            matches += (PatternMatch(key, start, end) for start, end in spans[:most])
        elif spans:
            for match in islice(_matches_near(spans, re.compile(pattern.regex), data), most):
                value = match[1].decode() if match.lastindex else ""
                matches.append(PatternMatch(key, match.start(), match.end(), value))
    return matches


def _places_of_anchors(patterns: Iterable[AnchoredPattern], data: bytes) -> dict[bytes, list[Span]]:
    """Return every place in `data` of each anchor that occurs in it."""
    words = tuple(dict.fromkeys(word for pattern in patterns for part in pattern.anchors for word in part))
    automaton = _automaton(words, len(data) >= _DFA_FROM)
    places: dict[bytes, list[Span]] = defaultdict(list)
    for index, start, end in automaton.find_matches_as_indexes(data, overlapping=True):
        places[words[index]].append((start, end))
    return places


@lru_cache(maxsize=8)
def _automaton(anchors: tuple[bytes, ...], as_dfa: bool) -> BytesAhoCorasick:
    kind = Implementation.DFA if as_dfa else Implementation.ContiguousNFA
    return BytesAhoCorasick(anchors, implementation=kind)


def _matches_near(anchors: list[Span], regex: re.Pattern[bytes], data: bytes) -> Iterator[re.Match[bytes]]:
    """Yield the matches of `regex` that lie within reach of the `anchors`, which are in order."""
    searched_to = 0
    for start, end in anchors:
        if end <= searched_to:
            continue
        # Search twice the reach ahead, so that a flood of anchors costs one search for each reach.
        nearby = regex.finditer(data, max(0, start - REACH), end + 2 * REACH)
        match = next((match for match in nearby if match.end() > start), None)
        searched_to = match.end() if match else end + REACH
        if match:
            yield match
