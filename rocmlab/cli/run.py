"""`rocmlab run OP` and `rocmlab run SCRIPT`."""

from typing import Annotated, Any, Optional

import typer
from typer.core import TyperGroup

from rocmlab.cli import options
from rocmlab.cli.printing import name_interrupted, print_run_and_exit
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
    timeout: options.Timeout = options.TIMEOUT_S,
    timing: options.Timing = True,
    ray: Annotated[Optional[str], typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    each_kind: Annotated[bool, typer.Option("--each-kind", help="Repeat it on each kind of GPU.")] = False,
    fail_on: options.FailOn = "any",
) -> None:
    """Check and time an operator in every combination of its settings."""
    from rocmlab.api import run as api

    name_interrupted(out if resume else None)
    swept = api.run(
        op,
        env=env,
        python=python,
        device=device,
        timing=timing,
        timeout=timeout,
        out=out,
        overwrite=overwrite,
        resume=resume,
        ray=ray,
        each_kind=each_kind,
        **axes,
    )
    print_run_and_exit(swept, fail_on)


def script(
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [-- ARGS]", help=f"{options.PROGRAM_KINDS}, and its arguments."),
    ] = None,
    env: options.Env = None,
    switch: options.Switch = None,
    python: Annotated[
        Optional[list[str]],
        typer.Option(metavar="PATH", help="The Python under test. Repeatable, oldest first."),
    ] = None,
    build: options.Builds = None,
    index_url: options.IndexUrl = None,
    against_eager: Annotated[
        bool,
        typer.Option("--against-eager", help="Judge and time what it gives to torch.compile, against eager."),
    ] = False,
    repeat: options.Repeat = 1,
    module: options.Module = None,
    cwd: options.Cwd = None,
    fail_pattern: options.FailPattern = None,
    check: options.Check = None,
    request: options.Request = None,
    yes: options.Yes = False,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    device: Annotated[
        Optional[str],
        typer.Option(
            help="cpu hides every GPU, and cuda:N all but that one.", autocompletion=options.complete_device
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds that one run may take.")
    ] = options.TIMEOUT_S,
    timing: options.Timing = True,
    fail_on: options.FailOn = "any",
) -> None:
    """Your own program, such as train.py or -m MODULE, under each setting of variables and switches."""
    from rocmlab.api import run as api

    args = list(words or ())
    name_interrupted(out if resume else None)
    program = args.pop(0) if args and not module else ""
    swept = api.run(
        program,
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
        switches=switch,
        builds=build,
        index_url=index_url,
        against_eager=against_eager,
        repeat=repeat,
        timing=timing,
        out=out,
        overwrite=overwrite,
        resume=resume,
    )
    print_run_and_exit(swept, fail_on)


def _refuse_misspelt_operator(args: list[str]) -> None:
    """Name a misspelt operator now, before its axes are refused as unknown options of a script."""
    from rocmlab.investigation.sweeps import is_operator

    words = [part for word in args for part in word.split("=", 1)]
    pythons = [value for flag, value in zip(words, words[1:]) if flag == "--python"]
    is_operator(args[0], pythons)


class _OperatorOrScript(TyperGroup):
    """The group of `rocmlab run`, in which a first word that is no operator names a program."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "--help"):
            if "--help" not in args and not args[0].startswith("-") and not ctx.resilient_parsing:
                _refuse_misspelt_operator(args)
            args = [_SCRIPT, *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        return [item for item in super().shell_complete(ctx, incomplete) if item.value != _SCRIPT]


def register(app: typer.Typer) -> None:
    ops = (op for op in operators().values() if op.listed)
    about = "Check and time an operator, or your own script, in every combination of some settings."
    group = options.add_operator_commands(
        app, run, ops, cls=_OperatorOrScript, help=about, subcommand_metavar="OP | SCRIPT"
    )
    group.command(_SCRIPT)(script)
