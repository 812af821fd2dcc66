"""`rocmlab investigate`."""

import json
from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import ProgramCommand, script_arguments
from rocmlab.cli.printing import exit_with, say
from rocmlab.model import defaults
from rocmlab.model.errors import LabError


def investigate(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [-- ARGS]", help=f"{options.PROGRAM_KINDS}, and its arguments."),
    ] = None,
    python: options.Python = None,
    out: Annotated[
        Optional[Path],
        typer.Option(metavar="FOLDER", help="For the files. Default: a new SCRIPT-investigation."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    share_pictures: Annotated[
        bool,
        typer.Option("--share-pictures", help="Let report.html show the pictures before and after the fix."),
    ] = False,
    slow: Annotated[bool, typer.Option("--slow", help="It works: find where its time goes.")] = False,
    wrong: Annotated[
        bool, typer.Option("--wrong", help="It runs, but its result is wrong: compare whole runs.")
    ] = False,
    against: Annotated[
        Optional[list[str]],
        typer.Option(
            metavar="TRACE|DEVICE", help="Also compare it with this layers.json.gz, or with cpu or cuda:N."
        ),
    ] = None,
    builds: Annotated[
        bool, typer.Option("--builds", help="Also try other builds and packages, which downloads them.")
    ] = False,
    build: options.Builds = None,
    index_url: options.IndexUrl = None,
    calls: options.Calls = None,
    seconds: options.Seconds = None,
    timeout: options.CallTimeout = options.TIMEOUT_S,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cuda:N shows it only that GPU, and cpu none.", autocompletion=options.complete_device
        ),
    ] = None,
    env: options.OneEnv = None,
    switch: Annotated[
        Optional[list[str]],
        typer.Option(
            metavar="NAME=VALUE", help="A switch that every run has.", autocompletion=options.complete_switch
        ),
    ] = None,
    finding: Annotated[
        int, typer.Option(metavar="N", help="Follow another culprit than the likeliest, 0.")
    ] = 0,
    search_seconds: Annotated[
        float, typer.Option(metavar="S", help="Seconds for the search over switches, if it comes to that.")
    ] = int(defaults.INVESTIGATE_SEARCH_S),
    shrink_seconds: Annotated[float, typer.Option(metavar="S", help="Seconds to shrink the call for.")] = int(
        defaults.INVESTIGATE_SHRINK_S
    ),
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    request: options.Request = None,
    yes: options.Yes = False,
) -> None:
    """From a program that fails, is wrong or is slow, to the guilty call and a proven fix. Start here."""
    from rocmlab.api.investigate import run_in_foreground
    from rocmlab.investigation.investigate.request import InvestigateRequest

    words = list(words or ())
    args = script_arguments(context, words)
    if words[1:]:
        raise LabError("investigate takes one script; its arguments go after --")
    asked = InvestigateRequest(
        script=words[0] if words else None,
        module=module,
        args=args,
        python=python,
        out=out,
        overwrite=overwrite,
        share_pictures=share_pictures,
        slow=slow,
        wrong=wrong,
        against=against,
        cwd=cwd,
        env=env,
        switches=switch,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        calls=calls,
        seconds=seconds,
        timeout=timeout,
        finding=finding,
        search_seconds=search_seconds,
        shrink_seconds=shrink_seconds,
        builds=build or builds,
        index_url=index_url,
        yes=yes,
    )
    investigation = run_in_foreground(asked)
    say(json.dumps(investigation.to_dict(), indent=2) if as_json else repr(investigation))
    if investigation.outcome == "slow":
        raise typer.Exit(1)
    exit_with(investigation.overall_status, "serious")


def register(app: typer.Typer) -> None:
    app.command(cls=ProgramCommand)(investigate)
