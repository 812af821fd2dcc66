"""`rocmlab applications`."""

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import print_result


def applications(as_json: options.Json = False) -> None:
    """List the applications on this machine, such as ComfyUI, each with the command that investigates it."""
    from rocmlab.api import applications as api

    listed = api.applications()
    print_result(listed, as_json)


def register(app: typer.Typer) -> None:
    app.command()(applications)
