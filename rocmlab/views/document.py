"""What a study has to say, once, for both a notebook and a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union

from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views.labels import MARKS
from rocmlab.views.markdown import backticks
from rocmlab.views.run import banner_of, machine_lines, view_of
from rocmlab.views.sharing import redactor_for
from rocmlab.views.summary import micros, qualified
from rocmlab.views.view import Figure, Part, View, render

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
    return Badge(result.shown, MARKS[result.shown].tone)


def time_of(result: Result | None) -> str:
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
    blocks = ["\n".join(map(_plain, (qualified(run, sheet.headline), *machine_lines(run), *sheet.remarks)))]
    blocks += [
        "\n".join(_text_table(part)) for part in sheet.parts if isinstance(part, Table) and not part.folded
    ]
    for group in () if sheet.lists_causes else by_cause(run):
        first = group.results[0]
        blocks.append(f"{_plain(group.title)}\n  {_plain(f'{first.case.label()}: {first.message}')}")
    body = redactor_for(run)("\n\n".join(blocks))
    fence = backticks(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def sheet_view(run: RunRecord, sheet: Sheet) -> View:
    top = banner_of(run, sheet.headline, sheet.remarks)
    parts: list[Part] = [
        render("sheet.html.j2", table=part, marks=_SYMBOLS) if isinstance(part, Table) else part
        for part in sheet.parts
    ]
    return view_of(run, sheet.headline, [top, *parts])
