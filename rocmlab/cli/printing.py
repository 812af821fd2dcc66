"""What every command prints, and how it ends."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from rocmlab.model.errors import LabError
from rocmlab.model.status import Status
from rocmlab.model.words import printable

if TYPE_CHECKING:
    from rocmlab.model.record import RunRecord


def say(text: str = "", err: bool = False) -> None:
    """Print text that may come from a log or a stranger's file, without its control codes."""
    print(printable(text), file=sys.stderr if err else sys.stdout, flush=True)


def name_interrupted(resumed: Path | None) -> None:
    """Print the cases that were running when a run that is being resumed had stopped."""
    from rocmlab.engine.outputs import expand_home
    from rocmlab.engine.runfile import in_flight

    if resumed:
        for case in in_flight(expand_home(resumed)):
            say(f"This case was running when the run stopped, so it goes last: {case.label()}")


def print_result(result: Any, as_json: bool) -> None:
    """Print a result's document, or its `to_dict()` as JSON."""
    if as_json:
        say(json.dumps(result.to_dict(), indent=2))
    else:
        result.document().print()


def exit_with(overall_status: Status, fail_on: str) -> NoReturn:
    """End the command with the status of its result. An incomplete one ends as an error that says why."""
    status = overall_status.exit_status(fail_on)
    if status == 2:
        raise LabError(overall_status.complaint)
    raise typer.Exit(status)


def print_run_and_exit(run: RunRecord, fail_on: str) -> NoReturn:
    from rocmlab.views.run import run_document

    run_document(run).print()
    exit_with(run.overall_status, fail_on)
