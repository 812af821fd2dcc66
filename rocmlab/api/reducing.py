"""From a run's finding to a smallest case and a script."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rocmlab.api.run import Run
from rocmlab.api.subject import subject
from rocmlab.api.sweeps import PathLike
from rocmlab.engine.pool import TIMEOUT_S
from rocmlab.engine.saving import Output
from rocmlab.investigation.repro import script as scripting
from rocmlab.investigation.repro import shrink as shrinking
from rocmlab.model.record import RunRecord
from rocmlab.views import script as script_view
from rocmlab.views import shrink as shrink_view
from rocmlab.views.progress import logged, working
from rocmlab.views.view import Displayed, View


@dataclass(frozen=True, repr=False, kw_only=True)
class ShrunkRun(Run):
    """A run of the smallest failing case, then the nearest passing one."""

    shrunk: shrinking.Shrunk

    def view(self) -> View:
        return shrink_view.view(self.shrunk)

    def __repr__(self) -> str:
        return shrink_view.terminal(self.shrunk)


class Script(scripting.Script, Displayed):
    """`source`, and of its trial run `status`, `output` and `reproduced`. `str()` gives the source."""

    def view(self) -> View:
        return script_view.view(self)

    def __str__(self) -> str:
        return self.source

    def __repr__(self) -> str:
        return f"<Script: {script_view.headline(self)}>"


@working("Looking for the smallest case that fails")
def shrink(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    seconds: float = shrinking.SECONDS,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_S,
    allow_env: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> ShrunkRun:
    """Search for `seconds` for the smallest case that fails as `run.findings[finding]` does.

    It returns a run of that case and the nearest passing one, and saves it to `out`.
    """
    with Output(out, overwrite) as output:
        with (
            logged(),
            subject(
                run,
                finding=finding,
                python=python,
                device=device,
                allow_env=allow_env,
                starts=shrinking.STARTS,
            ) as s,
        ):
            shrunk = shrinking.shrink(s.pool, s.machine, s.result, seconds=seconds, timeout=timeout)
        shrunk = replace(shrunk, notes=(*s.notes, *shrunk.notes))
        small = ShrunkRun(**vars(shrunk.record), shrunk=shrunk)
        output.save(small)
    return small


@working("Writing the script")
def script(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_S,
    allow_env: bool = False,
) -> Script:
    """Write and try a torch-only script of `run.findings[finding]`. It exits 1 while the fault is there."""
    with subject(run, finding=finding, python=python, device=device, allow_env=allow_env) as s:
        written = scripting.script(s.pool, s.machine, s.result, timeout=timeout)
    return Script(**vars(replace(written, notes=(*s.notes, *written.notes))))
