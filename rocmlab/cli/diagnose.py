"""`rocmlab diagnose`."""

from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import LogCommand, log_source
from rocmlab.cli.printing import print_result
from rocmlab.model.errors import LabError


def diagnose(
    context: typer.Context,
    file: Annotated[
        Optional[str],
        typer.Argument(
            metavar="FILE", help="A log, plain or compressed, or a notebook. - is standard input."
        ),
    ] = None,
    as_json: options.Json = False,
    shell: Annotated[
        Optional[str],
        typer.Option(
            help="Write commands for bash, powershell or cmd. Default: the log's.",
            autocompletion=options.complete_from("bash", "powershell", "cmd"),
        ),
    ] = None,
    example: Annotated[
        Optional[str],
        typer.Option(
            metavar="NAME",
            help="Diagnose an example log, such as status-only.",
            autocompletion=options.complete_example_log,
        ),
    ] = None,
) -> None:
    """Name the cause of a failure from its log, with the fixes."""
    from rocmlab.api import diagnose

    if file is None and not example:
        raise LabError("name a log file, or - to read standard input")
    diagnosis = diagnose.diagnose(log_source(context, file), example=example, shell=shell)
    print_result(diagnosis, as_json)
    if diagnosis.findings:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command(cls=LogCommand)(diagnose)
