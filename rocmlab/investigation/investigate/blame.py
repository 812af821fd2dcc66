"""Whose fault a failure is. Nobody is blamed without evidence."""

from __future__ import annotations

import re

from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.investigate.progress import Progress
from rocmlab.investigation.investigate.retrial import visible_failure
from rocmlab.investigation.program import ending
from rocmlab.investigation.program.folder import beside_script
from rocmlab.investigation.program.printed import gpu_fault_in
from rocmlab.investigation.program.results import watched_result
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.errors import DEVICE_ERROR, OUT_OF_MEMORY
from rocmlab.ops.aten.judge import LIBRARY

# No wrong number leads to these.
_OWN_ERROR = re.compile(
    r"(FileNotFound|Permission|\w+ADirectory|Import|ModuleNotFound|Name|Syntax|Indentation|Attribute|Type)Error"
)
_UNEXPLAINED = re.compile(r"AssertionError|.*(Dynamo|Inductor|Backend|Compil|Dist)\w*")
_FAILS_THE_CALL = ("crash", "timeout", "error")


def _ended_by_own_error(run: ProgramRun) -> bool:
    return run.end.is_bad_start or (run.end.failure == "error" and bool(_OWN_ERROR.match(run.end.exception)))


def worth_fixing(run: ProgramRun) -> list[Culprit]:
    """Return a run's culprits. Before the program's own error, only a wrong kernel is sure to matter."""
    if _ended_by_own_error(run):
        return [] if run.end.is_bad_start else [one for one in run.culprits if one.how == "wrong"]
    return run.culprits


def leading_culprit(run: ProgramRun) -> Culprit | None:
    """Return the call that explains how a run failed, if one does."""
    first = next(iter(run.culprits), None)
    return None if first and _ended_by_own_error(run) and first.how not in ("misuse", "error") else first


def explanation(known: Progress) -> tuple[Culprit | None, ProgramRun]:
    """Return the first fault whose mending changed what the user sees, and the run that showed it."""
    if known.unlike:
        return None, known.last
    for fault in known.faults:
        seen = visible_failure(fault.run)
        mended_all = fault.after and (visible_failure(fault.after) != seen or not fault.after.failed)
        explains = fault.culprit.how in ("slow", "compile") or leading_culprit(fault.run)
        if explains and (mended_all or not fault.after or not any(visible_failure(known.first))):
            return fault.culprit, fault.run
    run = next((run for run in (known.searched, known.last) if run and run.failed), known.first)
    return leading_culprit(run), run


def _is_installations(known: Progress, culprit: Culprit | None, run: ProgramRun) -> bool:
    diagnosis = diagnosis_of(watched_result(run), known.machine(culprit))
    if not diagnosis or run.end.failure == "wrong" or OUT_OF_MEMORY.search(run.end.exception):
        return False
    cause = diagnosis.findings[0]
    sure = cause.confidence == "high" or (cause.confidence == "medium" and not culprit)
    elsewhere = culprit and (
        culprit.how in ("memory", "compile") or (culprit.how == "misuse" and run.end.in_flight)
    )
    return sure and cause.severity == "error" and not elsewhere


def _has_evidence(known: Progress, culprit: Culprit, run: ProgramRun) -> bool:
    """Return whether a call that crashed, hung or raised is at fault, and was not merely running then."""
    fault = next((one for one in known.faults if one.culprit is culprit), None)
    offered = known.switches.offered if known.switches else ()
    if (fault and (fault.alone or fault.is_mended)) or any(one.proof and one.proof.holds for one in offered):
        return True
    # A kernel that is not seen may have written anywhere.
    others_may_have = run.seen.unseen_kernels and not culprit.owner
    return culprit.certain and not run.ran_ahead and not others_may_have


def outcome_of(known: Progress, culprit: Culprit | None, run: ProgramRun) -> str:
    """Return the outcome of a run. `healthy` says only that it did not fail."""
    end = run.end
    if known.unlike:
        return "unknown"
    if run.end.is_bad_start:
        return "script"
    if _is_installations(known, culprit, run):
        return "setup"
    if culprit:
        doubtful = culprit.how in _FAILS_THE_CALL and not _has_evidence(known, culprit, run)
        made_unseen = culprit.how in ("given", "swallowed") and run.seen.unseen_kernels
        return "unknown" if doubtful or made_unseen else culprit.outcome
    if not end.failure:
        return "healthy"
    if beside_script(run.program, end.log):
        return "script"
    on_the_gpu = gpu_fault_in(end.log) or DEVICE_ERROR.search(end.exception) or LIBRARY.search(end.exception)
    unexplained = on_the_gpu or end.cause == ending.LAUNCHER or _UNEXPLAINED.match(end.exception)
    own = end.failure == "error" and end.exception and not unexplained and not known.build.problem
    return "script" if own else "unknown"
