"""`fixed.py`: a change as a file that runs the program, and needs no rocmlab.

Every run of a program is started by this same text, with lines added that tell the lab what happened.
"""

from __future__ import annotations

import os
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmlab.engine import outputs
from rocmlab.investigation.program.change import Change, held_lines
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.switches import active_switches, switches
from rocmlab.model import shell
from rocmlab.model.errors import LabError
from rocmlab.model.words import relative_if_inside
from rocmlab.ops.core.source import indented, printed
from rocmlab.privacy.arguments import without_stand_ins
from rocmlab.worker import guard, launch, observe

_WIDTH = 100


def _workaround_function(change: Change, observed: bool) -> str:
    """Return the source of the function that applies a change once torch is imported.

    In an `observed` run it also reports each switch's effect, and starts the recorder.
    """
    lines = []
    if observed:
        lines.append("observer.report_import(VARIABLES)")
    for name, value in active_switches(change.switches).items():
        block = held_lines(name, value)
        if observed:
            in_force = f"lambda: {value.in_force}" if value.in_force else None
            lines += ["def lines():", *indented(block or ["pass"])]
            lines.append(f"observer.apply_switch({name!a}, lines, {in_force}, {not value.env})")
        else:
            lines += block
    if change.code:
        lines.append(change.code.strip())
    if observed:
        lines.append("observer.start_recorder()")
    return "\n".join(("def apply_workaround(torch):", *indented(lines or ["pass"])))


