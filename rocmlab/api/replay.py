"""`rocmlab.replay`: from the library calls in a log to cases, checked and ranked."""

from __future__ import annotations

from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Replay
from rocmlab.diagnosis.reader import Source
from rocmlab.diagnosis.sources import as_log_source
from rocmlab.engine.saving import Output
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.permission import Permission
from rocmlab.investigation.program.request import PathLike
from rocmlab.investigation.replay import read_workload, replay_workload
from rocmlab.model import defaults
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from rocmlab.model.words import spell_option
from rocmlab.views.progress import working
from rocmlab.views.remarks import EXAMPLE_LOG
from rocmlab.views.replay import Listing

EXAMPLE = DATA / "examples" / "miopen_commands.txt"


def replay(
    source: Source | None = None,
    *,
    example: bool = False,
    list_only: bool = False,
    python: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = defaults.TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    yes: bool = False,
) -> Replay | Listing:
    """Turn the library calls in a log into distinct cases, run them and rank them.

    It reads MIOpenDriver, rocblas-bench and hipblaslt-bench commands, and the rows of TunableOp files.
    `source` is the log's text, its bytes, its path or an open file, in any form that `diagnose` reads.
    `example` takes the log that comes with rocmlab instead. `list_only` runs nothing, and needs no torch.
    After a GPU hang it asks before the next case, unless `yes`.
    """
    if source is None and not example:
        raise LabError("give a log or ask for the example")
    if source is not None and example:
        raise LabError("give a log or ask for the example, not both")
    if list_only and out:
        list_option = spell_option("list_only", True)
        raise LabError(f"{list_option} runs nothing, so there is no run for {spell_option('out')} to save")
    options, output = CaseOptions(timing, timeout), Output(out, overwrite, resumable=False)
    with working("Reading the log"):
        workload = read_workload(EXAMPLE, [EXAMPLE_LOG]) if example else read_workload(as_log_source(source))
    if list_only:
        cases, counts = (
            tuple(item.case for item in workload.items),
            tuple(item.count for item in workload.items),
        )
        return Listing(cases, counts, workload.skipped, workload.notes_for_listing)
    with working("Preparing the cases"):
        permission = Permission("the replay", yes, usual_asker())
        run = replay_workload(workload, python, device, options, output, permission)
    return Replay(**vars(run), skipped=workload.skipped)
