"""`rocmlab.workaround`: what mends a finding or a program, and a launcher for that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rocmlab.api.launcher import Launcher, numbered
from rocmlab.api.mending import Mended, Request
from rocmlab.api.subject import pick, subject
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.pool import TIMEOUT_S
from rocmlab.investigation.program import fixed_py as launcher
from rocmlab.investigation.program.program import Program, is_program, program_of
from rocmlab.investigation.search.of_call import STARTS, search
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.trials import SECONDS
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.axes import real
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.model.words import listed, option
from rocmlab.views import workaround as workaround_view
from rocmlab.views.progress import logged, working
from rocmlab.views.view import Displayed, View


@dataclass(frozen=True, repr=False)
class Workarounds(SearchResult, Displayed):
    """`workarounds` passed the judge, best first, with `change`, `snippet` and `cost`; `failed` did not."""

    _python: str = field(kw_only=True)
    _program: Program | None = field(kw_only=True, default=None)

    def launcher(self, path: PathLike = "fixed.py", *, number: int = 1, overwrite: bool = False) -> Launcher:
        """Write a workaround as a file that runs the `script` that was named, or else any program."""
        chosen = numbered(self.workarounds, number)
        about = [
            f"{chosen.change}.",
            f"It was tested on {self.case.label()}, and not on the whole program.",
        ]
        return Launcher(
            **vars(launcher.write(path, chosen.applied, about, self._python, self._program, overwrite))
        )

    def view(self) -> View:
        return workaround_view.view(self)

    def __repr__(self) -> str:
        return workaround_view.terminal(self)


@working("Looking for a workaround")
def workaround(
    run: RunRecord | PathLike = "",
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
    yes: bool = False,
) -> Workarounds | Mended:
    """Try changes on `run.findings[finding]`, and return those that pass the judge, least invasive first.

    One that also mends the run's other findings of that operator leads; each one's `leaves` has the rest.
    For a run without findings it takes the first unsupported case, or else looks for the fastest setting
    that is still correct for the slowest case. `allow_env` applies variables that rocmlab does not list.

    For a program it searches for `seconds` for the smallest set of switches that mends it, or with `slow`
    for the fastest. Give the script in place of `run`, with the options of `rocmlab.run`. A run file never
    chooses what starts, so beside one, name the `script` or `module`. `.launcher()` writes a `fixed.py`.
    """
    seconds = real("seconds", "", None, least=0.001).parse(seconds)
    direct = not run or is_program(run, [python])
    if direct and run and script:
        raise LabError(f"give one script, not both {run} and {script}")
    program = None
    if direct or script or module:
        named = run if direct and run and not isinstance(run, RunRecord) else script
        program = program_of(named, module, args, cwd, fail_pattern, check, [python])
    elif args or cwd or fail_pattern or check:
        given = listed(("arguments", *map(option, ("cwd", "fail_pattern", "check"))), "and")
        raise LabError(f"{given} need the script too: pass {option('script')}")
    request = Request(program, python, device, timeout, slow, seconds, yes)
    if direct:
        return request.from_start(env)
    if env:
        raise LabError("env applies only to a script; a run has its own variables")
    loaded = load(run)
    if (picked := pick(loaded, finding, or_slowest=True)).case.is_script:
        return request.from_result(loaded, picked, allow_env)
    with (
        logged(),
        subject(
            loaded,
            finding=finding,
            python=python,
            device=device,
            allow_env=allow_env,
            or_slowest=True,
            starts=STARTS,
        ) as s,
    ):
        others, refused = s.others()
        found = search(s.pool, s.machine, s.result, others=others, timeout=timeout)
    found = replace(found, notes=(*s.notes, *refused, *found.notes))
    return Workarounds(**vars(found), _python=find_python(python), _program=program)
