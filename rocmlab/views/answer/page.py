"""An answer, for a notebook or a page, and for a terminal."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.investigation.inquiry.answer import Answer
from rocmlab.views import mending
from rocmlab.views.advice import findings_text, symptom_text
from rocmlab.views.answer import words
from rocmlab.views.answer.plots import answer_plots
from rocmlab.views.diagnosis import diagnosis_html, symptom_html, with_code
from rocmlab.views.ranking import ranking_html
from rocmlab.views.view import Part, View, render

FILES = {
    "fixed.py": "runs your program with the workaround, and needs no rocmlab",
    "repro.py": "shows the fault with torch alone",
    "tensors.safetensors": "the real inputs, which the fault needs",
    "issue.md": "a report that is ready to file; read it first",
    "report.html": "this answer with its plots, to share",
    "run.jsonl": "every distinct call, for rocmlab's workaround, shrink and compare",
}
EXAMPLE = "{} comes with rocmlab. This answer is not about your program."
MOST_TIMES = 8
Files = Mapping[str, Path]


@dataclass(frozen=True)
class Handouts:
    """What can be copied from an answer."""

    texts: Mapping[str, str] = field(default_factory=dict)  # of its files, by name
    command: str = ""  # that starts fixed.py


def _near(path: Path) -> str:
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return f'"{path}"' if " " in str(path) else os.fspath(path)


def five_lines(answer: Answer, files: Files) -> list[tuple[str, str]]:
    return words.five_lines(answer, f"`python {_near(files['fixed.py'])}`" if "fixed.py" in files else "")


def _remarks(answer: Answer) -> list[str]:
    searched = [f"The search over switches: {mending.headline(answer.switches)}"] if answer.switches else []
    culprit = answer.culprit
    known = culprit.result.known if culprit and culprit.result and culprit.cause else None
    named = [f"{known.title}. That accounts for the error, and is {known}."] if known else []
    return [*named, *words.remarks(answer), *searched]


def _tone(answer: Answer) -> str:
    """Green is for a program that was watched to its end."""
    if answer.outcome != "healthy":
        return "warn" if answer.outcome in ("slow", "unknown") else "bad"
    if any(result.is_own_error for result in answer.seen.results):
        return "warn"
    if words.cut_short(answer):
        return "plain"
    return "minor" if any(result.is_minor for result in answer.seen.results) else "good"


def view(answer: Answer, files: Files, handouts: Handouts) -> View:
    lines = words.five_lines(answer, "In a terminal, this command" if handouts.command else "")
    machine = str(answer.machine)
    top = render(
        "answer.html.j2",
        answer=answer,
        tone=_tone(answer),
        lines=lines,
        marked=with_code,
        command=handouts.command,
        example=EXAMPLE,
        remarks=_remarks(answer),
        machine=machine,
        diagnosis=diagnosis_html(answer.diagnosis, compact=True) if answer.diagnosis else "",
        symptom=symptom_html(answer.symptom, opened=True) if answer.symptom else "",
        folder=next((path.parent for path in files.values()), ""),
        files=[(name, about, handouts.texts.get(name)) for name, about in FILES.items() if name in files],
    )
    rest = render(
        "answer_details.html.j2",
        answer=answer,
        coverage=words.coverage_lines(answer.seen),
        ranking=ranking_html(answer.seen.results),
    )
    parts: tuple[Part, ...] = (top, *answer_plots(answer), rest)
    return View(lines[0][1], parts, answer.outcome != "healthy", machine, example=answer.example)


def _time_table(answer: Answer) -> str:
    rows = [("operator", "first calls", "shapes", "later calls", "calls")]
    for one in answer.seen.times[:MOST_TIMES]:
        later = ("~" if one.estimated else "") + words.seconds(one.later_s)
        rows.append((one.op, words.seconds(one.first_s), f"{one.shapes:,}", later, f"{one.calls:,}"))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in rest) for name, *rest in rows)


def terminal(answer: Answer, files: Files) -> str:
    """Print it with `cli.printing.say`."""
    blocks = ["\n".join(f"{label + ':':<13}{text}" for label, text in five_lines(answer, files))]
    example = [f"Example: {EXAMPLE.format(answer.name)}"] if answer.example else []
    blocks.append("\n".join((str(answer.machine), *example, *_remarks(answer))))
    if answer.diagnosis:
        blocks += findings_text(answer.diagnosis.findings[:1])
    if answer.symptom:
        blocks.append(symptom_text(answer.symptom))
    if answer.outcome == "slow":
        blocks.append(_time_table(answer))
    if answer.workaround and "fixed.py" not in files:
        blocks.append(
            f"{answer.workaround.change}, right after `import torch`:\n\n{answer.workaround.snippet.rstrip()}"
        )
    blocks.append("\n".join(words.coverage_lines(answer.seen)))
    blocks.append(
        "\n".join(f"{_near(files[name])}: {about}" for name, about in FILES.items() if name in files)
    )
    return "\n\n".join(filter(None, blocks)).replace("µ", "u")
