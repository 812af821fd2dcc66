"""The blocks that a document is made of, and the spans that make up a line.

    [
        Banner("2 of 6 cases are wrong.", "bad"),
        Table(["case", "verdict"], [["float16", Badge("wrong", "bad")]]),
        Folded("Log", [Log(result.log)]),
    ]

Three renderers show them: as_html.py, as_text.py and as_markdown.py. Every string is plain text, which the
renderer escapes. A block with nothing in it shows nothing, so its writer need not ask first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Union

from markupsafe import Markup

Format = Literal["html", "text", "markdown"]
Figure = dict[str, Any]  # plotly's JSON form; building graph objects takes longer than running a case


# Spans


@dataclass(frozen=True)
class Span:
    """Text in one style. The functions below make each style."""

    text: str
    style: Literal["plain", "strong", "dim", "aside", "code", "prose", "verbatim"] = "plain"
    tooltip: str = ""


def strong(text: str) -> Span:
    return Span(text, "strong")


def dim(text: str) -> Span:
    return Span(text, "dim")


def aside(text: str, tooltip: str = "") -> Span:
    """Return dim text that HTML sets on a line of its own, such as a note in a table's cell."""
    return Span(text, "aside", tooltip)


def monospace(text: str) -> Span:
    """Return a name, a path or a message, which every format keeps character for character."""
    return Span(text, "code")


def prose(text: str) -> Span:
    """Return text in which HTML shows what stands between backticks as code."""
    return Span(text, "prose")


def verbatim(text: str) -> Span:
    """Return fixed words of rocmlab's own, which Markdown neither quotes, redacts nor shortens."""
    return Span(text, "verbatim")


@dataclass(frozen=True)
class Badge:
    """A word in the colour of its tone. HTML puts a symbol before it: by default, that of the tone."""

    text: str
    tone: str = "plain"  # good, bad, warn, odd, minor or plain: a class of base.css
    symbol: str | None = None


@dataclass(frozen=True)
class Link:
    """A link to a web page. Text shows only the address, but in a table the row ends with it."""

    text: str
    url: str


@dataclass(frozen=True)
class ShareBar:
    """A bar whose length is a fraction of its cell's width. Only HTML draws it."""

    fraction: float


@dataclass(frozen=True)
class ByFormat:
    """Words that differ between the formats. A format that is not named shows nothing."""

    html: Inline = ""
    text: Inline = ""
    markdown: Inline = ""


Atom = Union[str, Span, Badge, Link, ShareBar]
Inline = Union[Atom, ByFormat, tuple["Inline", ...]]  # the members of a tuple are joined without spaces


def atoms_of(line: Inline, target: Format) -> Iterator[Atom]:
    """Yield the pieces of a line that the format `target` shows, in order."""
    if isinstance(line, tuple):
        for member in line:
            yield from atoms_of(member, target)
    elif isinstance(line, ByFormat):
        yield from atoms_of(getattr(line, target), target)
    else:
        yield line


# Blocks


@dataclass(frozen=True)
class Banner:
    """A result in one sentence, with remarks and the machines that it is about.

    `text_layout` says what text shows: the "whole" banner; only the "headline" and remarks; "nothing"; or the
    machines here and the rest "last", where a terminal that has scrolled still shows it.
    """

    headline: Inline
    tone: str = "plain"
    remarks: Sequence[Inline] = ()
    machines: Sequence[Inline] = ()
    _: KW_ONLY
    example: bool = False  # it is of something that comes with rocmlab
    example_note: str = ""  # what HTML says beside the badge of an example
    details: Sequence[Block] = ()  # what HTML shows inside it, below the headline
    css: str = ""
    text_layout: Literal["whole", "headline", "last", "nothing"] = "whole"


@dataclass(frozen=True)
class Heading:
    """The title of the blocks that follow it."""

    text: Inline
    _: KW_ONLY
    major: bool = False
    css: str = ""


@dataclass(frozen=True)
class Paragraph:
    """A run of text, which may be dimmed or marked as a warning."""

    text: Inline
    _: KW_ONLY
    dim: bool = False
    warning: bool = False
    css: str = ""


@dataclass(frozen=True)
class Bullets:
    """A list. An item is a line, or a `Stack` of blocks."""

    items: Sequence[Inline | Stack]
    _: KW_ONLY
    numbered: bool = False


@dataclass(frozen=True)
class Definitions:
    """Facts, each after its label. A fact is a line, or a `Stack` of blocks."""

    entries: Sequence[tuple[str, Inline | Stack]]


@dataclass(frozen=True)
class Column:
    """The title of a table's column, and how its cells are set."""

    title: Inline = ""
    _: KW_ONLY
    figures: bool = False  # it is set to the right
    wraps: bool = False  # a narrow terminal may break its cells over lines
    names_rows: bool = False  # its cells are the headings of their rows
    css: str = ""
    formats: tuple[Format, ...] = ("html", "text", "markdown")


