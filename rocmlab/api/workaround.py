"""`rocmlab.workaround`: what avoids a finding or fixes a program, and a launcher for that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rocmlab.api.load import load
from rocmlab.api.questions import usual_asker
from rocmlab.api.results import ProgramSweep, Run
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.sweep import timestamp
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.finding.choose import pick_finding
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.builds import pythons_for
from rocmlab.investigation.program.program import Program, is_program
from rocmlab.investigation.program.request import PathLike, parse_seconds
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.workaround import (
    SwitchSearch,
    WorkaroundRequest,
    search_for_call,
    search_for_program,
    search_from_result,
    search_switches,
)
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.views.call_search import call_search_document
from rocmlab.views.document import Document, Documented
from rocmlab.views.program_search import (
    fixed_py_document,
    fixed_py_header,
    program_search_document,
    program_search_headline,
)
from rocmlab.views.progress import log_steps, log_ticks, working

Offer = TypeVar("Offer")
_SECONDS_USED = "{done} of {total} s"  # begins each line that a log gets of a program's search


class WrittenLauncher(fixed_py.LauncherFile, Documented):
    """A `fixed.py`: its `path`, its `source`, and the `lines` that start it from a `bat` or an `sh` file."""

    def document(self) -> Document:
        return fixed_py_document(self)

    def __repr__(self) -> str:
        return self.document().text()


def _by_number(offered: Sequence[Offer], number: int) -> Offer:
    """Return the workaround that a user has chosen. They are counted from 1."""
    if not offered:
        raise LabError("there is no workaround to write a launcher for")
    if number not in range(1, len(offered) + 1):
        raise LabError(f"there is no workaround {number!r}: they are numbered 1 to {len(offered)}")
    return offered[number - 1]


@dataclass(frozen=True, repr=False)
class Workarounds(SearchResult, Documented):
    """What a search found for one call.

    `workarounds` passed the judge, best first, each with `change`, `snippet` and `cost`; `failed` did not.
    """

    _python: str = field(kw_only=True)
    _program: Program | None = field(kw_only=True, default=None)

    def launcher(
        self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False
    ) -> WrittenLauncher:
        """Write a workaround as a file that runs the `script` that was named, or else any program."""
        chosen = _by_number(self.workarounds, number)
        about = [f"{chosen.change}.", f"It was tested on {self.case.label()}, and not on the whole program."]
        file = fixed_py.write(path, chosen.applied, about, self._python, self._program, overwrite)
        return WrittenLauncher(**vars(file))

    def document(self) -> Document:
        return call_search_document(self)

    def __repr__(self) -> str:
        return self.document().text()


class ProgramWorkarounds(SwitchSearch, Documented):
    """What a search found for a whole program.

    `workarounds` has the proven one, if there is one; see also `clues` and `unproven`.
    """

    @property
    def run(self) -> Run:
        """Every trial, as a run."""
        return Run((self.machine,), self.results, timestamp(), (program_search_headline(self),))

    def launcher(
        self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False
    ) -> WrittenLauncher:
        """Write the workaround, or else the clue, as a file that runs the program."""
        chosen = _by_number(self.workarounds or self.clues, number)
        about = fixed_py_header(self, chosen)
        file = fixed_py.write(path, chosen.applied, about, self._python, self._program, overwrite)
        return WrittenLauncher(**vars(file))

    def document(self) -> Document:
        return program_search_document(self)

    def __repr__(self) -> str:
        return self.document().text()


@working("Looking for a workaround")
def workaround(
    run: RunRecord | PathLike = "",
    *,
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = defaults.TIMEOUT_S,
    allow_env: bool = False,
    script: PathLike | None = None,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    request: str | None = None,
    env: EnvGrid = None,
    slow: bool = False,
    seconds: float = defaults.WORKAROUND_S,
    yes: bool = False,
) -> Workarounds | ProgramWorkarounds:
    """Try changes on `run.findings[finding]`, and return those that pass the judge, least invasive first.

    One that also mends the run's other findings of that operator leads; each one's `leaves` has the rest.
    For a run without findings it takes the first unsupported case, or else looks for the fastest setting
    that is still correct for the slowest case. `allow_env` applies variables that rocmlab does not list.
    After a GPU hang it asks before each further run, unless `yes`.

    For a program it searches for `seconds` for the smallest set of switches that mends it, or with `slow`
    for the fastest. Give the script, .sh or .bat file or notebook in place of `run`, with the options of
    `rocmlab.run`. A run file never chooses what starts, so beside one, name the `script` or `module`.
    `.launcher()` writes a `fixed.py`.
    """
    asked = WorkaroundRequest(
        script=script,
        module=module,
        args=args,
        cwd=cwd,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        python=python,
        env=env,
        device=device,
        timeout=timeout,
        yes=yes,
        finding=finding,
        allow_env=allow_env,
        slow=slow,
        seconds=parse_seconds("seconds", seconds),
    )
    if not isinstance(run, RunRecord) and (not run or is_program(run, [python])):
        if run and script:
            raise LabError(f"give one script, not both {run} and {script}")
        with log_steps(_SECONDS_USED):
            switches = search_for_program(replace(asked, script=run or script), usual_asker())
        return ProgramWorkarounds(**vars(switches))

    program, loaded = asked.program_beside_run(), load(run)
    result = pick_finding(loaded, finding, or_slowest=True)
    if result.case.is_script:
        swept = loaded._swept if isinstance(loaded, ProgramSweep) else None
        with log_steps(_SECONDS_USED):
            switches = search_from_result(asked, program, loaded, result, swept, usual_asker())
        return ProgramWorkarounds(**vars(switches))

    with log_ticks():
        search = search_for_call(asked, loaded, usual_asker())
    programs_python = pythons_for(program, [python])[0] if program else find_python(python)
    return Workarounds(**vars(search), _python=programs_python, _program=program)


def search_program(
    runner: ProgramRunner, case: Case, slow: bool, options: CaseOptions, seconds: float
) -> ProgramWorkarounds:
    """Do what `workaround` does for a program, for a caller that has its session open."""
    return ProgramWorkarounds(**vars(search_switches(runner, case, slow, options, seconds)))
