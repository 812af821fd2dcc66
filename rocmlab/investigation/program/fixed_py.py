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
from rocmlab.investigation.program.keeping import KeptChange, keeping_file, make_runnable, start_script_copy
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.start_script.read import is_start_script
from rocmlab.knowledge.switches import active_switches, switches
from rocmlab.model import shell
from rocmlab.model.errors import LabError
from rocmlab.model.words import relative_if_inside
from rocmlab.ops.core.source import env_assignments, indented, printed
from rocmlab.privacy.arguments import without_stand_ins
from rocmlab.worker import guard, launch, notebook, observe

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


def _holders(change: Change) -> list[Any]:
    """Return `hold`, if the lines of a change call it."""
    return [launch.hold] if any(switches()[name].holds for name in active_switches(change.switches)) else []


def _runners(words: Sequence[str]) -> list[Any]:
    """Return `run_notebook`, if these words name a notebook."""
    return [notebook.run_notebook] if "".join(words[:1]).lower().endswith(".ipynb") else []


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
    if notebook.run_notebook in helpers:
        arguments += ", run_file=run_notebook"
    used = printed(*functions, *_holders(change))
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
    helpers = [launch.load_module, *_runners(words)]
    return _source(change, ["import os", "import sys"], helpers, ascii(list(words)), observer)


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
    return _source(change, head, [*helpers, *_runners(words)], named)


def first_cell(change: Change) -> str:
    """Return a change as the first cell of a notebook. Like fixed.py, it waits for the import of torch."""
    variables = without_stand_ins(change.variables)
    head = [_comment(f"{change.words or 'A workaround'}. Keep this cell first, and restart the kernel.")]
    if early := [name for name in variables if name.startswith(("LD_", "GLIBC_", "MALLOC_", "PYTHON"))]:
        head.append(_comment(f"Also set {', '.join(early)} before Jupyter starts, since a cell is too late."))
    blocks = ["\n".join((*head, "import os", "import sys", env_assignments(variables))).strip()]
    if change.packages:
        blocks += [
            *printed(launch.use_side_environment),
            f"use_side_environment(**{change.packages.settings!a})",
        ]
    if change.lines:
        blocks += [_workaround_function(change, False), *printed(launch.after_import, *_holders(change))]
        blocks.append('after_import({"torch": apply_workaround})')
    return "\n\n\n".join(blocks) + "\n"


def kept_change(program: Program, change: Change, place: Path, fixed_py: Path) -> KeptChange:
    """Return the file that `keeping_file` names, for `place`: a start script's copy, or a notebook's cell."""
    if program.start_script:
        return start_script_copy(program, change, place, fixed_py)
    cell = first_cell(change)
    advice = f"Paste {place.name} into a new first cell of {program.name}, and restart its kernel."
    return KeptChange(cell.encode(), advice, text=cell)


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
    python = shell.shortest_name(program.python) if here else program.python
    line = shell.command([python, *program.python_flags, name, *program.args])
    return line if here == folder else shell.in_folder(str(folder), line)


@dataclass(frozen=True, repr=False)
class LauncherFile:
    """A launcher that has been written."""

    path: Path
    source: str
    lines: Mapping[str, str]  # that start it, by `bat` and `sh`
    about: Sequence[str]
    is_example: bool = False  # its program comes with rocmlab
    kept: Path | None = None  # the copy of its program's start script, or the cell for its notebook
    advice: str = ""  # on that file


def require_place(path: str | os.PathLike[str], script: str, overwrite: bool) -> Path:
    """Return the absolute path for a launcher of `script`. Raise LabError if it may not be written there."""
    place = outputs.expand_home(path).absolute()
    is_the_program = Path(script).is_file() and place.exists() and place.samefile(script)
    if is_start_script(Path(script)) and place.suffix.lower() == Path(script).suffix.lower():
        place = place.with_suffix(".py")  # the copy gets the name that was asked for
    if place.suffix.lower() != ".py" or place.name == "sitecustomize.py":
        raise LabError(f"a launcher needs a name like fixed.py, not {place.name}")
    if is_the_program:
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
    if program and program.start_script:
        head[0] = (
            f"Applies a workaround. The copy of {program.name} starts it, with your variables and flags."
        )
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
    """Write a launcher. For a notebook's cell, or with no `program`, it takes any program.

    The copy of a start script, or the cell for a notebook, is written beside it.
    """
    place = require_place(path, program.as_named.path if program else "", overwrite)
    is_example = bool(program and program.is_example)
    program = program.under(python) if program and not program.cell else None
    text = launcher_text(place, change, about, program)
    if program and (name := keeping_file(program)):
        beside = place.with_suffix(Path(name).suffix) if program.start_script else place.with_name(name)
        for own in program.files:
            if any(new.exists() and new.samefile(own) for new in (place, beside)):
                raise LabError(f"{own} is the program itself; give the launcher another name")
        kept = kept_change(program, change, outputs.writable_path(beside, overwrite), place)
        outputs.write_whole(place, text)
        make_runnable(outputs.write_whole(beside, kept.content))
        return LauncherFile(place, text, {}, tuple(about), is_example, beside, kept.advice)
    outputs.write_whole(place, text)
    lines = shell_lines(change, python, str(place), "" if program else "PROGRAM.py")
    return LauncherFile(place, text, lines, tuple(about), is_example)
