"""What the steps of an investigation share: the `Investigator` that they work with, and the state so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.investigate.compared_runs import ComparedRuns
from rocmlab.investigation.investigate.fixing import ProgramFault
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.investigate.trying_builds import BuildSearch
from rocmlab.investigation.other_builds.asked import each_build, parse_build
from rocmlab.investigation.program.builds import PythonBuild, checked_python_version, pythons_for
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import warn_of_repeated_runs
from rocmlab.investigation.program.results import ProgramRunner, case_of
from rocmlab.investigation.program.run import ProgramRun, Watch
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits, asked_limits
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.trials import PlainTrials, TrialLog
from rocmlab.model.layer_trace import LayerTrace
from rocmlab.model.machine import Machine
from rocmlab.model.packages import Packages
from rocmlab.model.result import Result
from rocmlab.worker.layers.tracer import TraceOptions

WATCHED, UNWATCHED = "watched", "unwatched"


@dataclass(frozen=True)
class OneSidedFailure:
    """A failure that the program has only when it is watched, or only when it is not."""

    when: str  # WATCHED or UNWATCHED
    result: Result
    lacked_memory: bool = False  # the recorder's own memory may have caused it


@dataclass(frozen=True)
class InvestigationState:
    """What an investigation has learnt so far. Each step takes one and returns the next."""

    first_run: ProgramRun  # of the program as it is
    last_run: ProgramRun  # with every change so far
    build: PythonBuild
    machines: Mapping[str, Machine]  # by device
    faults: tuple[ProgramFault, ...] = ()  # in the order in which they were met
    needs_compilation_off: bool = False  # a fault was found with torch.compile off, so the fix has that too
    switch_search: SearchResult | None = None  # if it came to that
    build_search: BuildSearch | None = None  # if the user has asked for one
    searched_run: ProgramRun | None = None  # the failing run that a search over switches or builds began with
    one_sided: OneSidedFailure | None = None
    compared: ComparedRuns | None = None  # if the user has said that the result is wrong
    notes: tuple[str, ...] = ()

    @property
    def has_working_build(self) -> bool:
        """Whether the program has passed with another build or package."""
        return bool(self.build_search and self.build_search.change)

    def machine_of(self, culprit: Culprit | None) -> Machine:
        """Return the device that the culprit ran on, or else the program's first."""
        if culprit and culprit.device in self.machines:
            return self.machines[culprit.device]
        return next(iter(self.machines.values()))

    def with_note(self, note: str) -> InvestigationState:
        return replace(self, notes=(*self.notes, note))

    def with_fault(self, fault: ProgramFault) -> InvestigationState:
        """Add a fault. If a change got past it, the run with that change becomes the last run."""
        return replace(self, faults=(*self.faults, fault), last_run=fault.run_after or self.last_run)


@dataclass(frozen=True)
class InvestigationPlan:
    """A request that has been checked, and what it names. Nothing has been started yet."""

    request: InvestigateRequest
    program: Program  # under the Python that will run it
    start: Change  # the user's own variables, switches and device
    limits: Limits
    named_builds: tuple[Packages, ...]
    against: Mapping[str, LayerTrace | Change]  # further runs to compare the program with

    @classmethod
    def of(cls, request: InvestigateRequest) -> InvestigationPlan:
        """Check a request, and refuse whatever is wrong with it."""
        program = request.program()
        case = request.only_case(program, "an investigation", request.switches)
        request = request.validated()
        limits = asked_limits(CaseOptions(timeout=request.timeout).timeout, request.calls, request.seconds)
        (python,) = pythons_for(program, [request.python])
        texts = [] if isinstance(request.builds, bool) else each_build(request.builds)
        builds = tuple(parse_build(text, request.index_url or "", python) for text in texts)
        against = request.runs_to_compare(program)
        return cls(request, program.under(python), Change.of_case(case), limits, builds, against)


@dataclass
class Investigator:
    """What every step works with: the user's request, and the means to run their program."""

    request: InvestigateRequest
    runs: WatchedRuns
    start: Change  # the user's own variables, switches and device
    python_version: str
    named_builds: tuple[Packages, ...] = ()
    against: Mapping[str, LayerTrace | Change] = field(default_factory=dict)
    # Returns the state at this very moment, also in the middle of a step, which renews it as it goes.
    state_now: Callable[[], InvestigationState | None] = field(default=lambda: None, init=False)

    @property
    def stop(self) -> Stop:
        return self.runs.stop

    def unwatched_trials(self, state: InvestigationState, timeout: float) -> PlainTrials:
        """Return the means to run the program unwatched, with the changes so far."""
        run = state.last_run
        runner = ProgramRunner(self.runs.session, replace(state.build, side=run.change.packages))
        self.runs.close_idle_workers()  # the program may need all of the GPU's memory
        return PlainTrials(runner, case_of(run), timeout, run.change.code, run.summary.operators)

    def unwatched_log(self, state: InvestigationState, timed: bool = True) -> TrialLog:
        """Return a new log for unwatched runs. If `timed`, it ends after the request's `search_seconds`."""
        timeout = max(self.runs.limits.call_seconds, 3 * state.last_run.seconds)
        seconds = self.request.search_seconds if timed else math.inf
        return TrialLog(self.unwatched_trials(state, timeout), self.stop, seconds=seconds)


@contextmanager
def open_investigator(plan: InvestigationPlan, front_end: FrontEnd) -> Iterator[Investigator]:
    """Open the session that protects the user's files, and the workers, for the length of the block."""
    request, program = plan.request, plan.program
    with (
        Session(program, request.yes, front_end.ask) as session,
        Pool(program.python, inherited=program.env) as pool,
    ):
        python_version = checked_python_version(program.python, program, front_end.stop)
        warn_of_repeated_runs(program)
        pool.warm([{}])
        layers = TraceOptions() if request.wrong else None
        recorder = Watch(tensors=str(session.files.temporary), waits=request.slow, layers=layers)
        any_request = request.slow or request.wrong  # no failure shows that a server has done its work
        runs = WatchedRuns(program, session, pool, plan.limits, recorder, front_end, any_request=any_request)
        with closing(runs):
            yield Investigator(request, runs, plan.start, python_version, plan.named_builds, plan.against)
