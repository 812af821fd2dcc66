"""`fixed.py`: a workaround as a file that runs the program, and needs no rocmlab.

Trials run this same text, with lines added that tell the lab what happened.
"""

from __future__ import annotations

import os
import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmlab.engine import outputs
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.switches import Value, switches, thrown
from rocmlab.model.case import Env
from rocmlab.model.errors import LabError
from rocmlab.model.shell import assignment
from rocmlab.ops.core.source import assignments, indented, printed
from rocmlab.worker import launch, observe

_WIDTH = 100


@dataclass(frozen=True)
class Setup:
    """All that is done to a program."""

    env: Env = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)
    code: str = ""  # runs right after `import torch` and the switches

    @property
    def variables(self) -> dict[str, str | None]:
        values = thrown(self.switches).values()
        return {**self.env, **{name: text for value in values for name, text in value.env.items()}}

    def plus(self, other: Setup) -> Setup:
        code = "\n".join(filter(None, (self.code, other.code)))
        return Setup({**self.env, **other.env}, {**self.switches, **other.switches}, code)

    @property
    def lines(self) -> str:
        codes = (*(value.code for value in thrown(self.switches).values()), self.code)
        return "".join(f"{code.strip()}\n" for code in codes if code)

    def snippet(self, held: bool = False) -> str:
        """For the top of a script. `held` is for one that would set the switches back itself."""
        lines = self.lines
        if held:
            blocks = (line for name, value in thrown(self.switches).items() for line in _held(name, value))
            lines = "\n".join((*printed(launch.hold), "", *blocks, self.code)).strip() + "\n"
        if not self.variables:
            return lines
        return f"import os\n{assignments(self.variables)}" + (lines and f"import torch\n{lines}")


@dataclass(frozen=True)
class Observed:
    """Of a trial."""

    folder: str
    deadline: float  # by `time.time`
    kernels: Mapping[str, Sequence[str]]  # the operators whose use is noted
    orders: Mapping[str, Any] = field(default_factory=dict)  # the recorder's, if it is to run


def _held(name: str, value: Value) -> list[str]:
    holds = switches()[name].holds
    names = [f"    {held!a}," for held in holds]
    return [
        *([value.code.strip()] if value.code else []),
        *(["hold(", "    torch,", *names, ")"] if holds else []),
    ]


def _mend(setup: Setup, observed: Observed | None) -> str:
    lines = [f"imported({observed.folder!a}, VARIABLES)"] if observed else []
    blocks = [(name, value, _held(name, value)) for name, value in thrown(setup.switches).items()]
    for name, value, block in blocks:
        if observed:
            asks = f"lambda: {value.in_force}" if value.in_force else None
            lines += ["def lines():", *indented(block or ["pass"])]
            lines.append(f"throw({observed.folder!a}, {name!a}, lines, {asks}, {not value.env})")
        else:
            lines += block
    lines += [setup.code.strip()] if setup.code else []
    if observed and observed.kernels:
        lines.append(f"survey({observed.folder!a}, torch, {dict(observed.kernels)!a})")
    if observed and observed.orders:
        package = str(Path(launch.__file__).parents[1])
        lines.append(f"record({package!a}, {dict(observed.orders)!a})")
    return "\n".join(("def mend(torch):", *indented(lines or ["pass"])))


