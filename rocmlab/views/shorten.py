"""Short forms of long names and values. Different texts stay different."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

LONGEST_NAME = 16  # a variable's name stays whole up to here
LONGEST_WORD = 20  # a longer word may be cut
# These words say who reads a variable, not what it does.
_FILLERS = {"PYTORCH", "TORCH", "MIOPEN", "ROCM", "AMD", "SUGGEST", "DEBUG", "INTERNAL", "ENABLE"}
_WORD_BOUNDARY = re.compile(r"(?<=[ /\\,;(])(?![ ·])|(?<=\dx)(?=\d)")
_PIECE_OF_WORD = re.compile(r"(?:[^_:.]|\.(?=\d)){1,16}[_:.]?|.")


def short_variables(names: Iterable[str]) -> dict[str, str]:
    """Return each variable with its short name, such as NHWC for PYTORCH_MIOPEN_SUGGEST_NHWC.

    Two that would look alike keep their names.
    """
    short_names = {}
    for name in names:
        words = [word for word in name.split("_") if word not in _FILLERS]
        short_names[name] = "_".join(words) if len(name) > LONGEST_NAME and any(words) else name
    uses = Counter(short_names.values())
    return {name: short if uses[short] == 1 else name for name, short in short_names.items()}


def abridged(texts: Iterable[str], limit: int, most: int = 0) -> dict[str, str]:
    """Return each text with a form of `limit` characters that keeps the words in which it differs.

    A form takes up to `most` characters where less would lose what tells it apart. Forms that are still
    alike are numbered.
    """
    most = max(limit, most)
    forms = {text: " ".join(text.split()) for text in texts}
    if any(len(form) > limit for form in forms.values()):
        word_lists = [_words(form) for form in forms.values()]
        for text, words, differing in zip(list(forms), word_lists, _differing_words(word_lists)):
            if len(forms[text]) > limit:
                forms[text] = _without_middle(_words_around(words, differing, limit), most)
    uses = Counter(forms.values())
    for number, (text, form) in enumerate(forms.items(), 1):
        if uses[form] > 1:
            suffix = f" #{number}"
            forms[text] = form[: most - len(suffix)] + suffix
    return forms


def two_lines(text: str, width: int) -> list[str]:
    """Return the text as one line if it fits, and else as two, parted between words as evenly as may be."""
    if len(text) <= width:
        return [text]
    after_spaces = [match.end() for match in re.finditer(r" (?!·)", text)]
    after_signs = [match.end() for match in re.finditer(r"[_/\\,=…]|(?<=\d)x", text[:-1])]
    for breaks in (after_spaces, after_signs):
        if fitting := [at for at in breaks if max(at, len(text) - at) <= width]:
            best = min(fitting, key=lambda at: abs(2 * at - len(text)))
            return [text[:best].rstrip(" ·"), text[best:]]
    return [text[:width], text[width:]]


def _words(text: str) -> list[str]:
    """Return the pieces that are kept or left out as a whole.

    A user's name stays in one piece where it can, or redaction would miss it.
    """
    words: list[str] = []
    for word in filter(None, _WORD_BOUNDARY.split(text)):
        if len(word) > LONGEST_WORD:
            words += _PIECE_OF_WORD.findall(word)
        else:
            words.append(word)
    return words


def _differing_words(word_lists: list[list[str]]) -> list[list[int]]:
    """Return, for each list of words, the indices at which it parts from another that began the same way."""
    # The lists form a tree, in which each node stands for one beginning. The root is 0.
    nodes: dict[tuple[int, str], int] = {}
    next_words = defaultdict(set)
    paths = []
    for words in word_lists:
        path = [0]
        for word in (*words, ""):  # the empty word marks the end
            next_words[path[-1]].add(word)
            path.append(nodes.setdefault((path[-1], word), len(nodes) + 1))
        paths.append(path[: len(words)])
    return [[index for index, node in enumerate(path) if len(next_words[node]) > 1] for path in paths]


def _words_around(words: list[str], indices: list[int], limit: int) -> str:
    """Return the words at `indices`, and as many of their neighbours as fit in `limit` characters."""
    kept = set(indices or [0])
    edges = deque(sorted(kept, reverse=True))
    while edges:
        edge = edges.popleft()
        for index in (edge - 1, edge + 1):
            is_free = 0 <= index < len(words) and index not in kept
            if is_free and len(_with_ellipses(words, kept | {index})) <= limit:
                kept.add(index)
                edges.append(index)
    return _with_ellipses(words, kept)


def _with_ellipses(words: list[str], kept: set[int]) -> str:
    """Return the words at the indices `kept`, with an ellipsis for each stretch that is left out."""
    gap_starts = {index + 1 for index in (-1, *kept)} - kept - {len(words)}
    return "".join(words[index] if index in kept else "…" for index in sorted(kept | gap_starts))


def _without_middle(text: str, most: int) -> str:
    """Return the text, or if it has more than `most` characters, its two ends."""
    if len(text) <= most:
        return text
    end = most // 2
    return f"{text[: most - end - 1]}…{text[-end:]}"
