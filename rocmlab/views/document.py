"""A result, written once as blocks, for a notebook, a terminal and an issue.

A new kind of result is one function that returns a `Document`, and a result class that is `Documented`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from rocmlab.model.status import Status
from rocmlab.views.as_html import to_parts
from rocmlab.views.as_text import print_blocks, to_text
from rocmlab.views.blocks import Block
from rocmlab.views.view import Displayed, View

READABLE_WIDTH = 110  # columns, for a document that is mostly prose


@dataclass(frozen=True)
class Document:
    """A result's blocks, and what they add up to. `View` explains the fields that it shares."""

    headline: str
    blocks: Sequence[Block]
    overall_status: Status = field(default_factory=Status)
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
            finding=self.overall_status.finding,
            machine=self.machine,
            minor=self.overall_status.minor,
            gaps=self.overall_status.gaps,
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
