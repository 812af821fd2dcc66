"""`rocmlab run OP` and `rocmlab run SCRIPT`."""

from typing import Annotated, Any, Optional

import typer
from typer.core import TyperGroup

from rocmlab.cli import completing, options
from rocmlab.cli.axes import add_for_each
from rocmlab.cli.printing import finish, name_interrupted
from rocmlab.ops import operators

_SCRIPT = "SCRIPT"  # as the help lists it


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
    """Check and time an operator in every combination of its settings."""
    from rocmlab.api import sweeps

    name_interrupted(out if resume else None)
    where: dict[str, Any] = {"python": python, "device": device, "ray": ray, "each_kind": each_kind}
    saving: dict[str, Any] = {"out": out, "overwrite": overwrite, "resume": resume}
    finish(sweeps.run(op, env=env, timing=timing, timeout=timeout, **where, **saving, **axes), fail_on)


def script(
    words: Annotated[
        Optional[list[str]],
        typer.Argument(
            metavar="SCRIPT [-- ARGS]", help="A script or an installed command, and its arguments."
        ),
    ] = None,
    env: options.Env = None,
    switch: options.Switch = None,
    python: Annotated[
        Optional[list[str]],
        typer.Option(metavar="PATH", help="The Python under test. Repeatable, oldest first."),
    ] = None,
    repeat: options.Repeat = 1,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    yes: options.Yes = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cpu hides every GPU, and cuda:N all but that one.", autocompletion=completing.devices
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="S", help="Seconds that one run may take.")] = 120,
    timing: options.Timing = True,
    fail_on: options.FailOn = "any",
) -> None:
    """Your own program, such as train.py or -m MODULE, under each setting of variables and switches."""
    from rocmlab.api import sweeps

    args = list(words or ())
    name_interrupted(out if resume else None)
    what: dict[str, Any] = {"module": module, "cwd": cwd, "fail_pattern": fail_pattern, "check": check}
    how: dict[str, Any] = {
        "env": env,
        "switches": switch,
        "repeat": repeat,
        "timing": timing,
        "timeout": timeout,
        "yes": yes,
    }
    saving: dict[str, Any] = {"out": out, "overwrite": overwrite, "resume": resume}
    first = args.pop(0) if args and not module else ""
    finish(sweeps.run(first, args=args, python=python, device=device, **what, **how, **saving), fail_on)


class _OrScript(TyperGroup):
    """Whatever is no operator is a program."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "--help"):
            if "--help" not in args and not args[0].startswith("-") and not ctx.resilient_parsing:
                from rocmlab.api.sweeps import is_operator

                # A misspelt operator is named now, before its axes are refused as a script's options.
                words = [part for word in args for part in word.split("=", 1)]
                is_operator(args[0], [value for flag, value in zip(words, words[1:]) if flag == "--python"])
            args = [_SCRIPT, *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        return [item for item in super().shell_complete(ctx, incomplete) if item.value != _SCRIPT]


def register(app: typer.Typer) -> None:
    ops = (op for op in operators().values() if op.listed)
    about = "Check and time an operator, or your own script, in every combination of some settings."
    group = add_for_each(app, run, ops, cls=_OrScript, help=about, subcommand_metavar="OP | SCRIPT")
    group.command(_SCRIPT)(script)
