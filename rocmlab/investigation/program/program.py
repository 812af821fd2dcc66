"""The user's program: what is started, and what counts as its failure.

It always comes from the caller, and never from a run file, which may be a stranger's.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.engine.interpreter import find_python
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.model.case import PROGRAM_AXES, SCRIPT
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from rocmlab.model.words import spell_option
from rocmlab.privacy.arguments import Secrets

SUFFIXES = (".py", ".pyw")
_SHELL_SCRIPTS = (".sh", ".bat", ".cmd", ".ps1")


@dataclass(frozen=True)
class Program:
    """A script, a module, a command or a notebook's cell, with its arguments and its tests of failure.

    Exactly one of the first four fields is set.
    """

    path: str = ""
    module: str = ""
    command: str = ""  # a console script, which each Python has its own copy of
    cell: NotebookCell | None = None
    args: Sequence[str] = ()
    cwd: str = ""
    fail_pattern: str = ""
    check: str = ""
    request: str = ""  # for a server: the shell command that makes it do its work
    python: str = ""  # the one that runs it; see `under`
    python_flags: Sequence[str] = ()  # the interpreter's own, such as -s
    env: Mapping[str, str | None] = field(default_factory=dict)  # what its launcher script sets or unsets
    cell_values: Mapping[str, Any] = field(default_factory=dict)  # for the names of a cell
    secrets: Secrets = field(default_factory=Secrets, compare=False)

    def under(self, python: str) -> Program:
        """Return the same program, to be run by this Python."""
        return replace(self, python=python)

    def with_cell_values(self, axes: Mapping[str, Any]) -> Program:
        """Return a cell's program with the values that a case's `axes` give its names.

        Another is unchanged.
        """
        values = {name: value for name, value in axes.items() if name not in PROGRAM_AXES}
        return replace(self, cell_values=values) if self.cell else self

    @property
    def folder(self) -> Path:
        """The absolute path of the folder that the program runs in."""
        return Path(self.cwd or ".").absolute()

    def named_folders(self) -> list[Path]:
        """Return the folders that its arguments name, or name a file in. It may write there."""
        words = (part for word in self.args for part in (word, word.partition("=")[2]) if part)
        folders = []
        for path in (self.folder / word for word in words):
            with suppress(OSError):  # a word may be any text
                if path.exists():
                    folders.append(path if path.is_dir() else path.parent)
        return folders

    @property
    def name(self) -> str:
        """What the program is called in messages."""
        return "cell.py" if self.cell else self.module or self.command or Path(self.path).name

    @property
    def is_example(self) -> bool:
        """Whether it is one of the scripts that come with rocmlab."""
        return bool(self.path) and Path(self.path).resolve().parent == (DATA / "examples").resolve()

    @property
    def axes(self) -> dict[str, Any]:
        """The axes that all of its cases have. Secrets in them are masked."""
        args, check = shlex.join(self.secrets.masked_arguments(self.args)), self.secrets.masked(self.check)
        options = {"args": args, "fail_pattern": self.fail_pattern, "check": check}
        return {SCRIPT: self.name, **{name: text for name, text in options.items() if text}}

    @property
    def digest(self) -> str:
        """A hash of the script's text, or nothing if the program is no file."""
        with suppress(OSError):
            return hashlib.sha256(Path(self.path).read_bytes()).hexdigest()[:16]
        return ""

    def option(self, name: str, value: str | None = None) -> str:
        """Return an option as this program's user writes it.

        A cell's magic takes flags, though it is in a notebook.
        """
        return f"--{name}" if self.cell else spell_option(name, value)

    def words(self) -> list[str]:
        """Return what follows `python` on a command line, up to the arguments. For a cell that is nothing."""
        if self.module:
            return ["-m", self.module]
        if self.command:
            return [command_path(self.command, self.python)]
        return [str(Path(self.path).absolute())] if self.path else []


def _command_folders(python: str) -> list[Path]:
    """Return the folders in which pip may put a Python's commands."""
    return [Path(python).parent, Path(python).parent / "Scripts"]


def python_of(command: str) -> str | None:
    """Return the Python of the environment that a command on the PATH belongs to, if it belongs to one."""
    path = shutil.which(command)
    if not path:
        return None
    for folder in Path(path).parents[:2]:
        for name in ("python.exe", "python", "python3"):
            python = folder / name
            if python.is_file() and Path(path).parent in _command_folders(str(python)):
                return str(python)
    return None


def _find_command(command: str, python: str) -> Path | None:
    """Return the file of a command that this Python can run."""
    for ending in ("-script.py", ".exe", ""):
        for folder in _command_folders(python):
            if (file := folder / f"{command}{ending}").is_file():
                return file
    # A command that pip put in the user's own folder belongs to no environment.
    on_path = shutil.which(command)
    return Path(on_path).absolute() if on_path and not python_of(command) else None


