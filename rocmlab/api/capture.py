"""`rocmlab.capture`: from a script to a checked and timed case for each distinct call."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from rocmlab.api.run import Capture
from rocmlab.api.sweeps import PathLike
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.sweep import Output
from rocmlab.investigation.capture.cases import where, workload
from rocmlab.investigation.capture.script import Program, record
from rocmlab.investigation.capture.watched import watched
from rocmlab.investigation.workload import run_workload
from rocmlab.model.axes import real, whole
from rocmlab.model.errors import LabError
from rocmlab.views.progress import progress_bar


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
) -> Capture:
    """Run a script, or a `module`, unmodified; then check and time each distinct call that it made.

    `args` is a list, or one string that is split at spaces outside quotes. The script is stopped after
    `calls` calls or `seconds` seconds, if given. `tensors` names a folder for the real inputs, which the
    cases then use. Each case runs where the script ran it, unless `device` is given. `timeout` is how long
    one call may take, in the script and afterwards.
    """
    options, output = Options(timing, timeout), Output(out or None, overwrite)
    planned = Program(
        script_path(script, module),
        module or "",
        split_arguments(args) if isinstance(args, str) else [str(argument) for argument in args],
        None if calls is None else whole("calls", "", None).parse(calls),
        None if seconds is None else real("seconds", "", None, least=0.001).parse(seconds),
        _folder(tensors, overwrite) if tensors else "",
    )
    with Pool(python) as pool:
        return capture_in(pool, planned, options, device, output)


def capture_in(
    pool: Pool, script: Program, options: Options, device: str | None = None, output: Output | None = None
) -> Capture:
    if device:
        pool.machines(device)  # refuse a wrong one before the script has run for an hour
    pool.warm([{}])
    journal, ending = record(script, pool.python, options)
    items, notes = workload(journal, ending)
    said = f"{script.name} {ending.message.rstrip('.')}. {where(ending.call)}".strip()
    notes = [
        said,
        *notes,
        *([] if journal.entries else [f"It made no {watched('or')} call in its own process."]),
    ]
    with progress_bar() as progress:
        run = run_workload(
            pool,
            items,
            options,
            device=device or (None if items else "cpu"),  # the GPU may be what failed
            notes=notes,
            output=output,
            progress=progress,
        )
    diagnosis = None
    if ending.failure and ending.log.strip():
        # Calls on the CPU do not show that the script left the GPU alone.
        facts = Facts() if run.machine.kind == "cpu" else Facts.from_machine(run.machine)
        diagnosis = diagnose_text(ending.log, facts)
    known = diagnosis if diagnosis and diagnosis.findings else None
    return Capture(
        run.machines, run.results, run.created, run.notes, ending.failure, ending.status, ending.log, known
    )


def script_path(script: PathLike | None, module: str | None) -> str:
    if bool(script) == bool(module):
        raise LabError("give a script or a module to capture" + (", not both" if script else ""))
    if not script:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module or ""):
            raise LabError(f"{module!r} is not the name of a module")
        return ""
    path = Path(script).expanduser()
    if path.suffix == ".ipynb":
        raise LabError(f"{path} is a notebook; make a script of it with `jupyter nbconvert --to script`")
    if not path.is_file():
        raise LabError(
            f"{path} is a folder; name the script in it" if path.is_dir() else f"there is no script {path}"
        )
    return str(path) if os.fspath(script).startswith("~") else os.fspath(script)


def split_arguments(args: str) -> list[str]:
    words = shlex.shlex(args, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # Windows paths hold backslashes
    try:
        return list(words)
    except ValueError:
        raise LabError(f"args has a quote that is not closed: {args}") from None


def _folder(tensors: PathLike, overwrite: bool) -> str:
    folder = Path(tensors).expanduser().absolute()
    if folder.is_file():
        raise LabError(f"{tensors} is a file; name a folder for the tensors")
    if not overwrite and any(folder.glob("call-*.pt")):
        raise LabError(
            f"{tensors} holds another capture's tensors; choose another folder, or pass --overwrite"
        )
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)
