"""The whole way: watch, choose the culprit, mend it, and go on until the program is sound."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.plan import vary
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.sweep import now
from rocmlab.investigation.evidence import gather
from rocmlab.investigation.inquiry.answer import Answer, Fix, outcome_of
from rocmlab.investigation.inquiry.fixing import Change, Fault, Fixer
from rocmlab.investigation.inquiry.runs import Runs, Watched, WatchedTrials
from rocmlab.investigation.logs import diagnosis_of
from rocmlab.investigation.program.builds import PythonBuild, build_of
from rocmlab.investigation.program.folder import beside_script, missing_file
from rocmlab.investigation.program.launcher import Setup
from rocmlab.investigation.program.mend import mend
from rocmlab.investigation.program.search import Ledger, Mending
from rocmlab.investigation.program.speed import speed_up
from rocmlab.investigation.program.trial import Trials
from rocmlab.investigation.shrink import shrink
from rocmlab.investigation.watching.culprits import Culprit
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.errors import OUT_OF_MEMORY, LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.site import Site
from rocmlab.model.words import option
from rocmlab.ops.aten.judge import LIBRARY

MOST_FAULTS = 4
PLAIN_RUN_S = 120.0  # a program that is no longer than this is also run unwatched, where that could differ
EAGER = Change("Turn torch.compile off", Setup(switches={"compile": "off"}))


@dataclass(frozen=True)
class Wishes:
    tensors: Path  # where the real inputs are kept, if a fault needs them
    slow: bool = False
    finding: int = 0  # which of the culprits to follow first
    search_seconds: float = 300.0  # for the search over switches
    shrink_seconds: float = 15.0


def _slowest(run: Watched) -> Culprit | None:
    for top in run.seen.times[:1]:
        calls = (result for result in run.seen.results if result.details["op"] == top.op)
        result = max(calls, key=lambda one: one.details["first_s"] + one.details["later_s"])
        told = result.details
        site = Site(told["line"], module=told["module"])
        return Culprit(
            "slow", top.op, told["function"], site, told["backward"], result=result, cases=(result.case,)
        )
    return None


class Inquiry:
    def __init__(self, runs: Runs, version: str, wishes: Wishes) -> None:
        self.runs, self.version, self.wishes = runs, version, wishes
        self.faults: list[Fault] = []
        self.changes: list[Change] = []
        self.notes: list[str] = []
        self.switches: Mending | None = None
        self.unlike: Result | None = None  # a failure that it has only when watched, or only when not

    def _describe(self, run: Watched) -> None:
        """After the first run, so that no worker holds the GPU during it."""
        pool, stop = self.runs.pool, Stop()  # an answer names its machine, also after a stop
        self.build: PythonBuild = build_of(pool, self.version, stop)
        if "has no torch" in self.build.problem:
            raise LabError(f"{pool.python} has no torch; give {option('python')} a Python that has it")
        self.machines: dict[str, Machine] = {}
        for device in run.seen.devices:
            with suppress(LabError):
                self.machines[device] = pool.machines(device, stop=stop)[0]
        self.machines = self.machines or {self.build.machine.name: self.build.machine}
        self.notes += filter(None, [self.build.problem])

    def _machine(self, culprit: Culprit | None) -> Machine:
        return self.machines.get(culprit.device if culprit else "", next(iter(self.machines.values())))

    def _with_compilation_off(self, run: Watched) -> Watched:
        """The run to go on from. Only eager code shows every call."""
        if "compiled" not in run.journals.noticed or any(
            one.outcome in ("kernel", "overflow") for one in run.culprits[:1]
        ):
            return run
        eager = self.runs.watch("Watching it with torch.compile off", run.setup.plus(EAGER.setup))
        if run.failed and not eager.failed:
            self.faults.append(Fault(Culprit("compile", "torch.compile"), run, change=EAGER, after=eager))
        elif eager.culprits:
            self.notes.append("The call was found with torch.compile off.")
        else:
            judged = f"{eager.seen.judged:,} of {len(eager.seen.results):,} distinct calls were judged"
            self.notes.append(f"It was also watched with torch.compile off: {judged}, with no serious fault.")
            return run
        self.changes.append(EAGER)
        return eager

    def _search_switches(self, run: Watched, culprit: Culprit | None, watched: bool = True) -> None:
        runs, start, doing = self.runs, self.runs.start, [""]
        if runs.first and runs.first.ending.interrupted:
            self.notes.append(
                "The switches were not searched: that takes many runs, and this program does not end."
            )
            return

        def report(text: str, used: int, allowed: int) -> None:
            doing[0] = f"Searching the switches. {text}"
            runs.control.say(doing[0], f"{used} of {allowed} s")

        build = replace(self.build, machine=self._machine(culprit))
        trials = (
            WatchedTrials(start.program, build, runs, run.setup, culprit, lambda: doing[0])
            if watched
            else Trials(start.program, build)
        )
        case = Case(SCRIPT, start.program.axes, run.setup.env, run.setup.switches)
        limit = max(runs.options.timeout, 3 * (run.ending.seconds or 0))
        runs.pool.rest()
        ledger = Ledger(trials, case, limit, self.wishes.search_seconds, runs.control.stop, report)
        self.switches = (speed_up if culprit and culprit.how == "slow" else mend)(ledger)

    def _mend_each(self, run: Watched) -> Watched:
        """The last run, which has all the changes."""
        while run.culprits and len(self.faults) < MOST_FAULTS:
            at = 0 if self.faults else self.wishes.finding
            if at >= len(run.culprits):
                raise LabError(f"there is no finding {at}: the run has {len(run.culprits)}")
            if not self._fix(run.culprits[at], run):
                break
            self.last = run = self.faults[-1].after or run
        return run

    def _fix(self, culprit: Culprit, run: Watched) -> bool:
        fixer = Fixer(self.runs, self._machine(culprit), culprit, run)
        try:
            fixer.fix()
        finally:
            self.faults.append(fixer.fault)
            self.changes += filter(None, [fixer.fault.change])
        return fixer.fault.change is not None

    def _plain(self, run: Watched) -> Result | None:
        """How the program ends when it is not watched, if it ends soon."""
        if run.cut or (run.ending.seconds or 0) > PLAIN_RUN_S:
            return None
        runs, program = self.runs, self.runs.start.program
        runs.control.say("Running it unwatched", "")
        runs.pool.rest()
        options = replace(
            runs.options, timeout=PLAIN_RUN_S + (run.ending.seconds or 0), prelude=run.setup.code
        )
        case = Case(SCRIPT, program.axes, run.setup.env, run.setup.switches)
        return Trials(program, self.build).once(case, options)

    def _confirm_sound(self, run: Watched) -> None:
        """Watching slows a GPU down, which can hide a race. Under an old torch it also stops compilation."""
        changed = "eager" in run.journals.noticed or run.seen.devices[:1] not in ([], ["cpu"])
        if changed and (plain := self._plain(run)) and plain.is_finding:
            self.unlike = replace(plain, message=f"failed only when it was not watched: {plain.message}.")
            self._search_switches(run, None, watched=False)

    def _explain_failure(self, run: Watched) -> None:
        culprit = next(iter(run.culprits), None)
        outcome = self._outcome(culprit, run)
        short = culprit and culprit.how == "memory"
        doubtful = short or (not culprit and outcome != "setup")
        if doubtful and (plain := self._plain(run)) and plain.verdict == "pass":
            ending = run.result(self.runs.start)
            self.unlike = replace(ending, message=f"passed by itself, and while watched it {ending.message}")
            self.faults = [fault for fault in self.faults if fault.culprit is not culprit]
            self.notes.append(
                "Watching takes a little memory. Investigate it with a smaller batch or image."
                if short
                else "It may fail by chance. If it always fails when watched, that is rocmlab's fault."
            )
        elif outcome in ("kernel", "setup", "unknown") or short:
            self._search_switches(run, culprit)

    def _go(self, first: Watched) -> None:
        self.last = run = self._with_compilation_off(first)
        run = self._mend_each(run)
        if EAGER in self.changes[:-1] and not run.failed:
            rest = [change for change in self.changes if change is not EAGER]
            setup = replace(run.setup, switches=first.setup.switches)
            if not (compiled := self.runs.watch("Running it with torch.compile on again", setup)).failed:
                self.changes, self.last = rest, compiled
        elif run.failed:
            self._explain_failure(run)
        elif self.wishes.slow and not self.faults and (slowest := _slowest(run)):
            top = run.seen.times[0]
            if top.first_s > top.later_s and top.calls > top.shapes:  # a change to the call would not help
                self.faults.append(Fault(slowest, run))
            else:
                self._fix(slowest, run)
            if not self.changes and not run.cut:
                self._search_switches(run, slowest, watched=False)
            self.last = self.faults[-1].after or run
        elif not self.faults:
            self._confirm_sound(run)

    def _outcome(self, culprit: Culprit | None, run: Watched) -> str:
        ending = run.ending
        diagnosis = diagnosis_of(ending.result(self.runs.start), self._machine(culprit))
        for cause in diagnosis.findings[:1] if diagnosis and ending.failure != "wrong" else ():
            sure = cause.confidence == "high" or (cause.confidence == "medium" and not culprit)
            if (
                sure
                and cause.severity == "error"
                and not OUT_OF_MEMORY.search(ending.exception)
                and not (culprit and culprit.how in ("memory", "compile"))
            ):
                return "setup"
        if culprit or not ending.failure:
            return outcome_of(culprit, run.seen)
        if beside_script(self.runs.start.program, ending.log):
            return "script"
        unexplained = re.match(
            r"AssertionError|.*(Dynamo|Inductor|Backend|Compil|Dist)\w*", ending.exception
        ) or LIBRARY.search(ending.exception)
        own = ending.failure == "error" and ending.exception and not unexplained and not self.build.problem
        return "script" if own else "unknown"

    def _explaining(self, first: Watched) -> tuple[Culprit | None, Watched]:
        """The first fault whose mending changed what the user sees, and the run that showed it."""
        for fault in self.faults:
            if (
                not any(first.symptom)
                or not fault.after
                or fault.after.symptom != fault.run.symptom
                or not fault.after.failed
            ):
                return fault.culprit, fault.run
        return next(iter(self.last.culprits), None), self.last

    def _workaround(self) -> Fix | None:
        changes, last, found = self.changes, self.last, self.switches
        setup, held = last.setup, False
        proven = not last.failed and (any(fault.change for fault in self.faults))
        name, words = self.runs.start.program.name, [change.words for change in changes]
        if proven and last.cut:
            evidence = (
                f"{name} was run again with it, past the call that had failed, and no serious fault was left."
            )
        elif proven:
            evidence = f"{name} was run again with it, to its end, and no serious fault was left."
        else:
            evidence = f"It mends one fault, but with it {name} {last.result(self.runs.start).message}"
        for tried in found.offered[:1] if found else ():
            setup, held = replace(tried.setup, code=setup.code), "hold(" in tried.snippet
            words, proven, evidence = (
                [*words, tried.change],
                bool(found and found.workarounds),
                tried.evidence,
            )
        if not (proven or any(fault.change for fault in self.faults) or (found and found.offered)):
            return None
        change = "; ".join((words[0], *(one[0].lower() + one[1:] for one in words[1:])))
        return Fix(change, setup.snippet(held), proven, evidence, setup)

    def _answer(self, first: Watched, stopped: bool) -> Answer:
        culprit, run = (None, self.last) if self.unlike and self.last.failed else self._explaining(first)
        machine, start = self._machine(culprit), self.runs.start
        ending = self.unlike or (first if first.failed else run).result(start)
        shown = (
            first
            if culprit and culprit.how == "compile"
            else run
            if run.setup == first.setup or not first.culprits
            else first
        )
        notes = dict.fromkeys((*first.seen.notes, *first.notes, *run.notes, *self.notes))
        return Answer(
            start.program.name,
            "unknown" if self.unlike else self._outcome(culprit, run),
            shown.seen,
            tuple(self.machines.values()),
            replace(ending, machine=machine.name),
            culprit,
            self._workaround(),
            tuple(self.faults),
            diagnosis_of(ending, machine),
            self.switches,
            notes=tuple(notes),
            stopped=stopped,
            created=now(),
            missing="" if culprit else "".join(missing_file(start.program, ending.log)),
            example=start.program.is_example,
        )

    def _with_tensors_kept(self, answer: Answer) -> Answer:
        fault, place = answer.fault, self.wishes.tensors
        if not (fault and fault.alone and (data := fault.alone.case.get("data"))):
            return answer
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(data, place)
        kept = replace(fault, alone=replace(fault.alone, case=vary(fault.alone.case, data=str(place))))
        return replace(answer, faults=tuple(kept if one is fault else one for one in answer.faults))

    def _for_a_maintainer(self, answer: Answer) -> Answer:
        runs, fault = self.runs, answer.fault
        if not (fault and fault.alone):
            return answer
        runs.control.say("Shrinking the call", "")
        machine, stop = answer.machine, runs.control.stop
        shrunk = shrink(
            runs.pool,
            machine,
            fault.alone,
            seconds=self.wishes.shrink_seconds,
            timeout=runs.options.timeout,
            stop=stop,
        )
        smallest = replace(shrunk.smallest, known=fault.alone.known) if shrunk.reproduced else fault.alone
        runs.control.say("Writing a script and an issue for the maintainers", "")
        return replace(
            answer,
            smallest=smallest,
            evidence=gather(runs.pool, machine, machine, smallest, stop, searched=fault.search),
        )

    def answer(self, setup: Setup) -> Answer:
        """A stop, or Ctrl-C, returns what is known by then."""
        self.last = first = self.runs.watch(f"Watching {self.runs.start.program.name}", setup)
        self._describe(first)
        try:
            self._go(first)
        except (Stopped, KeyboardInterrupt):
            self.runs.control.stop.request()
        answer = self._with_tensors_kept(self._answer(first, self.runs.control.stop.requested))
        try:
            return answer if answer.stopped else self._for_a_maintainer(answer)
        except (Stopped, KeyboardInterrupt):
            return replace(answer, stopped=True)
