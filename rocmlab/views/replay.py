"""A log's commands, as a list of cases."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from rocmlab.diagnosis.library_commands.layers import SkippedCommand
from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.model.case import Case
from rocmlab.views.blocks import (
    Banner,
    Block,
    CodeBox,
    Column,
    Folded,
    Only,
    Paragraph,
    Section,
    Stack,
    Table,
    monospace,
    prose,
)
from rocmlab.views.document import Document, Documented
from rocmlab.views.phrases import count
from rocmlab.views.ranking import MOST_ROWS, describe_case
from rocmlab.views.remarks import EXAMPLE_LOG

_CALLS = Column("calls", figures=True)


@dataclass(frozen=True, repr=False)
class Listing(Documented):
    """The distinct `cases` of a log with their `counts`, and the commands that were `skipped`."""

    cases: tuple[Case, ...]
    counts: tuple[int, ...]
    skipped: tuple[SkippedCommand, ...]
    notes: tuple[str, ...]

    @property
    def headline(self) -> str:
        rest = f"; {count(len(self.skipped), 'command')} cannot be replayed" if self.skipped else ""
        return f"{count(len(self.cases), 'distinct case')} in {count(sum(self.counts), 'call')}{rest}."

    def __repr__(self) -> str:
        return f"<Listing: {self.headline}>"

    def to_dict(self) -> dict[str, Any]:
        return {
            "cases": [case.to_json() for case in self.cases],
            "counts": list(self.counts),
            "commands": [library_commands(case) for case in self.cases],
            "skipped": [asdict(command) for command in self.skipped],
            "notes": list(self.notes),
        }

    def document(self) -> Document:
        return listing_document(self)


def listing_document(listing: Listing) -> Document:
    """Return a log's cases with their commands. HTML has the commonest; text has all, in the log's order."""
    example = EXAMPLE_LOG in listing.notes
    blocks: list[Block] = [
        Banner(listing.headline, remarks=listing.notes, example=example, text_layout="last"),
        Only(("html",), lambda: _tables(listing)),
        Only(("text",), lambda: [_every_command(listing)]),
    ]
    return Document(listing.headline, blocks, example=example)


def _commands(case: Case) -> str:
    return "\n".join(library_commands(case))


def _tables(listing: Listing) -> list[Block]:
    commonest = sorted(zip(listing.cases, listing.counts), key=lambda pair: -pair[1])[:MOST_ROWS]
    cases = [
        (f"{calls:,}", Folded(describe_case(case), [CodeBox(_commands(case))])) for case, calls in commonest
    ]
    skipped = [
        (str(entry.count), monospace(entry.command), entry.reason) for entry in listing.skipped[:MOST_ROWS]
    ]
    return [
        Table((_CALLS, Column("case; open it for its commands", css="rl-opens")), cases, css=""),
        _left_out(len(listing.cases) - len(cases), "cases"),
        Section("Not replayed", [Table((_CALLS, "command", "reason"), skipped, css="")]),
        _left_out(len(listing.skipped) - len(skipped), "skipped"),
    ]


def _left_out(number: int, attribute: str) -> Paragraph:
    return Paragraph(prose(f"{number} more are in `.{attribute}`." if number else ""), dim=True)


def _every_command(listing: Listing) -> Stack:
    entries = [
        (calls, describe_case(case), _commands(case)) for case, calls in zip(listing.cases, listing.counts)
    ]
    entries += [(entry.count, f"not replayed: {entry.reason}", entry.command) for entry in listing.skipped]
    return Stack(
        [
            Stack([Paragraph(name), CodeBox(commands, paste_into="")], text_label=f"{calls:>6,}  ")
            for calls, name, commands in entries
        ]
    )
