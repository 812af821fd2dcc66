"""Blocks as text. A terminal gets colours, and tables that fit; a pipe gets each row whole, on one line.

Text may come from a log or a stranger's file, so control codes are taken out of all of it. rocmlab's own
signs, such as µ, become ASCII, except in what is to be copied.
"""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Union

from rocmlab.model.words import ascii_signs, printable
from rocmlab.views.blocks import (
    Atom,
    Badge,
    Banner,
    Block,
    Bullets,
    Card,
    CodeBox,
    Column,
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

if TYPE_CHECKING:
    from rich.console import Console, JustifyMethod

_COLOURS = {"good": "green", "bad": "red", "minor": "cyan", "warn": "yellow", "odd": "red", "plain": "dim"}
_TO_COPY = re.compile(r"""`[^`]*`|--[\w-]+ ('[^']*'|"[^"]*"|\S+)""")  # a command, or an option and its value
_COMMAND_OR_PATH = re.compile(r"(`[^`]*`|(?<!\S)\S*[/\\]\S*)")
_STEP = 2  # of an indent, and between columns
_COMMAND_INDENT = 7
_NARROWEST_COLUMN = 16  # of those that wrap
_NARROWEST_TERMINAL = 20


class _Styled(NamedTuple):
    """A line or a table's cell, with its style in rich's words."""

    text: str
    style: str = ""


class _TextTable(NamedTuple):
    """A table that waits to be laid out, since that depends on where it goes."""

    columns: list[Column]
    rows: list[list[_Styled]]
    indent: int
    plain_titles: str


_Piece = Union[_Styled, _TextTable]
_BLANK = _Styled("")


def to_text(blocks: Iterable[Block], width: int | None = None) -> str:
    """Return blocks as plain text. With a `width`, prose is wrapped at it."""
    return _plain_text(_TextWriter(width).document(blocks))


def print_blocks(blocks: Iterable[Block], width: int | None = None) -> None:
    """Print blocks to standard output. Prose is wrapped at `width`, and at the edge of a terminal."""
    ascii_only = "utf" not in (sys.stdout.encoding or "utf").lower()
    if not sys.stdout.isatty():
        if text := _plain_text(_TextWriter(width, None, ascii_only).document(blocks)):
            print(text, flush=True)
        return

    from rich.console import Console
    from rich.text import Text

    console = Console()
    for piece in _TextWriter(width, _terminal_width(), ascii_only).document(blocks):
        if isinstance(piece, _Styled):
            console.print(Text(*piece), soft_wrap=True)  # a wrapped command would not paste
        elif not _print_fitted(console, piece):
            print("\n".join(_plain_rows(piece)), flush=True)


def _terminal_width() -> int:
    """Return the number of columns that prose may fill."""
    return max(_NARROWEST_TERMINAL, shutil.get_terminal_size().columns - 1)


def _wrapped(text: str, width: int | None, indent: int = 0) -> list[str]:
    """Break one line of prose between its words. A command, or an option with its value, stays whole."""
    margin = " " * indent
    if width is None:
        return [margin + text]
    wrapper = textwrap.TextWrapper(width, margin, margin, break_long_words=False, break_on_hyphens=False)
    glued = _TO_COPY.sub(lambda match: match[0].replace(" ", "\0"), text)
    return [line.replace("\0", " ") for line in wrapper.wrap(glued)] or [""]


def _words(atom: Atom) -> str:
    """Return an atom's text, with rocmlab's signs in ASCII outside code, commands and paths."""
    if isinstance(atom, ShareBar):
        return ""
    if isinstance(atom, Link):
        return atom.url
    if isinstance(atom, Span) and atom.style == "code":
        return atom.text
    pieces = _COMMAND_OR_PATH.split(atom if isinstance(atom, str) else atom.text)
    return "".join(piece if index % 2 else ascii_signs(piece) for index, piece in enumerate(pieces))


def _line_text(line: Inline) -> str:
    return printable("".join(map(_words, atoms_of(line, "text")))).rstrip()


def _colour(line: Inline) -> str:
    """Return the colour of a line's first badge, or else of its first code."""
    atoms = list(atoms_of(line, "text"))
    for atom in atoms:
        if isinstance(atom, Badge):
            return _COLOURS[atom.tone]
    return "cyan" if any(isinstance(atom, Span) and atom.style == "code" for atom in atoms) else ""


def _log_lines(log: Log) -> list[_Piece]:
    """Quote a log. Both ends are kept: a compiler's error is at its start, and Python's at its end."""
    lines = log.text.splitlines()
    if log.most_lines:
        lines = [line for line in lines if line.strip()]
        if len(lines) > log.most_lines:
            half = log.most_lines // 2
            lines[half:-half] = ["..."]
    return [_Styled(f"  | {printable(line)}", "yellow" if log.is_evidence else "") for line in lines]


def _code_lines(code: CodeBox, indent: int) -> list[_Piece]:
    """Return the lines of code. Only a command is indented: a snippet must survive being copied."""
    lines = printable(code.text).rstrip().splitlines()
    if code.paste_into is not None:
        margin = " " * max(_COMMAND_INDENT, indent + _STEP)
        return [_Styled(margin + line, "cyan") for line in lines]
    return [_Styled(line) for line in lines]


def _stands_apart(block: Block) -> bool:
    """Return whether a blank line comes before this block even in a stack."""
    if isinstance(block, CodeBox):
        return block.language == "python" and block.paste_into is None
    return isinstance(block, (Section, Folded))


class _TextWriter:
    """Turns blocks into lines and tables."""

    def __init__(self, width: int | None, edge: int | None = None, ascii_cells: bool = False) -> None:
        self._width = min(filter(None, (width, edge)), default=None)
        self._edge = edge  # of the terminal, if there is one
        self._ascii_cells = ascii_cells
        self._closing: list[_Piece] = []  # what banners have left for the end

    def document(self, blocks: Iterable[Block]) -> list[_Piece]:
        """Return all the lines, with a blank one between blocks."""
        body = self._sequence(blocks, 0, spaced=True)
        if body and self._closing:
            body.append(_BLANK)
        return body + self._closing

    def _sequence(self, blocks: Iterable[Block], indent: int, spaced: bool = False) -> list[_Piece]:
        """Return the lines of several blocks. No blank line comes after a minor heading."""
        pieces: list[_Piece] = []
        follows_heading = False
        for block in shown_in(blocks, "text"):
            if lines := self._block(block, indent):
                if pieces and not follows_heading and (spaced or _stands_apart(block)):
                    pieces.append(_BLANK)
                pieces += lines
                follows_heading = isinstance(block, Heading) and not block.major
        return pieces

    def _prose(self, line: Inline, indent: int, style: str = "") -> list[_Piece]:
        parts = _line_text(line).splitlines()
        return [_Styled(row, style) for part in parts for row in _wrapped(part, self._width, indent)]

    def _labelled(self, label: str, item: Inline | Stack, indent: int) -> list[_Piece]:
        """Return an item whose first line starts with `label`, and whose others are indented as far."""
        label = printable(label)
        depth = indent + len(label)
        pieces = self._block(as_block(item), depth)
        if pieces and isinstance(first := pieces[0], _Styled):
            pieces[0] = _Styled(" " * indent + label + first.text.removeprefix(" " * depth), first.style)
        return pieces

    def _banner(self, banner: Banner) -> list[_Piece]:
        """Return a banner's lines. Those below the headline are wrapped only in a terminal."""
        if banner.text_layout == "nothing":
            return []
        to_the_edge = _TextWriter(None, self._edge)
        machines = to_the_edge._sequence([Paragraph(machine, dim=True) for machine in banner.machines], 0)
        remarks = to_the_edge._sequence(map(Paragraph, banner.remarks), 0)
        headline = self._prose(banner.headline, 0, "bold")
        if banner.text_layout == "headline":
            return headline + remarks
        if banner.text_layout == "last":
            self._closing += headline + remarks
            return machines
        return headline + machines + remarks

    def _cell(self, cell: Inline | Folded) -> _Styled:
        line = cell.title if isinstance(cell, Folded) else cell
        words = []
        for atom in atoms_of(line, "text"):
            if not isinstance(atom, ShareBar):
                words.append(atom if isinstance(atom, str) else atom.text)
        text = " ".join(ascii_signs("".join(words).replace(" · ", " ")).split())
        return _Styled(printable(text, self._ascii_cells), _colour(line))

    def _table(self, table: Table, indent: int) -> list[_Piece]:
        """Return a table without its empty columns, and with the addresses of each row's links last."""
        columns, rows = table.shown_in("text")
        columns.append(Column())
        cells = [[*map(self._cell, row), _Styled(_addresses(row))] for row in rows]
        kept = [index for index in range(len(columns)) if any(row[index].text for row in cells)]
        if not kept:
            return []
        cells = [[row[index] for index in kept] for row in cells]
        return [_TextTable([columns[index] for index in kept], cells, indent, table.plain_titles)]

    def _section(self, title: Inline, blocks: Sequence[Block]) -> list[_Piece]:
        body = self._sequence(blocks, _STEP)
        return [*self._prose(title, 0, "bold"), *body] if body else []

    def _block(self, block: Block, indent: int) -> list[_Piece]:
        if isinstance(block, Banner):
            return self._banner(block)
        if isinstance(block, Heading):
            return self._prose(("== " if block.major else "", block.text), indent, "bold")
        if isinstance(block, Paragraph) and block.warning:
            return self._prose(block.text, indent, "bold yellow")
        if isinstance(block, Paragraph):
            return self._prose(block.text, indent, "dim" if block.dim else "")
        if isinstance(block, Bullets):
            pieces = []
            for number, item in enumerate(block.items, 1):
                pieces += self._labelled(f"{number}. " if block.numbered else "- ", item, indent)
            return pieces
        if isinstance(block, Definitions):
            widest = max((len(label) for label, _ in block.entries), default=0)
            pieces = []
            for label, fact in block.entries:
                pieces += self._labelled(f"{label}:".ljust(widest + 2), fact, indent)
            return pieces
        if isinstance(block, Table):
            return self._table(block, indent)
        if isinstance(block, CodeBox):
            return _code_lines(block, indent)
        if isinstance(block, Log):
            return _log_lines(block)
        if isinstance(block, Stack) and block.text_label:
            return self._labelled(block.text_label, Stack(block.blocks), indent)
        if isinstance(block, Stack):
            return self._sequence(block.blocks, indent + _STEP if block.indented else indent)
        if isinstance(block, Section) or (isinstance(block, Folded) and block.in_text):
            return self._section(block.title, block.blocks)
        if isinstance(block, Card):
            title = self._prose(block.title, indent, f"bold {_colour(block.title)}".strip())
            return title + self._sequence(block.blocks, indent + _STEP)
        return []


# Tables


def _addresses(row: Sequence[Inline | Folded]) -> str:
    atoms = (atom for cell in row if not isinstance(cell, Folded) for atom in atoms_of(cell, "text"))
    return printable(" ".join(atom.url for atom in atoms if isinstance(atom, Link)))


def _plain_text(pieces: Iterable[_Piece]) -> str:
    lines: list[str] = []
    for piece in pieces:
        lines += _plain_rows(piece) if isinstance(piece, _TextTable) else [piece.text]
    return "\n".join(lines)


def _plain_rows(table: _TextTable) -> list[str]:
    """Return each row of a table whole, on one line."""
    rows = [[cell.text for cell in row] for row in table.rows]
    has_titles = table.plain_titles != "none" and any(_line_text(column.title) for column in table.columns)
    if has_titles:
        rows.insert(0, [_line_text(column.title) for column in table.columns])
    widths = [max(map(len, cells)) for cells in zip(*rows)]
    if has_titles and table.plain_titles == "ruled":
        rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        cells = (
            text.rjust(width) if column.figures else text.ljust(width)
            for column, text, width in zip(table.columns, row, widths)
        )
        lines.append(" " * table.indent + (" " * _STEP).join(cells).rstrip())
    return lines


def _print_fitted(console: Console, table: _TextTable) -> bool:
    """Print a table that fits the terminal. Return False if that is so narrow that rich would cut figures."""
    from rich.box import SIMPLE_HEAD
    from rich.cells import cell_len
    from rich.padding import Padding
    from rich.table import Table as RichTable
    from rich.text import Text

    has_titles = any(_line_text(column.title) for column in table.columns)
    box = SIMPLE_HEAD if has_titles else None
    gap = _STEP - 1 if box else _STEP  # a box has a column of its own between cells
    fitted = RichTable(
        box=box, show_header=has_titles, show_edge=False, pad_edge=False, padding=(0, gap, 0, 0)
    )
    needed = table.indent
    for column, cells in zip(table.columns, zip(*table.rows)):
        title = _line_text(column.title)
        widest = max(cell_len(title), *(cell_len(cell.text) for cell in cells))
        needed += _STEP + (min(widest, _NARROWEST_COLUMN) if column.wraps else widest)
        justify: JustifyMethod = "right" if column.figures else "left"
        fitted.add_column(Text(title), justify=justify, no_wrap=not column.wraps, overflow="fold")
    if needed > console.width:
        return False
    for row in table.rows:
        fitted.add_row(*(Text(*cell) for cell in row))
    console.print(Padding(fitted, (0, 0, 0, table.indent), expand=False))
    return True
