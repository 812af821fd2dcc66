"""Blocks as HTML, for a notebook or a page. The classes are those of the style sheets in templates/."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator

from markupsafe import Markup, escape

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
    NewOutput,
    Paragraph,
    Pictures,
    RawHtml,
    Section,
    ShareBar,
    Span,
    Stack,
    Table,
    atoms_of,
    shown_in,
)
from rocmlab.views.view import LAB_ONLY, Part, code

_BADGE_SYMBOLS = {"good": "✓", "bad": "✗", "warn": "!", "odd": "✸", "minor": "≈"}
_BANNER_SYMBOLS = {"good": "✓", "bad": "✗", "minor": "≈"}
_SPAN_TAGS = {
    "strong": ("b", ""),
    "dim": ("span", "rl-dim"),
    "aside": ("div", "rl-dim"),
    "code": ("code", ""),
}
_SHORT_CELL = 16  # characters; a cell of a sheet that has no more is never wrapped
_NOTHING = Markup()
_NEWLINE = Markup("\n")  # it keeps the words of neighbouring elements apart for whatever reads only the text


def to_html(blocks: Iterable[Block]) -> Markup:
    """Return blocks as one piece of HTML. Figures are left out; `to_parts` keeps them."""
    return _NEWLINE.join(filter(None, map(_block, shown_in(blocks, "html"))))


def to_parts(blocks: Iterable[Block]) -> tuple[Part, ...]:
    """Return blocks as a notebook's outputs: each figure, and the HTML between the figures."""
    parts: list[Part] = []
    waiting: list[Block] = []
    for block in (*_unstacked(blocks), NewOutput()):
        if not isinstance(block, (dict, NewOutput)):
            waiting.append(block)
            continue
        if html := to_html(waiting):
            parts.append(html)
        waiting = []
        if isinstance(block, dict):
            parts.append(block)
    return tuple(parts)


