"""`rocmlab.capture`: from a script to a checked and timed case for each distinct call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocmlab.api.programs import new_session
from rocmlab.api.run import Capture
from rocmlab.api.sweeps import PathLike
from rocmlab.engine.activity import doing
from rocmlab.engine.child import echo_to
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.saving import Output
from rocmlab.engine.stop import Stop
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.analysis.workload import run_workload
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.run import Watch, run_program
from rocmlab.investigation.program.session import Halted, Session
from rocmlab.investigation.program.supervision import Limits, asked_limits
from rocmlab.investigation.recording.capture import other_calls, script_result, workload
from rocmlab.investigation.recording.captured_operators import watched
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.words import option
from rocmlab.ops.saved.plain import SUFFIX, remove_unfinished
from rocmlab.views import capture as capture_view
from rocmlab.views.answer.words import CUT
from rocmlab.views.progress import working
from rocmlab.views.summary import script_ending

OPS = ("default", "all")
_NAMED_CALLS = Watch(every_call=False, named=True)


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
    yes: bool = False,
) -> Capture:
    """Run a script, or a `module`, unmodified; then check and time each distinct call that it made.

    `args` is a list, or one string that is split at spaces outside quotes. The script is stopped after
    `calls` calls or `seconds` seconds, if given. `tensors` names a folder for the real inputs, which the
    cases then use. Each case runs where the script ran it, unless `device` is given. `timeout` is how long
    one call may take, in the script and afterwards. `ops="all"` adds every other operator, as it was judged
    and timed in the script. `cwd` is the folder that it runs in; by default the present one. Your files
    are put back afterwards. `yes` checks the calls even after the script has hung the GPU.
    """
    options, output = Options(timing, timeout), Output(out, overwrite, resumable=False)
    program = program_of(script, module, args, cwd, pythons=[python])
    if ops not in OPS:
        raise unknown("choice of ops", ops, OPS)
    limits = asked_limits(options.timeout, calls, seconds)
    watch = Watch(every_call=ops == "all", named=True, tensors=_folder(tensors, overwrite) if tensors else "")
    with output, Pool(python) as pool, new_session(program, yes) as session:
        return capture_in(pool, session, options, device, output, limits, watch)


def capture_in(
    pool: Pool,
    session: Session,
    options: Options,
    device: str | None = None,
    output: Output | None = None,
    limits: Limits | None = None,
    watch: Watch = _NAMED_CALLS,
) -> Capture:
    """Run a session's program with its calls recorded, and then check them in the pool's workers."""
    if device:
        pool.machines(device)  # refuse a wrong one before the script has run for an hour
    pool.warm([{}])
    program, limits = session.program.under(pool.python), limits or Limits(call_seconds=options.timeout)
    if sys.stdout.isatty() and sys.stderr.isatty():  # the script gets the terminal, so no progress can show
        print(f"Running {program.name}. Ctrl-C stops it, and checks its calls so far.", file=sys.stderr)
    sys.stdout.flush()
    shown = (echo_to(sys.stderr), echo_to(sys.stdout))
    try:
        with doing(f"Running {program.name}"):
            ran = run_program(program, Change(), limits, watch, session, options.stop, shown)
    except Halted as halted:
        raise LabError(str(halted)) from None
    remove_unfinished(watch.tensors)
    ending, seen, whole_script = ran.end, ran.seen, script_result(ran)
    items, notes = workload(ran.journals.cases, ending)
    nothing = "no torch call" if watch.every_call else f"no {watched('or')} call in its own process"
    checked = {item.case.op for item in items}
    items += other_calls(seen, items, watch.every_call, again=bool(device), timing=options.timing)
    gaps = [] if watch.every_call else [capture_view.other_operators(seen, checked)]
    for culprit in [one for one in ran.culprits if one.growth][:1]:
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
    gaps += [f"Not seen: {'; '.join(seen.unseen.values())}."] if seen.unseen else []
    if ran.gpu_risk or session.has_survivors:  # checking a call runs it again
        try:
            session.require_permission(pool.python, Stop())
        except Halted:
            items = [item for item in items if item.result]
    notes += session.notes
    with working("Checking"):
        run = run_workload(
            pool,
            items,
            options,
            device=device or (None if items else "cpu"),  # the GPU may be what failed
            notes=notes,
            output=output,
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
