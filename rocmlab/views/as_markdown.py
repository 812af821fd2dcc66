"""Blocks as GitHub's Markdown, in which text from a log or a stranger's file stays text."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterable

from rocmlab.views.blocks import (
    Atom,
    Banner,
    Block,
    Bullets,
    Card,
    CodeBox,
    Definitions,
    Folded,
    Heading,
    Inline,
    Link,
    Log,
    Paragraph,
    Section,
    ShareBar,
    Span,
    Stack,
    Table,
    as_block,
    atoms_of,
    shown_in,
)
from rocmlab.views.redaction import without_control_codes

LONGEST_LINE = 1000  # characters of one sentence or cell, at full scale
SHORTEST_LINE = 40
MOST_ROWS = 16  # of a table
MOST_REMARKS = 6  # of a banner
# Any other word might be markup, a mention, a link, an issue's number, an emoji or mathematics.
_INERT = re.compile(r"(?!.*(?:://|www\.|:\w+:|\bGH-\d|(?<![^\W_])_|_(?![^\W_])))[\w.,:;%=+/'\"()?→-]+")
_OPENS_A_BLOCK = re.compile(r"[-+=]+|\d+[.)]")


def to_markdown(blocks: Iterable[Block], hide: Callable[[str], str] = str, scale: float = 1) -> str:
    """Return blocks as Markdown.

    `hide` redacts each text before anything is cut from it. A `scale` below 1 shortens lines and logs.
    """
    return _MarkdownWriter(hide, scale).blocks(blocks)


def fenced(text: str, language: str = "text") -> str:
    """Return text as a block of code, whose fence is longer than any run of backticks in it."""
    fence = _backticks_around(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _backticks_around(text: str, least: int) -> str:
    longest_run = max(map(len, re.findall(r"`+", text)), default=0)
    return "`" * max(least, longest_run + 1)


def _code_span(text: str) -> str:
    if not text:
        return ""
    ticks = _backticks_around(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _clipped(text: str, limit: int) -> str:
    """Return both ends of a long text: a compiler gives its reason first, and Python last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[len(text) - half :]}"


class _MarkdownWriter:
    def __init__(self, hide: Callable[[str], str], scale: float) -> None:
        self._hide = hide
        self._scale = scale

    def blocks(self, blocks: Iterable[Block]) -> str:
        return "\n\n".join(filter(None, map(self._block, shown_in(blocks, "markdown"))))

    def _one_line(self, text: str) -> str:
        """Return text redacted, on one line, and shortened to the scale."""
        line = " ".join(self._hide(without_control_codes(text)).split())
        limit = max(SHORTEST_LINE, int(LONGEST_LINE * self._scale))
        return line if len(line) <= limit else line[:limit] + "..."

    def _sentence(self, text: str) -> str:
        """Return text with its doubtful words as code, since escapes do not stop GitHub's mentions."""
        words = []
        for index, word in enumerate(self._one_line(text).split()):
            opens_a_block = index == 0 and _OPENS_A_BLOCK.fullmatch(word)
            words.append(word if _INERT.fullmatch(word) and not opens_a_block else _code_span(word))
        before = " " if text.startswith(" ") else ""
        after = " " if text.endswith(" ") and words else ""
        return before + " ".join(words) + after

    def _atom(self, atom: Atom, in_table: bool) -> str:
        if isinstance(atom, ShareBar):
            return ""
        if isinstance(atom, Link):
            return self._atom(atom.url, in_table)
        text = atom if isinstance(atom, str) else atom.text
        style = atom.style if isinstance(atom, Span) else "plain"
        if in_table:
            # A bar ends a cell even inside code, and readers disagree about a backslash before its escape.
            text = text.replace("|", "¦")
        if style == "verbatim":
            return text
        if style == "code":
            return _code_span(self._one_line(text))
        if style == "strong" and text:
            return f"**{self._sentence(text)}**"
        return self._sentence(text)

    def _line(self, line: Inline, in_table: bool = False) -> str:
        return "".join(self._atom(atom, in_table) for atom in atoms_of(line, "markdown")).strip()

    def _fenced(self, text: str, language: str = "text", limit: int | None = None) -> str:
        if not text.strip():
            return ""
        body = self._hide(without_control_codes(text)).strip("\n")
        if limit is not None:
            body = _clipped(body, int(limit * self._scale))
        return fenced(body, language)

    def _list(self, bullets: Bullets) -> str:
        items = filter(None, (self._block(as_block(item)) for item in bullets.items))
        lines = []
        for number, item in enumerate(items, 1):
            marker = f"{number}. " if bullets.numbered else "- "
            lines.append(marker + item.replace("\n", "\n" + " " * len(marker)))
        return "\n".join(lines)

    def _table(self, table: Table) -> str:
        columns, rows = table.shown_in("markdown")
        if not rows:
            return ""
        lines = [[self._line(column.title, in_table=True) for column in columns], ["---"] * len(columns)]
        for row in rows[:MOST_ROWS]:
            cells = (cell.title if isinstance(cell, Folded) else cell for cell in row)
            lines.append([self._line(cell, in_table=True) for cell in cells])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _block(self, block: Block) -> str:
        if isinstance(block, Banner):
            remarks = [remark for remark in block.remarks if self._line(remark)]
            return self.blocks([Paragraph(block.headline), Bullets(remarks[:MOST_REMARKS])])
        if isinstance(block, Heading):
            title = self._line(block.text)
            return title and f"{'###' if block.major else '####'} {title}"
        if isinstance(block, Paragraph):
            return self._line(block.text)
        if isinstance(block, Bullets):
            return self._list(block)
        if isinstance(block, Definitions):
            entries = [Stack([Paragraph(f"{label}:"), as_block(fact)]) for label, fact in block.entries]
            return self._list(Bullets(entries))
        if isinstance(block, Table):
            return self._table(block)
        if isinstance(block, CodeBox):
            return self._fenced(block.text, block.language)
        if isinstance(block, Log):
            return self._fenced(block.text, limit=block.most_characters)
        if isinstance(block, Stack):
            return self.blocks(block.blocks)
        if isinstance(block, Section):
            body = self.blocks(block.blocks)
            return body and "\n\n".join(filter(None, (self._block(Heading(block.title)), body)))
        if isinstance(block, Card):
            return self.blocks([Paragraph(block.title), *block.blocks])
        if isinstance(block, Folded):
            return self._folded(block)
        return ""

    def _folded(self, block: Folded) -> str:
        """Markdown does not apply inside a summary, so its title is escaped as HTML."""
        body = self.blocks(block.blocks)
        title = html.escape(self._line(block.title), quote=False)
        return body and f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
