"""The main algorithm: watch a program, fix each fault that shows, and go on until it is sound.

`investigate` tells the whole story, and its steps follow in that order. Each step first decides whether it
has anything to do, and returns the state unchanged if not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rocmlab.engine import activity
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.finding.evidence import gather_evidence
from rocmlab.investigation.investigate import blame, build_steps, slowness, wrong_results
from rocmlab.investigation.investigate.answer import Answer, conclude
from rocmlab.investigation.investigate.compiled_search import COMPILATION_OFF
from rocmlab.investigation.investigate.fixing import FaultFixer
from rocmlab.investigation.investigate.monitor import WorkToRepeat
from rocmlab.investigation.investigate.state import (
    UNWATCHED,
    WATCHED,
    InvestigationState,
    Investigator,
    OneSidedFailure,
)
from rocmlab.investigation.investigate.watched_trials import WatchedTrials
from rocmlab.investigation.program.application import title_of
from rocmlab.investigation.program.builds import describe_build
from rocmlab.investigation.program.permission import GPU
from rocmlab.investigation.program.results import result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.recording.run_end import USER
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.investigation.search.of_program import find_workaround
from rocmlab.investigation.search.trials import UNCHANGED
from rocmlab.model.errors import LabError
from rocmlab.model.outcome import SWITCHES_MAY_HELP
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option
from rocmlab.model.work_kinds import COMPILED

MOST_FAULTS = 4
# A program that is no longer than this is also run unwatched, where that could differ.
UNWATCHED_RUN_S = 120.0

InvestigationStep = Callable[[Investigator, InvestigationState], InvestigationState]


def investigate(investigator: Investigator) -> Answer:
    """Find a program's faults, prove a fix, and return the answer.

    After a stop, or Ctrl-C, the answer has what was learnt by then.
    """
    state = watch_program(investigator)
    state = try_builds(investigator, state)
    state = look_inside_compiled_code(investigator, state)
    state = fix_each_fault(investigator, state)
    state = turn_compilation_back_on(investigator, state)
    state = compare_runs(investigator, state)
    state = check_that_watching_hid_nothing(investigator, state)
    state = check_that_watching_caused_nothing(investigator, state)
    state = try_builds(investigator, state)  # on a failure that has shown only since
    state = search_switches(investigator, state)
    state = look_for_speed(investigator, state)
    answer = conclude(investigator, state)
    answer = build_steps.offer_another_build(investigator, answer)
    return add_evidence_for_maintainers(investigator, answer)


def stoppable(step: InvestigationStep) -> InvestigationStep:
    """Make a step do nothing once the work is stopped, and return the state so far if stopped midway."""

    @functools.wraps(step)
    def take_step(investigator: Investigator, state: InvestigationState) -> InvestigationState:
        investigator.state_now = lambda: state
        if investigator.stop.requested:
            return state
        try:
            return step(investigator, state)
        except (Stopped, KeyboardInterrupt):
            investigator.stop.request()
            return investigator.state_now() or state

    return take_step


def watch_program(investigator: Investigator) -> InvestigationState:
    """Run the program as it is, with every call watched."""
    runs = investigator.runs
    investigator.state_now = lambda: _first_state(investigator, runs.first_run) if runs.first_run else None
    run = runs.watch(f"Watching {title_of(runs.program)}", investigator.start)
    return _first_state(investigator, run)


def _first_state(investigator: Investigator, run: ProgramRun) -> InvestigationState:
    """Return the state after the first run, with the build of torch and the devices that the program used.

    Describing those starts a worker, which must not hold the GPU during that run.
    """
    pool, never_stops = investigator.runs.pool, Stop()  # an answer names its machine, also after a stop
    build = describe_build(pool, investigator.python_version, never_stops)
    if build.lacks_torch and not investigator.request.builds:
        raise LabError(
            f"{pool.python} has no torch; give {spell_option('python')} a Python that has it, "
            f"or try one beside it with {spell_option('builds', True)}"
        )
    machines = {}
    for device in run.summary.devices:
        with suppress(LabError):
            machines[device] = pool.machines(device, stop=never_stops)[0]
    investigator.runs.session.has_gpu |= build.machine.kind != "cpu"
    state = InvestigationState(run, run, build, machines or {build.machine.name: build.machine})
    return state.with_note(build.problem) if build.problem else state


@stoppable
def try_builds(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """If asked, try other builds and packages. One that works ends the need for any workaround."""
    fails_unwatched = state.one_sided and state.one_sided.when == UNWATCHED
    fails = fails_unwatched or (state.last_run.failed and not state.one_sided)
    if not investigator.request.builds or state.build_search or not fails or state.last_run.end.is_bad_start:
        return state
    if not state.one_sided and check_that_watching_caused_nothing(investigator, state).one_sided:
        return state
    return build_steps.try_other_builds(investigator, state)


@stoppable
def look_inside_compiled_code(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Watch a compiled program with compilation off too, if it fails unexplained or was not all judged.

    Only eager code shows every call, and so the very one that overflows.
    """
    run, culprit = state.first_run, blame.leading_culprit(state.first_run)
    explained = (
        run.end.is_bad_start
        or run.end.is_ranks_mistake
        or (culprit and culprit.outcome == "kernel")
        or (culprit and culprit.outcome == "overflow" and culprit.work != COMPILED)
    )
    compiles = COMPILED in run.summary.work_kinds or blame.ended_in_compiler(run.end)
    may_show_more = COMPILED in run.summary.unseen or (run.failed and compiles)
    if not may_show_more or explained or state.has_working_build:
        return state

    uncompiled = run.change.plus(COMPILATION_OFF)
    eager = investigator.runs.watch("Watching it with torch.compile off", uncompiled, WorkToRepeat(run))
    if eager.culprits:
        state = replace(state, last_run=eager, needs_compilation_off=True)
        return state.with_note("The call was found with torch.compile off.")
    if run.failed and not eager.failed and eager.end.finished:
        return _fix_fault(investigator, state, Culprit("compile", "torch.compile"))
    judged = f"{eager.summary.judged:,} of {len(eager.summary.results):,} distinct calls were judged"
    return state.with_note(f"It was also watched with torch.compile off: {judged}, with no serious fault.")


