"""Tables. A terminal gets one that fits its width; a pipe gets each row whole, on one line."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rocmlab.model.words import plain_signs, printable

_GAP = 2
_NARROWEST = 16  # of a column that wraps


class Column(NamedTuple):
    title: str = ""
    figures: bool = False  # set to the right
    wraps: bool = False
    styles: Mapping[str, str] = {}  # rich's, by a cell's text; "" stands for any other


def _cell(text: str) -> str:
    plain = plain_signs(text.replace(" · ", " ")).replace("\n", " ").replace("\t", " ")
    return printable(plain, ascii_only="utf" not in (sys.stdout.encoding or "utf").lower())


def _print_fitted(columns: Sequence[Column], rows: Sequence[Sequence[str]], indent: int) -> bool:
    """False if the terminal is too narrow: rich would cut the figures."""
    from rich.box import SIMPLE_HEAD
    from rich.cells import cell_len
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    console, titled = Console(), any(column.title for column in columns)
    box = SIMPLE_HEAD if titled else None
    gap = (0, _GAP - 1 if box else _GAP, 0, 0)
    table = Table(box=box, show_header=titled, show_edge=False, pad_edge=False, padding=gap)
    needed = indent
    for column, cells in zip(columns, zip(*rows)):
        widest = max(map(cell_len, (column.title, *cells)))
        needed += _GAP + (min(widest, _NARROWEST) if column.wraps else widest)
        table.add_column(
            column.title,
            justify="right" if column.figures else "left",
            no_wrap=not column.wraps,
            overflow="fold",
        )
    for row in rows:
        styles = (c.styles.get(text, c.styles.get("", "")) for c, text in zip(columns, row))
        table.add_row(*map(Text, row, styles))
    if needed > console.width:
        return False
    console.print(Padding(table, (0, 0, 0, indent), expand=False))
    return True


def print_table(
    columns: Sequence[Column], rows: Iterable[Sequence[str]], indent: int = 0, always_titled: bool = False
) -> None:
    """Columns that are empty in every row are left out. A pipe gets the titles only if `always_titled`."""
    kept = [pair for pair in zip(columns, zip(*([*map(_cell, row)] for row in rows))) if any(pair[1])]
    columns, body = [column for column, _ in kept], list(zip(*(cells for _, cells in kept)))
    if not body or (sys.stdout.isatty() and _print_fitted(columns, body, indent)):
        return
    lines = [tuple(column.title for column in columns), *body] if always_titled else body
    widths = [max(map(len, cells)) for cells in zip(*lines)]
    for line in lines:
        cells = (text.rjust(n) if c.figures else text.ljust(n) for c, text, n in zip(columns, line, widths))
        print(" " * indent + (" " * _GAP).join(cells).rstrip())
