"""Whose fault a failure is: the outcome of an investigation. Nobody is blamed without evidence."""

from __future__ import annotations

import re

from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.investigate.fixing import ProgramFault
from rocmlab.investigation.investigate.state import InvestigationState
from rocmlab.investigation.investigate.watched_trials import visible_failure
from rocmlab.investigation.program.folder import missed_beside_script
from rocmlab.investigation.program.printed import gpu_fault_in
from rocmlab.investigation.program.results import watched_result
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.recording.run_end import LAUNCHER, RunEnd
from rocmlab.model.errors import DEVICE_ERROR, OUT_OF_MEMORY
from rocmlab.model.outcome import BUILDS_MAY_HELP, Outcome
from rocmlab.ops.aten.judge import LIBRARY_FAILURE

# No wrong number leads to these errors.
_OWN_ERROR = re.compile(
    r"(FileNotFound|Permission|\w+ADirectory|Import|ModuleNotFound|Name|Syntax|Indentation|Attribute|Type)Error"
)
# These do not say whose fault they are.
_UNEXPLAINED_ERROR = re.compile(r"AssertionError|.*(Dynamo|Inductor|Backend|Compil|Dist)\w*")
# A frame of a traceback in which torchvision or torchaudio is being imported.
_IMPORT_OF_COMPANION = re.compile(
    r'-packages[/\\]torch(vision|audio)[/\\]__init__\.py", line \d+, in <module>'
)
# The program was written for another version of torch, or of one of those.
_LACKING_IN_TORCH = re.compile(r"(Import|ModuleNotFound|Attribute)Error: .*'torch(vision|audio)?[.']")
_COMPILERS_FRAME = re.compile(r'File ".*torch[/\\]_(dynamo|inductor)[/\\]')
_FAILS_THE_CALL = ("crash", "timeout", "error")


def _has_own_error(run: ProgramRun) -> bool:
    """Return whether the program ended on a mistake that can only be its own."""
    return run.end.is_bad_start or (run.end.failure == "error" and bool(_OWN_ERROR.match(run.end.exception)))


def ended_in_compiler(end: RunEnd) -> bool:
    """Return whether a program failed with torch.compile's own code on its stack."""
    return bool(end.failure and _COMPILERS_FRAME.search(end.log))


def culprits_worth_fixing(run: ProgramRun) -> list[Culprit]:
    """Return a run's culprits. Before the program's own error, only a wrong kernel is sure to matter."""
    if run.end.is_bad_start:
        return []
    if _has_own_error(run):
        return [culprit for culprit in run.culprits if culprit.how in ("wrong", "stray")]
    return run.culprits


def leading_culprit(run: ProgramRun) -> Culprit | None:
    """Return the call that explains how a run failed, if one does."""
    if not run.culprits:
        return None
    likeliest = run.culprits[0]
    if _has_own_error(run) and likeliest.how not in ("misuse", "error"):
        return None
    return likeliest


def explanation(state: InvestigationState) -> tuple[Culprit | None, ProgramRun]:
    """Return the culprit that the answer names, if there is one, and the run that the answer describes."""
    if state.one_sided:
        return None, state.last_run
    for fault in state.faults:
        if _explains_what_user_saw(fault, state.first_run):
            return fault.culprit, fault.run
    for run in (state.searched_run, state.last_run):
        if run and run.failed:
            return leading_culprit(run), run
    return leading_culprit(state.first_run), state.first_run


def _explains_what_user_saw(fault: ProgramFault, first_run: ProgramRun) -> bool:
    """Return whether a fault is the one to name. It is not, if fixing it left the failure just as it was."""
    if fault.culprit.how not in ("slow", "compile", "coarse", "parts") and not leading_culprit(fault.run):
        return False
    if not fault.run_after or not fault.run_after.failed:
        return True
    failed_silently = not any(visible_failure(first_run))
    return failed_silently or visible_failure(fault.run_after) != visible_failure(fault.run)