@stoppable
def fix_each_fault(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Fix the likeliest culprit, then whatever the program shows with that change, and so on."""
    while len(state.faults) < MOST_FAULTS:
        culprit = _next_culprit(state, investigator.request.finding)
        if not culprit or investigator.stop.requested or any(fault.lacks_proof for fault in state.faults):
            break
        state = _fix_fault(investigator, state, culprit)
    return state


def _next_culprit(state: InvestigationState, finding: int) -> Culprit | None:
    """Return the likeliest culprit that has not been tried. The user may choose the first by its number.

    One that nothing could fix is passed over, so that it does not keep a fault behind it from its fix.
    """
    culprits = blame.culprits_worth_fixing(state.last_run)
    if culprits and not state.faults:
        if finding >= len(culprits):
            raise LabError(f"there is no finding {finding}: the run has {len(culprits)}")
        return culprits[finding]
    tried = {(fault.culprit.op, fault.culprit.how) for fault in state.faults}
    return next((culprit for culprit in culprits if (culprit.op, culprit.how) not in tried), None)


def _fix_fault(investigator: Investigator, state: InvestigationState, culprit: Culprit) -> InvestigationState:
    fixer = FaultFixer(investigator.runs, state.machine_of(culprit), culprit, state.last_run)
    investigator.state_now = lambda: state.with_fault(fixer.fault)
    return state.with_fault(fixer.fix())


@stoppable
def turn_compilation_back_on(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Keep torch.compile, if each fixed call is then seen to run rightly inside the compiled code."""
    eager = state.last_run
    if not (state.needs_compilation_off and state.faults and state.faults[-1].is_fixed) or eager.failed:
        return state

    compiled = replace(eager.change, switches=state.first_run.change.switches)
    run = investigator.runs.watch("Running it with torch.compile on again", compiled, WorkToRepeat(eager))
    calls_seen = all(
        WorkToRepeat(fault.run, fault.culprit).reaches_culprit(run.journals) for fault in state.faults
    )
    if calls_seen and not run.failed and run.end.finished == eager.end.finished:
        return replace(state, last_run=run, needs_compilation_off=False)
    return state


@stoppable
def compare_runs(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """If the user says that the result is wrong, compare whole runs, and fix a call that those show wrong."""
    if not investigator.request.wrong:
        return state
    compared = wrong_results.compare_whole_runs(investigator, state)
    if compared.last_run is state.last_run or not compared.last_run.culprits:
        return compared
    return fix_each_fault(investigator, try_builds(investigator, compared))


@stoppable
def check_that_watching_hid_nothing(
    investigator: Investigator, state: InvestigationState
) -> InvestigationState:
    """Run a program that looks healthy unwatched too, where that could make it fail.

    Watching slows a GPU down, which can hide a race. Under an old torch it also stops compilation.
    """
    run = state.last_run
    may_differ = run.journals.used_gpu or "eager" in run.summary.unseen
    if run.failed or state.faults or state.has_working_build or investigator.request.slow or not may_differ:
        return state

    unwatched = _run_unwatched(investigator, state)
    if not (unwatched and unwatched.is_finding):
        return state
    failure = replace(unwatched, message=f"failed only when it was not watched: {unwatched.message}.")
    return replace(state, one_sided=OneSidedFailure(UNWATCHED, failure))


@stoppable
def check_that_watching_caused_nothing(
    investigator: Investigator, state: InvestigationState
) -> InvestigationState:
    """Run a failing program unwatched too, if it lacked memory or if nothing explains its failure."""
    run, culprit = state.last_run, blame.leading_culprit(state.last_run)
    if not run.failed:
        return state
    lacked_memory = bool(culprit and culprit.how == "memory")
    explained = (
        run.culprits
        or run.end.is_bad_start
        or run.end.is_ranks_mistake
        or blame.outcome_of(state, None, run) == "setup"
    )
    if explained and not lacked_memory:
        return state

    unwatched = _run_unwatched(investigator, state)
    if not (unwatched and unwatched.verdict == "pass"):
        return state
    watched = result_with_faults(run)
    failure = replace(watched, message=f"passed by itself, and while watched it {watched.message}")
    real_faults = tuple(fault for fault in state.faults if fault.culprit is not culprit)
    state = replace(state, one_sided=OneSidedFailure(WATCHED, failure, lacked_memory), faults=real_faults)
    if lacked_memory:
        return state.with_note(
            "Watching takes a little memory. Investigate it with a smaller batch or image."
        )
    return state.with_note("It may fail by chance. If it always fails when watched, that is rocmlab's fault.")


def _run_unwatched(investigator: Investigator, state: InvestigationState) -> Result | None:
    """Run the program without the recorder. Return None instead, unless it ends soon and by itself."""
    run = state.last_run
    timed_out = run.end.failure == "timeout"
    was_stopped = run.was_cut or (run.end.stopped_by == USER and not run.end.finished)
    if was_stopped or not investigator.runs.ends_by_itself or run.seconds > UNWATCHED_RUN_S:
        return None
    extra_s = min(UNWATCHED_RUN_S, investigator.runs.limits.call_seconds) if timed_out else UNWATCHED_RUN_S
    trials = investigator.unwatched_trials(state, timeout=run.seconds + extra_s)
    activity.step("Running it unwatched")
    return trials.run(UNCHANGED, investigator.stop)


@stoppable
def search_switches(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Search the switches for a failure that no change to one call has fixed."""
    if state.one_sided:
        if state.one_sided.when == WATCHED or state.has_working_build:  # the user's own runs pass
            return state
        return replace(
            state, switch_search=find_workaround(investigator.unwatched_log(state), timed_proof=False)
        )

    run, culprit = state.last_run, blame.leading_culprit(state.last_run)
    if not _can_switches_help(state, culprit):
        return state
    first = state.first_run
    was_stopped = first.end.stopped_by == USER and first.was_cut and not first.serves
    if was_stopped or investigator.runs.needs_person:
        return state.with_note(
            "The switches were not searched: that takes many runs, and this program does not end."
        )

    trials = WatchedTrials(investigator.runs, state.machine_of(culprit), run, culprit, allows_others=False)
    search = find_workaround(trials.new_log(investigator.request.search_seconds), timed_proof=False)
    last_run = trials.run_with(search.offered[0].applied) if search.offered else run
    return replace(state, switch_search=search, searched_run=run, last_run=last_run)


def _can_switches_help(state: InvestigationState, culprit: Culprit | None) -> bool:
    """Return whether the program still fails for certain, and in a way that torch's settings could change."""
    if not state.last_run.failed or any(fault.stopped_failing or fault.lacks_proof for fault in state.faults):
        return False
    if culprit and culprit.owner:  # another library's operator
        return False
    if blame.lacks_whole_build(state, state.last_run):
        return False
    if culprit and culprit.how == "memory":
        return True
    return blame.outcome_of(state, culprit, state.last_run) in SWITCHES_MAY_HELP


@stoppable
def look_for_speed(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """If asked, name the operator that takes the longest, and look for a faster way that is still right."""
    if not investigator.request.slow or state.faults or state.last_run.failed:
        return state
    return slowness.speed_up_program(investigator, state)


def add_evidence_for_maintainers(investigator: Investigator, answer: Answer) -> Answer:
    """Shrink a call that fails by itself, and write and run its script."""
    runs, fault, stop = investigator.runs, answer.fault, investigator.stop
    if answer.stopped or not (fault and fault.alone):
        return answer

    pool, machine, timeout = runs.pool_for(fault.run), answer.machine, runs.limits.call_seconds
    try:
        if fault.run.gpu_risk:
            runs.session.add_risk(GPU, fault.run.gpu_risk)  # the call has been repeated since
            runs.session.require_permission(runs.program.python, stop)
        activity.step("Shrinking the call")
        seconds = investigator.request.shrink_seconds
        shrunk = shrink(pool, machine, fault.alone, seconds=seconds, timeout=timeout, stop=stop)
        smallest = replace(shrunk.smallest, known=fault.alone.known) if shrunk.reproduced else fault.alone
        activity.step("Writing a script and an issue for the maintainers")
        evidence = gather_evidence(
            pool, machine, machine, smallest, stop, searched=fault.search, timeout=timeout
        )
    except (Stopped, KeyboardInterrupt):
        return replace(answer, stopped=True, halted=runs.session.halted)
    return replace(answer, smallest=smallest, evidence=evidence)
