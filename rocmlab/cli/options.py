"""The options that several commands share, what the Tab key offers for them, and each operator's own."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from rocmlab.model import defaults
from rocmlab.model.axes import Axis
from rocmlab.model.case import format_value
from rocmlab.model.resources import DATA, NOTEBOOKS
from rocmlab.model.status import parse_fail_on
from rocmlab.ops.core.spec import Operator

TIMEOUT_S = int(defaults.TIMEOUT_S)  # a whole number, as the help should print it


def complete_from(*words: str) -> Callable[[], list[str]]:
    """Return a completer of these words.

    typer keeps those that begin as typed; if none does, the shell offers files.
    """
    return lambda: list(words)


def complete_list_from(*words: str) -> Callable[[str], list[str]]:
    """Return a completer for the last word of a comma list."""

    def complete(incomplete: str) -> list[str]:
        *earlier, _ = incomplete.split(",")
        return [",".join((*earlier, word)) for word in words if word not in earlier]

    return complete


complete_device = complete_from("cpu", "cuda")


def complete_notebook() -> list[str]:
    return sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))


def complete_example_log() -> list[str]:
    return sorted(path.stem for path in (DATA / "examples").glob("*.log"))


def complete_variable() -> list[str]:
    from rocmlab.knowledge.variables import variables

    return list(variables())


def complete_switch() -> list[str]:
    from rocmlab.knowledge.switches import switches

    return list(switches())


Python = Annotated[
    Optional[str],
    typer.Option(
        metavar="PATH", help="The Python under test, or its environment's folder. Default: the active one."
    ),
]
Device = Annotated[
    Optional[str],
    typer.Option(
        help="cpu, cuda or cuda:N. Default: the GPUs of one model, else the CPU.",
        autocompletion=complete_device,
    ),
]
Timeout = Annotated[float, typer.Option(metavar="S", help="Seconds that one case may take.")]
Timing = Annotated[bool, typer.Option("--timing/--no-timing", help="Measure latency too.")]
Out = Annotated[Optional[Path], typer.Option(metavar="RUN", help="Save the results to this run file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunFile = Annotated[Path, typer.Argument(metavar="RUN", help="A run file.")]
Finding = Annotated[int, typer.Option(metavar="N", help="Which of the run's findings, counted from 0.")]
AllowEnv = Annotated[
    bool, typer.Option("--allow-env", help="Apply the run's variables even if rocmlab does not list them.")
]
Env = Annotated[
    Optional[list[str]],
    typer.Option(
        metavar="NAME=0,1,unset",
        help=r"A variable to toggle. \, is a comma.",
        autocompletion=complete_variable,
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run file of this same command.")]
FailOn = Annotated[
    str,
    typer.Option(
        metavar="any|serious",
        callback=parse_fail_on,
        help="Which findings make it exit 1.",
        autocompletion=complete_from("any", "serious"),
    ),
]
Builds = Annotated[
    Optional[list[str]],
    typer.Option(
        "--build",
        metavar="BUILD",
        help='Download this beside your own, and try it: torch==2.9.1, "without xformers", a wheel, or '
        "a name from `rocmlab builds`. Repeatable.",
    ),
]
IndexUrl = Annotated[
    Optional[str], typer.Option(metavar="URL", help="The index to download from. Default: pip's usual one.")
]
YesAfterHang = Annotated[
    bool, typer.Option("--yes", help="Do not ask before a case is run after a GPU hang.")
]
Redact = Annotated[bool, typer.Option(help="Remove names, home paths, serials and tokens.")]

# The options of the user's own program.
_PROGRAM = "For a script"
PROGRAM_KINDS = "A script, an installed command, a .sh or .bat file or a notebook"
Module = Annotated[
    Optional[str],
    typer.Option("-m", "--module", help="Run this module, as python -m does.", rich_help_panel=_PROGRAM),
]
Calls = Annotated[Optional[int], typer.Option(metavar="N", help="Stop the script after N calls.")]
Seconds = Annotated[Optional[float], typer.Option(metavar="S", help="Stop the script after S seconds.")]
CallTimeout = Annotated[
    float, typer.Option(metavar="S", help="Seconds that one call may take, or the script may sit idle.")
]
OneEnv = Annotated[
    Optional[list[str]],
    typer.Option(metavar="NAME=VALUE", help="A variable for the script.", autocompletion=complete_variable),
]
Switch = Annotated[
    Optional[list[str]],
    typer.Option(
        metavar="NAME=A,B",
        help="A switch to toggle; `rocmlab switches` lists them.",
        autocompletion=complete_switch,
        rich_help_panel=_PROGRAM,
    ),
]
Repeat = Annotated[int, typer.Option(metavar="N", help="Run each setting N times.", rich_help_panel=_PROGRAM)]
Cwd = Annotated[
    Optional[Path], typer.Option(metavar="FOLDER", help="Its working folder.", rich_help_panel=_PROGRAM)
]
FailPattern = Annotated[
    Optional[str],
    typer.Option(
        metavar="REGEX",
        help="It has failed if it prints a line with this, in any case.",
        rich_help_panel=_PROGRAM,
    ),
]
Yes = Annotated[
    bool,
    typer.Option(
        "--yes",
        help="Do not ask before a download, or before another run after a GPU hang or a lost file.",
        rich_help_panel=_PROGRAM,
    ),
]
Check = Annotated[
    Optional[str],
    typer.Option(
        metavar="COMMAND",
        help="It has failed if this shell command fails afterwards.",
        rich_help_panel=_PROGRAM,
    ),
]
Request = Annotated[
    Optional[str],
    typer.Option(
        metavar="COMMAND",
        help="For a server: this shell command sends its request, in your place. ROCMLAB_URL is its address.",
        rich_help_panel=_PROGRAM,
    ),
]


def add_operator_commands(
    app: typer.Typer, function: Callable[..., None], ops: Iterable[Operator], **group_options: Any
) -> typer.Typer:
    """Add a group named after `function`, with a command for each operator, and return the group.

    `function` takes the operator's name, the axes that were given, and then options of its own.
    """
    group = typer.Typer(**{"help": function.__doc__, "subcommand_metavar": "OP", **group_options})
    for op in ops:
        group.command(op.name, help=f"{op.title}.")(_operator_command(function, op))
    app.add_typer(group, name=function.__name__)
    return group


def _operator_command(function: Callable[..., None], op: Operator) -> Callable[..., None]:
    """Return a command with the options of `function`, and one more for each of the operator's axes."""

    def command(**options: Any) -> None:
        axes = {axis.name: values for axis in op.axes if (values := options.pop(axis.name))}
        function(op.name, axes, **options)

    own_options = list(signature(function).parameters.values())[2:]
    parameters = [*own_options, *map(_axis_option, op.axes)]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _axis_option(axis: Axis) -> Parameter:
    choices = [format_value(choice) for choice in axis.choices]
    option = typer.Option(
        help=f"{axis.help} One or more of: {', '.join(choices)}." if choices else axis.help,
        metavar="LIST",
        autocompletion=complete_list_from(*choices),
        show_default=False if axis.default is None else format_value(axis.default),
        rich_help_panel="More settings" if axis.advanced else "Settings (comma lists; repeatable)",
    )
    annotation = Annotated[Optional[list[str]], option]
    return Parameter(axis.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
