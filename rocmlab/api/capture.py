"""`rocmlab.capture`: from a script to a checked and timed case for each distinct call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocmlab.api.run import Capture
from rocmlab.api.sweeps import PathLike
from rocmlab.engine.activity import doing
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.saving import Output
from rocmlab.investigation.capture.cases import other_calls, script_result, workload
from rocmlab.investigation.capture.watched import watched
from rocmlab.investigation.logs import diagnosis_of
from rocmlab.investigation.program.program import Program, program_of
from rocmlab.investigation.program.start import Start
from rocmlab.investigation.watching.culprits import culprits
from rocmlab.investigation.watching.running import Extent, limits, record
from rocmlab.investigation.watching.seen import seen_in
from rocmlab.investigation.workload import run_workload
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.words import option
from rocmlab.ops.saved.plain import SUFFIX, remove_unfinished
from rocmlab.views import capture as capture_view
from rocmlab.views.answer.words import CUT
from rocmlab.views.progress import progress_bar, working
from rocmlab.views.summary import script_ending

OPS = ("default", "all")


@working("Preparing the capture")
def capture(
    script: PathLike | None = None,
    *,
    module: str | None = None,
    args: Sequence[object] | str = (),
    calls: int | None = None,
    seconds: float | None = None,
    tensors: PathLike | None = None,
    python: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = TIMEOUT_S,
    out: PathLike | None = None,
    overwrite: bool = False,
    ops: str = OPS[0],
    cwd: PathLike | None = None,
) -> Capture:
    """Run a script, or a `module`, unmodified; then check and time each distinct call that it made.

    `args` is a list, or one string that is split at spaces outside quotes. The script is stopped after
    `calls` calls or `seconds` seconds, if given. `tensors` names a folder for the real inputs, which the
    cases then use. Each case runs where the script ran it, unless `device` is given. `timeout` is how long
    one call may take, in the script and afterwards. `ops="all"` adds every other operator, as it was judged
    and timed in the script. `cwd` is the folder that it runs in; by default the present one.
    """
    options, output = Options(timing, timeout), Output(out, overwrite, resumable=False)
    program = program_of(script, module, args, cwd, pythons=[python])
    if ops not in OPS:
        raise unknown("choice of ops", ops, OPS)
    extent = Extent(*limits(calls, seconds), _folder(tensors, overwrite) if tensors else "", ops == "all")
    with output, Pool(python) as pool:
        return capture_in(pool, program, options, device, output, extent)


def capture_in(
    pool: Pool,
    program: Program,
    options: Options,
    device: str | None = None,
    output: Output | None = None,
    extent: Extent | None = None,
) -> Capture:
    if device:
        pool.machines(device)  # refuse a wrong one before the script has run for an hour
    pool.warm([{}])
    start, extent = Start(program, pool.python), extent or Extent()
    if sys.stdout.isatty() and sys.stderr.isatty():  # the script gets the terminal, so no progress can show
        print(f"Running {program.name}. Ctrl-C stops it, and checks its calls so far.", file=sys.stderr)
    with doing(f"Running {program.name}"):
        journals, ending = record(start, extent, options)
    remove_unfinished(extent.tensors)
    (items, notes), seen = workload(journals.cases, ending), seen_in(journals)
    whole_script = script_result(start, journals, ending)
    nothing = "no torch call" if extent.every_call else f"no {watched('or')} call in its own process"
    checked = {item.case.op for item in items}
    items += other_calls(seen, items, extent.every_call, again=bool(device), timing=options.timing)
    gaps = [] if extent.every_call else [capture_view.other_operators(seen, checked)]
    for culprit in [one for one in culprits(journals, ending) if one.growth][:1]:
        said = capture_view.spoilt(culprit, seen)
        if culprit.how == "overflow" and not ending.failure:
            message = f"{whole_script.message} {said}"
            whole_script = replace(whole_script, verdict="wrong", impact="serious", message=message)
        else:
            gaps.insert(0, said)
    notes = [script_ending(whole_script), *whole_script.notes, *notes, *seen.notes]
    notes += [] if items else [f"It made {nothing}."]
    gaps += [capture_view.next_step(program)] if any(gaps) or not items or whole_script.is_finding else []
    gaps += [CUT] if ending.status is None and not ending.failure else []
    with progress_bar() as progress:
        run = run_workload(
            pool,
            items,
            options,
            device=device or (None if items else "cpu"),  # the GPU may be what failed
            notes=notes,
            output=output,
            progress=progress,
            ending=whole_script if whole_script.is_finding or ending.status == 0 else None,
            left_out=" ".join(filter(None, gaps)),
        )
    told: dict[str, Any] = {"failure": ending.failure, "status": ending.status, "stderr": ending.log}
    return Capture(**vars(run), **told, diagnosis=diagnosis_of(whole_script, run.machine))


def _folder(tensors: PathLike, overwrite: bool) -> str:
    folder = Path(tensors).expanduser().absolute()
    if folder.is_file():
        raise LabError(f"{tensors} is a file; name a folder for the tensors")
    if not overwrite and any(path.suffix in (SUFFIX, ".pt") for path in folder.glob("call-*")):
        advice = f"choose another folder, or pass {option('overwrite', True)}"
        raise LabError(f"{tensors} holds another capture's tensors; {advice}")
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)
