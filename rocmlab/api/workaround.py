"""`rocmlab.workaround`: what mends a finding or a program, and a launcher for that."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.api.programs import warn_once
from rocmlab.api.run import ProgramRun, Run
from rocmlab.api.subject import differences, pick, subject
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.pool import TIMEOUT_S, Options
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import now
from rocmlab.engine.variables import EnvGrid, require_listed
from rocmlab.investigation import override
from rocmlab.investigation.program import launcher
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.cases import expand, setting_of
from rocmlab.investigation.program.mend import mend
from rocmlab.investigation.program.program import Program, is_program, program_of
from rocmlab.investigation.program.search import SECONDS, Ledger, Mending, Report
from rocmlab.investigation.program.speed import speed_up
from rocmlab.investigation.program.trial import Trials
from rocmlab.investigation.workaround import Search, search
from rocmlab.model.axes import real
from rocmlab.model.case import PROGRAM_AXES, Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, name_of
from rocmlab.views import mending as mending_view
from rocmlab.views import workaround as workaround_view
from rocmlab.views.progress import status_line
from rocmlab.views.view import View

_FLAGS = {"args": "its arguments after --", "fail_pattern": "--fail-pattern", "check": "--check"}


class Launcher(launcher.LauncherFile):
    """`path`, `source`, and the `lines` that start it from a `bat` or an `sh` file."""

    def view(self) -> View:
        return mending_view.launcher_view(self)

    def _ipython_display_(self) -> None:
        self.view()._ipython_display_()

    def __repr__(self) -> str:
        return mending_view.launcher_terminal(self)


def _nth(offered: Sequence[Any], number: int) -> Any:
    if not offered:
        raise LabError("there is no workaround to write a launcher for")
    if number not in range(1, len(offered) + 1):
        raise LabError(f"there is no workaround {number!r}: they are numbered 1 to {len(offered)}")
    return offered[number - 1]


@dataclass(frozen=True, repr=False)
class Workarounds(Search):
    """`workarounds` passed the judge, best first, with `change`, `snippet` and `cost`; `failed` did not."""

    _python: str = field(kw_only=True)
    _program: Program | None = field(kw_only=True, default=None)

    def launcher(self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False) -> Launcher:
        """Write a workaround as a file that runs the `script` that was named, or else any program."""
        chosen = _nth(self.workarounds, number)
        about = [
            f"{chosen.change}.",
            f"It was proven on {self.result.case.label()}, not on the whole program.",
        ]
        return Launcher(
            **vars(launcher.write(path, chosen.setup, about, self._python, self._program, overwrite))
        )

    def view(self) -> View:
        return workaround_view.view(self)

    def _ipython_display_(self) -> None:
        self.view()._ipython_display_()

    def __repr__(self) -> str:
        return workaround_view.terminal(self)


@dataclass(frozen=True, repr=False)
class Mended(Mending):
    """`workarounds` has the proven one, if any; see also `clues` and `unproven`. `run` has every trial."""

    _python: str = field(kw_only=True)
    _program: Program = field(kw_only=True)

    @property
    def run(self) -> Run:
        return Run((self.machine,), self.results, now(), (mending_view.headline(self),))

    def launcher(self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False) -> Launcher:
        """Write the workaround, or else the clue, as a file that runs the program."""
        chosen = _nth(self.workarounds or self.clues, number)
        about = mending_view.about(self, chosen)
        return Launcher(
            **vars(launcher.write(path, chosen.setup, about, self._python, self._program, overwrite))
        )

    def view(self) -> View:
        return mending_view.view(self)

    def _ipython_display_(self) -> None:
        self.view()._ipython_display_()

    def __repr__(self) -> str:
        return mending_view.terminal(self)


def search_switches(
    trials: Trials, case: Case, slow: bool, options: Options, seconds: float, report: Report
) -> Mended:
    if refusal := override.refusal(case.env, trials.build.machine):
        raise LabError(refusal)
    ledger = Ledger(trials, case, options.timeout, seconds, options.stop, report)
    found = (speed_up if slow else mend)(ledger)
    return Mended(**vars(found), _python=trials.build.python, _program=trials.program)


def _unlike(recorded: Case, case: Case) -> list[str]:
    """The caller's program is run, whatever the file says."""
    return [
        f"The run had {name} {shlex.quote(str(recorded[name]))}, which a run file cannot choose"
        + (f": pass {_FLAGS[name]}." if name in _FLAGS else ".")
        for name in PROGRAM_AXES[:-1]
        if name in recorded.axes and recorded[name] != case.get(name)
    ]