def _comment(text: str) -> str:
    """ASCII on one line first, so that nothing in it can end the comment."""
    flat = " ".join(text.encode("ascii", "backslashreplace").decode().replace("\0", " ").split())
    return textwrap.fill(flat, _WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def source(
    setup: Setup,
    words: Sequence[str] = (),
    args: Sequence[str] = (),
    cwd: str = "",
    about: Sequence[str] = (),
    observed: Observed | None = None,
) -> str:
    """`words` are the program. With none, the launcher takes any."""
    used = (
        [launch.launch, launch.hold]
        if any(switches()[n].holds for n in thrown(setup.switches))
        else [launch.launch]
    )
    start = ["launch(mend, VARIABLES, PROGRAM + (sys.argv[1:] or ARGUMENTS), FOLDER)"]
    if observed:
        used += [
            observe.observe,
            observe.imported,
            observe.throw,
            *([observe.survey] if observed.kernels else []),
            *([observe.record] if observed.orders else []),
        ]
        start.insert(0, f"observe({observed.folder!a}, {observed.deadline!a})")
    head = [
        *map(_comment, about),
        "import os",
        "import sys",
        "",
        f"PROGRAM = {list(words)!a}",
        f"ARGUMENTS = {list(args)!a}  # if none are given",
        f"FOLDER = {cwd!a}  # to run in; empty for the current one",
        f"VARIABLES = {setup.variables!a}",
    ]
    mend = "# This runs right after the program's own `import torch`, in its child processes too.\n"
    rest = "# The rest is the same for any workaround.\n" + "\n\n\n".join(printed(*used))
    return "\n\n\n".join(("\n".join(head), mend + _mend(setup, observed), rest, "\n".join(start))) + "\n"


def _for_cmd(word: str) -> str:
    return '"' + word.replace("%", "%%") + '"'  # a Windows path holds no quote


def _shell_lines(setup: Setup, python: str, launcher: str, takes: str) -> dict[str, str]:
    if launcher:
        words = [python, launcher]
        return {
            "bat": " ".join(filter(None, (*map(_for_cmd, words), takes, "%*"))),
            "sh": " ".join(filter(None, (shlex.join(words), takes, '"$@"'))),
        }
    variables = {} if setup.lines else setup.variables
    lines = {"sh": [assignment(name, value, "bash") for name, value in variables.items()]}
    if not any(
        mark in (value or "") for value in variables.values() for mark in '"\r\n'
    ):  # cmd cannot quote them
        lines["bat"] = [
            assignment(name, value, "cmd").replace("%", "%%") for name, value in variables.items()
        ]
    return {kind: "\n".join(lines[kind]) for kind in ("bat", "sh") if lines.get(kind)}


def shell_lines(setup: Setup, python: str = "", launcher: str = "", takes: str = "") -> dict[str, str]:
    """For a .bat file and a shell script: the line that starts the launcher, or else the variables."""
    lines = _shell_lines(setup, python, launcher, takes)
    if not lines.get("bat", "").isascii():  # Notepad saves UTF-8, and cmd reads another code page
        lines["bat"] = f"chcp 65001 >nul\n{lines['bat']}"
    return lines


def windows_command(*words: str) -> str:
    """For cmd and PowerShell alike. PowerShell takes a line that starts with a quote for a string."""
    line = " ".join(word if re.fullmatch(r"[\w:\\/.-]+", word) else f'"{word}"' for word in words)
    return f"cmd /c call {line}" if re.fullmatch(r'"[^%^]*', line) else line  # call would mangle % and ^


def command(python: str, launcher: Path) -> str:
    """To type in this machine's terminal."""
    words = [python, str(launcher)]
    return windows_command(*words) if os.name == "nt" else shlex.join(words)


@dataclass(frozen=True, repr=False)
class LauncherFile:
    path: Path
    source: str
    lines: Mapping[str, str]  # that start it, by `bat` and `sh`
    about: Sequence[str]


def require_place(path: str | os.PathLike[str], script: str, overwrite: bool) -> Path:
    place = outputs.expanded(path).absolute()
    if place.suffix.lower() != ".py" or place.name == "sitecustomize.py":
        raise LabError(f"a launcher needs a name like fixed.py, not {place.name}")
    if place.exists() and Path(script).is_file() and place.samefile(script):
        raise LabError(f"{path} is the program itself; give the launcher another name")
    return outputs.checked(place, overwrite)


def write(
    path: str | os.PathLike[str],
    setup: Setup,
    about: Sequence[str],
    python: str,
    program: Program | None = None,
    overwrite: bool = False,
) -> LauncherFile:
    """`about` says what the workaround is, and what is known of it."""
    place = require_place(path, program.path if program else "", overwrite)
    program = program if program and not program.cell else None
    takes = "" if program else "PROGRAM.py"
    usage = " ".join(filter(None, ("python", place.name, takes, "ARGUMENTS")))
    runs = f"Runs {program.name if program else 'a program'} with a workaround: `{usage}`."
    head = [runs, *about, "It changes no other file. To undo it, delete it."]
    named = program or Program()
    text = source(setup, named.words(python), named.args, named.cwd, head)
    outputs.replace(place, text)
    return LauncherFile(place, text, shell_lines(setup, python, str(place), takes), tuple(about))