def _unstacked(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks, with each stack that has no box of its own replaced by what it holds."""
    for block in shown_in(blocks, "html"):
        if isinstance(block, Stack) and not block.css:
            yield from _unstacked(block.blocks)
        else:
            yield block


def _element(tag: str, content: str, *classes: str, **attributes: str) -> Markup:
    """Return an element without its empty attributes. `content` is escaped, unless it is Markup."""
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    written = "".join(f' {name}="{escape(value)}"' for name, value in attributes.items() if value)
    return Markup(f"<{tag}{written}>{escape(content)}</{tag}>")


def _unless_empty(tag: str, content: str, *classes: str, **attributes: str) -> Markup:
    return _element(tag, content, *classes, **attributes) if content else _NOTHING


def _with_code(text: str) -> Markup:
    """Return text with what stands between backticks as code, provided that the backticks pair up."""
    if text.count("`") % 2:
        return escape(text)
    pieces = enumerate(text.split("`"))
    return _NOTHING.join(_element("code", piece) if index % 2 else piece for index, piece in pieces)


def _span(span: Span) -> Markup:
    if span.style == "prose":
        return _with_code(span.text)
    if span.style not in _SPAN_TAGS and not span.tooltip:
        return escape(span.text)
    tag, css = _SPAN_TAGS.get(span.style, ("span", ""))
    return _unless_empty(tag, span.text, css, title=span.tooltip)


def _atom(atom: Atom) -> Markup:
    if isinstance(atom, Span):
        return _span(atom)
    if isinstance(atom, Badge):
        symbol = _BADGE_SYMBOLS.get(atom.tone, "") if atom.symbol is None else atom.symbol
        return _element("span", f"{symbol} {atom.text}".lstrip(), "rl-badge", f"rl-{atom.tone}")
    if isinstance(atom, Link):
        return _element("a", atom.text, href=atom.url, target="_blank", rel="noopener noreferrer")
    if isinstance(atom, ShareBar):
        return _element("div", "", style=f"width: {100 * atom.fraction:.1f}%")
    return escape(atom)


def _line(line: Inline) -> Markup:
    return _NOTHING.join(map(_atom, atoms_of(line, "html")))


def _sentence(line: Inline) -> Markup:
    """Return a line of a banner, where all plain text is taken for prose."""
    atoms = atoms_of(line, "html")
    return _NOTHING.join(_with_code(atom) if isinstance(atom, str) else _atom(atom) for atom in atoms)


def _item(item: Inline | Stack | Folded) -> Markup:
    return _block(item) if isinstance(item, (Stack, Folded)) else _line(item)


def _banner(banner: Banner) -> Markup:
    pieces = []
    if banner.example:
        badge = _atom(Badge("Example"))
        pieces.append(_element("div", badge + " " + banner.example_note) if banner.example_note else badge)
    symbol = _BANNER_SYMBOLS.get(banner.tone, "")
    pieces.append(_element("strong", f"{symbol} " + _sentence(banner.headline)))
    pieces.append(to_html(banner.details))
    pieces += [_unless_empty("div", _sentence(remark)) for remark in banner.remarks]
    pieces += [_unless_empty("div", _line(machine), "rl-dim") for machine in banner.machines]
    content = _NEWLINE.join(filter(None, pieces))
    return _element("div", content, "rl-banner", f"rl-{banner.tone}", banner.css, role="status")


def _paragraph(paragraph: Paragraph) -> Markup:
    dim = "rl-dim" if paragraph.dim else ""
    warning = "rl-careful" if paragraph.warning else ""
    return _unless_empty("p", _line(paragraph.text), dim, warning, paragraph.css)


def _cell(table: Table, column: Column, cell: Inline | Folded) -> Markup:
    if column.names_rows:
        return _element("th", _item(cell), scope="row")
    width = ""
    if table.css == "rl-sheet" and isinstance(cell, str):
        width = "rl-short" if len(cell) <= _SHORT_CELL else "rl-long"
    return _element("td", _item(cell), "rl-number" if column.figures else "", column.css, width)


def _table(table: Table) -> Markup:
    columns, rows = table.shown_in("html")
    if not rows:
        return _NOTHING
    head = _NOTHING
    if any(_line(column.title) for column in columns):
        titles = (
            _element("th", _line(column.title), "rl-number" if column.figures else "") for column in columns
        )
        head = _element("thead", _element("tr", _NEWLINE.join(titles)))
    lines = []
    for row in rows:
        cells = (_cell(table, column, cell) for column, cell in zip(columns, row))
        lines.append(_element("tr", _NEWLINE.join(cells)))
    html = _element("table", head + _element("tbody", _NEWLINE.join(lines)), table.css)
    return _element("div", html, "rl-scroll") if table.scrolls else html


def _code(block: CodeBox) -> Markup:
    if not block.text:
        return _NOTHING
    box = code(block.text, block.file_name)
    return _element("div", box, "rl-command", **{"data-shell": block.paste_into}) if block.paste_into else box


def _pictures(block: Pictures) -> Markup:
    figures = (
        Markup(
            '<figure><img src="data:image/png;base64,{0}" alt="{1}"><figcaption>{1}</figcaption></figure>'
        ).format(base64.b64encode(png).decode(), caption)
        for png, caption in block.captioned
    )
    return _unless_empty("div", _NEWLINE.join(figures), "rl-pictures", "" if block.shared else LAB_ONLY)


def _details(title: Inline, body: Markup, is_open: bool, css: str = "") -> Markup:
    start = Markup('<details class="{}"').format(css.strip()) if css else Markup("<details")
    summary = _element("summary", _line(title))
    return Markup("{}{}>{}\n{}</details>").format(start, " open" if is_open else "", summary, body)


def _block(block: Block) -> Markup:
    if isinstance(block, Banner):
        return _banner(block)
    if isinstance(block, Heading):
        return _unless_empty("h3" if block.major else "h4", _line(block.text), block.css)
    if isinstance(block, Paragraph):
        return _paragraph(block)
    if isinstance(block, Bullets):
        items = _NEWLINE.join(_unless_empty("li", _item(item)) for item in block.items)
        return _unless_empty("ol" if block.numbered else "ul", items)
    if isinstance(block, Definitions):
        entries = (_element("dt", label) + _element("dd", _item(fact)) for label, fact in block.entries)
        return _unless_empty("dl", _NEWLINE.join(entries))
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, CodeBox):
        return _code(block)
    if isinstance(block, Log):
        return _unless_empty("pre", block.text, "rl-evidence" if block.is_evidence else "")
    if isinstance(block, Stack):
        body = to_html(block.blocks)
        return _unless_empty("div", body, block.css) if block.css else body
    if isinstance(block, Section):
        body = to_html(block.blocks)
        return _block(Heading(block.title)) + _NEWLINE + body if body else _NOTHING
    if isinstance(block, Folded):
        body = to_html(block.blocks)
        return _details(block.title, body, block.is_open) if body else _NOTHING
    if isinstance(block, Card):
        return _details(block.title, to_html(block.blocks), block.is_open, f"rl-card {block.css}")
    if isinstance(block, Pictures):
        return _pictures(block)
    if isinstance(block, RawHtml):
        return block.html
    return _NOTHING
