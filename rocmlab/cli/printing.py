"""A run in the terminal."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from rocmlab.model.errors import LabError
from rocmlab.model.state import Standing

if TYPE_CHECKING:
    from rocmlab.model.record import RunRecord

MOST_ROWS = 60
_COLOURS = {"pass": "green", "minor": "cyan", "unsupported": None, "not judged": None}


def say(text: str = "", err: bool = False) -> None:
    """Print text that may come from a log or a stranger's file, without its control codes."""
    typer.echo(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text), err=err)


def name_in_flight(resumed: Path | None) -> None:
    from rocmlab.engine.outputs import expanded
    from rocmlab.engine.runfile import in_flight

    for case in in_flight(expanded(resumed)) if resumed else ():
        say(f"In flight when the run stopped, and run last this time: {case.label()}")


def print_run(run: RunRecord, rows: bool = True) -> None:
    from rocmlab.investigation.groups import by_cause
    from rocmlab.investigation.logs import diagnosis_of
    from rocmlab.model.record import is_captured
    from rocmlab.views import program, summary
    from rocmlab.views.labels import short_labels
    from rocmlab.views.remarks import remarks_on
    from rocmlab.views.result import links
    from rocmlab.views.run import machine_lines

    say("\n".join(machine_lines(run)) + "\n")
    if rows and len(run.results) <= MOST_ROWS:
        labels = [label.replace(" · ", " ") for label in short_labels(run.results)]
        for label, result in zip(labels, run.results):
            latency = summary.micros(result.latency.median_us).replace("µ", "u") if result.latency else ""
            figures = f"{result.backend:<7} {latency:>8}"
            if result.case.is_script:
                figures = f"{program.wall(result):>8} {program.memory(result):>12}  {program.rate(result)}"
            typer.secho(f"{result.shown:<12}", fg=_COLOURS.get(result.shown, "red"), nl=False)
            say(f"{label:<{max(map(len, labels))}}  {figures}".rstrip())
        say()
    groups = by_cause(run)
    for group in groups[:MOST_ROWS]:
        first = group.results[0]
        diagnosis = diagnosis_of(first, run.machine_of(first))
        if is_captured(first) and not diagnosis:
            continue  # the headline tells it
        told = f"{group.title}\n  {first.case.label()}: {first.message}"
        say(summary.script_ending(first) if is_captured(first) else told)
        for link in links(group.known):
            say(f"  {link}")
        if diagnosis:
            say(f"  Cause: {diagnosis.findings[0].title} ({diagnosis.findings[0].id})")
        say()
    if groups[MOST_ROWS:]:
        say(f"{summary.count(len(groups) - MOST_ROWS, 'more likely cause')}; `rocmlab report` lists them.\n")
    noted = (
        result for result in run.results if len(run.results) <= MOST_ROWS or result.verdict == "unsupported"
    )
    advice = (note for result in noted for note in result.notes)
    say("\n".join((summary.verdict(run), *list(dict.fromkeys(advice))[:MOST_ROWS], *remarks_on(run))))


def leave(whole: Standing, fail_on: str) -> NoReturn:
    status = whole.exit_status(fail_on)
    raise LabError(whole.complaint) if status == 2 else typer.Exit(status)


def finish(run: RunRecord, fail_on: str) -> NoReturn:
    print_run(run)
    leave(run.standing, fail_on)
