"""The watched runs of one inquiry: how long each goes on, and when one is repeated to see more."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rocmlab.engine.child import Listener
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.launcher import Setup
from rocmlab.investigation.program.start import Start
from rocmlab.investigation.program.trial import Trials
from rocmlab.investigation.reproduce import wording
from rocmlab.investigation.watching.culprits import Culprit, at_large, culprits
from rocmlab.investigation.watching.journals import Journals
from rocmlab.investigation.watching.running import INTERRUPTED, Extent, Outcome, record
from rocmlab.investigation.watching.seen import Seen, seen_in
from rocmlab.model.case import DEFAULT, Case
from rocmlab.model.result import Result
from rocmlab.ops.aten.judge import LIBRARY
from rocmlab.worker.recorder import journal as j
from rocmlab.worker.recorder.watcher import WAITED

AFTER_FAULT_S = 20.0  # that a program may go on for, once a fault has shown
SETTLE_S = 1.0  # and once it has come as far as it had to
AS_FAR = 0.9  # of the first run's calls
_SERIALISED = Setup(switches={"serialize": "on"})


@dataclass
class Control:
    """Between an inquiry and the person who waits for it."""

    say: Callable[[str, str], None] = lambda doing, detail: None
    show: Listener = lambda data: None  # the program's output
    stop: Stop = field(default_factory=Stop)
    watching: bool = False
    enough: threading.Event = field(default_factory=threading.Event)

    def press(self) -> None:
        """Stop, as Ctrl-C does: end the program if it is running, and else the inquiry."""
        self.enough.set() if self.watching else self.stop.request()


@dataclass(frozen=True)
class Watched:
    journals: Journals
    ending: Outcome
    setup: Setup
    notes: tuple[str, ...] = ()

    @cached_property
    def seen(self) -> Seen:
        return seen_in(self.journals)

    @cached_property
    def culprits(self) -> list[Culprit]:
        return culprits(self.journals, self.ending)

    @property
    def failed(self) -> bool:
        return bool(self.ending.failure or self.culprits)

    @property
    def cut(self) -> bool:
        return self.ending.status is None and self.ending.failure != "timeout"

    @property
    def symptom(self) -> tuple[str, bool]:
        """What its user could see: how it failed, and whether it had NaN."""
        ending = self.ending
        return wording(ending.message) if ending.failure else "", any(one.growth for one in self.culprits)

    def reached(self, culprit: Culprit) -> bool:
        return not self.cut or self.journals.passes(culprit.site, culprit.backward) >= culprit.passes

    def result(self, start: Start) -> Result:
        """A program that exits 0 with wrong numbers has failed."""
        ending = self.ending
        if self.culprits and not ending.failure:
            first = self.culprits[0]
            what = (
                "NaN or infinity"
                if first.growth
                else "an error"
                if first.result and first.result.verdict == "error"
                else "wrong numbers"
            )
            message = f"{ending.message}, and got {what} from {first.op} at {first.site.line}"
            ending = replace(ending, failure="wrong", message=message)
        return ending.result(start, self.setup)


class _Look:
    """Tells how far a run has come, and ends one that has nothing more to show."""

    def __init__(self, control: Control, doing: str, goal: tuple[int, Culprit | None] | None) -> None:
        self.control, self.doing, self.goal = control, doing, goal
        self.faulty = self.arrived = math.inf  # since when

    def __call__(self, journals: Journals, serves: bool) -> str:
        if self.control.enough.is_set():
            return INTERRUPTED
        now, judged = time.monotonic(), [e for process in journals for e in process.events["judged"]]
        faulty = any(event["judged"] == "wrong" for event in judged) or at_large(journals, True)
        self.faulty = min(self.faulty, now) if faulty else math.inf
        detail = f"{journals.calls:,} calls, {len(judged):,} judged" + (", a fault found" if faulty else "")
        asks = ". Make it do what failed, then press Stop or Ctrl-C" if serves else ""
        self.control.say(self.doing + asks, detail)
        if now > self.faulty + AFTER_FAULT_S and (self.goal or not serves):
            return f"was stopped {AFTER_FAULT_S:g} s after a fault had shown"
        if self.goal and self.arrived == math.inf:
            calls, culprit = self.goal
            there = not culprit or journals.passes(culprit.site, culprit.backward) >= culprit.passes
            self.arrived = now if there and journals.calls >= AS_FAR * calls else math.inf
        judging = any(busy.doing == j.JUDGING for busy in journals.busy)
        arrived = now > self.arrived + SETTLE_S * (AFTER_FAULT_S if judging else 1)
        return "was stopped once it had come as far as before" if arrived else ""


class Runs:
    def __init__(self, start: Start, pool: Pool, extent: Extent, options: Options, control: Control) -> None:
        self.start, self.pool, self.extent, self.control = start, pool, extent, control
        self.options = options
        self.first: Watched | None = None

    def _once(
        self, doing: str, setup: Setup, extent: Extent, past: Culprit | None, options: Options
    ) -> Watched:
        control, first = self.control, self.first
        options.stop.check()
        self.pool.rest()  # the program may need all of the GPU's memory
        goal = (first.journals.calls, past) if first and first.cut else None
        if goal:
            extent = replace(extent, calls=None, seconds=extent.seconds and 4 * extent.seconds)
        show = control.show if first is None or first.ending.serves else lambda data: None
        control.enough.clear()
        control.watching = True
        try:
            control.say(doing, "")
            journals, ending = record(
                self.start, extent, options, setup, [show, show], _Look(control, doing, goal)
            )
        finally:
            control.watching = False
        run = Watched(journals, ending, setup)
        self.first = first or run
        if first and ending.interrupted and not (first.ending.interrupted and run.journals.calls):
            control.stop.request()  # it was not waiting for the user, who has had enough
        return run

    def watch(
        self, doing: str, setup: Setup, past: Culprit | None = None, options: Options | None = None
    ) -> Watched:
        """After a first run that was cut short, each goes as far as that did, and `past` this call."""
        options = options or self.options
        run = self._once(doing, setup, self.extent, past, options)
        died = run.ending.failure in ("crash", "timeout")
        if died and any(busy.doing == j.JUDGING for busy in run.journals.busy[:1]):
            self.extent = replace(self.extent, judges=False)
            run = self._once("Watching again, without judging", setup, self.extent, past, options)
            note = "The program died while a call was being judged, so it was run again with nothing judged."
            run = replace(run, notes=(note,))
        ahead = not self.extent.waits and any(process.numbers[j.CALLS] > WAITED for process in run.journals)
        # A GPU's fault is raised by whatever next waits for it, which need not be a call.
        vague = (
            died
            or LIBRARY.search(run.ending.exception)
            or any(one.how in ("unseen", "error", "misuse") for one in run.culprits[:1])
        )
        if not (ahead and vague and run.seen.devices[:1] != ["cpu"]):
            return run
        doing, extent = "Watching again, and waiting for each kernel", replace(self.extent, waits=True)
        again = self._once(doing, setup.plus(_SERIALISED), extent, next(iter(run.culprits), past), options)
        if again.failed or (not run.ending.failure and all(map(again.reached, run.culprits))):
            return replace(again, setup=setup)
        note = "It passes when each kernel is waited for: suspect a race. The call named may be innocent."
        return replace(run, notes=(*run.notes, note))


@dataclass(frozen=True)
class WatchedTrials(Trials):
    """For the search over switches, of a program that may fail without saying so."""

    runs: Runs
    base: Setup
    past: Culprit | None
    report: Callable[[], str]  # what is being tried

    def once(self, case: Case, options: Options, survey: bool = False, keep: Path | None = None) -> Result:
        if survey and self.runs.first:
            used = {result.case.op for result in self.runs.first.seen.results}
            return Result(case, "pass", details={"operators": sorted(used)})
        switches = {name: word for name, word in case.switches.items() if word != DEFAULT}
        run = self.runs.watch(
            self.report(),
            Setup(case.env, switches, self.base.code),
            self.past,
            replace(options, timeout=self.runs.options.timeout),
        )
        result = run.result(self.start)
        if self.past and not run.reached(self.past) and not run.failed:
            result = replace(result, verdict="unsupported", message="it did not come as far as the fault")
        return replace(result, case=case, machine=self.build.machine.name)
