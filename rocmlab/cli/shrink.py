"""`rocmlab shrink` and `rocmlab script`."""

from typing import Annotated

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import say
from rocmlab.model import defaults


def shrink(
    run: options.RunFile,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    finding: options.Finding = 0,
    seconds: Annotated[float, typer.Option(metavar="S", help="Seconds to search for.")] = int(
        defaults.SHRINK_S
    ),
    python: options.Python = None,
    device: options.Device = None,
    timeout: options.Timeout = options.TIMEOUT_S,
    allow_env: options.AllowEnv = False,
    yes: options.YesAfterHang = False,
) -> None:
    """Find the smallest case that fails as a finding does, and the nearest one that passes."""
    from rocmlab.api import shrink as api

    small = api.shrink(
        run,
        finding=finding,
        seconds=seconds,
        python=python,
        device=device,
        timeout=timeout,
        allow_env=allow_env,
        out=out,
        overwrite=overwrite,
        yes=yes,
    )
    say(f"{small.machine}\n\n{small!r}")
    raise typer.Exit(1 if small.findings else 0)


def script(
    run: options.RunFile,
    finding: options.Finding = 0,
    python: options.Python = None,
    device: options.Device = None,
    timeout: options.Timeout = options.TIMEOUT_S,
    allow_env: options.AllowEnv = False,
    yes: options.YesAfterHang = False,
) -> None:
    """Print a torch-only script of a finding, which exits 1 while the fault is there."""
    from rocmlab.api import shrink as api

    written = api.script(
        run, finding=finding, python=python, device=device, timeout=timeout, allow_env=allow_env, yes=yes
    )
    print(written.source, end="", flush=True)
    say(written.document().text(), err=True)
    raise typer.Exit(1 if written.status != 0 else 0)


def register(app: typer.Typer) -> None:
    for command in (shrink, script):
        app.command()(command)
