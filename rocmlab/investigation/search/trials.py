"""The runs of a program that one search makes, and the time that it has left."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from rocmlab.engine import activity
from rocmlab.engine.search_runner import Rate
from rocmlab.engine.stop import Deadline, Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import UNTESTED, Result

LUCK = 0.01  # the accepted chance that a whole search proves a useless change
UNCHANGED = Change()
AS_IT_IS = "Running it as it is"


class Trials(Protocol):
    """A program at its starting point, and what counts as a pass for it."""

    @property
    def program(self) -> Program: ...

    @property
    def machine(self) -> Machine: ...

    @property
    def start(self) -> Change:
        """The change that every run has, besides the one that is tried."""

    def run(self, change: Change, stop: Stop, limit: float = math.inf, tuned: Path | None = None) -> Result:
        """Run it once, for at most `limit` seconds. Runs share what they tune only through `tuned`."""

    def operators(self, stop: Stop) -> Sequence[str]:
        """Return the named operators that it uses, or nothing if that is not known."""


@dataclass(frozen=True)
class PlainTrials:
    """Unwatched runs. One passes if it ends well, and its failure pattern and its check agree."""

    runner: ProgramRunner
    case: Case
    timeout: float
    code: str = ""
    used: Sequence[str] | None = None  # the operators, if a watched run has shown them already

    @property
    def program(self) -> Program:
        return self.runner.session.program.under(self.runner.build.python)

    @property
    def machine(self) -> Machine:
        return self.runner.build.machine

    @property
    def start(self) -> Change:
        return replace(Change.of_case(self.case), code=self.code, packages=self.runner.build.side)

    def run(self, change: Change, stop: Stop, limit: float = math.inf, tuned: Path | None = None) -> Result:
        whole = self.start.plus(change)
        case = replace(self.case, env=whole.env, switches=whole.switches)
        result = self.runner.run_once(
            case, CaseOptions(True, min(limit, self.timeout), stop=stop), whole, tuned
        )
        if result.is_unjudged:
            return replace(result, details={**result.details, UNTESTED: True})
        return result

    def operators(self, stop: Stop) -> Sequence[str]:
        if self.used is None:
            return self.runner.operators_used(self.case, CaseOptions(False, self.timeout, stop=stop))
        return self.used


class TrialLog:
    """Makes the runs of one search, and keeps them by their change.

    Past `seconds`, or on a stop, a run raises Stopped. `title` stands before each step of its progress.
    """

    def __init__(
        self,
        trials: Trials,
        stop: Stop,
        seconds: float = math.inf,
        title: str = "",
    ) -> None:
        self.trials, self.seconds, self.title = trials, seconds, title
        self._start, self.stop = time.monotonic(), Deadline(stop, seconds)
        self._runs: defaultdict[str, list[Result]] = defaultdict(list)
        self.untested: dict[str, Result] = {}  # by key: the last run of a change that told nothing
        self.tried: dict[str, Change] = {}  # by key
        self.notes: list[str] = []
        # What the next proof may leave to luck. Each that fails halves it, so that they add up to LUCK.
        self.luck_allowed = LUCK / 2

    @property
    def used_s(self) -> float:
        """The seconds since the search began."""
        return time.monotonic() - self._start

    def key(self, change: Change) -> str:
        """Return what identifies a change. Two that come to the same setting have the same key."""
        return self.trials.start.plus(change).key

    def runs(self, change: Change = UNCHANGED) -> list[Result]:
        """Return the runs with this change that passed or failed."""
        return self._runs[self.key(change)]

    def rate(self, change: Change = UNCHANGED) -> Rate:
        """Return how often the program has failed with this change."""
        runs = self.runs(change)
        return Rate(sum(1 for run in runs if run.verdict != "pass"), len(runs))

    def _announce(self, doing: str, change: Change = UNCHANGED) -> None:
        """Say what is run next, and how much of the time is used. Raise Stopped if it may not be run."""
        self.stop.check()
        what = self.title + (f"{doing}: {change.words}" if change.words else doing)
        if math.isinf(self.seconds):
            activity.step(what)
        else:
            used, allowed = int(self.used_s), int(self.seconds)
            activity.step(what, f"{used} of {allowed} s used", min(used, allowed), allowed)

    def attempt(
        self, doing: str, change: Change, limit: float = math.inf, tuned: Path | None = None
    ) -> Result:
        """Make a run that is not counted."""
        self._announce(doing, change)
        return self.trials.run(change, self.stop, limit, tuned)

    def add(self, change: Change, result: Result) -> Result:
        """Count a run with this change, unless it told nothing, and return its result."""
        self.tried.setdefault(self.key(change), change)
        if result.details.get(UNTESTED):
            self.untested[self.key(change)] = result
        else:
            self.runs(change).append(result)
        return result

    def run(self, doing: str, change: Change = UNCHANGED) -> Result:
        """Make a run with this change, and count it."""
        return self.add(change, self.attempt(doing, change))

    def operators(self) -> Sequence[str] | None:
        """Return the named operators that the program uses, or None if unknown. It may take a run."""
        self._announce("Noting which operators it uses")
        return self.trials.operators(self.stop) or None
