"""What is learnt from a start script."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.model.case import Env

BATCH_SUFFIXES = (".bat", ".cmd")


@dataclass(frozen=True)
class ScriptPlace:
    """Where a command stands in a script."""

    file: Path
    line: int
    words: tuple[tuple[int, int], ...]  # the start and the end of each, in the text of `script_text`

    def __str__(self) -> str:
        return f"{self.file.name}, line {self.line}"


@dataclass(frozen=True)
class ScriptCommand:
    """A command that a script has come to, with its variables filled in."""

    place: ScriptPlace
    words: tuple[str, ...]
    folder: Path
    env: Mapping[str, str] = field(repr=False)
    is_captured: bool = False  # the script reads what it prints
    caller: ScriptCommand | None = None  # the command of the user's own script that has led here
    written: ScriptCommand | None = None  # the same command with its wrapper, such as `env A=1`


@dataclass(frozen=True)
class PythonStart:
    """A command that starts Python. One of `script`, `module`, `command` and `code` says what it runs."""

    origin: ScriptCommand
    python: str = ""  # empty if the script's Python was not found
    python_flags: tuple[str, ...] = ()
    script: str = ""
    module: str = ""
    command: str = ""
    code: str = ""
    args: tuple[str, ...] = ()
    through: str = ""  # a program that starts it, and that rocmlab leaves out

    @property
    def name(self) -> str:
        """What it is called in messages."""
        return Path(self.script).name or self.module or self.command or "python"


@dataclass(frozen=True)
class StartScript:
    """A start script as the user named it, and the program that it starts."""

    path: Path
    args: tuple[str, ...]
    cwd: str  # as the user gave it, if at all
    folder: Path  # that it begins in
    start: PythonStart
    env: Env = field(repr=False)  # what it has set or unset by then
    files: tuple[Path, ...]  # itself, and the scripts that it has called
    notes: tuple[str, ...]
    passes_args: bool  # it hands its own arguments on to the program
    first_on_path: str = ""  # the folder of the user's chosen Python, if the script finds its own there

    @property
    def own_line(self) -> ScriptCommand:
        """The command of this very file that starts the program, or calls the script that does."""
        origin = self.start.origin
        command = origin.caller if origin.place.file != self.path and origin.caller else origin
        return command.written or command

    @property
    def is_batch(self) -> bool:
        """Whether it is for cmd, and not for bash."""
        return self.path.suffix.lower() in BATCH_SUFFIXES
