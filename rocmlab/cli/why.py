"""`rocmlab why OP`: one command for each operator, with the settings of `rocmlab run`."""

import json
from typing import Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.axes import add_for_each
from rocmlab.cli.printing import CASE, explain, say
from rocmlab.cli.table import Column, print_table
from rocmlab.diagnosis.dispatch_facts import OPS
from rocmlab.ops import operator


def why(
    op: str,
    axes: dict[str, Any],
    torch: Annotated[str, typer.Option(metavar="LIST", help="torch versions, or main.")] = "2.9.1",
    rocm: Annotated[
        Optional[str],
        typer.Option(metavar="LIST", help="ROCm versions. Default: the one in --torch, else 7.0."),
    ] = None,
    fork: Annotated[bool, typer.Option("--fork", help="AMD's fork, ROCm/pytorch.")] = False,
    env: options.Env = None,
    as_json: options.Json = False,
) -> None:
    """Predict the backend that a ROCm build chooses, and say why. Needs no GPU."""
    from rocmlab.api import dispatch
    from rocmlab.views.dispatch import DISCLAIMER

    answer = dispatch.why(op, torch=torch, rocm=rocm, fork=fork, env=env, **axes)
    if as_json:
        print(json.dumps(answer.to_dict(), indent=2))
        return
    explain(f"{answer.subject}\n{DISCLAIMER}\n")
    rows = answer.rows()
    print_table(
        (CASE, Column("backend"), Column("layout"), Column("why", wraps=True)),
        (
            (
                label,
                one.backend.value,
                one.layout.value,
                " ".join((one.backend.because, one.layout.because, *one.notes)),
            )
            for label, one in rows
        ),
    )
    say()
    if left_out := len(answer.predictions) - len(rows):
        say(f"--json has the other {left_out:,}.")
    say(answer.headline)


def register(app: typer.Typer) -> None:
    add_for_each(app, why, map(operator, OPS))
