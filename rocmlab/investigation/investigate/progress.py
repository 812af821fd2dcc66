"""What an investigation knows after each of its steps, and what it was asked to do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rocmlab.investigation.investigate.fixing import Fault
from rocmlab.investigation.investigate.request import InvestigateRequest
from rocmlab.investigation.investigate.runs import Runs
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.results import ProgramRunner, case_of
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.trials import PlainTrials, TrialLog
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result


@dataclass(frozen=True)
class Progress:
    first: ProgramRun  # of the program as it is
    last: ProgramRun  # with every change so far
    build: PythonBuild
    machines: Mapping[str, Machine]  # by device
    faults: tuple[Fault, ...] = ()  # in the order in which they were met
    uncompiled: bool = False  # a fault was found with torch.compile off, so the fix has that too
    switches: SearchResult | None = None  # the search over them, if it came to that
    searched: ProgramRun | None = None  # the failing run that that search began with
    unlike: Result | None = None  # a failure that it has only when watched, or only when not
    notes: tuple[str, ...] = ()

    def machine(self, culprit: Culprit | None) -> Machine:
        return self.machines.get(culprit.device if culprit else "", next(iter(self.machines.values())))


@dataclass
class InquiryJob:
    """What each step of an investigation is given: the means to run the program, and the user's wishes.

    `so_far` returns what is known at this moment, also in the middle of a step.
    """

    runs: Runs
    start: Change  # the user's own variables and device
    python_version: str
    wishes: InvestigateRequest
    so_far: Callable[[], Progress | None] = field(default=lambda: None, init=False)

    def plain_trials(self, known: Progress, timeout: float) -> PlainTrials:
        """Return the means to run the program unwatched, with the changes so far."""
        run, runner = known.last, ProgramRunner(self.runs.session, known.build)
        self.runs.pool.rest()
        return PlainTrials(runner, case_of(run), timeout, run.change.code, run.seen.operators)

    def plain_log(self, known: Progress, timed: bool = True) -> TrialLog:
        """Return a new log for unwatched runs. `timed`, it has the seconds of a search over switches."""
        control = self.runs.control
        trials = self.plain_trials(known, max(self.runs.limits.call_seconds, 3 * known.last.seconds))
        seconds = self.wishes.search_seconds if timed else math.inf
        return TrialLog(trials, control.stop, seconds=seconds)
