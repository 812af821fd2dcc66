"""An outcome, written once as blocks, for a notebook, a terminal and an issue.

A new kind of outcome is one function that returns a `Document`, and a result class that is `Documented`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Union

from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.state import Standing
from rocmlab.views.as_html import to_parts
from rocmlab.views.as_text import print_blocks, to_text
from rocmlab.views.blocks import Block, Figure, RawHtml
from rocmlab.views.view import Displayed, Part, View, render

READABLE_WIDTH = 110  # columns, for a document that is mostly prose


@dataclass(frozen=True)
class Document:
    """An outcome's blocks, and what they add up to. `View` explains the fields that it shares."""

    headline: str
    blocks: Sequence[Block]
    standing: Standing = field(default_factory=Standing)
    _: KW_ONLY
    machine: str = ""
    caveat: str = ""
    example: bool = False
    label: str = ""
    command_lines: tuple[tuple[str, ...], ...] = ()
    text_width: int | None = None  # prose is wrapped at this even where no terminal asks for it

    def view(self) -> View:
        """Return it as HTML and figures, for a notebook or a page."""
        return View(
            self.headline,
            to_parts(self.blocks),
            finding=self.standing.finding,
            machine=self.machine,
            minor=self.standing.minor,
            gaps=self.standing.gaps,
            caveat=self.caveat,
            example=self.example,
            label=self.label,
            command_lines=self.command_lines,
        )

    def text(self) -> str:
        """Return it as plain text, without control codes."""
        return to_text(self.blocks, self.text_width)

    def print(self) -> None:
        """Print it: in colour and fitted to a terminal, or as plain text to a pipe."""
        print_blocks(self.blocks, self.text_width)


class Documented(Displayed):
    """A result that says all that it has to say in its `document`."""

    def document(self) -> Document:
        raise NotImplementedError

    def view(self) -> View:
        return self.document().view()


# TEMPORARY: all that follows. The studies should write blocks, and call views.run.run_document_of.
_SYMBOLS = {"good": "✓ ", "bad": "✗ ", "warn": "! ", "odd": "✸ ", "minor": "≈ ", "plain": ""}


class Badge(NamedTuple):
    text: str
    tone: str = "plain"
    link: str = ""


Cell = Union[str, Badge]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    caption: str = ""
    code: str = ""
    folded: bool = False  # it opens on a click, and the text leaves it out


@dataclass(frozen=True)
class Sheet:
    headline: str
    remarks: Sequence[str]
    parts: Sequence[Table | Figure]
    lists_causes: bool = False  # so the text need not end with them


def verdict(result: Result) -> Badge:
    from rocmlab.views.labels import MARKS

    return Badge(result.shown, MARKS[result.shown].tone)


def time_of(result: Result | None) -> str:
    from rocmlab.views.summary import micros

    return micros(result.latency.median_us) if result and result.latency else "-"


def variables_of(result: Result) -> str:
    return result.case.label(result.case.env)


def _plain(cell: Cell) -> str:
    text = cell if isinstance(cell, str) else cell.text
    return " ".join(text.split()).replace("µ", "u")


def _text_table(table: Table) -> Iterator[str]:
    yield from (_plain(line) for line in (table.title, table.caption) if line)
    if table.rows:
        rows = [[_plain(cell) for cell in row] for row in (table.columns, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        rows.insert(1, ["-" * width for width in widths])
        links = ["", "", *("".join(c.link for c in row if isinstance(c, Badge)) for row in table.rows)]
        for row, link in zip(rows, links):
            yield f"{'  '.join(map(str.ljust, row, widths)).rstrip()} {link}".rstrip()
    if table.code:
        yield table.code.rstrip()


def sheet_text(run: RunRecord, sheet: Sheet) -> str:
    from rocmlab.investigation.analysis.groups import by_cause
    from rocmlab.views.as_markdown import fenced
    from rocmlab.views.headlines import with_gaps as qualified
    from rocmlab.views.redaction import redactor_for
    from rocmlab.views.run import machine_lines

    blocks = ["\n".join(map(_plain, (qualified(run, sheet.headline), *machine_lines(run), *sheet.remarks)))]
    blocks += [
        "\n".join(_text_table(part)) for part in sheet.parts if isinstance(part, Table) and not part.folded
    ]
    for group in () if sheet.lists_causes else by_cause(run):
        first = group.results[0]
        blocks.append(f"{_plain(group.title)}\n  {_plain(f'{first.case.label()}: {first.message}')}")
    body = redactor_for(run)("\n\n".join(blocks))
    return fenced(body)


def sheet_view(run: RunRecord, sheet: Sheet) -> View:
    from rocmlab.views.run import run_document_of

    parts: list[Part] = [
        render("sheet.html.j2", table=part, marks=_SYMBOLS) if isinstance(part, Table) else part
        for part in sheet.parts
    ]
    blocks = [part if isinstance(part, dict) else RawHtml(part) for part in parts]
    return run_document_of(run, sheet.headline, sheet.remarks, blocks).view()
