"""`rocmlab why OP`: one command for each operator, with the settings of `rocmlab run`."""

from typing import Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.options import add_operator_commands
from rocmlab.cli.printing import print_result
from rocmlab.diagnosis.dispatch_facts import PREDICTED_OPS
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
    from rocmlab.api import why

    answer = why.why(op, torch=torch, rocm=rocm, fork=fork, env=env, **axes)
    print_result(answer, as_json)


def register(app: typer.Typer) -> None:
    add_operator_commands(app, why, map(operator, PREDICTED_OPS))
