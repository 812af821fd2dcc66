"""`rocmlab run OP`."""

from typing import Annotated, Any, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.axes import add_for_each
from rocmlab.cli.printing import finish, name_in_flight
from rocmlab.ops import operators


def run(
    op: str,
    axes: dict[str, Any],
    env: options.Env = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    python: options.Python = None,
    device: options.Device = None,
    timeout: options.Timeout = 120,
    timing: options.Timing = True,
    ray: Annotated[Optional[str], typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    each_kind: Annotated[bool, typer.Option("--each-kind", help="Repeat it on each kind of GPU.")] = False,
    fail_on: options.FailOn = "any",
) -> None:
    """Check and time an operator over the product of its axes."""
    from rocmlab.api import sweeps

    name_in_flight(out if resume else None)
    where: dict[str, Any] = {"python": python, "device": device, "ray": ray, "each_kind": each_kind}
    saving: dict[str, Any] = {"out": out, "overwrite": overwrite, "resume": resume}
    finish(sweeps.run(op, env=env, timing=timing, timeout=timeout, **where, **saving, **axes), fail_on)


def register(app: typer.Typer) -> None:
    add_for_each(app, run, (op for op in operators().values() if op.listed))
