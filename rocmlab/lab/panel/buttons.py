"""The buttons below a panel's selected case. A new one is a function here, and an entry in `BUTTONS`.

A button's function runs in a thread of the panel. It reports its progress through `engine.activity`, obeys
`press.stop`, and raises LabError to refuse. What differs between operators and programs is a method of
`Subject`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from markupsafe import Markup

from rocmlab.api.compare import compare
from rocmlab.api.load import RECORDED
from rocmlab.api.results import Capture, Run
from rocmlab.engine.outputs import write_under_free_name
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.capture.steps import capture_session
from rocmlab.investigation.program.program import program_of, split_arguments
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.repro.script import script
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.lab.panel.selection import ShrunkCase
from rocmlab.lab.panel.subjects import ButtonPress, OperatorSubject, ProgramSubject, Subject, require_call
from rocmlab.views.capture_notes import CAPTURE_WORDING
from rocmlab.views.script import script_document
from rocmlab.views.shrink import shrink_document
from rocmlab.views.view import View, code


@dataclass(frozen=True)
class OtherRun:
    """A run that takes the place of the toggles and their run."""

    run: Run
    title: str
    python_code: str


ButtonOutput = View | ShrunkCase | OtherRun  # a View is shown below the buttons


@dataclass(frozen=True)
class PanelButton:
    """One entry of the table of buttons."""

    name: str
    action: Callable[[Any, ButtonPress], ButtonOutput]  # it gets the subject, which is an `offered_for`
    about: str  # its tooltip
    about_for_program: str = ""  # where that is another
    offered_for: type = Subject
    against_eager: bool = False  # it is also offered where compiled functions are compared with eager
    needs_finding: bool = False
    field: str = ""  # what its text field asks for, if it has one
    field_is_optional: bool = False
    is_about_run: bool = False  # its output is about the whole run, and not the selected case


def _save_in_folder(name: str, text: str) -> Markup:
    """Write a file into the notebook's folder, under a name that is free, and return a line that says so."""
    path = write_under_free_name(name, text)
    return Markup("<p>Saved as <code>{}</code> in the notebook's folder.</p>").format(path.name)


def _workaround(subject: Subject, press: ButtonPress) -> View:
    return subject.search_workarounds(press)


def _investigate(subject: ProgramSubject, press: ButtonPress) -> View:
    return subject.investigate(press)


def _shrink(subject: OperatorSubject, press: ButtonPress) -> View | ShrunkCase:
    require_call(press.result)
    shrunk = shrink(subject.pool_for(press), press.machine, press.result, stop=press.stop)
    view, small, large = shrink_document(shrunk).view(), shrunk.smallest, press.result
    if shrunk.reproduced and (small.case, small.depends_on) != (large.case, large.depends_on):
        return ShrunkCase(shrunk.record, view, subject.case_code(small.case))
    return view


def _script(subject: OperatorSubject, press: ButtonPress) -> View:
    require_call(press.result)
    written = script(subject.pool_for(press), press.machine, press.result, stop=press.stop)
    view = script_document(written).view()
    return replace(view, parts=(_save_in_folder("repro.py", written.source), *view.parts))


def _report(subject: Subject, press: ButtonPress) -> View:
    text = subject.issue_text(press)
    advice = Markup('<p class="rl-dim">Nothing is uploaded. Read it before you post it.</p>')
    html = _save_in_folder("issue.md", text) + advice + code(text, "issue.md")
    return View("An issue, ready to file.", (html,), label="issue")


def _launcher(subject: Subject, press: ButtonPress) -> View:
    return subject.write_launcher(press, press.text or "fixed.py")


def _names_a_run(text: str) -> bool:
    return text.startswith(RECORDED) or bool({".jsonl", ".json", ".gz"} & set(Path(text).suffixes))


def _compare(subject: Subject, press: ButtonPress) -> View:
    if _names_a_run(press.text):
        return compare(press.text, press.run).view()
    baseline = subject.run_under(press.text, press)
    press.stop.check()
    return compare(baseline, press.run).view()


def _capture(subject: OperatorSubject, press: ButtonPress) -> OtherRun:
    is_one_path = Path(press.text).is_file()  # it may have spaces, and no quotes
    path, *arguments = [press.text] if is_one_path else split_arguments(press.text)
    program = program_of(path, args=arguments, pythons=[subject.pool.python])
    with Session(program, ask=subject.ask) as session:
        captured = capture_session(subject.pool, session, CaseOptions(stop=press.stop), CAPTURE_WORDING)
    run = Capture(**vars(captured))
    return OtherRun(run, f"The calls of {program.name}", subject.capture_code(path, arguments))


BUTTONS = (
    PanelButton(
        "Investigate",
        _investigate,
        "Find the faulty lines of the selected case, prove a fix, and write a script that shows the fault.",
        offered_for=ProgramSubject,
        against_eager=True,
        needs_finding=True,
    ),
    PanelButton(
        "Workaround",
        _workaround,
        "Try changes on the selected case: what mends it, or speeds it up.",
        about_for_program="Search the switches: what mends the selected case, or speeds it up.",
    ),
    PanelButton(
        "Shrink",
        _shrink,
        "Find the smallest case that fails in the same way.",
        offered_for=OperatorSubject,
        needs_finding=True,
    ),
    PanelButton(
        "Script",
        _script,
        "Write a torch-only script that shows the fault.",
        offered_for=OperatorSubject,
        needs_finding=True,
    ),
    PanelButton("Report", _report, "Write an issue that is ready to file.", needs_finding=True),
    PanelButton(
        "Launcher",
        _launcher,
        "Write a file that runs your program with the workaround, and needs no rocmlab.",
        field="fixed.py, or another name",
        field_is_optional=True,
    ),
    PanelButton(
        "Compare",
        _compare,
        "Compare these cases with an earlier build.",
        against_eager=True,
        field="Another Python, or a run",
        is_about_run=True,
    ),
    PanelButton(
        "Capture",
        _capture,
        "Run a script, and show its calls here.",
        offered_for=OperatorSubject,
        field="A script and its arguments",
        is_about_run=True,
    ),
)


def buttons_for(subject: Subject) -> list[PanelButton]:
    """Return the buttons that a subject's panel has, in order, each with its tooltip there."""
    buttons = [entry for entry in BUTTONS if isinstance(subject, entry.offered_for)]
    if isinstance(subject, ProgramSubject):
        buttons = [entry for entry in buttons if entry.against_eager or not subject.is_against_eager]
        return [replace(entry, about=entry.about_for_program or entry.about) for entry in buttons]
    return buttons
