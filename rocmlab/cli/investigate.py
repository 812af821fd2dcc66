"""`rocmlab investigate`."""

import json
from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import completing, options
from rocmlab.cli.printing import leave, say
from rocmlab.model.errors import LabError


def investigate(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [-- ARGS]", help="A script or a command, and its arguments."),
    ] = None,
    python: options.Python = None,
    out: Annotated[
        Optional[Path],
        typer.Option(metavar="FOLDER", help="For the files. Default: a new SCRIPT-investigation."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    slow: Annotated[bool, typer.Option("--slow", help="It works: find where its time goes.")] = False,
    calls: options.Calls = None,
    seconds: options.Seconds = None,
    timeout: options.CallTimeout = 120,
    device: Annotated[
        Optional[str],
        typer.Option(help="cuda:N shows it only that GPU, and cpu none.", autocompletion=completing.devices),
    ] = None,
    env: options.OneEnv = None,
    finding: Annotated[
        int, typer.Option(metavar="N", help="Follow another culprit than the likeliest, 0.")
    ] = 0,
    search_seconds: Annotated[
        float, typer.Option(metavar="S", help="Seconds for the search over switches, if it comes to that.")
    ] = 300,
    shrink_seconds: Annotated[float, typer.Option(metavar="S", help="Seconds to shrink the call for.")] = 15,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    yes: options.Yes = False,
) -> None:
    """From a program that fails, is wrong or is slow, to the guilty call and a proven fix. Start here."""
    from rocmlab.api.investigate import run_in_foreground
    from rocmlab.investigation.investigate.request import InvestigateRequest

    words = list(words or ())
    args = options.arguments(context, words)
    if words[1:]:
        raise LabError("investigate takes one script; its arguments go after --")
    request = InvestigateRequest(
        script=words[0] if words else None,
        module=module,
        args=args,
        python=python,
        out=out,
        overwrite=overwrite,
        slow=slow,
        cwd=cwd,
        env=env,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        calls=calls,
        seconds=seconds,
        timeout=timeout,
        finding=finding,
        search_seconds=search_seconds,
        shrink_seconds=shrink_seconds,
        yes=yes,
    )
    found = run_in_foreground(request)
    say(json.dumps(found.to_dict(), indent=2) if as_json else repr(found))
    if found.outcome == "slow":
        raise typer.Exit(1)
    leave(found.standing, "serious")


def register(app: typer.Typer) -> None:
    app.command(cls=options.WithArguments)(investigate)
