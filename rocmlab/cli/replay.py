"""`rocmlab replay`."""

from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import LogCommand, log_source
from rocmlab.cli.printing import exit_with, print_result


def replay(
    context: typer.Context,
    file: Annotated[
        Optional[str],
        typer.Argument(
            metavar="FILE",
            help="A log of MIOpen, rocBLAS or hipBLASLt, or a TunableOp file. - is standard input.",
        ),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Only list the cases; run nothing.")] = False,
    as_json: options.Json = False,
    example: Annotated[bool, typer.Option("--example", help="Take the example log.")] = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    python: options.Python = None,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cpu, cuda or cuda:N. Default: the first GPU, else the CPU.",
            autocompletion=options.complete_device,
        ),
    ] = None,
    timeout: options.Timeout = options.TIMEOUT_S,
    timing: options.Timing = True,
    fail_on: options.FailOn = "any",
    yes: options.YesAfterHang = False,
) -> None:
    """Turn a log's library calls into distinct cases, run them, and rank them by total time."""
    from rocmlab.api import replay as api
    from rocmlab.views.replay import Listing

    result = api.replay(
        log_source(context, file),
        example=example,
        list_only=list_only,
        python=python,
        device=device,
        timing=timing,
        timeout=timeout,
        out=out,
        overwrite=overwrite,
        yes=yes,
    )
    print_result(result, as_json)
    if not isinstance(result, Listing):
        exit_with(result.overall_status, fail_on)


def register(app: typer.Typer) -> None:
    app.command(cls=LogCommand)(replay)
