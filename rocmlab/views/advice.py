"""What the doctor and the probes share: the marks of a status, and advice for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.doctor.toolchain.probe import Status
from rocmlab.views.diagnosis import LogDiagnosis, action_lines, diagnosis_html, symptom_lines

WIDTH = 110
# A symbol, a word for a narrow column, and a tone.
MARKS: dict[Status, tuple[str, str, str]] = {
    "pass": ("✓", "pass", "good"),
    "fail": ("✗", "FAIL", "bad"),
    "minor": ("≈", "minor", "minor"),
    "warn": ("!", "warn", "warn"),
    "blocked": ("?", "not run", "odd"),
    "skip": ("–", "n/a", "plain"),
}


def findings_html(findings: Sequence[Finding], facts: Facts, *, folded: bool) -> Markup:
    return diagnosis_html(Diagnosis(facts, tuple(findings)), compact=folded) if findings else Markup()


def prose(text: str, lead: str = "") -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def quoted(text: str, most: int) -> str:
    """Both ends of an output: a compiler's error is at its start, and Python's at its end."""
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > most:
        lines[most // 2 : -(most // 2)] = ["..."]
    return "\n".join(f"  | {line}" for line in lines)


def actions_text(actions: Iterable[Action]) -> list[str]:
    return ["\n".join(text for text, _ in action_lines(action, WIDTH, "  ")) for action in actions]


def symptom_text(symptom: Symptom) -> str:
    return "\n".join(text for text, _ in symptom_lines(symptom, WIDTH))


def findings_text(findings: Sequence[Finding]) -> list[str]:
    """The diagnosis without its headline, which only repeats the title, unless it is in doubt."""
    if not findings:
        return []
    text = str(LogDiagnosis(Facts(), tuple(findings)))
    return ["Cause: " + (text.partition("\n\n")[2] if findings[0].confidence == "high" else text)]
