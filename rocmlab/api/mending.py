"""Searching the switches of the user's program."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rocmlab.api.launcher import Launcher, numbered
from rocmlab.api.programs import new_session, warn_once
from rocmlab.api.run import ProgramSweep, Run
from rocmlab.api.subject import differences
from rocmlab.api.sweeps import PathLike
from rocmlab.engine import activity
from rocmlab.engine.pool import TIMEOUT_S, Options
from rocmlab.engine.sweep import now
from rocmlab.investigation import override
from rocmlab.investigation.program import fixed_py as launcher
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.cases import expand, setting_of
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.search.of_program import mend
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.speed import speed_up
from rocmlab.investigation.search.trials import PlainTrials, TrialLog
from rocmlab.knowledge.variables import EnvGrid, require_listed
from rocmlab.model.case import PROGRAM_AXES, Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import name_of
from rocmlab.model.result import Result
from rocmlab.model.words import in_notebook, option
from rocmlab.views import program_search as mending_view
from rocmlab.views.progress import log_steps
from rocmlab.views.view import Displayed, View


@dataclass(frozen=True, repr=False)
class Mended(SearchResult, Displayed):
    """`workarounds` has the proven one, if any; see also `clues` and `unproven`. `run` has every trial."""

    _python: str = field(kw_only=True)
    _program: Program = field(kw_only=True)

    @property
    def run(self) -> Run:
        return Run((self.machine,), self.results, now(), (mending_view.headline(self),))

    def launcher(self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False) -> Launcher:
        """Write the workaround, or else the clue, as a file that runs the program."""
        chosen = numbered(self.workarounds or self.clues, number)
        about = mending_view.about(self, chosen)
        return Launcher(
            **vars(launcher.write(path, chosen.applied, about, self._python, self._program, overwrite))
        )

    def view(self) -> View:
        return mending_view.view(self)

    def __repr__(self) -> str:
        return mending_view.terminal(self)


def search_switches(
    runner: ProgramRunner,
    case: Case,
    slow: bool,
    options: Options,
    seconds: float,
    report: Callable[[str, int, int], None] = lambda *told: None,  # TEMPORARY: use activity.listening
) -> Mended:
    """Search for the switches that mend a program, or with `slow` for those that speed it up."""
    build, session = runner.build, runner.session
    if refusal := override.refusal(case.env, build.machine):
        raise LabError(refusal)
    log = TrialLog(PlainTrials(runner, case, options.timeout), options.stop, seconds=seconds)
    with (
        activity.doing("Starting the search"),
        activity.on_each_step(lambda s: report(s.doing, s.done, s.total)),
    ):
        found = (speed_up if slow else mend)(log)
    found = replace(found, notes=(*filter(None, [build.problem]), *found.notes, *session.notes))
    return Mended(**vars(found), _python=build.python, _program=session.program)


def _unlike(recorded: Case, case: Case) -> list[str]:
    """The caller's program is run, whatever the file says."""
    ways = {name: option(name) for name in ("args", "fail_pattern", "check")}
    if not in_notebook():
        ways["args"] = "its arguments after --"
    return [
        f"The run had {name} {shlex.quote(str(recorded[name]))}, which a run file cannot choose"
        + (f": pass {ways[name]}." if name in ways else ".")
        for name in PROGRAM_AXES[:-1]
        if name in recorded.axes and recorded[name] != case.get(name)
    ]


@dataclass(frozen=True)
class Request:
    """What the caller asked for."""

    program: Program | None
    python: PathLike | None
    device: str | None
    timeout: float
    slow: bool
    seconds: float
    yes: bool

    def _from(self, program: Program, case: Case) -> Mended:
        options = Options(timeout=self.timeout)
        (build,) = open_builds(program, [self.python])
        warn_once(program)
        with new_session(program, self.yes) as session, log_steps("{done} of {total} s"):
            return search_switches(ProgramRunner(session, build), case, self.slow, options, self.seconds)

    def from_start(self, env: EnvGrid) -> Mended:
        assert self.program
        case, *more = expand(self.program, env, device=self.device)
        if more:
            raise LabError("a search starts from one setting; give each variable one value")
        return self._from(self.program, case)

    def from_result(self, run: Run, result: Result, allow_env: bool) -> Mended:
        """Only its variables and switches are taken, unless the caller has just made the run."""
        asked, recorded = replace(self, slow=self.slow or result.verdict == "pass"), run.machine_of(result)
        if isinstance(run, ProgramSweep):
            allow_env, timeout = True, run._timeout if self.timeout == TIMEOUT_S else self.timeout
            python = self.python or run._pythons[recorded.name]
            asked = replace(asked, program=self.program or run._program, python=python, timeout=timeout)
        if not asked.program:
            name, ways = name_of(result.case), f"{option('script')} or {option('module')}"
            raise LabError(f"a run file never chooses which script starts; name {name} with {ways}")
        case = setting_of(result.case, asked.program, self.device)
        require_listed(case.env, allow_env)
        found = asked._from(asked.program, case)
        notes = (*differences(recorded, found.machine, case.env), *_unlike(result.case, case), *found.notes)
        return replace(found, notes=notes)
