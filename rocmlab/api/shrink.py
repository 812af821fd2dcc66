"""`rocmlab.shrink` and `rocmlab.script`: from a run's finding to a smallest case, and to a script."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rocmlab.api.load import load
from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Run
from rocmlab.engine.saving import Output
from rocmlab.engine.search_runner import Purpose
from rocmlab.investigation.finding.choose import FindingRequest, open_finding
from rocmlab.investigation.program.request import PathLike
from rocmlab.investigation.repro import script as scripting
from rocmlab.investigation.repro import shrink as shrinking
from rocmlab.model import defaults
from rocmlab.model.record import RunRecord
from rocmlab.views.document import Document, Documented
from rocmlab.views.progress import log_ticks, working
from rocmlab.views.script import script_document, script_headline
from rocmlab.views.shrink import shrink_document


@dataclass(frozen=True, repr=False, kw_only=True)
class ShrunkRun(Run):
    """A run of the smallest failing case, then the nearest passing one."""

    shrunk: shrinking.Shrunk

    def document(self) -> Document:
        return shrink_document(self.shrunk)

    def __repr__(self) -> str:
        return self.document().text()


class ReproScript(scripting.Script, Documented):
    """A script's `source`, which `str()` gives too, and its trial's `status`, `output` and `reproduced`."""

    def document(self) -> Document:
        return script_document(self)

    def __str__(self) -> str:
        return self.source

    def __repr__(self) -> str:
        return f"<Script: {script_headline(self)}>"


@working("Looking for the smallest case that fails")
def shrink(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    seconds: float = defaults.SHRINK_S,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = defaults.TIMEOUT_S,
    allow_env: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    yes: bool = False,
) -> ShrunkRun:
    """Search for `seconds` for the smallest case that fails as `run.findings[finding]` does.

    It returns a run of that case and the nearest passing one, and saves it to `out`. After a GPU hang it
    asks before each further run, unless `yes`.
    """
    request = FindingRequest(finding, python, device, allow_env, yes, usual_asker())
    with Output(out, overwrite) as output:
        with log_ticks(), open_finding(load(run), request, purpose=Purpose.SHRINK) as chosen:
            shrunk = shrinking.shrink(
                chosen.pool, chosen.machine, chosen.result, seconds=seconds, timeout=timeout, stop=chosen.stop
            )
        shrunk = replace(shrunk, notes=(*chosen.notes, *shrunk.notes))
        small_run = ShrunkRun(**vars(shrunk.record), shrunk=shrunk)
        output.save(small_run)
    return small_run


@working("Writing the script")
def script(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    timeout: float = defaults.TIMEOUT_S,
    allow_env: bool = False,
    yes: bool = False,
) -> ReproScript:
    """Write and try a torch-only script of `run.findings[finding]`. It exits 1 while the fault is there.

    After a GPU hang it asks before each further run, unless `yes`.
    """
    request = FindingRequest(finding, python, device, allow_env, yes, usual_asker())
    with open_finding(load(run), request) as chosen:
        written = scripting.script(
            chosen.pool, chosen.machine, chosen.result, timeout=timeout, stop=chosen.stop
        )
    return ReproScript(**vars(replace(written, notes=(*chosen.notes, *written.notes))))
