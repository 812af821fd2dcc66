"""`rocmlab.load`: open a run file, or a run that comes with rocmlab."""

from __future__ import annotations

import os
from dataclasses import replace

from rocmlab.api.results import Run, as_run
from rocmlab.engine import outputs, runfile
from rocmlab.investigation.program.request import PathLike
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.record import RunRecord
from rocmlab.model.resources import DATA
from rocmlab.views.progress import working
from rocmlab.views.remarks import RECORDED_NOTE

RECORDED = "recorded:"


@working("Reading the run")
def load(run: RunRecord | PathLike) -> Run:
    """Open a run file, or with `recorded:NAME` one of the runs that come with rocmlab."""
    if isinstance(run, RunRecord):
        return run if isinstance(run, Run) else Run.of(run)
    if not isinstance(run, (str, os.PathLike)):
        raise LabError(f"expected a run or the path of a run file, not {type(run).__name__}")
    name = os.fspath(run)
    if not name.startswith(RECORDED):
        return as_run(runfile.read(outputs.expand_home(name)))
    shipped = {RECORDED + path.name.split(".")[0]: path for path in sorted((DATA / "runs").glob("*.jsonl*"))}
    if name not in shipped:
        raise unknown_name("run", name, shipped)
    record = runfile.read(shipped[name])
    return as_run(replace(record, notes=(RECORDED_NOTE, *record.notes)))
