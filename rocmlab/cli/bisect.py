"""`rocmlab bisect`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import ProgramCommand, script_arguments
from rocmlab.cli.printing import exit_with, print_result
from rocmlab.model.errors import LabError

_END = "A version, a nightly's day or latest, with which it {}. Default: yours."


def bisect(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [-- ARGS] | RUN", help=f"{options.PROGRAM_KINDS}. Or a run file."),
    ] = None,
    package: Annotated[str, typer.Option(metavar="NAME", help="Whose versions to try.")] = "torch",
    good: Annotated[Optional[str], typer.Option(metavar="VERSION", help=_END.format("works"))] = None,
    bad: Annotated[Optional[str], typer.Option(metavar="VERSION", help=_END.format("fails"))] = None,
    index_url: options.IndexUrl = None,
    slow: Annotated[bool, typer.Option("--slow", help="The bad version works, but is slower.")] = False,
    python: options.Python = None,
    out: Annotated[
        Optional[Path], typer.Option(metavar="FOLDER", help="For the files. Default: a new NAME-bisection.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    device: options.Device = None,
    env: options.OneEnv = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds that one run may take.")
    ] = options.TIMEOUT_S,
    finding: options.Finding = 0,
    allow_env: options.AllowEnv = False,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    request: options.Request = None,
    yes: options.Yes = False,
) -> None:
    """Find the first version of torch, or of any package, that breaks, slows or mends a script or a case."""
    from rocmlab.api import bisect as api

    words = list(words or ())
    args = script_arguments(context, words)
    if words[1:]:
        raise LabError("bisect takes one script or run file; a script's arguments go after --")
    bisection = api.bisect(
        words[0] if words else None,
        package=package,
        good=good,
        bad=bad,
        index_url=index_url,
        slow=slow,
        python=python,
        out=out,
        overwrite=overwrite,
        module=module,
        args=args,
        cwd=cwd,
        env=env,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        timeout=timeout,
        finding=finding,
        allow_env=allow_env,
        yes=yes,
    )
    print_result(bisection, as_json)
    exit_with(bisection.overall_status, "any")


def register(app: typer.Typer) -> None:
    app.command(cls=ProgramCommand)(bisect)
