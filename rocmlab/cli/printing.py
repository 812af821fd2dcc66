"""A run in the terminal."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from rocmlab.cli.table import Column, print_table
from rocmlab.model.errors import LabError
from rocmlab.model.state import Standing
from rocmlab.model.words import command, printable

if TYPE_CHECKING:
    from rocmlab.model.record import RunRecord
    from rocmlab.model.result import Result

MOST_ROWS = 60
VERDICT = Column(
    "verdict", styles={"pass": "green", "minor": "cyan", "unsupported": "dim", "not judged": "dim", "": "red"}
)
CASE = Column("case", wraps=True)
_TO_COPY = re.compile(r"""`[^`]*`|--[\w-]+ ('[^']*'|"[^"]*"|\S+)""")


def say(text: str = "", err: bool = False) -> None:
    """Print text that may come from a log or a stranger's file, without its control codes."""
    print(printable(text), file=sys.stderr if err else sys.stdout, flush=True)


def explain(text: str) -> None:
    """`say` for prose, which a terminal would break in mid-word. A command or an option stays whole."""
    if not sys.stdout.isatty():
        return say(text)
    width = max(20, shutil.get_terminal_size().columns - 1)
    for line in printable(text).split("\n"):
        indent = " " * (len(line) - len(line.lstrip()))
        wrapper = textwrap.TextWrapper(width, "", indent, break_long_words=False, break_on_hyphens=False)
        glued = _TO_COPY.sub(lambda found: found[0].replace(" ", "\0"), line)
        say(wrapper.fill(glued).replace("\0", " "))


def name_interrupted(resumed: Path | None) -> None:
    from rocmlab.engine.outputs import expanded
    from rocmlab.engine.runfile import in_flight

    for case in in_flight(expanded(resumed)) if resumed else ():
        say(f"This case was running when the run stopped, so it goes last: {case.label()}")


def _print_results(results: Sequence[Result]) -> None:
    from rocmlab.views import program, summary
    from rocmlab.views.labels import short_labels

    def figures(result: Result) -> tuple[str, ...]:
        if result.case.is_script:
            return "", program.wall(result), program.memory(result), program.rate(result)
        return result.backend, summary.micros(result.latency.median_us) if result.latency else "", "", ""

    numbers = (Column(title, figures=True) for title in ("time", "memory", "runs"))
    print_table(
        (VERDICT, CASE, Column("backend"), *numbers),
        ((one.shown, label, *figures(one)) for label, one in zip(short_labels(results), results)),
    )


def print_run(run: RunRecord, rows: bool = True) -> None:
    from rocmlab.investigation.analysis.groups import by_cause
    from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
    from rocmlab.model.record import is_captured
    from rocmlab.views import summary
    from rocmlab.views.remarks import remarks_on
    from rocmlab.views.result import links
    from rocmlab.views.run import machine_lines

    explain("\n".join(machine_lines(run)) + "\n")
    if rows and len(run.results) <= MOST_ROWS:
        _print_results(run.results)
        say()
    groups = by_cause(run)
    for group in groups[:MOST_ROWS]:
        first = group.results[0]
        diagnosis = diagnosis_of(first, run.machine_of(first))
        symptom = symptom_of(first, run.machine_of(first))
        if is_captured(first) and not (diagnosis or symptom):
            continue  # the headline tells it
        told = f"{group.title}\n  {first.case.label()}: {first.message}"
        explain(summary.script_ending(first) if is_captured(first) else told)
        for link in links(group.known):
            say(f"  {link}")
        if diagnosis:
            explain(f"  Cause: {diagnosis.findings[0].title} ({diagnosis.findings[0].id})")
        if symptom:
            explain(f"  Symptom: {symptom.title} ({symptom.id})")
        say()
    if groups[MOST_ROWS:]:
        more = summary.count(len(groups) - MOST_ROWS, "more likely cause")
        say(f"{more}; {command('report')} lists them.\n")
    noted = (
        result for result in run.results if len(run.results) <= MOST_ROWS or result.verdict == "unsupported"
    )
    advice = (note for result in noted for note in result.notes)
    lines = (summary.verdict(run), *list(dict.fromkeys(advice))[:MOST_ROWS], *remarks_on(run))
    explain("\n".join(dict.fromkeys(lines)))


def leave(whole: Standing, fail_on: str) -> NoReturn:
    status = whole.exit_status(fail_on)
    raise LabError(whole.complaint) if status == 2 else typer.Exit(status)


def finish(run: RunRecord, fail_on: str) -> NoReturn:
    print_run(run)
    leave(run.standing, fail_on)
