"""A diagnosis as HTML and as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup

from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.model.words import command, in_notebook
from rocmlab.views.view import Displayed, View, render

if TYPE_CHECKING:
    from rich.console import Console

VERSION_VERDICTS = {
    True: "Your version should have this fix.",
    False: "Your version does not have this fix.",
    None: "",
}
_CONFIDENCE = {"high": "high confidence", "medium": "medium confidence", "low": "candidate"}
_SHELLS = {"powershell": "PowerShell"}
_AS_A_CELL = {("rocmlab doctor --python <your python>",): "import rocmlab\n\nrocmlab.doctor()"}
_WIDEST = 110  # columns of prose that stay readable

_Line = tuple[str, str]  # text and its rich style


@dataclass(frozen=True, repr=False)
class LogDiagnosis(Diagnosis, Displayed):
    """A diagnosis that shows itself in a notebook."""

    example: bool = False  # the log is one of rocmlab's

    @classmethod
    def of(cls, diagnosis: Diagnosis, example: bool = False) -> LogDiagnosis:
        return cls(**{"example": example, **vars(diagnosis)})

    def view(self) -> View:
        html = diagnosis_html(self, example=self.example)
        return View(self.headline, (html,), finding=bool(self.findings), example=self.example)

    def __str__(self) -> str:
        return "\n".join(text for text, _ in _lines(self, _WIDEST, compact=False))


def label(finding: Finding) -> str:
    return "warning" if finding.severity == "warning" else _CONFIDENCE[finding.confidence]


def _no_match_advice() -> str:
    doctor = command("doctor").strip("`")
    return (
        "Nothing is guessed. If the fault is ROCm's, its cause may be on standard error, which a notebook"
        f" does not show: run the program from a terminal with 2>&1, or check the installation with {doctor}."
    )


def commands_html(action: Action) -> Markup:
    """Each box says where its text is to be pasted."""
    boxes = {_SHELLS.get(action.shell, action.shell): "\n".join(action.commands), "Python": action.python}
    if in_notebook() and action.commands in _AS_A_CELL:
        boxes = {"a new cell": _AS_A_CELL[action.commands]}
    return render("commands.html.j2", boxes=boxes)


def diagnosis_html(diagnosis: Diagnosis, compact: bool = False, example: bool = False) -> Markup:
    """`compact` is for a failed case in a run: no banner, and every finding folded to its title."""
    return render(
        "diagnosis.html",
        diagnosis=diagnosis,
        compact=compact,
        example=example,
        label=label,
        commands_html=commands_html,
        advice=_no_match_advice(),
        verdicts=VERSION_VERDICTS,
    )


def print_diagnosis(diagnosis: Diagnosis, console: Console | None = None, *, compact: bool = False) -> None:
    """The best finding in full and the others in brief; `compact` leaves out facts and sources."""
    from rich.console import Console
    from rich.text import Text

    console = console or Console()
    for text, style in _lines(diagnosis, min(console.width, _WIDEST), compact=compact):
        console.print(Text(text, style), soft_wrap=True)  # a wrapped command would not paste


def _prose(text: str, width: int, lead: str = "  ", style: str = "") -> Iterator[_Line]:
    wrapper = textwrap.TextWrapper(
        width, lead, " " * len(lead), break_long_words=False, break_on_hyphens=False
    )
    return ((line, style) for line in wrapper.wrap(text))


def _quoted(text: str) -> Iterator[_Line]:
    for line in text.splitlines():  # a stranger's log must not drive the terminal
        yield "  | " + "".join(c if c.isprintable() else " " for c in line), "yellow"


def _action(action: Action, width: int, lead: str, after: str = "") -> Iterator[_Line]:
    yield from _prose(f"{action.text} {after}", width, lead)
    for line in (*action.commands, *action.python.splitlines()):
        yield "       " + line, "cyan"


def _finding(finding: Finding, width: int, *, sources: bool) -> Iterator[_Line]:
    for lines in finding.evidence:
        yield from _quoted(lines)
    yield from _prose(finding.cause, width)
    yield "\nFixes", "bold"
    for number, fix in enumerate(finding.fixes, 1):
        language = "; in Python" if fix.python else f"; in {fix.shell}" if fix.commands else ""
        yield from _action(fix, width, f"  {number}. ", f"[{fix.status}{language}]")
        yield from _prose(fix.note, width, "     ", "dim")
    yield "\nCheck that it worked", "bold"
    yield from _action(finding.verify, width, "  ")
    if finding.fixed_in:
        yield "\nUpstream fix", "bold"
        yield from _prose(f"{finding.fixed_in} {VERSION_VERDICTS[finding.has_fix]}", width)
    if sources:
        yield "\nSources", "bold"
        yield from ((f"  {source}", "dim") for source in finding.sources)


def _lines(diagnosis: Diagnosis, width: int, *, compact: bool) -> Iterator[_Line]:
    yield from _prose(diagnosis.headline, width, "", "bold")
    if not compact:
        for name, value in (("Log", diagnosis.source), ("Machine", str(diagnosis.facts))):
            yield from _prose(value and f"{name}: {value}", width, "", "dim")
    if diagnosis.first_error:
        yield "\nThe first error", "bold"
        yield from _quoted(diagnosis.first_error)
        yield from _prose(_no_match_advice(), width, style="dim")
    if diagnosis.settle:
        yield "\nTo be sure", "bold"
        yield from _action(diagnosis.settle, width, "  ")
    undecided = len(diagnosis.candidates) > 1
    for rank, finding in enumerate(diagnosis.findings):
        colour = "red" if finding.severity == "error" else "yellow"
        yield "", ""
        yield from _prose(f"{finding.title} [{finding.id}, {label(finding)}]", width, "", f"bold {colour}")
        if rank == 0 and not undecided:
            yield from _finding(finding, width, sources=not compact)
            continue
        if finding.evidence and (rank == 0 or finding.evidence != diagnosis.findings[0].evidence):
            yield from _quoted(finding.evidence[0])
        yield from _prose(finding.cause, width)
        yield from _action(finding.fixes[0], width, "  Fix: ", f"[{finding.fixes[0].status}]")
