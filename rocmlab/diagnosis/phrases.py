"""Finding many patterns at once in text whose spacing cannot be trusted.

Wrapping, joining and Markdown change spaces, line breaks, underscores and quote marks, so patterns
are looked for in a squashed copy that has none of them.
"""

from __future__ import annotations

import re
import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, islice

from ahocorasick_rs import BytesAhoCorasick, Implementation

GAP = 300  # squashed characters that `...` may stand for: a long path, but not another page
REACH = 3 * GAP  # how far a match may extend from its anchor
MIN_ANCHOR = 5  # shorter ones occur by chance once spaces are gone
MIN_RARE_ANCHOR = 8  # for a phrase with gaps: searching around every "error" of a build log is slow
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_BLOCK = 256  # characters few enough to count one by one
_FAST_FROM = 2**18  # a DFA searches twice as fast, and takes as long to build as this much does to search

Span = tuple[int, int]


def _all_but(kept: str) -> bytes:
    return bytes(set(range(256)) - set((string.ascii_letters + string.digits + kept).encode()))


WORDS = _all_but("")  # for phrases
VALUES = _all_but(".+-:/\\=,;()[]>")  # for versions and paths


class Squashed:
    """`text` in lower case without the `dropped` characters, and the way back to it."""

    def __init__(self, text: str, dropped: bytes = WORDS) -> None:
        self.text = text
        self._ascii = text.encode("ascii", "replace")  # one byte for each character
        self._dropped = dropped
        self.data = self._ascii.translate(_LOWER, dropped)

    @cached_property
    def _kept_before(self) -> list[int]:
        """For each block of the text, how many characters before it are in `data`."""
        blocks = (self._ascii[at : at + _BLOCK] for at in range(0, len(self._ascii), _BLOCK))
        return list(accumulate((len(block.translate(None, self._dropped)) for block in blocks), initial=0))

    def origin(self, offset: int) -> int:
        """Where in `text` the character at `offset` came from."""
        block = bisect_right(self._kept_before, offset) - 1
        places = range(block * _BLOCK, min((block + 1) * _BLOCK, len(self._ascii)))
        return [at for at in places if self._ascii[at] not in self._dropped][
            offset - self._kept_before[block]
        ]


@dataclass(frozen=True)
class Pattern:
    anchors: tuple[tuple[bytes, ...], ...]  # every match holds one spelling from each of these
    regex: bytes | None = None  # None: an anchor is a match. Compiled on first use, as few ever are


def split_phrase(text: str) -> list[str]:
    """Fixed parts, with a gap or a number between each two."""
    return re.split(r"(\.\.\.|<n>)", text)


def spellings(part: str) -> list[str]:
    before, brace, rest = part.partition("{")
    if not brace:
        return [part]
    choices, closed, after = rest.partition("}")
    if not closed:
        raise ValueError(f"a brace is not closed in {part!r}")
    return [word for choice in choices.split("|") for word in spellings(before + choice + after)]


@cache
def phrase(text: str) -> Pattern:
    """Compile what a tool prints. `{a|b}` is either, `...` is a gap, and `<n>` is a number."""
    pieces = split_phrase(text)
    parts = [[Squashed(words).data for words in spellings(part)] for part in pieces[::2]]
    anchors = tuple(tuple(part) for part in parts if min(map(len, part)) >= MIN_ANCHOR)
    needed = MIN_ANCHOR if len(parts) == 1 else MIN_RARE_ANCHOR
    if all(min(map(len, part)) < needed for part in parts):
        raise ValueError(f"{text!r} needs {needed} letters or digits in a row")
    if len(parts) == 1:
        return Pattern(anchors)
    joints = [rb"\d{1,12}" if joint == "<n>" else rb".{0,%d}?" % GAP for joint in pieces[1::2]]
    groups = (b"(?:%b)%b" % (b"|".join(part), joint) for part, joint in zip(parts, [*joints, b""]))
    return Pattern(anchors, b"".join(groups))


@dataclass(frozen=True)
class Match:
    key: str
    start: int
    end: int
    value: str = ""  # the pattern's first group


@lru_cache(maxsize=8)
def _automaton(anchors: tuple[bytes, ...], fast: bool) -> BytesAhoCorasick:
    kind = Implementation.DFA if fast else Implementation.ContiguousNFA
    return BytesAhoCorasick(anchors, implementation=kind)


def _verified(regex: re.Pattern[bytes], data: bytes, spans: list[Span]) -> Iterator[re.Match[bytes]]:
    searched_to = 0
    for start, end in spans:
        if end <= searched_to:
            continue
        # Twice the reach ahead, so that a flood of anchors costs one search for each reach.
        limit = end + 2 * REACH
        found = next((m for m in regex.finditer(data, max(0, start - REACH), limit) if m.end() > start), None)
        searched_to = found.end() if found else end + REACH
        if found:
            yield found


def find(patterns: Mapping[str, Pattern], data: bytes, *, most: int = 1) -> list[Match]:
    """The first `most` matches of each pattern, in one pass over `data`."""
    words = tuple(dict.fromkeys(word for p in patterns.values() for part in p.anchors for word in part))
    automaton = _automaton(words, len(data) >= _FAST_FROM)
    places: dict[bytes, list[Span]] = defaultdict(list)
    for index, start, end in automaton.find_matches_as_indexes(data, overlapping=True):
        places[words[index]].append((start, end))
    matches: list[Match] = []
    for key, pattern in patterns.items():
        # A build log repeats one part of a phrase a million times; look only around the rarest.
        parts = ([places[word] for word in part if word in places] for part in pattern.anchors)
        spans = sorted(chain.from_iterable(min(parts, key=lambda lists: sum(map(len, lists)))))
        if pattern.regex is None:
            matches += (Match(key, start, end) for start, end in spans[:most])
        elif spans:
            found = islice(_verified(re.compile(pattern.regex), data, spans), most)
            matches += (Match(key, *m.span(), m[1].decode() if m.lastindex else "") for m in found)
    return matches
