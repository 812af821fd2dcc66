"""What a bisection runs under each version: the user's program, or one saved case."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Protocol

from rocmlab.engine.pool import Pool
from rocmlab.engine.search_runner import is_fatal, run_alone
from rocmlab.engine.stop import Stopped
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.finding.choose import most_alike_machine
from rocmlab.investigation.program.builds import PythonBuild, describe_build
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.permission import Permission
from rocmlab.investigation.program.results import ProgramRunner, result_with_faults
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits
from rocmlab.investigation.recording.run_end import USER
from rocmlab.investigation.repro.reproduce import same_failure
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import name_of
from rocmlab.model.result import Result
from rocmlab.model.side_environment import SideEnvironment


class BisectedWork(Protocol):
    """Work that can be run under any version of a package."""

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> object:
        """What tells it from other work, as JSON values. Only the same work resumes."""

    @property
    def known_failure(self) -> Result | None:
        """The failure that is to be bisected, if it is known before any run."""

    @property
    def permission(self) -> Permission:
        """What is asked before each run, and knows why the work was halted."""

    def run(self, side: SideEnvironment | None, watched: bool) -> tuple[Result, Machine]:
        """Run it once. Raise UnusableTorch if it needs a torch, and this one does not work."""


def fails_alike(first: Result, second: Result, machine: Machine) -> bool:
    """Return whether two versions fail in the same way. The words of a message change between versions."""
    if is_fatal(first) or is_fatal(second):  # a fault of the GPU may raise, crash or hang
        return is_fatal(first) and is_fatal(second)
    if first.verdict == second.verdict == "error":
        return _exception_in(first) == _exception_in(second)
    return first.verdict == second.verdict if first.case.is_script else same_failure(first, second, machine)


def _exception_in(result: Result) -> list[str]:
    return re.findall(r"\w*(?:Error|Exception)\b", result.message)[:1]


class BisectedProgram:
    """The user's program in one setting. A watched run also fails by a wrong kernel or a NaN."""

    known_failure = None

    def __init__(self, session: Session, case: Case, python_version: str, options: CaseOptions) -> None:
        self._session, self._case, self._options = session, case, options
        self._python_version = python_version
        self._builds: dict[str, PythonBuild] = {}  # by the folder that holds their torch

    @property
    def name(self) -> str:
        return self._session.program.name

    @property
    def identity(self) -> object:
        program = self._session.program
        return [program.words(), program.digest, list(program.args), str(program.folder), self._case.key]

    @property
    def permission(self) -> Permission:
        return self._session

    def _build_with(self, side: SideEnvironment | None) -> PythonBuild:
        torchs_side = side if side and "torch" in side.versions else None
        key = torchs_side.folder if torchs_side else ""
        if key not in self._builds:
            program = self._session.program
            with Pool(program.python, torchs_side, program.env) as pool:
                self._builds[key] = describe_build(pool, self._python_version, self._options.stop)
        build = self._builds[key]
        return replace(build, machine=replace(build.machine, side=side.title if side else ""), side=side)

    def run(self, side: SideEnvironment | None, watched: bool) -> tuple[Result, Machine]:
        case, options, build = self._case, self._options, self._build_with(side)
        runner = ProgramRunner(self._session, build)
        if not watched:
            return runner.run_once(case, options), build.machine
        limits = Limits(call_seconds=options.timeout, check_seconds=options.timeout)
        run = runner.start(case, Change.of_case(case), limits, options.stop, Watch())
        if run.end.stopped_by == USER:
            raise Stopped
        return result_with_faults(run), build.machine


@dataclass(frozen=True)
class BisectedCase:
    """A validated result of a run file, which was made on the machine `recorded`."""

    python: str
    result: Result
    recorded: Machine
    device: str | None
    options: CaseOptions
    permission: Permission

    @property
    def name(self) -> str:
        return name_of(self.result.case)

    @property
    def identity(self) -> object:
        return [self.result.case.key, self.result.verdict, self.device]

    @property
    def known_failure(self) -> Result | None:
        return self.result if self.result.is_finding else None

    def run(self, side: SideEnvironment | None, watched: bool) -> tuple[Result, Machine]:
        case, stop = self.result.case, self.options.stop
        self.permission.require_permission(self.python, stop)  # before torch is asked for its GPUs
        # A new interpreter each time: forks of one share its luck.
        with with_permission(Pool(self.python, side), self.permission, stop) as pool:
            machine = most_alike_machine(pool, self.recorded, case, self.device, None)
            return run_alone(pool, machine, case, self.options, self.result.depends_on), machine
