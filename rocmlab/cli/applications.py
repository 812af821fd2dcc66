"""`rocmlab applications`."""

import json

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import say


def applications(as_json: options.Json = False) -> None:
    """List the applications on this machine, such as ComfyUI, each with the command that investigates it."""
    from rocmlab.api import applications as api

    listed = api.applications()
    if as_json:
        say(json.dumps(listed.to_dict(), indent=2))
    else:
        listed.document().print()


def register(app: typer.Typer) -> None:
    app.command()(applications)