def outcome_of(state: InvestigationState, culprit: Culprit | None, run: ProgramRun) -> Outcome:
    """Return the outcome of a program's run. `healthy` says only that it did not fail."""
    if state.one_sided:
        return "unknown"
    if run.end.is_bad_start or (run.end.is_ranks_mistake and not culprit):
        return "script"
    build_proof = state.build_search and state.build_search.proof
    other_packages_work = build_proof and build_proof.holds and not culprit and run is state.searched_run
    if other_packages_work or lacks_whole_build(state, run) or _is_installations_fault(state, culprit, run):
        return "setup"
    if culprit:
        return outcome_with_culprit(culprit, run.summary, _has_evidence(state, culprit, run))
    if run.end.failure and missed_beside_script(run.program, run.end.log):
        return "script"
    return outcome_without_culprit(run.end, torch_works=not state.build.problem)


def outcome_with_culprit(culprit: Culprit, seen: CallSummary, has_evidence: bool) -> Outcome:
    """Return the outcome that a culprit stands for, or `unknown` if it may be innocent.

    `has_evidence` says that a call that crashed, hung or raised was not merely running at that time.
    """
    if culprit.how in _FAILS_THE_CALL and not has_evidence:
        return "unknown"
    if culprit.how in ("given", "swallowed") and seen.unseen_kernels:  # one of those may have made the NaN
        return "unknown"
    return culprit.outcome


def outcome_without_culprit(end: RunEnd, torch_works: bool = True) -> Outcome:
    """Return the outcome of work that no call explains. Only a plain exception is the script's fault."""
    if not end.failure:
        return "healthy"
    if end.failure != "error" or not end.exception or not torch_works:
        return "unknown"
    on_the_gpu = (
        gpu_fault_in(end.log) or DEVICE_ERROR.search(end.exception) or LIBRARY_FAILURE.search(end.exception)
    )
    if on_the_gpu or end.cause == LAUNCHER or _UNEXPLAINED_ERROR.match(end.exception):
        return "unknown"
    return "script"


def lacks_whole_build(state: InvestigationState, run: ProgramRun) -> bool:
    """Return whether there is no torch, or the program ended in its import of torchvision or torchaudio."""
    if state.build.lacks_torch:
        return True
    last_traceback = run.end.log.rpartition("Traceback (most recent call last)")[2]
    return run.end.failure == "error" and bool(_IMPORT_OF_COMPANION.search(last_traceback))


def another_build_may_help(outcome: Outcome, end: RunEnd | None) -> bool:
    """Return whether a failure could end with another build of torch."""
    return outcome in BUILDS_MAY_HELP or bool(end and _LACKING_IN_TORCH.match(end.exception))


def _is_installations_fault(state: InvestigationState, culprit: Culprit | None, run: ProgramRun) -> bool:
    """Return whether the run's log shows a known error of the installation, and nothing speaks against it."""
    diagnosis = diagnosis_of(watched_result(run), state.machine_of(culprit))
    if not diagnosis or run.end.failure == "wrong" or OUT_OF_MEMORY.search(run.end.exception):
        return False
    if culprit and (culprit.how in ("memory", "compile") or (culprit.how == "misuse" and run.end.in_flight)):
        return False
    cause = diagnosis.findings[0]
    is_sure = cause.confidence == "high" or (cause.confidence == "medium" and not culprit)
    return is_sure and cause.severity == "error"


def _has_evidence(state: InvestigationState, culprit: Culprit, run: ProgramRun) -> bool:
    """Return whether a call that crashed, hung or raised is at fault, and was not merely running then."""
    if any(fault.culprit is culprit and (fault.alone or fault.is_fixed) for fault in state.faults):
        return True
    offered = state.switch_search.offered if state.switch_search else ()
    if any(workaround.proof and workaround.proof.holds for workaround in offered):
        return True
    # A kernel that is not seen may have written anywhere.
    others_may_have = run.summary.unseen_kernels and not culprit.owner
    return culprit.certain and not run.ran_ahead and not others_may_have
