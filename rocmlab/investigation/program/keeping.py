"""How the user keeps a change, if they start their program with a start script, or as a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocmlab.investigation.program.application import application_of
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.start_script.copy import OWN_ARGUMENTS, NewStart, copy_of
from rocmlab.investigation.program.start_script.records import StartScript
from rocmlab.model import shell
from rocmlab.model.embedded import without_user_site
from rocmlab.model.words import join_words
from rocmlab.privacy.arguments import without_stand_ins
from rocmlab.worker.launch import with_flags

BATCH_COPY, BASH_COPY, FIRST_CELL = "fixed.bat", "fixed.sh", "first_cell.py"
_PRIVATE = "It holds all that yours holds, so do not share it"
PURPOSES = {
    BATCH_COPY: f"your start script with the workaround, to double-click. {_PRIVATE}",
    BASH_COPY: f"your start script with the workaround. {_PRIVATE}",
    FIRST_CELL: "the workaround as a cell, to put first in your notebook",
}


@dataclass(frozen=True, repr=False)
class KeptChange:
    """The file with which a user keeps a change. A page may show its `text`, and never its `content`."""

    content: bytes
    advice: str  # sentences on what to do with it, and on any edit that does the same
    command: str = ""  # that starts it, from any terminal
    text: str = ""


def keeping_file(program: Program) -> str:
    """Return the name of the file that keeps a change for this program, or nothing if fixed.py alone does."""
    if program.start_script:
        return BATCH_COPY if program.start_script.is_batch else BASH_COPY
    return FIRST_CELL if program.is_notebook else ""


def make_runnable(path: Path) -> None:
    """Let its owner run a shell script that has been written, and nobody else read it."""
    if path.suffix == ".sh":
        with suppress(OSError):  # its drive has no modes
            path.chmod(0o700)


def _with_own_arguments(args: Sequence[str], given: Sequence[str]) -> list[str]:
    """Return a program's arguments, with a stand-in for those that its start script was `given`."""
    for at in reversed(range(len(args) - len(given) + 1)):
        if list(args[at : at + len(given)]) == list(given):
            return [*args[:at], OWN_ARGUMENTS, *args[at + len(given) :]]
    return list(args)


def _flags_to_remove(program: Program, change: Change) -> list[str]:
    return [flag for word in program.args if (flag := word.partition("=")[0]) in change.removed_flags]


def _edit_advice(program: Program, script: StartScript, change: Change) -> str:
    """Return how to make a change of flags and variables in the user's own script."""
    application, place = application_of(program), script.start.origin.place
    variable = application.command_line.variable if application else ""
    is_in_variable = bool(variable) and (variable in program.env or place.file != script.path)
    steps = []
    if removed := _flags_to_remove(program, change):
        steps.append(f"remove {join_words((f'`{flag}`' for flag in removed), 'and')}")
    if added := shell.command(change.added_arguments, "cmd" if script.is_batch else "bash"):
        where = variable if is_in_variable else f"the command on line {place.line} of {place.file.name}"
        steps.append(f"add `{added}` to {where}")
    reader = "bat" if script.is_batch else "bash"
    lines = [
        f"`{shell.assignment(*setting, reader)}`" for setting in without_stand_ins(change.variables).items()
    ]
    if lines:
        steps.append(f"put {join_words(lines, 'and')} before line {place.line} of {place.file.name}")
    return f" To keep it in your own script instead, {join_words(steps, 'and')}." if steps else ""


def start_script_copy(program: Program, change: Change, place: Path, fixed_py: Path) -> KeptChange:
    """Return the copy of a program's start script, for `place`. Only code and packages need `fixed_py`."""
    script = program.start_script
    assert script
    is_plain = not (change.lines or change.packages)
    variables = without_stand_ins(change.variables) if is_plain else {}
    args = _with_own_arguments(program.args, script.args)
    if is_plain:
        words = [*program.words(), *with_flags(args, change.removed_flags, list(change.added_arguments))]
    else:
        words = [str(fixed_py), *args]
    interpreter = without_user_site([program.python, *program.python_flags])
    as_written = [script.start.python, *script.start.python_flags]
    new = NewStart(
        [*interpreter, *words],
        {**program.env, **variables},
        can_keep_line=interpreter == as_written
        and script.passes_args
        and not _flags_to_remove(program, change),
        variables=variables,
        added=change.added_arguments if is_plain else (),
        fixed_py="" if is_plain else str(fixed_py),
    )
    start = "Double-click" if script.is_batch and not script.args else "Run"
    advice = f"{start} {place.name}, a copy of {script.path.name} that has this."
    command = shell.command([*([] if script.is_batch else ["bash"]), place, *script.args])
    advice += _edit_advice(program, script, change) if is_plain else f" It needs {fixed_py.name}."
    return KeptChange(copy_of(script, place, new), advice, command)
