"""Short forms of long names and values. Different texts stay different."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

LONGEST_NAME = 16  # a variable's name stays whole up to here
# They say who reads a variable, not what it does.
_FILLERS = {"PYTORCH", "TORCH", "MIOPEN", "ROCM", "AMD", "SUGGEST", "DEBUG", "INTERNAL", "ENABLE"}
_BREAK = re.compile(r"(?<=[ /\\,;(])(?![ ·])|(?<=\dx)(?=\d)")
LONGEST_WORD = 20


def short_variables(names: Iterable[str]) -> dict[str, str]:
    """PYTORCH_MIOPEN_SUGGEST_NHWC is NHWC. Two that would look alike keep their names."""
    short = {}
    for name in names:
        words = [word for word in name.split("_") if word not in _FILLERS]
        short[name] = "_".join(words) if len(name) > LONGEST_NAME and any(words) else name
    uses = Counter(short.values())
    return {name: brief if uses[brief] == 1 else name for name, brief in short.items()}


def _words(text: str) -> list[str]:
    """A user's name stays in one piece where it can, or redaction would miss it."""
    words: list[str] = []
    for word in filter(None, _BREAK.split(text)):
        words += (
            re.findall(r"(?:[^_:.]|\.(?=\d)){1,16}[_:.]?|.", word) if len(word) > LONGEST_WORD else [word]
        )
    return words


def _forks(texts: list[list[str]]) -> list[list[int]]:
    """For each text, the words at which it parts from another."""
    nodes: dict[tuple[int, str], int] = {}
    following = defaultdict(set)
    paths = []
    for words in texts:
        path = [0]
        for word in (*words, ""):
            following[path[-1]].add(word)
            path.append(nodes.setdefault((path[-1], word), len(nodes) + 1))
        paths.append(path[: len(words)])
    return [[index for index, node in enumerate(path) if len(following[node]) > 1] for path in paths]


def _elided(words: list[str], kept: set[int]) -> str:
    gaps = {index + 1 for index in (-1, *kept)} - kept - {len(words)}
    return "".join(words[index] if index in kept else "…" for index in sorted(kept | gaps))


def _around(words: list[str], forks: list[int], limit: int) -> str:
    """The words at `forks`, and as many of their neighbours as fit."""
    kept = set(forks or [0])
    edges = deque(sorted(kept, reverse=True))
    while edges:
        edge = edges.popleft()
        for index in (edge - 1, edge + 1):
            if 0 <= index < len(words) and index not in kept and len(_elided(words, kept | {index})) <= limit:
                kept.add(index)
                edges.append(index)
    return _elided(words, kept)


def abridged(texts: Iterable[str], limit: int, most: int = 0) -> dict[str, str]:
    """Each text in `limit` characters, or in up to `most` where less would lose what tells it apart."""
    most = max(limit, most)
    short = {text: " ".join(text.split()) for text in texts}
    if any(len(text) > limit for text in short.values()):
        split = [_words(text) for text in short.values()]
        for text, words, forks in zip(list(short), split, _forks(split)):
            if len(short[text]) > limit:
                brief = _around(words, forks, limit)
                end = most // 2
                short[text] = brief if len(brief) <= most else f"{brief[: most - end - 1]}…{brief[-end:]}"
    uses = Counter(short.values())
    for number, (text, brief) in enumerate(short.items(), 1):
        if uses[brief] > 1:
            short[text] = f"{brief[: most - len(str(number)) - 2]} #{number}"
    return short


def two_lines(text: str, width: int) -> list[str]:
    """One line if it fits, and else two, parted between words and as even as may be."""
    if len(text) <= width:
        return [text]
    spaces = [found.end() for found in re.finditer(r" (?!·)", text)]
    others = [found.end() for found in re.finditer(r"[_/\\,=…]|(?<=\d)x", text[:-1])]
    for breaks in (spaces, others):
        if fitting := [at for at in breaks if max(at, len(text) - at) <= width]:
            at = min(fitting, key=lambda at: abs(2 * at - len(text)))
            return [text[:at].rstrip(" ·"), text[at:]]
    return [text[:width], text[width:]]
