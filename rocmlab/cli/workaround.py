"""`rocmlab workaround` and `rocmlab switches`."""

import json
from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.parsing import ProgramCommand, script_arguments
from rocmlab.cli.printing import say
from rocmlab.model import defaults
from rocmlab.model.errors import LabError


def workaround(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(
            metavar="RUN | SCRIPT [-- ARGS]",
            help=f"{options.PROGRAM_KINDS}, and its arguments. Or a run file.",
        ),
    ] = None,
    finding: options.Finding = 0,
    as_json: options.Json = False,
    python: options.Python = None,
    device: options.Device = None,
    timeout: options.Timeout = options.TIMEOUT_S,
    allow_env: options.AllowEnv = False,
    launcher: Annotated[
        Optional[Path],
        typer.Option(metavar="fixed.py", help="Write the best one as a file that runs your program."),
    ] = None,
    overwrite: options.Overwrite = False,
    script: Annotated[
        Optional[str], typer.Option(metavar="PATH", help="The script of RUN, which a run file never chooses.")
    ] = None,
    slow: Annotated[
        bool, typer.Option("--slow", help="Find the script's fastest setting that stays right.")
    ] = False,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Seconds to search a script's switches for.")
    ] = int(defaults.WORKAROUND_S),
    env: options.OneEnv = None,
    out: Annotated[
        Optional[Path], typer.Option(metavar="RUN", help="Save a script's trials as a run file.")
    ] = None,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    request: options.Request = None,
    yes: options.Yes = False,
) -> None:
    """Find what avoids a finding or mends a script; or, where nothing fails, what speeds it up."""
    from rocmlab.api import workaround as api
    from rocmlab.engine.saving import Output
    from rocmlab.investigation.program.fixed_py import require_place

    words = list(words or ())
    args = script_arguments(context, words)
    if words[1:] or not (words or module or script):
        raise LabError("workaround takes one run file or one script; a script's arguments go after --")
    output = context.with_resource(Output(out, overwrite))
    if launcher:
        require_place(launcher, script or "".join(words), overwrite)
    search = api.workaround(
        "".join(words),
        script=script,
        module=module,
        args=args,
        cwd=cwd,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        python=python,
        env=env,
        device=device,
        timeout=timeout,
        yes=yes,
        finding=finding,
        allow_env=allow_env,
        slow=slow,
        seconds=seconds,
    )
    has_offer = bool(search.workarounds or search.clues)
    written = None
    try:
        if launcher and has_offer:
            written = search.launcher(launcher, overwrite=overwrite)
    finally:  # the search may have taken long, so it is printed even if the launcher cannot be written
        if as_json:
            data = search.to_dict()
            if written:
                kept = written.kept and str(written.kept)
                data["launcher"] = {"path": str(written.path), "lines": written.lines, "kept": kept}
            say(json.dumps(data, indent=2))
        else:
            say(f"{search.machine}\n\n{search!r}")
    if written and not as_json:
        say(f"\n{written!r}")
    elif launcher and not written:
        say(f"\n{launcher} was not written, since nothing was proven.", err=True)
    elif has_offer and not as_json:
        say(
            "\nWith --launcher fixed.py it writes a file that applies this, and leaves your program as it is."
        )
    if out and isinstance(search, api.ProgramWorkarounds):
        output.save(search.run)
    elif out:
        say(f"{out} was not written: only a script's trials are saved.", err=True)
    raise typer.Exit(1 if search.finding else 0)


def switches() -> None:
    """List the switches that a script can be run under, with their costs and sources."""
    from rocmlab.views.as_text import print_blocks
    from rocmlab.views.switches import switch_list

    print_blocks(switch_list())


def register(app: typer.Typer) -> None:
    app.command(cls=ProgramCommand)(workaround)
    app.command()(switches)
