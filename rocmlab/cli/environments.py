"""`rocmlab environments`."""

from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import print_result


def environments(
    remove: Annotated[
        Optional[list[str]], typer.Option(metavar="NAME|all", help="Delete this one first. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List or remove the side environments, in which other builds were installed beside your own."""
    from rocmlab.api import environments as api

    listed = api.environments(remove)
    print_result(listed, as_json)


def register(app: typer.Typer) -> None:
    app.command()(environments)
