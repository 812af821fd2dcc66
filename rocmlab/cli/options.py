"""Options that several commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Optional, Union

import typer
from typer.core import TyperCommand

from rocmlab.cli import completing
from rocmlab.model.errors import LabError
from rocmlab.model.state import parse_fail_on
from rocmlab.model.words import printable

_SHOWN = 60  # characters of a text that was given as a file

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
        autocompletion=completing.devices,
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
        autocompletion=completing.variables,
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run file of this same command.")]
FailOn = Annotated[
    str,
    typer.Option(
        metavar="any|serious",
        callback=parse_fail_on,
        help="Which findings make it exit 1.",
        autocompletion=completing.among("any", "serious"),
    ),
]
Redact = Annotated[bool, typer.Option(help="Remove names, home paths, serials and tokens.")]

# Of the user's own program.
_PROGRAM = "For a script"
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
    typer.Option(
        metavar="NAME=VALUE", help="A variable for the script.", autocompletion=completing.variables
    ),
]
Switch = Annotated[
    Optional[list[str]],
    typer.Option(
        metavar="NAME=A,B",
        help="A switch to toggle; `rocmlab switches` lists them.",
        autocompletion=completing.switches,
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
        help="Run it again without asking, after a GPU hang or where a file cannot be put back.",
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


class WithLog(TyperCommand):
    """Keeps the words of a message that was typed in the file's place, for `log_source` to refuse."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A message's flags are not ours.
        message = len(args) > 1 and not any(word.startswith("-") for word in args[:2])
        return super().parse_args(ctx, ["--", *args] if message else args)


def _log_file(command: str, words: list[str]) -> Path:
    from rocmlab.api.sources import named_file

    text = " ".join(words)
    path, first = named_file(text), named_file(words[0])
    if path and len(words) == 1:
        return path
    if path and os.path.exists(path):  # noqa: PTH110  Path raises for a name that is too long
        raise LabError(f'put a name with spaces in quotes: "{text}"')
    if len(words) > 1 and (words[0] == "-" or (first and os.path.isfile(first))):  # noqa: PTH113
        raise LabError(f"name one log at a time; {words[1]} is one too many")
    shown = printable(text if len(text) <= _SHOWN else f"{text[:_SHOWN]}...")
    why = f"{shown}: No such file" if text.isidentifier() or path else f'"{shown}" as the name of a file'
    end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    raise LabError(
        f"cannot read {why}. To pass text, use standard input: pipe it into `{command} -`, "
        f"or run that, paste the text, and press {end} on a new line"
    )


def log_source(context: typer.Context, file: Optional[str]) -> Union[BinaryIO, Path, None]:
    """- is standard input. No progress is drawn over a log that is being pasted there."""
    if file is None:
        return None
    if file != "-" or context.args:
        return _log_file(context.command_path, [file, *context.args])
    if sys.stdin.isatty():
        from rocmlab.engine.last_line import terminal_lent

        context.with_resource(terminal_lent())
    return sys.stdin.buffer


class WithArguments(TyperCommand):
    """Keeps what follows `--` apart, for `arguments`. click would mix it with the other words."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["arguments"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def arguments(context: typer.Context, words: list[str]) -> list[str]:
    """The script's. Where no word came before `--`, the first after it is moved to `words`."""
    after: list[str] = context.meta["arguments"]
    if after and not words and not context.params.get("module"):
        words.append(after.pop(0))
    return after
