"""The user's program: what is started, and what counts as its failure.

It always comes from the caller, and never from a run file, which may be a stranger's.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.investigation.program.installed_commands import (
    SHELL_SUFFIXES,
    SUFFIXES,
    command_path,
    is_command,
    require_python,
)
from rocmlab.investigation.program.notebook import notebook_notes
from rocmlab.investigation.program.start_script.read import is_start_script, read_start_script
from rocmlab.investigation.program.start_script.records import StartScript
from rocmlab.knowledge.applications import application_in, applications
from rocmlab.model.case import PROGRAM_AXES, SCRIPT
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from rocmlab.model.words import spell_option
from rocmlab.privacy.arguments import Secrets


@dataclass(frozen=True)
class Program:
    """A script, a module, a command or a notebook's cell, with its arguments and its tests of failure.

    Exactly one of the first four fields is set. A notebook is a script too. Where the user has named a
    `start_script`, the fields are those of the program that it starts.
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
    against_eager: bool = False  # its compiled functions are judged and timed, and must be right
    python: str = ""  # the one that runs it; see `under`
    python_flags: Sequence[str] = ()  # the interpreter's own, such as -s
    env: Mapping[str, str | None] = field(default_factory=dict)  # what its start script sets or unsets
    start_script: StartScript | None = field(default=None, compare=False)
    notes: Sequence[str] = ()  # on the lines of its start script or notebook that are left out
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
        if self.start_script:
            return self.start_script.path.name
        return "cell.py" if self.cell else self.module or self.command or Path(self.path).name

    @property
    def is_notebook(self) -> bool:
        """Whether it is a whole notebook."""
        return self.path.lower().endswith(".ipynb")

    @property
    def as_named(self) -> Program:
        """The program as its user names it, for a command that is printed: by its start script, if any."""
        script = self.start_script
        if not script:
            return self
        return replace(self, path=str(script.path), module="", command="", args=script.args, cwd=script.cwd)

    @property
    def is_example(self) -> bool:
        """Whether it is one of the scripts that come with rocmlab."""
        return bool(self.path) and Path(self.path).resolve().parent == (DATA / "examples").resolve()

    @property
    def axes(self) -> dict[str, Any]:
        """The axes that all of its cases have. Secrets in them are masked."""
        args, check = shlex.join(self.secrets.masked_arguments(self.args)), self.secrets.masked(self.check)
        options: dict[str, Any] = {"args": args, "fail_pattern": self.fail_pattern, "check": check}
        options["against_eager"] = self.against_eager
        return {SCRIPT: self.name, **{name: text for name, text in options.items() if text}}

    @property
    def files(self) -> list[Path]:
        """The program's source files: the Python script, the start script, and the scripts that one calls."""
        scripts = [Path(self.path)] if self.path else []
        return [*scripts, *self.start_script.files] if self.start_script else scripts

    @property
    def digest(self) -> str:
        """A hash of the script's text, and its start script's, or nothing if the program is no file."""
        with suppress(OSError):
            if texts := [path.read_bytes() for path in self.files]:
                return hashlib.sha256(b"".join(texts)).hexdigest()[:16]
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


def is_program(word: object, pythons: Sequence[str | os.PathLike[str] | None] = ()) -> bool:
    """Return whether an argument, which could also name a run file, names a program."""
    if not isinstance(word, (str, os.PathLike)):
        return False
    if Path(word).suffix.lower() in (*SUFFIXES, *SHELL_SUFFIXES, ".exe", ".ipynb"):
        return True
    with suppress(OSError):
        if Path(word).is_file():  # what is read from a pipe is gone
            with Path(word).open("rb") as file:
                return file.read(2) == b"#!"
    return is_command(os.fspath(word), pythons)


def _checked_script(script: str | os.PathLike[str], cwd: str) -> str:
    """Return the path of a file, which is also looked for in `cwd`. Raise LabError if there is none."""
    path = Path(os.path.expanduser(script))  # noqa: PTH111  # Path.expanduser raises on an unknown user
    if cwd and not path.exists() and (cwd / path).exists():
        path = cwd / path
    if path.is_dir():
        raise LabError(f"{path} is a folder; name the script in it")
    if not path.is_file():
        raise LabError(f"there is no script {path}")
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


def _started_by(script: StartScript, named: Program) -> Program:
    """Return the program that a start script starts, with the tests of failure of the one that was named."""
    start, env = script.start, dict(script.env)
    args = list(start.args)
    # An application may take more of its command line from a variable. A change can only alter the line.
    name = application_in(Path(start.script).parent) if start.script else ""
    if name and env.get(variable := applications()[name].command_line.variable):
        args += shlex.split(env[variable] or "")
        env[variable] = None
    settings = [f"{name}={value}" for name, value in env.items() if value]
    return replace(
        named,
        path=start.script,
        module=start.module,
        command=start.command,
        args=args,
        cwd=str(start.origin.folder),
        python=start.python,
        python_flags=start.python_flags,
        env=env,
        start_script=script,
        notes=script.notes,
        secrets=Secrets([*args, *settings, *named.check.split(), *named.request.split()]),
    )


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
    program = Program(_checked_script(script, folder), args=words, **common)
    path = Path(program.path)
    if program.is_notebook:  # Jupyter runs it in its own folder
        return replace(program, cwd=folder or str(path.absolute().parent), notes=notebook_notes(path))
    if is_start_script(path):
        return _started_by(read_start_script(path, words, folder, pythons), program)
    require_python(path)
    return program
