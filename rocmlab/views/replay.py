"""A log's commands, as a list of cases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from markupsafe import Markup

from rocmlab.diagnosis.driver.commands import library_commands
from rocmlab.diagnosis.driver.layers import Skipped
from rocmlab.model.case import Case
from rocmlab.views.ranking import MOST_ROWS, describe
from rocmlab.views.sharing import EXAMPLE_LOG
from rocmlab.views.summary import count
from rocmlab.views.view import Displayed, View, render


def _skipped_html(skipped: Sequence[Skipped]) -> Markup:
    return render("skipped.html.j2", skipped=skipped[:MOST_ROWS], hidden=len(skipped[MOST_ROWS:]))


@dataclass(frozen=True, repr=False)
class Listing(Displayed):
    """The distinct `cases` of a log with their `counts`, and the commands that were `skipped`."""

    cases: tuple[Case, ...]
    counts: tuple[int, ...]
    skipped: tuple[Skipped, ...]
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

    def view(self) -> View:
        shown = sorted(zip(self.cases, self.counts), key=lambda pair: -pair[1])[:MOST_ROWS]
        rows = [(describe(case), f"{calls:,}", "\n".join(library_commands(case))) for case, calls in shown]
        example = EXAMPLE_LOG in self.notes
        words = {"headline": self.headline, "remarks": self.notes, "example": example}
        top = render("banner.html.j2", tone="plain", machines=(), **words)
        table = render("listing.html.j2", rows=rows, hidden=len(self.cases) - len(rows))
        return View(self.headline, (top + table + _skipped_html(self.skipped),), example=example)
