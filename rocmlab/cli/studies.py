"""`rocmlab study NAME` and `rocmlab hunt OP`."""

from typing import Annotated, Any, Callable, Optional

import typer

from rocmlab.cli import completing, options
from rocmlab.cli.printing import leave, name_interrupted, say
from rocmlab.ops import operators

STUDIES = {
    "matrix": "PyTorch's own 60 batch norm tests",
    "conv": "ResNet-50's layers in both layouts",
    "stats": "the speed of batch_norm_stats",
    "eig": "its library, PyTorch's own checks of it, and its speed",
    "reported": "public bug reports",
}


def _command(function: str, argument: Any) -> Callable[..., None]:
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
        timeout: options.Timeout = 120,
        fail_on: options.FailOn = "any",
    ) -> None:
        from rocmlab.api import studies

        name_interrupted(out if resume else None)
        where = {"python": python, "device": device, "timeout": timeout}
        saving = {"out": out, "overwrite": overwrite, "resume": resume}
        outcome = getattr(studies, function)(name, run=run, quick=quick, env=env, **where, **saving)
        say(outcome.text)
        leave(outcome.standing, fail_on)

    return command


def register(app: typer.Typer) -> None:
    names = " ".join(f"{name}: {about}." for name, about in STUDIES.items())
    app.command("study", help="Run a ready-made investigation, and print it as text to paste.")(
        _command(
            "study", typer.Argument(metavar="NAME", help=names, autocompletion=completing.among(*STUDIES))
        )
    )
    ops = [op.name for op in operators().values() if op.listed]
    app.command("hunt", help="Check an operator where reported bugs hid, and group the findings by cause.")(
        _command(
            "hunt",
            typer.Argument(
                metavar="OP",
                help=f"One of {', '.join(ops)}; or all, to ask whether this build is sound.",
                autocompletion=completing.among(*ops, "all"),
            ),
        )
    )
