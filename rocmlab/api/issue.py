"""A run's finding as an issue that is ready to file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmlab.api.subject import checked, pick, subject
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.investigation.evidence import Evidence, gather, untried
from rocmlab.investigation.search.of_call import akin
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.share.issue import FORMS, issue_text
from rocmlab.views.progress import working

_KINDS = {"rocm": "an AMD GPU", "cuda": "an NVIDIA GPU", "cpu": "the CPU"}


def _evidence(
    run: RunRecord, finding: int, python: PathLike | None, device: str | None, allow_env: bool, rerun: bool
) -> Evidence:
    result = pick(run, finding)
    recorded = run.machine_of(result)
    if result.case.is_script:
        return Evidence(not_run="a report never starts your program")
    try:
        valid = checked(result, allow_env=True)  # writing a script applies no variable
    except LabError as error:
        return Evidence(no_script=str(error), not_run=str(error))
    if not rerun:
        return untried(recorded, valid, "rerunning was turned off")
    try:
        with subject(run, finding=finding, python=python, device=device, allow_env=allow_env) as found:
            if device or found.machine.kind == recorded.kind:
                others, refused = found.others()
                gathered = gather(found.pool, found.machine, recorded, found.result, Stop(), others)
                search = gathered.search and replace(
                    gathered.search, notes=(*refused, *gathered.search.notes)
                )
                return replace(gathered, search=search)
            then, now = (_KINDS.get(machine.kind, machine.kind) for machine in (recorded, found.machine))
            return untried(recorded, valid, f"the case ran on {then}, and here it would run on {now}")
    except LabError as error:
        return untried(recorded, valid, str(error))


def issue_for(pool: Pool, machine: Machine, run: RunRecord, result: Result, stop: Stop) -> str:
    """For the panel, whose results need no validation."""
    return issue_of(
        run, result, gather(pool, machine, run.machine_of(result), result, stop, akin(run, result))
    )


def issue_of(
    run: RunRecord, result: Result, evidence: Evidence, arguments: Sequence[Sequence[str]] = ()
) -> str:
    """Return an issue in the form that suits the GPU. `arguments` are command lines to hide."""
    form = "rocm" if run.machine_of(result).kind == "rocm" else "pytorch"
    return issue_text(run, result, evidence, form=form, arguments=arguments)


@working("Gathering evidence for the issue")
def issue_markdown(
    run: RunRecord | PathLike,
    *,
    form: str = "pytorch",
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    allow_env: bool = False,
    rerun: bool = True,
    redact: bool = True,
) -> str:
    """Markdown in the fields of the `pytorch` or `rocm` issue form, about the run's first finding.

    `finding` picks another of them. With `rerun`, the script and the workarounds are run under
    `python`; whatever cannot be run here, the report says so.
    """
    if form.lower() not in FORMS:
        raise unknown("form", form, FORMS)
    loaded = load(run)
    result = pick(loaded, finding) if loaded.findings or finding else None
    evidence = _evidence(loaded, finding, python, device, allow_env, rerun) if result else Evidence()
    return issue_text(loaded, result, evidence, form=form.lower(), redact=redact)
