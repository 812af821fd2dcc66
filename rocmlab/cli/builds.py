"""`rocmlab builds`."""

from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import exit_with, print_result


def builds(
    gfx: Annotated[
        Optional[str], typer.Option(help="A target such as gfx1100, or a GPU's name. Default: this GPU.")
    ] = None,
    system: Annotated[
        Optional[str],
        typer.Option(
            "--os",
            metavar="linux|windows|wsl",
            help="Default: this system.",
            autocompletion=options.complete_from("linux", "windows", "wsl"),
        ),
    ] = None,
    python_version: Annotated[
        Optional[str], typer.Option(metavar="3.12", help="Default: that of the Python to install into.")
    ] = None,
    python: Annotated[
        Optional[str],
        typer.Option(
            metavar="PATH",
            help="The Python to install into, or its environment's folder. Default: the active one.",
        ),
    ] = None,
    shell: Annotated[
        Optional[str],
        typer.Option(
            help="Write commands for bash, powershell or cmd. Default: this one.",
            autocompletion=options.complete_from("bash", "powershell", "cmd"),
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Ask each index whether it has the wheels. This uses the network.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Name the ROCm builds of torch for a GPU, the best first, with the commands that install them."""
    from rocmlab.api import builds as api

    result = api.builds(
        gfx=gfx, os=system, python_version=python_version, python=python, shell=shell, check=check
    )
    print_result(result, as_json)
    exit_with(result.overall_status, "serious")


def register(app: typer.Typer) -> None:
    app.command()(builds)
