"""Reading the words that click would get wrong: a log in a file's place, and a program's own arguments."""

import os
import sys
from pathlib import Path
from typing import Any, BinaryIO, Optional, Union

import typer
from typer.core import TyperCommand

from rocmlab.model.errors import LabError
from rocmlab.model.words import printable

MOST_SHOWN = 60  # characters of a text that was given as a file


class LogCommand(TyperCommand):
    """Keeps the words of a message that was typed in the file's place, for `log_source` to refuse."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_message = len(args) > 1 and not any(word.startswith("-") for word in args[:2])
        if is_message:  # its flags are not ours
            args = ["--", *args]
        return super().parse_args(ctx, args)


def log_source(context: typer.Context, file: Optional[str]) -> Union[BinaryIO, Path, None]:
    """Return the log that a `LogCommand` names: a file, or standard input for `-`."""
    if file is None:
        return None
    if file != "-" or context.args:
        return _log_file(context.command_path, [file, *context.args])
    if sys.stdin.isatty():  # no progress is drawn over a log that is being pasted
        from rocmlab.engine.last_line import terminal_lent

        context.with_resource(terminal_lent())
    return sys.stdin.buffer


def _log_file(command: str, words: list[str]) -> Path:
    """Return the one file that these words name, or refuse them with advice on what was probably meant."""
    from rocmlab.diagnosis.sources import named_file

    text = " ".join(words)
    path, first_path = named_file(text), named_file(words[0])
    if path and len(words) == 1:
        return path
    if path and os.path.exists(path):  # noqa: PTH110  Path raises for a name that is too long
        raise LabError(f'put a name with spaces in quotes: "{text}"')
    if len(words) > 1 and (words[0] == "-" or (first_path and os.path.isfile(first_path))):  # noqa: PTH113
        raise LabError(f"name one log at a time; {words[1]} is one too many")
    shown = printable(text if len(text) <= MOST_SHOWN else f"{text[:MOST_SHOWN]}...")
    why = f"{shown}: No such file" if text.isidentifier() or path else f'"{shown}" as the name of a file'
    end_of_input = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    raise LabError(
        f"cannot read {why}. To pass text, use standard input: pipe it into `{command} -`, "
        f"or run that, paste the text, and press {end_of_input} on a new line"
    )


class ProgramCommand(TyperCommand):
    """Keeps what follows `--` apart, for `script_arguments`. click would mix it with the other words."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        dashes = args.index("--") if "--" in args else len(args)
        ctx.meta["arguments"] = args[dashes + 1 :]
        return super().parse_args(ctx, args[:dashes])


def script_arguments(context: typer.Context, words: list[str]) -> list[str]:
    """Return the words after a `ProgramCommand`'s `--`.

    If nothing before them names a program, the first of them does, and is moved to `words`.
    """
    arguments: list[str] = context.meta["arguments"]
    if arguments and not words and not context.params.get("module"):
        words.append(arguments.pop(0))
    return arguments
