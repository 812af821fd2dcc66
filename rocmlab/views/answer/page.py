"""An answer, for a notebook or a page, and for a terminal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.investigation.investigate.answer import Answer
from rocmlab.model.words import relative_if_inside
from rocmlab.views import program_search as mending
from rocmlab.views.advice import findings_text, symptom_text
from rocmlab.views.answer import words
from rocmlab.views.diagnosis import diagnosis_html, symptom_html, with_code
from rocmlab.views.plots.layers import answer_plots
from rocmlab.views.ranking import ranking_html
from rocmlab.views.sharing import command_lines
from rocmlab.views.view import Part, View, render

TENSORS, LAST_RUN = "tensors.safetensors", "last-run"
FILES = {
    "fixed.py": "runs your program with the workaround, and needs no rocmlab",
    "repro.py": "shows the fault with torch alone",
    TENSORS: "the real inputs, which the fault needs",
    "issue.md": "a report that is ready to file; read it first",
    "report.html": "this answer with its plots, to share",
    "run.jsonl": "every distinct call, for rocmlab's workaround, shrink and compare",
    LAST_RUN: "what your program wrote",
}
EXAMPLE = "{} comes with rocmlab. This answer is not about your program."
MOST_TIMES = 8
Files = Mapping[str, Path]


@dataclass(frozen=True)
class Handouts:
    """What can be copied from an answer."""

    texts: Mapping[str, str] = field(default_factory=dict)  # of its files, by name
    command: str = ""  # that starts fixed.py, from any terminal
    command_here: str = ""  # and from the one that rocmlab was started in
    written: str = ""  # the names of the files that the program's last run wrote


def _about(name: str, handouts: Handouts) -> str:
    return f"{FILES[name]}: {handouts.written}" if name == LAST_RUN else FILES[name]


def five_lines(answer: Answer, handouts: Handouts) -> list[tuple[str, str]]:
    return words.five_lines(answer, handouts.command_here and f"`{handouts.command_here}`")


def remarks(answer: Answer) -> list[str]:
    searched = [f"The search over switches: {mending.headline(answer.switches)}"] if answer.switches else []
    culprit = answer.culprit
    known = culprit.result.known if culprit and culprit.result and culprit.cause else None
    named = [f"{known.title}. That accounts for the error, and is {known}."] if known else []
    return [*named, *words.remarks(answer), *searched]


def _tone(answer: Answer) -> str:
    """Return the name of the banner's colour. Green is for a program that was watched whole, to its end."""
    if answer.outcome != "healthy":
        return "warn" if answer.outcome in ("slow", "unknown") else "bad"
    return "minor" if answer.standing.minor else "good"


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
        remarks=remarks(answer),
        machine=machine,
        diagnosis=diagnosis_html(answer.diagnosis, compact=True) if answer.diagnosis else "",
        symptom=symptom_html(answer.symptom, opened=True) if answer.symptom else "",
        folder=next((path.parent for path in files.values()), ""),
        files=[(path.name, _about(name, handouts), handouts.texts.get(name)) for name, path in files.items()],
    )
    rest = render(
        "answer_details.html.j2",
        answer=answer,
        coverage=words.coverage_lines(answer.seen),
        ranking=ranking_html(answer.seen.results),
    )
    parts: tuple[Part, ...] = (top, *answer_plots(answer), rest)
    whole, is_slow = answer.standing, answer.outcome == "slow"
    return View(
        lines[0][1],
        parts,
        whole.finding or is_slow,
        machine,
        whole.minor and not is_slow,
        whole.gaps,
        example=answer.example,
        command_lines=(*answer.arguments, *command_lines([answer.ending.case] if answer.ending else [])),
    )


def _time_table(answer: Answer) -> str:
    rows = [("operator", "first calls", "shapes", "later calls", "calls")]
    for one in answer.seen.times[:MOST_TIMES]:
        later = ("~" if one.estimated else "") + words.seconds(one.later_s)
        rows.append((one.op, words.seconds(one.first_s), f"{one.shapes:,}", later, f"{one.calls:,}"))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in rest) for name, *rest in rows)


def terminal(answer: Answer, files: Files, handouts: Handouts) -> str:
    """Print it with `cli.printing.say`."""
    blocks = ["\n".join(f"{label + ':':<13}{text}" for label, text in five_lines(answer, handouts))]
    example = [f"Example: {EXAMPLE.format(answer.name)}"] if answer.example else []
    blocks.append("\n".join((str(answer.machine), *example, *remarks(answer))))
    if answer.diagnosis:
        blocks += findings_text(answer.diagnosis.findings[:1])
    if answer.symptom:
        blocks.append(symptom_text(answer.symptom))
    if answer.outcome == "slow":
        blocks.append(_time_table(answer))
    if answer.end and answer.end.usage:
        blocks.append(answer.end.usage)
    blocks.append("\n".join(words.coverage_lines(answer.seen)))
    places = {name: relative_if_inside(path, Path.cwd()) for name, path in files.items()}
    blocks.append("\n".join(f"{path}: {_about(name, handouts)}" for name, path in places.items()))
    return "\n\n".join(filter(None, blocks)).replace("µ", "u")
