"""Permission to run again, after a run that has hung the GPU or changed files for good."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.engine.activity import doing
from rocmlab.engine.child import Child
from rocmlab.engine.process import START_S, boot_words
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.model.case import Env
from rocmlab.model.errors import LabError
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.model.words import ALWAYS, NO, join_words, last_line, spell_option

Ask = Callable[[str, Stop], str]  # returns YES, ALWAYS or NO
GPU, FILES = "gpu", "files"


class Halted(Stopped):
    """The program may not be run again. The message says why."""


@contextmanager
def halt_as_error() -> Iterator[None]:
    """Turn Halted into LabError, for work that has no result to return once it is halted."""
    try:
        yield
    except Halted as halted:
        raise LabError(str(halted)) from None


@dataclass(frozen=True)
class Risk:
    """A reason to ask before the next run."""

    kind: str  # GPU or FILES
    text: str


def gpu_warning(name: str, log: str, hung_on_gpu: bool) -> str:
    """Return a warning if the failed run of `name` hung, reset or faulted the GPU, or else nothing."""
    if log and (symptom := diagnose_log(log, Facts()).symptom) and symptom.warning:
        return f"{symptom.title} while {name} ran. {symptom.warning}"
    if hung_on_gpu:
        return f"{name} hung on the GPU. Running it again may freeze the machine, so save your work first."
    return ""


class Permission:
    """Decides whether the program or the case `name` may run again, and asks the user if that is a risk.

    With `yes`, every question is answered so. With no `ask`, every question ends the work. `env` has the
    program's own variables, without which torch may see no GPU.
    """

    def __init__(self, name: str, yes: bool, ask: Ask | None, env: Env | None = None) -> None:
        self._name, self.ask, self._env = name, ask, env
        self.before_asking: Callable[[], None] = lambda: None
        self.has_gpu = False  # known from the build, or from a run
        self.side: SideEnvironment | None = None  # of the last run; the Python's own torch may see no GPU
        self.halted = ""  # why the last run was not made
        self.gpu_risk = ""  # the last warning that a run has hung or faulted the GPU
        self._allowed = {GPU, FILES} if yes else set()
        self._risks: list[Risk] = []
        self._survivors: list[int] = []

    @property
    def may_hang_freely(self) -> bool:
        """Whether a call that has hung or faulted the GPU may be repeated without a question each time."""
        return GPU in self._allowed

    @property
    def has_survivors(self) -> bool:
        """Whether a process of the program has survived its kill, and still exists."""
        return bool(self._survivor_problem())

    def add_risk(self, kind: str, text: str) -> None:
        """Note a reason to ask the user before the next run. `kind` is GPU or FILES."""
        self._risks.append(Risk(kind, text))
        if kind == GPU:
            self.gpu_risk = text

    def add_survivors(self, pids: Iterable[int]) -> None:
        """Note processes that a kill did not end. Nothing is run while one of them exists."""
        self._survivors += pids

    def _survivor_problem(self) -> str:
        if not (alive := [str(pid) for pid in self._survivors if psutil.pid_exists(pid)]):
            return ""
        return (
            f"Process {join_words(alive, 'and')} of {self._name} survived its kill, so it is probably "
            "stuck in the GPU's driver. Nothing more is run. Restart the machine."
        )

    def _gpu_problem(self, python: str, stop: Stop) -> str:
        """Try a small sum on each GPU, and return what is wrong, or nothing."""
        command = [python, "-W", "ignore", *boot_words("gpu_check", self.side), str(self.has_gpu)]
        with doing("Checking that the GPU still works"), Child(command, env=self._env) as child:
            child.wait(START_S, stop)
        if child.status == 0:
            return ""
        why = "it did not answer" if child.status is None else last_line(child.output, 200).rstrip(".")
        return f"The GPU no longer works: {why}. Nothing more is run. Restart the machine."

    def _refusal_of(self, risk: Risk, stop: Stop) -> str:
        """Ask whether to go on despite a risk, and return why not, or nothing."""
        if risk.kind in self._allowed:
            return ""
        if not self.ask:
            goes_on = f"{spell_option('yes', True)} goes on."
            return f"{risk.text} Nothing more was run, since there was nobody to ask. {goes_on}"
        answer = self.ask(f"{risk.text} Run it again?", stop)
        if answer == ALWAYS:
            self._allowed.add(risk.kind)
        return f"{risk.text} Nothing more was run, as you chose." if answer == NO else ""

    def require_permission(self, python: str, stop: Stop) -> None:
        """Return once the program, or one of its calls, may be run. Else request `stop`, and raise Halted."""
        stop.check()
        self.halted = self._survivor_problem()
        if self._risks and not self.halted:
            self.before_asking()
        while self._risks and not self.halted:
            risk = self._risks[0]
            if risk.kind == GPU:
                self.halted = self._gpu_problem(python, stop)
            if not self.halted:
                self.halted = self._refusal_of(risk, stop)
            if not self.halted:
                self._risks.pop(0)
        if self.halted:
            stop.request()
            raise Halted(self.halted)
