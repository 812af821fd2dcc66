"""A repro script, with how its trial run ended."""

from __future__ import annotations

from rocmlab.engine.exits import describe_exit
from rocmlab.investigation.repro.script import Script
from rocmlab.model.status import Status
from rocmlab.model.words import last_line
from rocmlab.views.blocks import (
    Banner,
    Block,
    Bullets,
    ByFormat,
    CodeBox,
    Inline,
    Log,
    Paragraph,
    Section,
    in_html,
    in_markdown,
    on_screen,
    verbatim,
)
from rocmlab.views.document import Document
from rocmlab.views.phrases import count

_LONGEST_IN_ISSUE = 16_000  # bytes; a script is whole or absent, since a cut one does not run
_OUTPUT_IN_ISSUE = 3_000  # characters


def script_document(script: Script) -> Document:
    """Return a script and what its trial run showed. Text leaves out the source, which is printed alone."""
    headline, machine = script_headline(script), str(script.machine)
    is_minor = script.reproduced and script.result.is_minor
    remarks: list[Inline] = [*script.notes, ByFormat(text=last_line(script.output, most=None))]
    blocks = [
        on_screen(Banner(headline, _tone(script, is_minor), remarks, [machine], text_layout="headline")),
        in_html(
            Paragraph("It needs only torch, so anybody can run it.", dim=True),
            CodeBox(script.source, language="python", file_name="repro.py"),
            Section("What it printed", [Log(script.output)]),
        ),
        in_markdown(*_for_issue(script)),
    ]
    return Document(headline, blocks, Status(bool(script.status), is_minor), machine=machine, label="script")


def script_headline(script: Script) -> str:
    subject = f"The script ({count(len(script.source.splitlines()), 'line')})"
    if script.reproduced:
        return f"{subject} was run here, showed the fault and exited 1."
    if script.status is None:
        return f"{subject} is unproven: its trial run was cut short."
    if script.status == 0:
        return f"{subject} was run here and exited 0: the fault does not show on this machine."
    return f"{subject} was run here and failed in another way: {describe_exit(script.status)}."


def _tone(script: Script, is_minor: bool) -> str:
    if script.reproduced:
        return "minor" if is_minor else "bad"
    return "plain" if script.status == 0 else "warn"


def _for_issue(script: Script) -> list[Block]:
    if len(script.source.encode()) > _LONGEST_IN_ISSUE:
        advice = "The script is too long for an issue. `rocmlab script` prints it, to attach as a file."
        return [Paragraph(verbatim(advice))]
    if script.status is None:
        trial = "**It was not run** for this report."
    elif script.reproduced:
        trial = "It was run for this report, and showed the fault:"
    else:
        trial = f"It was run for this report, exited {script.status}, and **did not show the fault**:"
    notes = list(script.notes)
    if script.result.case.get("data"):
        notes.append("It loads saved tensors, which must be attached and lie beside it.")
    return [
        Paragraph(verbatim(f"This script needs only torch, and exits 1 while the fault is there. {trial}")),
        CodeBox(script.source, language="python"),
        Log(script.output, most_characters=_OUTPUT_IN_ISSUE),
        Bullets(notes),
    ]
