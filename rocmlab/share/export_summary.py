"""What an exported notebook leads with: the user's own results, the worst first, and then the examples."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel

from rocmlab.model.state import Standing
from rocmlab.views.view import render

_WORDS = {"serious": "✗ finding", "incomplete": "? incomplete", "minor": "≈ minor"}
STOPPED = "! stopped"
# A notebook that an earlier release saved has these only in its prose.
_OLD_EXAMPLE = re.compile(r"This run comes with rocmlab\.|Log: the written example|log is a written example")
_OLD_LABELS = {"workaround": r"\d+ of \d+ changes? works?\.|.* is mended: ", "script": r"The script \(\d+"}


class Entry(BaseModel):
    """A `View.summary`, read back from a notebook."""

    headline: str
    finding: bool = False
    machine: str = ""
    minor: bool = False
    gaps: tuple[str, ...] = ()
    caveat: str = ""
    example: bool = False
    label: str = ""
    anchor: str = ""

    @property
    def badge(self) -> tuple[str, str]:
        """Its tone and its word."""
        whole = Standing(self.finding, self.minor, self.gaps)
        if self.example:
            return "plain", "example"
        if self.label:
            return "warn" if self.label == STOPPED else "plain", self.label
        return (whole.tone, _WORDS[whole.state]) if whole.state in _WORDS else ("plain", "note")


def entries_of(metadata: Any, html: str, anchor: str) -> list[Entry]:
    """Those of one output, from what rocmlab put in its metadata."""
    entries = []
    for summary in metadata.get("kept", [metadata]):
        entry = Entry.model_validate({**summary, "anchor": anchor})
        if "example" not in summary:
            entry.example = bool(_OLD_EXAMPLE.search(html))
            labels = (label for label, pattern in _OLD_LABELS.items() if re.match(pattern, entry.headline))
            entry.label = next(labels, "")
        entries.append(entry)
    return [entry for entry in entries if entry.headline]


def stopped(why: str, anchor: str = "") -> Entry:
    headline = f"The notebook did not finish: {why}"
    return Entry(headline=headline, gaps=("the notebook did not finish",), label=STOPPED, anchor=anchor)


def ordered(entries: Iterable[Entry]) -> list[Entry]:
    """A result that is shown twice is listed once."""
    distinct: dict[str, Entry] = {}
    for entry in entries:
        distinct.setdefault(repr(entry.model_dump(exclude={"anchor"})), entry)
    first = (STOPPED, *_WORDS.values())
    return sorted(
        distinct.values(), key=lambda e: (e.example, [e.badge[1] != word for word in first], not e.label)
    )


def standing(entries: Iterable[Entry]) -> Standing:
    """An example is nobody's finding."""
    own = [entry for entry in entries if not entry.example]
    found = [entry for entry in own if entry.finding]
    gaps = tuple(dict.fromkeys(gap for entry in own for gap in entry.gaps))
    return Standing(bool(found), bool(found) and all(entry.minor for entry in found), gaps)


def _nothing(entries: Sequence[Entry]) -> str:
    if all(entry.example for entry in entries):
        return f"This notebook holds {'only examples' if entries else 'no result from rocmlab'}."
    return ""


def lines(entries: Sequence[Entry]) -> list[str]:
    """For a terminal, which may not have the symbols."""
    rows = [f"{entry.badge[1].lstrip('✗?≈! ')}: {entry.headline}" for entry in entries]
    return list(filter(None, (_nothing(entries), *rows)))


def lead_html(entries: Sequence[Entry], remarks: Sequence[str]) -> Markup:
    own = [entry for entry in entries if not entry.example]
    named = {entry.machine for entry in own}
    return render(
        "lead.html.j2",
        own=own,
        nothing=_nothing(entries),
        examples=[entry for entry in entries if entry.example],
        machines=[name for name in named if name and not any(name in other for other in named - {name})],
        caveats=dict.fromkeys(entry.caveat for entry in own if entry.caveat),
        remarks=remarks,
    )