def workaround(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_S,
    allow_env: bool = False,
    script: PathLike | None = None,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    env: EnvGrid = None,
    slow: bool = False,
    seconds: float = SECONDS,
) -> Workarounds | Mended:
    """Try changes on `run.findings[finding]`, and return those that pass the judge, least invasive first.

    One that also mends the run's other findings of that operator leads; each one's `leaves` has the rest.
    For a run without findings it takes the first unsupported case, or else looks for the fastest setting
    that is still correct for the slowest case. `allow_env` applies variables that rocmlab does not list.

    For a program it searches for `seconds` for the smallest set of switches that mends it, or with `slow`
    for the fastest. Give the script in place of `run`, with the options of `rocmlab.run`. A run file never
    chooses what starts, so beside one, name the `script` or `module`. `.launcher()` writes a `fixed.py`.
    """
    seconds, options = real("seconds", "", None, least=0.001).parse(seconds), Options(timeout=timeout)
    pythons = [python] if python else []
    if direct := not run or is_program(run, pythons):
        if run and script:
            raise LabError(f"give one script, not both {run} and {script}")
        script = run or script  # type: ignore[assignment]
    program = (
        program_of(script, module, args, cwd, fail_pattern, check, pythons)
        if direct or script or module
        else None
    )
    if not program and (args or cwd or fail_pattern or check):
        raise LabError("arguments, --cwd, --fail-pattern and --check need the script too: pass --script")
    loaded = None if direct else load(run)
    picked = pick(loaded, finding, or_slowest=True) if loaded else None
    if picked and env:
        raise LabError("env applies only to a script; a run has its own variables")
    if loaded and picked and not picked.case.is_script:
        with subject(
            loaded, finding=finding, python=python, device=device, allow_env=allow_env, or_slowest=True
        ) as s:
            others, refused = s.others()
            found = search(s.pool, s.machine, s.result, others=others, timeout=timeout)
        found = replace(found, notes=(*s.notes, *refused, *found.notes))
        return Workarounds(**vars(found), _python=find_python(python), _program=program)
    if picked and isinstance(loaded, ProgramRun) and loaded._program:  # the caller chose all of it
        program, allow_env = program or loaded._program, True
        pythons = pythons or [loaded._pythons[loaded.machine_of(picked).name]]
        options = Options(timeout=loaded._timeout if timeout == TIMEOUT_S else timeout)
    if picked and not program:
        raise LabError(
            f"a run file never chooses which script starts; name {name_of(picked.case)} with --script, or -m"
        )
    assert program
    if picked:
        case = setting_of(picked.case, program, device)
        require_listed(case.env, allow_env)
        slow = slow or picked.verdict == "pass"
    else:
        case, *more = expand(program, env, device=device)
        if more:
            raise LabError("a search starts from one setting; give each variable one value")
    (build,) = open_builds(program, pythons, Stop())
    warn_once(program)
    with status_line() as report:
        mended = search_switches(Trials(program, build), case, slow, options, seconds, report)
    notes = (
        (*differences(loaded.machine_of(picked), build.machine), *_unlike(picked.case, case))
        if loaded and picked
        else ()
    )
    return replace(mended, notes=(*notes, *mended.notes))
