"""A diagnosis as HTML and as text for a terminal."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.scan import is_quoted
from rocmlab.diagnosis.symptoms.next_command import BLANK
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.model.shell import rocmlab_command
from rocmlab.model.words import command, in_notebook, option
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
_USUAL = "What it usually is, in reports from AMD GPUs"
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
        word = "symptom" if self.symptom and not self.findings else ""
        return View(self.headline, (html,), finding=bool(self.findings), example=self.example, label=word)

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


def with_code(text: str) -> Markup:
    """What stands between backticks is shown as code."""
    parts = enumerate(text.split("`")) if text.count("`") % 2 == 0 else [(0, text)]
    return Markup().join(
        Markup("<code>{}</code>").format(part) if at % 2 else escape(part) for at, part in parts
    )


def _link(url: str) -> Markup:
    name = re.sub("/(issues|pull)/", "#", url.removeprefix("https://github.com/"))
    name = re.sub("/blob/.*/", ": ", name)
    return Markup('<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>').format(url, name)


def _next_step(symptom: Symptom) -> Action:
    does = (
        "Check the driver, the build of torch and a few operators on this GPU."
        if symptom.asks_doctor
        else "Run the program under watch, to find the guilty call and try workarounds."
    )
    blank = " Fill in its file's name." if BLANK in symptom.next else ""
    text = f"{does}{blank} If the program has a Python of its own, name it with {option('python', 'PATH')}."
    return Action(text, (symptom.next,), "a new cell" if in_notebook() else "", warning=symptom.warning)


def _symptom_leads(diagnosis: Diagnosis) -> bool:
    """Otherwise it follows the causes, and they say what to run."""
    return all(finding.severity == "warning" for finding in diagnosis.findings)


def _other_error(diagnosis: Diagnosis) -> str:
    """The first error, unless the symptom quotes it."""
    error = diagnosis.first_error or ""
    return "" if diagnosis.symptom and is_quoted(error, [diagnosis.symptom.evidence]) else error


def _numbers(diagnosis: Diagnosis) -> str:
    """A certain cause hides the symptom, but not what its numbers show."""
    return diagnosis.symptom.numbers if diagnosis.symptom and not diagnosis.open_symptom else ""


def commands_html(action: Action) -> Markup:
    """Each box says where its text is to be pasted."""
    boxes = {_SHELLS.get(action.shell, action.shell): "\n".join(action.commands), "Python": action.python}
    if in_notebook() and action.commands == (rocmlab_command("doctor", shell=action.shell),):
        boxes = {"a new cell": "import rocmlab\n\nrocmlab.doctor()", "Python": action.python}
    return render("commands.html.j2", boxes=boxes, warning=action.warning)


def symptom_html(symptom: Symptom, *, opened: bool = False, leads_on: bool = False) -> Markup:
    """`leads_on` adds the command to run next."""
    return render(
        "symptom.html.j2",
        symptom=symptom,
        opened=opened,
        step=_next_step(symptom) if leads_on else None,
        usual=_USUAL,
        marked=with_code,
        commands_html=commands_html,
        link=_link,
    )


def diagnosis_html(diagnosis: Diagnosis, compact: bool = False, example: bool = False) -> Markup:
    """`compact` is for a failed case in a run: no banner, and every finding folded to its title."""
    symptom, leads = None if compact else diagnosis.open_symptom, _symptom_leads(diagnosis)
    return render(
        "diagnosis.html",
        symptom=symptom_html(symptom, opened=leads, leads_on=leads or not diagnosis.settle)
        if symptom
        else "",
        symptom_leads=bool(symptom) and leads,
        error=_other_error(diagnosis),
        numbers=_numbers(diagnosis),
        link=_link,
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


def action_lines(action: Action, width: int, lead: str, after: str = "") -> Iterator[_Line]:
    yield from _prose(f"{action.text} {after}", width, lead)
    yield from _prose(action.warning and f"Careful: {action.warning}", width, " " * len(lead), "bold yellow")
    for line in (*action.commands, *action.python.splitlines()):
        yield "       " + line, "cyan"


def symptom_lines(symptom: Symptom, width: int, *, leads_on: bool = False) -> Iterator[_Line]:
    yield from _prose(f"{symptom.title} [{symptom.id}, symptom]", width, "", "bold yellow")
    yield from _quoted(symptom.evidence)
    yield from _prose(f"{symptom.meaning} {symptom.numbers}", width)
    if symptom.usually:
        yield f"\n{_USUAL}", "bold"
    for note in symptom.usually:
        yield from _prose(note, width, "  - ")
    if leads_on:
        yield "\nNext", "bold"
        yield from action_lines(_next_step(symptom), width, "  ")


def _finding(finding: Finding, width: int, *, sources: bool) -> Iterator[_Line]:
    for lines in finding.evidence:
        yield from _quoted(lines)
    yield from _prose(finding.cause, width)
    yield "\nFixes", "bold"
    for number, fix in enumerate(finding.fixes, 1):
        language = "; in Python" if fix.python else f"; in {fix.shell}" if fix.commands else ""
        yield from action_lines(fix, width, f"  {number}. ", f"[{fix.status}{language}]")
        yield from _prose(fix.note, width, "     ", "dim")
    yield "\nCheck that it worked", "bold"
    yield from action_lines(finding.verify, width, "  ")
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
    yield from _prose(_numbers(diagnosis), width, "")
    symptom, leads = diagnosis.open_symptom, _symptom_leads(diagnosis)
    if error := _other_error(diagnosis):
        yield "\nThe first error", "bold"
        yield from _quoted(error)
        yield from _prose("" if symptom else _no_match_advice(), width, style="dim")
    told = (
        [("", ""), *symptom_lines(symptom, width, leads_on=leads or not diagnosis.settle)] if symptom else []
    )
    yield from told if leads else ()
    yield from _causes(diagnosis, width, compact=compact)
    yield from () if leads else told


def _causes(diagnosis: Diagnosis, width: int, *, compact: bool) -> Iterator[_Line]:
    if diagnosis.settle:
        yield "\nTo be sure", "bold"
        yield from action_lines(diagnosis.settle, width, "  ")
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
        yield from action_lines(finding.fixes[0], width, "  Fix: ", f"[{finding.fixes[0].status}]")
