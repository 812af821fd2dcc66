"""The summary at the top of an exported notebook: the user's results, worst first, then the examples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel

from rocmlab.model.status import Status
from rocmlab.views.view import render

STOPPED = "! stopped"
_STATE_WORDS = {"serious": "✗ finding", "incomplete": "? incomplete", "minor": "≈ minor"}
_WORST_FIRST = (STOPPED, *_STATE_WORDS.values())


class SummaryEntry(BaseModel):
    """One line of the summary: a `View.summary`, read back from a notebook. `View` explains the fields."""

    headline: str
    finding: bool = False
    machine: str = ""
    minor: bool = False
    gaps: tuple[str, ...] = ()
    caveat: str = ""
    example: bool = False
    label: str = ""
    anchor: str = ""  # the id of its output on the page

    @property
    def overall_status(self) -> Status:
        return Status(self.finding, self.minor, self.gaps)

    @property
    def word(self) -> str:
        """What its badge says."""
        if self.example:
            return "example"
        return self.label or _STATE_WORDS.get(self.overall_status.state, "note")

    @property
    def tone(self) -> str:
        """The colour of its badge, as a class of base.css."""
        if self.word == STOPPED:
            return "warn"
        if self.example or self.label or self.overall_status.state not in _STATE_WORDS:
            return "plain"
        return self.overall_status.tone


def view_summaries(metadata: Any) -> Any:
    """Return each `View.summary` in what rocmlab put in an output's metadata. A widget keeps several."""
    return metadata.get("kept", [metadata])


def entries_of(metadata: Any, anchor: str) -> list[SummaryEntry]:
    """Return the entries of one output, from what rocmlab put in its metadata."""
    summaries = view_summaries(metadata)
    entries = [SummaryEntry.model_validate({**summary, "anchor": anchor}) for summary in summaries]
    return [entry for entry in entries if entry.headline]


def stopped_entry(why: str, anchor: str = "") -> SummaryEntry:
    """Return the entry that says that the notebook did not run to its end."""
    headline = f"The notebook did not finish: {why}"
    return SummaryEntry(
        headline=headline, gaps=("the notebook did not finish",), label=STOPPED, anchor=anchor
    )


def worst_first(entries: Iterable[SummaryEntry]) -> list[SummaryEntry]:
    """Return the entries in the summary's order. A result that is shown twice is listed once."""
    distinct: dict[str, SummaryEntry] = {}
    for entry in entries:
        distinct.setdefault(repr(entry.model_dump(exclude={"anchor"})), entry)
    return sorted(distinct.values(), key=_rank)


def _rank(entry: SummaryEntry) -> tuple[bool, int, bool]:
    """Return a sort key: what is wrong, then steps such as a workaround, then notes, then examples."""
    severity = _WORST_FIRST.index(entry.word) if entry.word in _WORST_FIRST else len(_WORST_FIRST)
    return entry.example, severity, not entry.label


def notebook_status(entries: Iterable[SummaryEntry]) -> Status:
    """Return what the entries add up to. The finding of an example does not count."""
    own = [entry for entry in entries if not entry.example]
    findings = [entry for entry in own if entry.finding]
    only_minor = bool(findings) and all(entry.minor for entry in findings)
    gaps = tuple(dict.fromkeys(gap for entry in own for gap in entry.gaps))
    return Status(bool(findings), only_minor, gaps)


def summary_lines(entries: Sequence[SummaryEntry]) -> list[str]:
    """Return the summary for a terminal, which may not have the badges' symbols."""
    lines = [f"{entry.word.lstrip('✗?≈! ')}: {entry.headline}" for entry in entries]
    if notice := _no_results_notice(entries):
        lines.insert(0, notice)
    return lines


def summary_html(entries: Sequence[SummaryEntry], remarks: Sequence[str]) -> Markup:
    """Return the summary for a page. `remarks` end it, and say how the page came about."""
    own = [entry for entry in entries if not entry.example]
    return render(
        "export_summary.html.j2",
        own=own,
        nothing=_no_results_notice(entries),
        examples=[entry for entry in entries if entry.example],
        machines=_distinct_machines(own),
        caveats=dict.fromkeys(entry.caveat for entry in own if entry.caveat),
        remarks=remarks,
    )


def _no_results_notice(entries: Sequence[SummaryEntry]) -> str:
    """Return the sentence for a notebook with no result of the user's own, and nothing for any other."""
    if not entries:
        return "This notebook holds no result from rocmlab."
    if all(entry.example for entry in entries):
        return "This notebook holds only examples."
    return ""


def _distinct_machines(entries: Sequence[SummaryEntry]) -> list[str]:
    """Return the entries' machines, without any description that is only a part of another."""
    names = {entry.machine for entry in entries if entry.machine}
    return [name for name in names if not any(name in other for other in names - {name})]