def _comment(text: str) -> str:
    """Return any text as a comment.

    It is put on one ASCII line first, so that nothing can end the comment.
    """
    flat = " ".join(text.encode("ascii", "backslashreplace").decode().replace("\0", " ").split())
    return textwrap.fill(flat, _WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _source(
    change: Change, head: Sequence[str], helpers: Sequence[Any], words: str, observer: Sequence[str] = ()
) -> str:
    """Return a whole launcher: its `head`, the change, the functions that it needs, and its start.

    `words` is the expression for the program. `observer` has the lines that make one, in an observed run.
    """
    functions, settings = [launch.launch, *helpers], [f"VARIABLES = {without_stand_ins(change.variables)!a}"]
    given = "sys.argv[1:]"
    if change.removed_flags or change.added_arguments:
        functions.append(launch.with_flags)
        settings.append(f"REMOVED_FLAGS = {change.removed_flags!a}  # each with the number of its values")
        settings.append(f"ADDED_ARGUMENTS = {list(change.added_arguments)!a}")
        given = f"with_flags({given}, REMOVED_FLAGS, ADDED_ARGUMENTS)"
    arguments = f"apply_workaround, VARIABLES, {words} + {given}"
    if change.packages:
        functions.append(launch.use_side_environment)
        settings.append(f"PACKAGES = {change.packages.settings!a}")
        arguments += ", lambda: use_side_environment(**PACKAGES)"
    if any(switches()[name].holds for name in active_switches(change.switches)):
        functions.append(launch.hold)
    used = printed(*functions)
    return "\n\n\n".join(
        (
            "\n".join((*head, *settings)),
            "# This runs right after the program's own `import torch`, in its child processes too.\n"
            + _workaround_function(change, bool(observer)),
            "# The rest is the same for any workaround.\n" + "\n\n\n".join(used),
            "\n".join((*observer, f"launch({arguments})")) + "\n",
        )
    )


def observed_source(change: Change, words: Sequence[str], settings: Mapping[str, Any]) -> str:
    """Return the launcher of one run. `words` are the program, and `settings` are for its `Observer`."""
    observer = [
        f"observer = load_module({observe.__file__!a}).Observer(",
        f"    globals(), load_module({guard.__file__!a}), {dict(settings)!a})",
    ]
    return _source(change, ["import os", "import sys"], [launch.load_module], ascii(list(words)), observer)


def fixed_source(change: Change, about: Sequence[str], program: Program | None, folder: Path) -> str:
    """Return the text of a `fixed.py` for this folder.

    With no `program`, it takes any on its command line.
    """
    words = program.words() if program else []
    named, helpers = "PROGRAM", []
    if program and program.path:
        with suppress(ValueError):  # on another drive
            nearby = Path(os.path.relpath(words[0], folder)).as_posix()
            named, helpers = "[find_program(*PROGRAM)]", [launch.find_program]
            words = [nearby, words[0]]
    where = "  # from this file's folder, and else where it was" if helpers else ""
    head = [*map(_comment, about), "import os", "import sys", "", f"PROGRAM = {words!a}{where}"]
    return _source(change, head, helpers, named)


def _starting_lines(python: str, launcher: str, takes: str) -> dict[str, str]:
    """Return the line that starts a launcher and passes on all arguments, for each kind of shell file."""
    words = [python, launcher]
    return {
        "bat": " ".join(filter(None, (shell.command(words, "bat"), takes, "%*"))),
        "sh": " ".join(filter(None, (shell.command(words, "bash"), takes, '"$@"'))),
    }


def _variable_lines(change: Change) -> dict[str, str]:
    """Return the lines that set a change's variables, for each kind of shell file, if those are all of it."""
    variables = without_stand_ins(change.variables)
    if change.lines or change.packages or change.added_arguments or change.removed_flags or not variables:
        return {}
    cmd_can_quote = not any(mark in (value or "") for value in variables.values() for mark in '"\r\n')
    shells = {"bat": "bat", "sh": "bash"} if cmd_can_quote else {"sh": "bash"}
    return {
        kind: "\n".join(shell.assignment(name, value, reader) for name, value in variables.items())
        for kind, reader in shells.items()
    }


def shell_lines(change: Change, python: str = "", launcher: str = "", takes: str = "") -> dict[str, str]:
    """Return what applies a change in a .bat file and in a shell script, under the keys `bat` and `sh`.

    That is the line that starts the `launcher`, followed by `takes`. With no launcher it is the variables.
    """
    lines = _starting_lines(python, launcher, takes) if launcher else _variable_lines(change)
    if not lines.get("bat", "").isascii():  # Notepad saves UTF-8, and cmd reads another code page
        lines["bat"] = f"chcp 65001 >nul\n{lines['bat']}"
    return lines


def start_command(program: Program, launcher: Path, here: Path | None = None) -> str:
    """Return the line that runs the launcher as the program was run, for a terminal in the folder `here`."""
    folder = program.folder
    name = relative_if_inside(launcher, folder)
    line = shell.command(
        [shell.shortest_name(program.python) if here else program.python, name, *program.args]
    )
    return line if here == folder else shell.in_folder(str(folder), line)


@dataclass(frozen=True, repr=False)
class LauncherFile:
    """A launcher that has been written."""

    path: Path
    source: str
    lines: Mapping[str, str]  # that start it, by `bat` and `sh`
    about: Sequence[str]
    is_example: bool = False  # its program comes with rocmlab


def require_place(path: str | os.PathLike[str], script: str, overwrite: bool) -> Path:
    """Return the absolute path for a launcher of `script`. Raise LabError if it may not be written there."""
    place = outputs.expand_home(path).absolute()
    if place.suffix.lower() != ".py" or place.name == "sitecustomize.py":
        raise LabError(f"a launcher needs a name like fixed.py, not {place.name}")
    if place.exists() and Path(script).is_file() and place.samefile(script):
        raise LabError(f"{path} is the program itself; give the launcher another name")
    return outputs.writable_path(place, overwrite)


def launcher_text(place: Path, change: Change, about: Sequence[str], program: Program | None) -> str:
    """Return the text of a launcher at `place`.

    `about` says what the workaround is, and what is known of it.
    """
    if program:
        runs = f"Runs {program.name} with a workaround: `python {place.name} ARGUMENTS`."
    else:
        runs = f"Runs a program with a workaround: `python {place.name} PROGRAM.py ARGUMENTS`."
    head = [runs, *about]
    if secrets := sorted(change.variables.keys() - without_stand_ins(change.variables).keys()):
        head.append(f"It holds no secret, so set these yourself: {', '.join(secrets)}.")
    if change.packages:
        head.append("Those packages lie in the folder that PACKAGES names. Your own are as they were.")
    head.append("It changes no other file. To undo it, delete it.")
    return fixed_source(change, head, program, place.parent)


def write(
    path: str | os.PathLike[str],
    change: Change,
    about: Sequence[str],
    python: str,
    program: Program | None = None,
    overwrite: bool = False,
) -> LauncherFile:
    """Write a launcher. For a notebook's cell, or with no `program`, it takes any program."""
    place = require_place(path, program.path if program else "", overwrite)
    is_example = bool(program and program.is_example)
    program = program.under(python) if program and not program.cell else None
    text = launcher_text(place, change, about, program)
    outputs.write_whole(place, text)
    lines = shell_lines(change, python, str(place), "" if program else "PROGRAM.py")
    return LauncherFile(place, text, lines, tuple(about), is_example)