def command_path(command: str, python: str) -> str:
    """Return the path of a Python's copy of a command. Raise LabError if it has none that is Python."""
    file = _find_command(command, python)
    if file is None:
        if elsewhere := shutil.which(command):
            _require_python(Path(elsewhere))
        hint = f"; it is installed for {other}" if (other := python_of(command)) else ""
        raise LabError(f"{python} has no command {command}{hint}")
    _require_python(file)
    return str(file)


def is_command(word: str, pythons: Sequence[str | os.PathLike[str] | None]) -> bool:
    """Return whether a word names an installed command, on the PATH or of one of these Pythons."""
    if not re.fullmatch(r"[\w.+-]+", word) or word.lower().endswith(SUFFIXES) or Path(word).is_file():
        return False
    return bool(shutil.which(word)) or any(
        _find_command(word, find_python(python)) for python in pythons or [None]
    )


def is_program(word: object, pythons: Sequence[str | os.PathLike[str] | None] = ()) -> bool:
    """Return whether an argument, which could also name a run file, names a program."""
    if not isinstance(word, (str, os.PathLike)):
        return False
    if Path(word).suffix.lower() in (*SUFFIXES, *_SHELL_SCRIPTS, ".exe", ".ipynb"):
        return True
    with suppress(OSError):
        if Path(word).is_file():  # what is read from a pipe is gone
            with Path(word).open("rb") as file:
                return file.read(2) == b"#!"
    return is_command(os.fspath(word), pythons)


def _require_python(path: Path) -> None:
    """Raise LabError if a file is a shell script or a native program."""
    if path.suffix.lower() in SUFFIXES:
        return
    with path.open("rb") as file:
        start = file.read(512)
    if path.suffix.lower() == ".exe":
        import zipfile

        is_foreign = not zipfile.is_zipfile(path)
    else:  # pip starts a command through sh where the path of its Python is long or has a space
        is_foreign = b"\0" in start or (
            start[:2] == b"#!" and b"python" not in start and b"'''exec" not in start
        )
    if is_foreign or path.suffix.lower() in _SHELL_SCRIPTS:
        raise LabError(f"{path} is not a Python program; name the Python script that it starts")


def _checked_script(script: str | os.PathLike[str], cwd: str) -> str:
    """Return the path of a Python script, which is also looked for in `cwd`. Raise LabError for any other."""
    path = Path(os.path.expanduser(script))  # noqa: PTH111  # Path.expanduser raises on an unknown user
    if path.suffix == ".ipynb":
        raise LabError(f"{path} is a notebook; make a script of it with `jupyter nbconvert --to script`")
    if cwd and not path.exists() and (cwd / path).exists():
        path = cwd / path
    if path.is_dir():
        raise LabError(f"{path} is a folder; name the script in it")
    if not path.is_file():
        raise LabError(f"there is no script {path}")
    _require_python(path)
    return os.fspath(script) if path == Path(script) else str(path)


def split_arguments(args: str) -> list[str]:
    """Split a text into arguments as a shell would, but keep its backslashes."""
    words = shlex.shlex(args, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # Windows paths hold backslashes
    try:
        return list(words)
    except ValueError:
        raise LabError(f"args has a quote that is not closed: {args}") from None


def parse_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a failure pattern. Raise LabError if it is invalid, or matches every line."""
    try:
        compiled = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise LabError(f"the failure pattern {pattern!r} is not a regular expression: {error}") from None
    if pattern and compiled.search("") and compiled.search("\0"):
        raise LabError(f"the failure pattern {pattern!r} matches every line")
    return compiled


def program_of(
    script: str | os.PathLike[str] | NotebookCell | None,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: str | os.PathLike[str] | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    pythons: Sequence[str | os.PathLike[str] | None] = (),
    request: str | None = None,
) -> Program:
    """Return the program that the user's options describe.

    Whatever is wrong with them raises LabError now, before anything runs.
    """
    if script and module:
        raise LabError("give a script or a module, not both")
    if not script and not module:
        raise LabError("give a script or a module")
    folder = str(Path(os.path.expanduser(cwd)).absolute()) if cwd else ""  # noqa: PTH111
    if folder and not Path(folder).is_dir():
        raise LabError(f"there is no folder {cwd} to run in")
    parse_pattern(fail_pattern or "")
    words = split_arguments(args) if isinstance(args, str) else [str(word) for word in args or ()]
    if any("\0" in text for text in (*words, check or "", request or "")):
        raise LabError("an argument, the check or the request holds a NUL character")
    common: dict[str, Any] = {"cwd": folder, "fail_pattern": fail_pattern or "", "check": check or ""}
    common["request"] = request or ""
    common["secrets"] = Secrets([*words, *(check or "").split(), *(request or "").split()])
    if isinstance(script, NotebookCell):
        return Program(cell=script, args=words, **common)
    if not script:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module or ""):
            raise LabError(f"{module!r} is not the name of a module")
        return Program(module=module or "", args=words, **common)
    if isinstance(script, str) and not Path(folder, script).is_file() and is_command(script, pythons):
        return Program(command=script, args=words, **common)
    return Program(_checked_script(script, folder), args=words, **common)
