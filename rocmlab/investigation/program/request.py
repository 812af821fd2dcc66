"""What a caller says about their program and how to run it, as one record for every command that runs one."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmlab.engine.activity import in_main_thread
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.investigation.program.program import Program, program_of
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.axes import real_number
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.words import is_in_notebook

PathLike = str | os.PathLike[str]
Pythons = PathLike | Sequence[PathLike] | None

SEVERAL_TIMES = "{} will be run several times. Your files are put back after each run."
_warned_of: set[str] = set()


def each_python(pythons: Pythons) -> list[PathLike]:
    """Return none, one or several Pythons as a list. An empty name stands for the default Python."""
    if isinstance(pythons, (str, os.PathLike)):
        return [pythons]
    return list(pythons or ())


def parse_seconds(name: str, value: object) -> float:
    """Return the option `name` as a positive number of seconds, or refuse it."""
    return float(real_number(name, "", None, least=0.001).parse(value))


def refuse_options(what: str, **options: object) -> None:
    """Raise if any of these options is set. Options that do not apply to `what` are refused, not ignored."""
    if names := [name for name, value in options.items() if value]:
        raise LabError(f"{', '.join(names)} cannot be given for {what}")


@dataclass(frozen=True, kw_only=True)
class ProgramRequest:
    """The user's program and how to run it, as given and not yet checked.

    Each field is the public functions' argument of that name.
    """

    script: PathLike | NotebookCell | None = None
    module: str | None = None
    args: Sequence[object] | str = ()
    cwd: PathLike | None = None
    fail_pattern: str | None = None
    check: str | None = None
    request: str | None = field(default=None, repr=False)  # it may hold a prompt or a key
    python: Pythons = None
    env: EnvGrid = None
    device: str | None = None
    timeout: float = defaults.TIMEOUT_S
    yes: bool = False

    @property
    def pythons(self) -> list[PathLike]:
        return each_python(self.python)

    def program(self) -> Program:
        """Return the program that is named. Whatever is wrong with it is refused, before anything runs."""
        return program_of(
            self.script,
            self.module,
            self.args,
            self.cwd,
            self.fail_pattern,
            self.check,
            self.pythons,
            self.request,
        )

    def only_case(self, program: Program, work: str, switches: SwitchGrid = None) -> Case:
        """Return the one setting that `work`, such as "a search", starts from. Several are refused."""
        case, *others = expand(program, self.env, switches, device=self.device)
        if others:
            what = "variable and switch" if switches else "variable"
            raise LabError(f"{work} starts from one setting; give each {what} one value")
        return case


@dataclass(frozen=True, kw_only=True)
class SweepRequest(ProgramRequest):
    """A program that is to run under many settings, as in `run`, `compare` and `explore`."""

    switches: SwitchGrid = None
    repeat: int = 1
    builds: str | Sequence[str] | None = None  # each is tried beside the Python's own
    index_url: str | None = field(default=None, repr=False)  # it may hold credentials
    against_eager: bool = False

    def program(self) -> Program:
        return replace(super().program(), against_eager=bool(self.against_eager))

    def cases(self, program: Program) -> list[Case]:
        """Return a case for every combination of the variables and the switches."""
        return expand(program, self.env, self.switches, self.repeat, self.device)

    def refuse_program_options(self, what: str, **more: object) -> None:
        """Raise if an option is set that only a program has, or any of `more`. `what` is run instead."""
        refuse_options(
            what,
            module=self.module,
            args=self.args,
            cwd=self.cwd,
            fail_pattern=self.fail_pattern,
            check=self.check,
            request=self.request,
            switches=self.switches,
            repeat=self.repeat != 1,
            builds=self.builds,
            index_url=self.index_url,
            against_eager=self.against_eager,
            **more,
        )


def warn_of_repeated_runs(program: Program) -> None:
    """Say, once for each program, that it will be run several times, and what of it is left out.

    Nothing is printed from a widget's thread, since a form has said so itself.
    """
    path = program.as_named.path
    key = str(Path(path).absolute()) if path else program.name
    if key in _warned_of or not in_main_thread():
        return
    _warned_of.add(key)
    stream = sys.stdout if is_in_notebook() else sys.stderr  # a notebook would show standard error in red
    print(*program.notes, SEVERAL_TIMES.format(program.name), sep="\n", file=stream, flush=True)
