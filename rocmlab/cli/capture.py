"""`rocmlab capture`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.options import complete_device, complete_from
from rocmlab.cli.printing import exit_with, say
from rocmlab.model.errors import LabError
from rocmlab.model.record import calls_among
from rocmlab.ops import operators
from rocmlab.ops.core.spec import ranked_titles


def capture(
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [-- ARGS]", help="The script and its arguments; with -m, only those."),
    ] = None,
    module: options.Module = None,
    calls: options.Calls = None,
    seconds: options.Seconds = None,
    tensors: Annotated[
        Optional[Path],
        typer.Option(metavar="FOLDER", help="Save the real tensors here, and check with them."),
    ] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    python: options.Python = None,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cpu, cuda or cuda:N. Default: where the script made each call.",
            autocompletion=complete_device,
        ),
    ] = None,
    timeout: options.CallTimeout = 120,
    timing: options.Timing = True,
    fail_on: options.FailOn = "any",
    ops: Annotated[
        str,
        typer.Option(
            metavar="default|all",
            help="all: also judge every other operator, in the script.",
            autocompletion=complete_from("default", "all"),
        ),
    ] = "default",
    cwd: options.Cwd = None,
    yes: options.Yes = False,
) -> None:
    """Make a capture, print its ranking, and exit with its status."""
    from rocmlab.api.capture import capture

    args = list(words or ())
    run = capture(
        args.pop(0) if args and not module else None,
        module=module,
        args=args,
        calls=calls,
        seconds=seconds,
        tensors=tensors,
        python=python,
        device=device,
        timing=timing,
        timeout=timeout,
        out=out,
        overwrite=overwrite,
        ops=ops,
        cwd=cwd,
        yes=yes,
    )
    if run.failure == "error" and not calls_among(run.results) and not run.diagnosis:
        raise LabError(f"nothing to check: {' '.join(run.notes)}")
    say()
    run.document().print()
    exit_with(run.overall_status, fail_on)


def register(app: typer.Typer) -> None:
    """Add the command to the application."""
    titles = ranked_titles(operators().values(), "and")
    summary = f"Run a script unmodified, then check and time each distinct {titles} call."
    app.command(help=summary)(capture)
