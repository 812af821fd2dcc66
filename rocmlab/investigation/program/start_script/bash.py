"""Reading a shell script: bash evaluates a copy, in which each command first asks the lab what to do.

So variables, tests, loops and functions mean just what they mean to bash, and nothing is written or started.
"""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.investigation.program.start_script import commands
from rocmlab.investigation.program.start_script.bash_syntax import parse_bash
from rocmlab.investigation.program.start_script.reading import LONGEST_S, Printed, ReadingOver, ScriptReading
from rocmlab.investigation.program.start_script.records import ScriptCommand, ScriptPlace
from rocmlab.investigation.program.start_script.script_text import script_text, with_edits
from rocmlab.model.errors import LabError
from rocmlab.model.read_only import command_name, is_read_only
from rocmlab.model.words import last_line

# These change nothing outside the shell, and some would not work inside a function.
_BUILTINS = re.compile(
    r":|\[|break|cd|continue|declare|echo|exit|export|false|getopts|let|local|mapfile|popd|printf|pushd|pwd"
    r"|readarray|readonly|return|set|shift|shopt|test|true|typeset|umask|unset"
)
_SHELLS = ("bash", "sh", "dash")
# `__ask PLACE COUNT ARGUMENTS... WORDS...` stands before each command. The lab answers with code, through a
# named pipe. With EXECIGNORE, bash finds no program on the PATH, should a command have been overlooked.
_PRELUDE = """
EXECIGNORE='*'
__ask() {{
    builtin local __file={folder}/$BASHPID-$((++__count))-$RANDOM __kind=
    local -a __outer=("${{@:3:$2}}")
    builtin printf '%s\\0' "$1" "${{__caller-}}" "${{__captured-}}" "$PWD" > "$__file.words"
    builtin shift $(($2 + 2))
    (($#)) || return 0
    builtin declare -F -- "$1" > /dev/null && __kind=function
    builtin printf '%s\\0' "$__kind" "$@" >> "$__file.words"
    {env} -0 > "$__file.env"
    {mkfifo} "$__file.reply"
    builtin eval "$(< "$__file.reply")"
}}
__count=0
trap wait EXIT
"""


