"""`rocmlab workaround` and `rocmlab switches`."""

import json
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import explain, say
from rocmlab.cli.table import Column, print_table
from rocmlab.model.errors import LabError

_CLUE = " It only hides a fault."


def workaround(
    context: typer.Context,
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="RUN | SCRIPT [-- ARGS]", help="A run file; or a script, and its arguments."),
    ] = None,
    finding: options.Finding = 0,
    as_json: options.Json = False,
    python: options.Python = None,
    device: options.Device = None,
    timeout: options.Timeout = 120,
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
    ] = 600,
    env: options.OneEnv = None,
    out: Annotated[
        Optional[Path], typer.Option(metavar="RUN", help="Save a script's trials as a run file.")
    ] = None,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    yes: options.Yes = False,
) -> None:
    """Find what avoids a finding or mends a script; or, where nothing fails, what speeds it up."""
    from rocmlab.api import workaround as api
    from rocmlab.api.mending import Mended
    from rocmlab.engine.saving import Output
    from rocmlab.investigation.program.fixed_py import require_place

    words = list(words or ())
    args = options.arguments(context, words)
    if words[1:] or not (words or module or script):
        raise LabError("workaround takes one run file or one script; a script's arguments go after --")
    output = context.with_resource(Output(out, overwrite))
    if launcher:
        require_place(launcher, script or "".join(words), overwrite)
    what: dict[str, Any] = {"script": script, "module": module, "args": args, "cwd": cwd, "env": env}
    fails: dict[str, Any] = {"fail_pattern": fail_pattern, "check": check, "slow": slow, "seconds": seconds}
    where: dict[str, Any] = {"python": python, "device": device, "timeout": timeout, "allow_env": allow_env}
    found = api.workaround("".join(words), finding=finding, yes=yes, **what, **fails, **where)
    offered = found.workarounds or getattr(found, "clues", ())
    written = None
    try:
        written = found.launcher(launcher, overwrite=overwrite) if launcher and offered else None
    finally:  # the search may have taken long
        extra = {"launcher": {"path": str(written.path), "lines": written.lines}} if written else {}
        say(
            json.dumps({**found.to_dict(), **extra}, indent=2) if as_json else f"{found.machine}\n\n{found!r}"
        )
    if written and not as_json:
        say(f"\n{written!r}")
    elif launcher and not written:
        say(f"\n{launcher} was not written, since nothing was proven.", err=True)
    elif offered and not as_json:
        say(
            "\nWith --launcher fixed.py it writes a file that applies this, and leaves your program as it is."
        )
    if out and isinstance(found, Mended):
        output.save(found.run)
    elif out:
        say(f"{out} was not written: only a script's trials are saved.", err=True)
    raise typer.Exit(1 if found.finding else 0)


def switches() -> None:
    """List the switches that a script can be run under, with their costs and sources."""
    from rocmlab.knowledge import switches as data
    from rocmlab.knowledge.variables import only_on

    for name, switch in data.switches().items():
        systems = "".join(f", on {system.title()}" for system in switch.systems)
        where = (
            f"Applies {only_on(switch.used_by)}{systems}."
            if len(switch.used_by) < 3
            else "Applies everywhere."
        )
        explain(f"{name}: {switch.about} {where}")
        rows = (
            (
                f"{name}={word}",
                f"{value.change.format(word)}. Cost: {value.cost}{_CLUE if value.clue else ''}",
            )
            for word, value in switch.values.items()
        )
        print_table((Column(styles={"": "cyan"}), Column(wraps=True)), rows, indent=2)
        explain(f"  Sources: {'; '.join(switch.sources)}\n")


def register(app: typer.Typer) -> None:
    app.command(cls=options.WithArguments)(workaround)
    app.command()(switches)
