"""`rocmlab.replay`: from the library calls in a log to cases, checked and ranked."""

from __future__ import annotations

from rocmlab.api.run import Replay
from rocmlab.api.sources import readable
from rocmlab.api.sweeps import PathLike
from rocmlab.diagnosis.driver.layers import read_layers
from rocmlab.diagnosis.reader import Source
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.saving import Output
from rocmlab.investigation.analysis.workload import run_workload
from rocmlab.investigation.replay import NO_COMMANDS, caveats, items, machine_caveats
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from rocmlab.model.words import option
from rocmlab.views.progress import working
from rocmlab.views.replay import Listing
from rocmlab.views.sharing import EXAMPLE_LOG

EXAMPLE = DATA / "examples" / "miopen_commands.txt"
MOST_NOTES = 10  # skipped commands that a run file names


def replay(
    source: Source | None = None,
    *,
    example: bool = False,
    list_only: bool = False,
    python: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Replay | Listing:
    """Turn the library calls in a log into distinct cases, run them and rank them.

    It reads MIOpenDriver, rocblas-bench and hipblaslt-bench commands, and the rows of TunableOp files.
    `source` is the log's text, its bytes, its path or an open file, in any form that `diagnose` reads.
    `example` takes the log that comes with rocmlab instead. `list_only` runs nothing, and needs no torch.
    """
    if (source is None) != bool(example):
        raise LabError("give a log or ask for the example" + (", not both" if example else ""))
    listing = option("list_only", True)
    if list_only and out:
        raise LabError(f"{listing} runs nothing, so there is no run for {option('out')} to save")
    options, output = Options(timing, timeout), Output(out, overwrite, resumable=False)
    with working("Reading the log"):
        layers, skipped = read_layers(EXAMPLE if example else readable(source))
    workload = items(layers)
    notes = [EXAMPLE_LOG] if example else []
    notes += caveats(layers)
    if list_only:
        notes += [] if layers or skipped else [f"T{NO_COMMANDS[1:]}."]
        cases, counts = tuple(item.case for item in workload), tuple(item.count for item in workload)
        return Listing(cases, counts, tuple(skipped), tuple(notes))
    if skipped and not layers:
        raise LabError(f"no command can be replayed ({skipped[0].reason}); {listing} gives each one's reason")
    if not layers:
        raise LabError(NO_COMMANDS)
    notes += [f"Not replayed: {one.command}: {one.reason}." for one in skipped[:MOST_NOTES]]
    if more := len(skipped[MOST_NOTES:]):
        notes.append(f"Not replayed: {more:,} more command(s), which {listing} names.")
    with output, Pool(python) as pool:
        notes += machine_caveats(workload, pool.machines(device)[0])
        run = run_workload(pool, workload, options, device=device, notes=notes, output=output)
    return Replay(**vars(run), skipped=tuple(skipped))