def has_bash_line(path: Path) -> bool:
    """Return whether a file's first line names bash or sh."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(512)
        return bool(re.match(rb"#!.*\b(ba|da)?sh\b", start)) and b"'''exec" not in start
    return False


def _tool(name: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path=os.defpath):
        return path
    raise LabError(
        f"reading a shell script takes {name}, which was not found; name its Python script instead"
    )


def _printing(printed: Printed) -> str:
    return f"builtin printf %s {shlex.quote(printed.text)}; return {printed.status & 255}"


class _BashReader:
    """Answers the questions of the bash that evaluates one script."""

    def __init__(self, reading: ScriptReading, scratch: Path) -> None:
        self.reading, self.scratch = reading, scratch
        self._places: list[tuple[ScriptPlace, bool]] = []
        self._callers: list[ScriptCommand] = []
        self._numbers = itertools.count()

    def _harmless_copy(self, path: Path, text: str, origin: ScriptPlace | None = None) -> str:
        """Write a script so that bash can evaluate it, and return the file. `origin` is that of an `eval`."""
        syntax, number = parse_bash(path, text), next(self._numbers)
        edits = [(*span, "/dev/null") for span in syntax.written_files]
        edits += [(*span, f"__source{number}") for span, name in syntax.own_names.items() if name != "0"]
        edits += [(end, end, " -g") for end in syntax.declarations]  # it will be sourced by a function
        for place, is_captured in syntax.commands:
            start, end = place.words[0]
            is_loop_input = text[start:end] == "read" and re.search(r"while\s+(IFS=\S*\s+)?$", text[:start])
            if not _BUILTINS.fullmatch(text[start:end]) and not is_loop_input:
                edits.append((start, start, f'__ask {len(self._places)} $# "$@" '))
                self._places.append((origin or place, is_captured))
        copy = self.scratch / f"script-{number}"
        head = os.fsencode(f"__source{number}={shlex.quote(str(path))}; ")
        copy.write_bytes(head + with_edits(text, edits).replace("\r\n", "\n").encode("latin-1"))
        return shlex.quote(str(copy))

    def _sourcing(self, path: Path) -> str:
        if path not in self.reading.files:
            self.reading.files.append(path)
        return f"builtin source {self._harmless_copy(path, script_text(path))}"

    def new_shell(self, path: Path, args: Sequence[str], context: str = "") -> list[str]:
        """Return the command that evaluates a script in a bash of its own."""
        tools = {name: shlex.quote(_tool(name)) for name in ("env", "mkfifo")}
        prelude = _PRELUDE.format(folder=shlex.quote(str(self.scratch)), **tools)
        # With -p, bash reads no file that a variable names, and takes no functions from the environment.
        return [_tool("bash"), "-p", "-c", f"{prelude}{context}\n{self._sourcing(path)}", str(path), *args]

    def _context(self, command: ScriptCommand) -> str:
        """Return the assignments that tell the commands inside a function or a script who has called them."""
        self._callers.append(
            command.caller if command.place.file != self.reading.path and command.caller else command
        )
        return f"__caller={len(self._callers) - 1} __captured={'1' * command.is_captured}"

    def _activate(self, name: str, command: ScriptCommand) -> str:
        variables = commands.conda_variables(name, command)
        hooks = sorted(Path(variables["CONDA_PREFIX"]).glob("etc/conda/activate.d/*.sh"))
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        return "; ".join((f"export {exports}", *map(self._sourcing, hooks)))

    def _source(self, command: ScriptCommand) -> str:
        sourced = replace(command, words=command.words[1:])
        if name := commands.conda_activation(sourced):
            return self._activate(name, sourced)
        path = commands.native_path(sourced.words[0], command)
        if path.name in ("conda.sh", "mamba.sh"):
            return f"CONDA_EXE={shlex.quote(str(path.parent.parent.parent / 'bin/conda'))}; export CONDA_EXE"
        if not path.is_file():
            self.reading.notes.append(f"{command.place} reads {path.name}, which is not there.")
            return "return 1"
        args = shlex.join(sourced.words[1:]) or '"${__outer[@]}"'
        return f"local {self._context(command)}; set -- {args}; {self._sourcing(path)}"

    def _evaluate(self, code: str, command: ScriptCommand) -> str:
        copy = self._harmless_copy(command.place.file, os.fsencode(code).decode("latin-1"), command.place)
        return f'local {self._context(command)}; set -- "${{__outer[@]}}"; builtin source {copy}'

    def _other_script(self, command: ScriptCommand) -> str:
        """Return the code for a command that runs another shell script, or nothing if it runs none."""
        words, path = list(command.words), commands.find_executable(command.words[0], command)
        if command_name(words[0]) in _SHELLS:
            if words[1:2] in (["-c"], ["-lc"]) and len(words) == 3:
                return f"({self._evaluate(words[2], command)})"
            words = list(itertools.dropwhile(lambda word: word.startswith("-"), words[1:]))
            path = commands.native_path(words[0], command) if words else None
        elif not re.search(r"/|\.sh$", words[0]) or not (
            path and (path.suffix == ".sh" or has_bash_line(path))
        ):
            return ""
        if not (path and path.is_file()):
            return ""
        settings = (f"{name}={value}" for name, value in command.env.items())
        return shlex.join(
            [_tool("env"), "-i", *settings, *self.new_shell(path, words[1:], self._context(command))]
        )

    def _look_up(self, command: ScriptCommand) -> str:
        names = [word for word in command.words[1:] if not word.startswith("-")]
        paths = [commands.find_executable(name, command) for name in names]
        text = "".join(f"{path}\n" for path in paths if path and command.words[0] != "hash")
        return _printing(Printed(int(not all(paths)), text))

    def _code_for(self, command: ScriptCommand) -> str:
        """Return the code that bash is to run in place of a command."""
        first, *rest = command.words
        if _BUILTINS.fullmatch(first):
            return f"builtin {shlex.join(command.words)}"
        if first == "read":
            if any(re.fullmatch(r"-\w*p", word) for word in rest[:-2]):  # a prompt, and a name for the answer
                self.reading.note_question(command, "Enter")
            return f"builtin {shlex.join(command.words)} || :"
        if first in ("source", ".") and rest:
            return self._source(command)
        if first == "eval":
            return self._evaluate(" ".join(rest), command)
        if first in ("command", "type", "hash", "which"):
            return self._look_up(command)
        if command_name(first) in commands.CONDAS:
            if name := commands.conda_activation(command):
                return self._activate(name, command)
            if rest == ["info", "--base"]:
                return _printing(Printed(0, commands.conda_variables("base", command)["CONDA_PREFIX"]))
            if rest[:1] in (["shell"], ["shell.bash"], ["shell.posix"], ["init"]):
                return ":"
        if is_read_only(command.words):  # bash runs it, since it may be part of a pipeline
            path = commands.find_executable(first, command)
            return shlex.join([str(path), *rest]) if path else "return 127"
        return self._other_script(command) or _printing(self.reading.run(command))

    def answer(self, pipe: Path) -> None:
        """Tell bash what to do with the command that waits at this pipe."""
        texts = (os.fsdecode(pipe.with_suffix(suffix).read_bytes()) for suffix in (".words", ".env"))
        (number, caller, captured, folder, kind, *words), settings = (text.split("\0")[:-1] for text in texts)
        place, is_captured = self._places[int(number)]
        env = dict(setting.partition("=")[::2] for setting in settings)
        calling = self._callers[int(caller)] if caller else None
        command = ScriptCommand(
            place, tuple(words), Path(folder), env, is_captured or bool(captured), calling
        )
        self.reading.count(command)
        if kind:
            code = f'local {self._context(command)}; "$@"'
        elif (inner := commands.unwrapped(command)).words and words != ["exec"]:
            code = self._code_for(inner)
            code = f"({code}); exit" if words[0] == "exec" else code
        else:
            code = ":"
        with pipe.open("wb") as file:
            pipe.unlink()
            file.write(os.fsencode(code))


def read_bash(reading: ScriptReading, args: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
    """Go through a shell script that begins in `folder` with `env`, and note what it does in `reading`."""
    if os.name == "nt":
        raise LabError(
            f"{reading.path.name} is for bash; on Windows, name the .bat file or the Python script"
        )
    with tempfile.TemporaryDirectory(prefix="rocmlab-") as scratch:
        reader, deadline = _BashReader(reading, Path(scratch)), time.monotonic() + LONGEST_S
        words = reader.new_shell(reading.path, args)
        with Child(words, env={**env, "PWD": str(folder)}, cwd=folder) as bash, suppress(ReadingOver):
            while not bash.wait(0):
                if time.monotonic() > deadline:
                    raise LabError(
                        f"reading {reading.path.name} took over {LONGEST_S:g} s; name its Python script"
                    )
                for pipe in list(Path(scratch).glob("*.reply")):
                    reader.answer(pipe)
                time.sleep(0.001)
        reading.last_words = last_line(re.sub(r"\x1b\[[\d;]*m|(?m:^#+$)|\S*/script-\d+: ", "", bash.output))
