"""Where a healthy program's time goes, and a faster way."""

from __future__ import annotations

from dataclasses import replace

from rocmlab.investigation.investigate.fixing import MOST_TRIES, Fault, remedies_for
from rocmlab.investigation.investigate.progress import InquiryJob, Progress
from rocmlab.investigation.investigate.runs import Goal
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.proof import STOPPED, Proof, prove_faster
from rocmlab.investigation.search.speed import seconds_of, speed_up
from rocmlab.model.site import Site

PROMISING = 0.7  # a change is raced if it brings the time in all operators down to this share


def _slowest(run: ProgramRun) -> Culprit | None:
    for top in run.seen.times[:1]:
        calls = (result for result in run.seen.results if result.details["op"] == top.op)
        result = max(calls, key=lambda one: one.details["first_s"] + one.details["later_s"])
        told = result.details
        site = Site(told["line"], module=told["module"])
        return Culprit(
            "slow", top.op, told["function"], site, told["backward"], result=result, cases=(result.case,)
        )
    return None


def _operator_seconds(run: ProgramRun) -> float:
    return sum(one.total_s for one in run.seen.times)


def _faster_call(job: InquiryJob, known: Progress, fault: Fault) -> Fault:
    """Watch the program with each change to the slowest call, and race one that is right and promising."""
    run, goal = known.last, Goal(known.last, fault.culprit)
    remedies = (
        one for one in remedies_for(fault.culprit, known.machine(fault.culprit)) if not one.last_resort
    )
    for change in list(map(Change.of_remedy, remedies))[:MOST_TRIES]:
        after = job.runs.watch(f"Running it with a workaround: {change.words}", run.change.plus(change), goal)
        job.runs.control.stop.check()
        if not (after.failed or goal.is_met(after.journals) or after.end.finished):
            fault = replace(fault, untested=(*fault.untested, change.words))
            continue
        if not after.failed and _operator_seconds(after) <= PROMISING * _operator_seconds(run):
            if run.end.status != 0:  # only a program that ends can be raced
                said = "It looked faster in one run, which is too few to be sure."
                return replace(
                    fault, change=change, proof=Proof(STOPPED, finished=False, explained=said), after=after
                )
            log = job.plain_log(known, timed=False)
            proof = prove_faster(lambda doing, one: seconds_of(log.run(doing, one)), change)  # noqa: B023
            if proof.holds:
                return replace(fault, change=change, proof=proof, after=after)
        fault = replace(fault, failed=(*fault.failed, change.words))
    return fault


def speed_up_program(job: InquiryJob, known: Progress) -> Progress:
    """Try changes to the slowest call, and then the switches."""
    run = known.last
    if not (slowest := _slowest(run)):
        return known
    fault, top = Fault(slowest, run), run.seen.times[0]
    job.so_far = lambda: replace(known, faults=(fault,))
    first_calls_dominate = top.first_s > top.later_s and top.calls > top.shapes  # no change to the call helps
    if not first_calls_dominate:
        fault = _faster_call(job, known, fault)
    switches = speed_up(job.plain_log(known)) if not fault.change and run.end.status == 0 else None
    return replace(known, faults=(fault,), switches=switches, last=fault.after or run)
