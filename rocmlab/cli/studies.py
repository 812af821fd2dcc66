"""`rocmlab study NAME` and `rocmlab hunt OP`."""

from typing import Annotated, Any, Callable, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.options import complete_from
from rocmlab.cli.printing import exit_with, name_interrupted, say
from rocmlab.ops import operators
from rocmlab.studies.catalog import STUDIES


def _command(function: str, argument: Any) -> Callable[..., None]:
    """Return the command that calls `study` or `hunt`. The two differ only in their `argument`."""

    def command(
        name: Annotated[str, argument],
        run: Annotated[
            Optional[str],
            typer.Option(
                "--run", metavar="RUN", help="Show this run file, or recorded:NAME, and run nothing."
            ),
        ] = None,
        quick: Annotated[bool, typer.Option("--quick", help="Run a small part of it.")] = False,
        env: options.Env = None,
        out: options.Out = None,
        overwrite: options.Overwrite = False,
        resume: options.Resume = False,
        python: options.Python = None,
        device: options.Device = None,
        timeout: options.Timeout = options.TIMEOUT_S,
        fail_on: options.FailOn = "any",
    ) -> None:
        from rocmlab.api import studies

        name_interrupted(out if resume else None)
        study = getattr(studies, function)(
            name,
            run=run,
            quick=quick,
            env=env,
            python=python,
            device=device,
            timeout=timeout,
            out=out,
            overwrite=overwrite,
            resume=resume,
        )
        say(study.text)
        exit_with(study.overall_status, fail_on)

    return command


def register(app: typer.Typer) -> None:
    """Add the commands `study` and `hunt`."""
    study_name = typer.Argument(
        metavar="NAME",
        help=" ".join(f"{name}: {about}." for name, about in STUDIES.items()),
        autocompletion=complete_from(*STUDIES),
    )
    study_help = "Run a ready-made investigation, and print it as text to paste."
    app.command("study", help=study_help)(_command("study", study_name))

    ops = [op.name for op in operators().values() if op.listed]
    op_name = typer.Argument(
        metavar="OP",
        help=f"One of {', '.join(ops)}; or all, to ask whether this build is sound.",
        autocompletion=complete_from(*ops, "all"),
    )
    hunt_help = "Check an operator where reported bugs hid, and group the findings by cause."
    app.command("hunt", help=hunt_help)(_command("hunt", op_name))
