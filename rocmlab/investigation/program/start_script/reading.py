"""What both shells do with a command that is not their own: note it, and run it only if that is harmless."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rocmlab.engine.encoding import OWN_PAGES, decoded_lines
from rocmlab.engine.process import boot_words
from rocmlab.investigation.program.installed_commands import command_path
from rocmlab.investigation.program.start_script.commands import find_executable, is_tool, python_start
from rocmlab.investigation.program.start_script.records import PythonStart, ScriptCommand, ScriptPlace
from rocmlab.model.embedded import without_user_site
from rocmlab.model.read_only import command_name, is_read_only
from rocmlab.worker.question import REFUSED

UNKNOWN = "ROCMLAB_UNKNOWN_"  # with a number, it stands for what a command that was left out would print
LONGEST_S = 120.0  # for a whole script, and for each command that is run
_MOST_REPEATS = 100  # of the very same command
_PREPARES = re.compile(r"(?i)install|update|upgrade|download|setup|check|detect|patch|prepare|get-pip")
_ONLY_IMPORTS = re.compile(r"(\s*(import [\w., ]+|from [\w.]+ import [\w, ]+);?)*\s*")
# Nobody misses these.
_UNIMPORTANT = (
    "alias chcp clear cls color disown explorer mode open pause ping sleep sync tee timeout title tput trap "
    "wait xdg-open"
)


class ReadingOver(Exception):
    """The script only repeats itself from here on."""


class Printed(NamedTuple):
    """How a command ended."""

    status: int = 0
    text: str = ""


class ScriptReading:
    """One pass through a start script, and all that has been noted on the way."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, [path]
        self.starts: list[PythonStart] = []
        self.left_out: dict[tuple[ScriptPlace, str], None] = {}  # each command's place and name, in order
        self.unknown: list[ScriptPlace] = []  # of those whose output the script reads
        self.notes: list[str] = []
        self.last_words = ""  # that the script printed
        self._seen: Counter[tuple[ScriptPlace, tuple[str, ...]]] = Counter()

    @property
    def programs(self) -> list[PythonStart]:
        """The starts so far, without those whose names say that they only prepare another."""
        return [start for start in self.starts if not _PREPARES.search(start.name)]

    def count(self, command: ScriptCommand) -> None:
        """Raise ReadingOver if the script has come to this command very often."""
        self._seen[command.place, command.words] += 1
        if self._seen[command.place, command.words] > _MOST_REPEATS:
            raise ReadingOver

    def note_question(self, command: ScriptCommand, answer: str) -> None:
        """Note that the script asks its user something, unless the program has been started by now."""
        if not self.programs:
            self.notes.append(f"{command.place} asks a question. It was read as if you had pressed {answer}.")

    def leave_out(self, command: ScriptCommand, name: str = "") -> Printed:
        """Note a command that is not run, and return it as a success."""
        name = name or command_name(command.words[0])
        if name == "chcp" or not command.is_captured:  # a venv asks for the code page, to set it back
            if name not in _UNIMPORTANT.split() and command.words[-1] not in ("--help", "--version", "-V"):
                self.left_out[command.place, name] = None
            return Printed()
        self.unknown.append(command.place)
        return Printed(0, f"{UNKNOWN}{len(self.unknown) - 1}_\n")

    def _output_of(self, words: Sequence[str], command: ScriptCommand, given: str) -> Printed:
        """Really run a harmless command, with the input `given`."""
        try:
            ran = subprocess.run(
                without_user_site(words),
                input=given.encode(),
                capture_output=True,
                cwd=command.folder,
                env=command.env,
                timeout=LONGEST_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            return self.leave_out(command)
        if ran.returncode == REFUSED:
            return self.leave_out(command)
        return Printed(ran.returncode, decoded_lines(ran.stdout, OWN_PAGES))

    def _ask_python(self, start: PythonStart) -> Printed:
        """Return what Python code prints, if it gets there without changing anything."""
        if start.command:
            target = [command_path(start.command, start.python)]
        else:
            target = (
                [start.script]
                if start.script
                else ["-m", start.module]
                if start.module
                else ["-c", start.code]
            )
        words = [start.python, *start.python_flags, *boot_words("question"), *target, *start.args]
        return self._output_of(words, start.origin, "")

    def run(self, command: ScriptCommand, given: str = "") -> Printed:
        """Deal with a command that is no part of the shell. Raise ReadingOver once it restarts a program."""
        if is_read_only(command.words) and (file := find_executable(command.words[0], command)):
            return self._output_of([os.fspath(file), *command.words[1:]], command, given)
        start = python_start(command)
        if not start:
            return self.leave_out(command)
        if command.is_captured or (start.code and _ONLY_IMPORTS.fullmatch(start.code)):
            can_ask = start.python and not start.through and (start.code or start.name != "python")
            return self._ask_python(start) if can_ask else self.leave_out(command)
        if is_tool(start):
            return Printed() if command.words[-1] == "" else self.leave_out(command, start.name)
        if any((seen.origin.place, seen.args) == (command.place, start.args) for seen in self.starts):
            raise ReadingOver
        self.starts.append(start)
        if len(self.starts) > _MOST_REPEATS:
            raise ReadingOver
        return Printed()
