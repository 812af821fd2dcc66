"""The whole way: watch a program, mend each fault, and go on until it is sound. Start at `investigate`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rocmlab.engine import activity
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.evidence import gather
from rocmlab.investigation.investigate import blame, slowness
from rocmlab.investigation.investigate.answer import Answer, conclude
from rocmlab.investigation.investigate.fixing import COMPILATION_OFF, Fault, Fixer
from rocmlab.investigation.investigate.progress import InquiryJob, Progress
from rocmlab.investigation.investigate.retrial import Retrial
from rocmlab.investigation.investigate.runs import Goal
from rocmlab.investigation.program.builds import build_of
from rocmlab.investigation.program.results import result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.program.session import GPU
from rocmlab.investigation.program.supervision import USER
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.investigation.search.of_program import mend
from rocmlab.investigation.search.trials import UNCHANGED
from rocmlab.model.errors import LabError
from rocmlab.model.result import Result
from rocmlab.model.words import option

MOST_FAULTS = 4
PLAIN_RUN_S = 120.0  # a program that is no longer than this is also run unwatched, where that could differ

Step = Callable[[InquiryJob, Progress], Progress]


def investigate(job: InquiryJob) -> Answer:
    """Find a program's faults, prove a fix, and return the answer.

    A stop, or Ctrl-C, returns what is known.
    """
    known = watch_program(job)
    known = look_inside_compiled_code(job, known)
    known = fix_each_fault(job, known)
    known = turn_compilation_back_on(job, known)
    known = compare_with_unwatched_run(job, known)
    known = search_switches(job, known)
    known = look_for_speed(job, known)
    return add_evidence_for_maintainers(job, answer_from(job, known))


def _step(step: Step) -> Step:
    """Make a step do nothing once the work is stopped, and return what was known if it is stopped midway."""

    @functools.wraps(step)
    def take(job: InquiryJob, known: Progress) -> Progress:
        job.so_far = lambda: known
        try:
            return known if job.runs.control.stop.requested else step(job, known)
        except (Stopped, KeyboardInterrupt):
            job.runs.control.stop.request()
            return job.so_far() or known

    return take


def _described(job: InquiryJob, first: ProgramRun) -> Progress:
    """Add the build and its devices.

    That starts a worker, which must not hold the GPU during the first run.
    """
    pool, stop = job.runs.pool, Stop()  # an answer names its machine, also after a stop
    build = build_of(pool, job.python_version, stop)
    if build.lacks_torch:
        raise LabError(f"{pool.python} has no torch; give {option('python')} a Python that has it")
    machines = {}
    for device in first.seen.devices:
        with suppress(LabError):
            machines[device] = pool.machines(device, stop=stop)[0]
    job.runs.session.has_gpu |= build.machine.kind != "cpu"
    notes = (build.problem,) if build.problem else ()
    return Progress(first, first, build, machines or {build.machine.name: build.machine}, notes=notes)


def watch_program(job: InquiryJob) -> Progress:
    """Run the program as it is, with every call watched."""
    runs = job.runs
    job.so_far = lambda: _described(job, runs.first) if runs.first else None
    return _described(job, runs.watch(f"Watching {runs.program.name}", job.start))


def _with_fault(known: Progress, fault: Fault) -> Progress:
    return replace(known, faults=(*known.faults, fault), last=fault.after or known.last)


def _fix(job: InquiryJob, known: Progress, culprit: Culprit) -> Progress:
    fixer = Fixer(job.runs, known.machine(culprit), culprit, known.last)
    job.so_far = lambda: _with_fault(known, fixer.fault)
    return _with_fault(known, fixer.fix())


@_step
def look_inside_compiled_code(job: InquiryJob, known: Progress) -> Progress:
    """Watch a compiled program with compilation off too, since only eager code shows every call."""
    run, culprit = known.first, blame.leading_culprit(known.first)
    explained = run.end.is_bad_start or (culprit and culprit.outcome in ("kernel", "overflow"))
    if "compiled" not in run.seen.unseen or explained:
        return known
    eager = job.runs.watch("Watching it with torch.compile off", run.change.plus(COMPILATION_OFF), Goal(run))
    if eager.culprits:
        return replace(
            known,
            last=eager,
            uncompiled=True,
            notes=(*known.notes, "The call was found with torch.compile off."),
        )
    if run.end.failure and not eager.failed:
        return _fix(job, known, Culprit("compile", "torch.compile"))
    judged = f"{eager.seen.judged:,} of {len(eager.seen.results):,} distinct calls were judged"
    note = f"It was also watched with torch.compile off: {judged}, with no serious fault."
    return replace(known, notes=(*known.notes, note))


@_step
def fix_each_fault(job: InquiryJob, known: Progress) -> Progress:
    """Mend the likeliest culprit, then whatever the program shows with that change, and so on."""
    while (culprits := blame.worth_fixing(known.last)) and len(known.faults) < MOST_FAULTS:
        tried = {(fault.culprit.op, fault.culprit.how) for fault in known.faults}
        at = 0 if known.faults else job.wishes.finding
        if at >= len(culprits):
            raise LabError(f"there is no finding {at}: the run has {len(culprits)}")
        # What nothing mends must not keep a fault behind it from its fix.
        left = [one for one in culprits[at:] if (one.op, one.how) not in tried]
        if not left or job.runs.control.stop.requested or any(fault.lacks_proof for fault in known.faults):
            break
        known = _fix(job, known, left[0])
    return known


@_step
def turn_compilation_back_on(job: InquiryJob, known: Progress) -> Progress:
    """Keep torch.compile, if the mended call is then seen to run rightly inside the compiled code."""
    if not (known.uncompiled and known.faults and known.faults[-1].is_mended) or known.last.failed:
        return known
    change = replace(known.last.change, switches=known.first.change.switches)
    run = job.runs.watch("Running it with torch.compile on again", change, Goal(known.last))
    seen_again = all(Goal(fault.run, fault.culprit).reaches_culprit(run.journals) for fault in known.faults)
    works = seen_again and not run.failed and run.end.finished == known.last.end.finished
    return replace(known, last=run, uncompiled=False) if works else known


def _unwatched(job: InquiryJob, known: Progress) -> Result | None:
    """Return how the program ends when it is not watched, if it ends soon and by itself."""
    run = known.last
    if run.end.status is None and run.end.failure != "timeout":
        return None
    if run.serves or run.seconds > PLAIN_RUN_S or run.end.stopped_by == USER:
        return None
    more_s = min(PLAIN_RUN_S, job.runs.limits.call_seconds) if run.end.failure == "timeout" else PLAIN_RUN_S
    trials = job.plain_trials(known, timeout=run.seconds + more_s)
    activity.step("Running it unwatched")
    return trials.run(UNCHANGED, job.runs.control.stop)


@_step
def compare_with_unwatched_run(job: InquiryJob, known: Progress) -> Progress:
    """Rule out that the watching caused a failure that no call explains, or hid one."""
    run, culprit = known.last, blame.leading_culprit(known.last)
    if not run.failed:
        # Watching slows a GPU down, which can hide a race. Under an old torch it also stops compilation.
        may_differ = run.journals.used_gpu or "eager" in run.seen.unseen
        plain = _unwatched(job, known) if may_differ and not (known.faults or job.wishes.slow) else None
        if plain and plain.is_finding:
            return replace(
                known, unlike=replace(plain, message=f"failed only when it was not watched: {plain.message}.")
            )
        return known
    lacked_memory = bool(culprit and culprit.how == "memory")
    explained = culprit or run.end.is_bad_start or blame.outcome_of(known, None, run) == "setup"
    plain = _unwatched(job, known) if lacked_memory or not (explained or run.culprits) else None
    if not (plain and plain.verdict == "pass"):
        return known
    watched = result_with_faults(run)
    return replace(
        known,
        unlike=replace(watched, message=f"passed by itself, and while watched it {watched.message}"),
        faults=tuple(fault for fault in known.faults if fault.culprit is not culprit),
        notes=(
            *known.notes,
            "Watching takes a little memory. Investigate it with a smaller batch or image."
            if lacked_memory
            else "It may fail by chance. If it always fails when watched, that is rocmlab's fault.",
        ),
    )


@_step
def search_switches(job: InquiryJob, known: Progress) -> Progress:
    """Search the switches for a failure that no change to one call has mended."""
    run, culprit, seconds = known.last, blame.leading_culprit(known.last), job.wishes.search_seconds
    if known.unlike:
        return known if run.failed else replace(known, switches=mend(job.plain_log(known), timed_proof=False))
    if not run.failed or any(fault.faded or fault.lacks_proof for fault in known.faults):
        return known
    outcome = blame.outcome_of(known, culprit, run)
    may_help = outcome in ("kernel", "setup", "unknown") or (culprit and culprit.how == "memory")
    if not may_help or (culprit and culprit.owner):
        return known
    if known.first.end.stopped_by == USER and known.first.end.failure != "timeout":
        note = "The switches were not searched: that takes many runs, and this program does not end."
        return replace(known, notes=(*known.notes, note))
    trials = Retrial(job.runs, known.machine(culprit), run, culprit, allows_others=False)
    found = mend(trials.new_log(seconds), timed_proof=False)
    passed = [trials.run_with(one.applied) for one in found.offered]
    return replace(known, switches=found, searched=run, last=passed[0] if passed else run)


@_step
def look_for_speed(job: InquiryJob, known: Progress) -> Progress:
    """If asked, name the operator that takes the longest, and look for a faster way that is still right."""
    if not job.wishes.slow or known.faults or known.last.failed:
        return known
    return slowness.speed_up_program(job, known)


def answer_from(job: InquiryJob, known: Progress) -> Answer:
    session = job.runs.session
    return conclude(known, job.runs.control.stop.requested, session.halted, session.file_notes)


def answer_so_far(job: InquiryJob, known: Progress) -> Answer:
    """Return an answer to write before a run that may freeze the machine."""
    return conclude(known, True, "", job.runs.session.file_notes)


def add_evidence_for_maintainers(job: InquiryJob, answer: Answer) -> Answer:
    """Shrink a call that fails by itself, and write and run its script."""
    runs, fault, stop = job.runs, answer.fault, job.runs.control.stop
    if answer.stopped or not (fault and fault.alone):
        return answer
    pool, machine, timeout = runs.pool, answer.machine, runs.limits.call_seconds
    try:
        if fault.run.gpu_risk:
            runs.session.add_risk(GPU, fault.run.gpu_risk)  # the call has been repeated since
            runs.session.require_permission(runs.program.python, stop)
        activity.step("Shrinking the call")
        shrunk = shrink(
            pool, machine, fault.alone, seconds=job.wishes.shrink_seconds, timeout=timeout, stop=stop
        )
        smallest = replace(shrunk.smallest, known=fault.alone.known) if shrunk.reproduced else fault.alone
        activity.step("Writing a script and an issue for the maintainers")
        evidence = gather(pool, machine, machine, smallest, stop, searched=fault.search, timeout=timeout)
    except (Stopped, KeyboardInterrupt):
        return replace(answer, stopped=True, halted=runs.session.halted)
    return replace(answer, smallest=smallest, evidence=evidence)
