"""`read_start_script`: which program a start script starts, and what the user must know of the rest."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.child import NOT_INHERITED
from rocmlab.engine.interpreter import chosen_python, find_python
from rocmlab.investigation.program.start_script.bash import has_bash_line, read_bash
from rocmlab.investigation.program.start_script.batch import read_batch
from rocmlab.investigation.program.start_script.reading import UNKNOWN, ScriptReading
from rocmlab.investigation.program.start_script.records import BATCH_SUFFIXES, PythonStart, StartScript
from rocmlab.model.errors import LabError
from rocmlab.model.words import join_words, spell_option

_OF_THE_SHELL = re.compile(
    r"_|__.*|_OLD_\w+|SHLVL|LINES|COLUMNS|(OLD)?PWD|PS1|PROMPT|VIRTUAL_ENV_PROMPT|BASH_FUNC_.*"
)
_ONLY_SCHEDULE = ("taskset", "numactl", "timeout", "ionice", "chrt", "gamemoderun", "systemd-inhibit")
_UNKNOWN = re.compile(rf"{UNKNOWN}(\d+)_")
_MOST_PLACES = 8
_INSTEAD = "name the Python script, with its variables and arguments"


def is_start_script(path: Path) -> bool:
    """Return whether a file is a script for cmd or for bash."""
    return path.suffix.lower() in (*BATCH_SUFFIXES, ".sh", ".bash") or (
        not path.suffix and has_bash_line(path)
    )


def _the_program(reading: ScriptReading) -> PythonStart:
    """Return the one start that is the program. Raise LabError if there is none, or there are several."""
    starts = reading.programs or reading.starts
    if not starts:
        left_out = [f"{name} ({place})" for place, name in reading.left_out][-3:]
        why = f" It was read without running {join_words(left_out, 'and')}." if left_out else ""
        why += f" Its last words were: {reading.last_words.rstrip('.')}." if reading.last_words else ""
        raise LabError(
            f"{reading.path.name} ends without starting a Python program.{why} If it needs an environment to "
            f"be active, give {spell_option('python')}; or {_INSTEAD}"
        )
    first = starts[0]
    if other := next((start for start in starts if start.origin.place != first.origin.place), None):
        raise LabError(
            f"{reading.path.name} starts {first.name} ({first.origin.place}) and {other.name} "
            f"({other.origin.place}), and rocmlab runs one program; keep only the one that fails in a copy "
            f"of it, or {_INSTEAD}"
        )
    if starts[1:]:
        reading.notes.append(
            f"{first.origin.place} starts {first.name} several times. Only the first is run."
        )
    reading.left_out |= {
        (start.origin.place, start.name): None for start in reading.starts if start not in starts
    }
    return first


def _require_runnable(start: PythonStart, reading: ScriptReading, has_python: bool) -> None:
    """Raise LabError unless rocmlab can start the program just as the script would."""
    place, python = start.origin.place, spell_option("python")
    if unknown := _UNKNOWN.search(" ".join((*start.origin.words, str(start.origin.folder)))):
        raise LabError(
            f"{place} needs what {reading.unknown[int(unknown[1])]} prints, which is not run since it might "
            f"change something; write that value into a copy, or {_INSTEAD}"
        )
    if start.through and start.through not in _ONLY_SCHEDULE and not has_python:
        raise LabError(
            f"{place} starts Python through {start.through}, which rocmlab cannot do; to run {start.name} "
            f"without it, name its Python with {python}"
        )
    if start.python and not Path(start.python).is_file() and not has_python:
        raise LabError(f"{place} starts {start.python}, which is not there; name another with {python}")
    if start.script and not Path(start.script).is_file():
        raise LabError(
            f"{place} starts {start.script}, which is not there; {spell_option('cwd')} sets its folder"
        )


def _notes(
    reading: ScriptReading, start: PythonStart, python: str, unknown_names: Sequence[str]
) -> Iterator[str]:
    """Yield each way in which the runs differ from a start by the script. They quote no value."""
    name, place = reading.path.name, start.origin.place
    yield from dict.fromkeys(reading.notes)
    if left_out := [f"{command} ({where})" for where, command in reading.left_out]:
        if len(left_out) > _MOST_PLACES:
            left_out[_MOST_PLACES:] = [f"{len(left_out) - _MOST_PLACES} more"]
        yield f"Of {name}, only the start of {start.name} is run, and not {join_words(left_out, 'or')}."
    if places := "; ".join(dict.fromkeys(map(str, reading.unknown))):
        yield f"{places} reads the output of a command that was not run. What follows from it may differ."
    if unknown_names:
        yield f"So {join_words(unknown_names, 'and')} could not be set; {spell_option('env')} sets one."
    if start.through:
        yield f"{place} starts Python through {start.through}, and these runs do not."
    if python and start.python and Path(python).parent != Path(start.python).parent:
        yield f"{place} names another Python than the one that was asked for, which is used in its place."
    elif not (python or start.python):
        yield f"The Python of {place} was not found, so the default is used; see {spell_option('python')}."


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables that a script has set, and with None those that it has unset."""
    names = (name for name in {**before, **after} if not _OF_THE_SHELL.fullmatch(name))
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def _read_from(folder: Path, path: Path, args: Sequence[str], cwd: str, python: str) -> StartScript:
    reading, is_batch = ScriptReading(path), path.suffix.lower() in BATCH_SUFFIXES
    env = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    home = None
    if active := python or chosen_python():  # a plain `python` or `vllm` is then that one's
        home = Path(find_python(active)).parent
        env["PATH"] = os.pathsep.join((str(home), *map(str, home.glob("Scripts")), env.get("PATH", "")))
    (read_batch if is_batch else read_bash)(reading, args, folder, env)
    start = _the_program(reading)
    _require_runnable(start, reading, bool(python))
    changed = _changed(env, start.origin.env)
    unknown_names = [name for name, value in changed.items() if UNKNOWN in (value or "")]
    changed = {name: value for name, value in changed.items() if name not in unknown_names}
    if is_batch and os.name != "nt":
        lists = {name: value for name, value in changed.items() if name.endswith("PATH") and value}
        changed |= {name: value.replace("\\", "/").replace(";", ":") for name, value in lists.items()}
    notes = tuple(_notes(reading, start, python, unknown_names))
    # ComfyUI's own .bat files drop their arguments, but a user who gives some means them for the program.
    seen = " ".join((*start.args, *filter(None, changed.values())))
    passes_args = not args or any(word in seen for word in args) or not args[0].startswith("-")
    if not passes_args:
        start = replace(start, args=(*start.args, *args))
    is_ours = home == Path(start.python).parent and not re.search(r"[/\\]", start.origin.words[0])
    files, first_on_path = tuple(reading.files), str(home) if is_ours else ""
    return StartScript(
        path, tuple(args), cwd, folder, start, changed, files, notes, passes_args, first_on_path
    )


def read_start_script(
    path: Path, args: Sequence[str], cwd: str, pythons: Sequence[str | os.PathLike[str] | None]
) -> StartScript:
    """Return what a start script does with these arguments. Raise LabError for one that is not understood.

    It begins in `cwd`. Without that, a .bat file begins in its own folder, as when it is double-clicked. A
    shell script begins in the current folder, or in its own if it finds its program only from there.
    """
    path, python = path.absolute(), next((find_python(name) for name in pythons if name), "")
    if cwd or path.suffix.lower() in BATCH_SUFFIXES or path.parent == Path.cwd():
        return _read_from(Path(cwd or path.parent), path, args, cwd, python)
    try:
        return _read_from(Path.cwd(), path, args, cwd, python)
    except LabError:
        return _read_from(path.parent, path, args, cwd, python)
