"""Where a healthy program's time goes, and a faster way."""

from __future__ import annotations

from dataclasses import replace

from rocmlab.investigation.investigate.fixing import MOST_TRIES, ProgramFault, remedies_for
from rocmlab.investigation.investigate.monitor import WorkToRepeat
from rocmlab.investigation.investigate.state import InvestigationState, Investigator
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.proof import STOPPED, Proof, prove_faster
from rocmlab.investigation.search.speed import seconds_of, speed_up
from rocmlab.model.call import Site

PROMISING = 0.7  # a change is raced if it brings the time in all operators down to this share


def speed_up_program(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Try changes to the slowest call, and then the switches."""
    run = state.last_run
    if not run.summary.times:
        return state
    fault = ProgramFault(_slowest_call(run), run)
    investigator.state_now = lambda: replace(state, faults=(fault,))
    times = run.summary.times[0]
    first_calls_dominate = times.first_s > times.later_s and times.calls > times.shapes
    if not first_calls_dominate:  # else no change to the call helps
        fault = _speed_up_call(investigator, state, fault)
    search = None
    if not fault.change and run.end.finished and investigator.runs.ends_by_itself:
        search = speed_up(investigator.unwatched_log(state))
    return replace(state.with_fault(fault), switch_search=search)


def _slowest_call(run: ProgramRun) -> Culprit:
    """Return the costliest call of the operator that took the longest in all."""
    op = run.summary.times[0].op
    calls = (result for result in run.summary.results if result.details["op"] == op)
    result = max(calls, key=lambda call: call.details["first_s"] + call.details["later_s"])
    details = result.details
    site = Site(details["line"], module=details["module"])
    return Culprit(
        "slow", op, details["function"], site, details["backward"], result=result, cases=(result.case,)
    )


def _operator_seconds(run: ProgramRun) -> float:
    return sum(times.total_s for times in run.summary.times)


def _speed_up_call(
    investigator: Investigator, state: InvestigationState, fault: ProgramFault
) -> ProgramFault:
    """Watch the program with each change to the slowest call, and race one that is right and promising."""
    run, to_repeat = state.last_run, WorkToRepeat(state.last_run, fault.culprit)
    remedies = remedies_for(fault.culprit, state.machine_of(fault.culprit))
    changes = [Change.of_remedy(remedy) for remedy in remedies if not remedy.last_resort]
    for change in changes[:MOST_TRIES]:
        doing = f"Running it with a workaround: {change.words}"
        after = investigator.runs.watch(doing, run.change.plus(change), to_repeat)
        investigator.stop.check()
        if not (after.failed or to_repeat.is_done_in(after.journals) or after.end.finished):
            fault = replace(fault, untested=(*fault.untested, change.words))
            continue
        is_promising = not after.failed and _operator_seconds(after) <= PROMISING * _operator_seconds(run)
        if is_promising and (proof := _race(investigator, state, change)):
            return replace(fault, change=change, proof=proof, run_after=after)
        fault = replace(fault, failed=(*fault.failed, change.words))
    return fault


def _race(investigator: Investigator, state: InvestigationState, change: Change) -> Proof | None:
    """Time the unwatched program with and without a change. Return the proof, or None if it is not faster.

    Only a program that ends can be raced. For any other, the proof is an unfinished one.
    """
    if not (state.last_run.end.finished and investigator.runs.ends_by_itself):
        why = "It looked faster in one run, which is too few to be sure."
        return Proof(STOPPED, finished=False, explained=why)
    log = investigator.unwatched_log(state, timed=False)
    proof = prove_faster(lambda doing, raced: seconds_of(log.run(doing, raced)), change)
    return proof if proof.holds else None
