"""`rocmlab diagnose`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli.options import Json
from rocmlab.model.errors import LabError


def diagnose(
    file: Annotated[
        Optional[str],
        typer.Argument(
            metavar="FILE", help="A log, plain or compressed, or a notebook. - is standard input."
        ),
    ] = None,
    as_json: Json = False,
    shell: Annotated[
        Optional[str], typer.Option(help="Write commands for bash, powershell or cmd. Default: the log's.")
    ] = None,
    example: Annotated[
        Optional[str], typer.Option(metavar="NAME", help="Diagnose an example log, such as status-only.")
    ] = None,
) -> None:
    """Name the cause of a failure from its log, with the fixes."""
    from rocmlab.api import diagnosis as api
    from rocmlab.views.diagnosis import LogDiagnosis, print_diagnosis

    if file is None and not example:
        raise LabError("name a log file, or - to read standard input")
    source = None if file is None else sys.stdin.buffer if file == "-" else Path(file)
    found = api.diagnose(source, example=example, shell=shell)
    assert isinstance(found, LogDiagnosis)
    if as_json:
        print(json.dumps(found.to_dict(), indent=2))
    else:
        print_diagnosis(found)
    if found.findings:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(diagnose)