@dataclass(frozen=True)
class Table:
    """Rows of cells. A column may be given by its title alone. Text leaves out columns that are empty."""

    columns: Sequence[Column | str]
    rows: Sequence[Sequence[Inline | Folded]]
    _: KW_ONLY
    css: str = "rl-sheet"  # the default is compact, and keeps its titles in sight
    scrolls: bool = True  # HTML gives it a box of limited height
    plain_titles: Literal["ruled", "unruled", "none"] = "ruled"  # in text that goes to no terminal

    def shown_in(self, target: Format) -> tuple[list[Column], list[list[Inline | Folded]]]:
        """Return the columns that the format `target` shows, and the rows with only their cells."""
        columns = [
            Column(column, wraps=True) if isinstance(column, str) else column for column in self.columns
        ]
        kept = [index for index, column in enumerate(columns) if target in column.formats]
        return [columns[index] for index in kept], [[row[index] for index in kept] for row in self.rows]


@dataclass(frozen=True)
class CodeBox:
    """Something to copy: a command, a snippet or a file. It is never wrapped or shortened."""

    text: str
    _: KW_ONLY
    language: str = "text"
    file_name: str = ""  # with one, HTML offers it for download
    paste_into: str | None = None  # makes it a command, for this shell or other place; "" is any shell


@dataclass(frozen=True)
class Log:
    """What a program printed. Where it is too long, both of its ends are kept."""

    text: str
    _: KW_ONLY
    is_evidence: bool = False
    most_lines: int | None = None  # in text
    most_characters: int | None = None  # in Markdown


@dataclass(frozen=True)
class Stack:
    """Blocks that belong together. Text sets no blank lines between them."""

    blocks: Sequence[Block]
    _: KW_ONLY
    css: str = ""
    indented: bool = False  # in text
    text_label: str = ""  # text starts with it, and indents the later lines by its length


@dataclass(frozen=True)
class Section:
    """Blocks under a heading, which is left out with them if they are empty. Text indents them."""

    title: Inline
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Folded:
    """Blocks that open on a click. Text leaves them out, unless it is to show them as a section."""

    title: Inline
    blocks: Sequence[Block]
    _: KW_ONLY
    is_open: bool = False
    in_text: bool = False


@dataclass(frozen=True)
class Card:
    """One of several things of a kind, such as a cause. HTML frames it and folds it; text shows all of it."""

    title: Inline
    blocks: Sequence[Block]
    _: KW_ONLY
    is_open: bool = False
    css: str = ""


@dataclass(frozen=True)
class Pictures:
    """PNG pictures side by side, each above its caption. Only HTML shows them.

    A page that is shared leaves them out, unless they are `shared`.
    """

    captioned: Sequence[tuple[bytes, str]]
    _: KW_ONLY
    shared: bool = False


@dataclass(frozen=True)
class RawHtml:
    """Finished HTML, such as the grid of verdicts. The other formats leave it out, as they do a figure."""

    html: Markup


@dataclass(frozen=True)
class NewOutput:
    """The start of another of a notebook's outputs, as after a figure."""


@dataclass(frozen=True)
class Only:
    """Blocks that only some formats show. A function in their place is called only if they are shown."""

    formats: tuple[Format, ...]
    blocks: Sequence[Block] | Callable[[], Iterable[Block]]


def in_html(*blocks: Block) -> Only:
    return Only(("html",), blocks)


def in_text(*blocks: Block) -> Only:
    return Only(("text",), blocks)


def in_markdown(*blocks: Block) -> Only:
    return Only(("markdown",), blocks)


def on_screen(*blocks: Block) -> Only:
    """Return blocks for a notebook and a terminal, which an issue leaves out."""
    return Only(("html", "text"), blocks)


def titled(title: str, *blocks: Block, caption: str = "") -> Stack:
    """Return blocks under a heading and a dim caption, which text does not indent."""
    return Stack([Heading(title), Paragraph(caption, dim=True), *blocks])


Block = Union[
    Banner,
    Heading,
    Paragraph,
    Bullets,
    Definitions,
    Table,
    CodeBox,
    Log,
    Stack,
    Section,
    Folded,
    Card,
    Figure,
    Pictures,
    RawHtml,
    NewOutput,
    Only,
]


def shown_in(blocks: Iterable[Block], target: Format) -> Iterator[Block]:
    """Yield the blocks that the format `target` shows, with each `Only` replaced by what it holds."""
    for block in blocks:
        if not isinstance(block, Only):
            yield block
        elif target in block.formats:
            yield from shown_in(block.blocks() if callable(block.blocks) else block.blocks, target)


def as_block(item: Inline | Stack) -> Block:
    """Return an item of a list, or a fact, as a block."""
    return item if isinstance(item, Stack) else Paragraph(item)
