"""Finding a change for one faulty call, and proving it on the program."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace

from rocmlab.engine import activity
from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.investigate.alone import alone, valid_cases
from rocmlab.investigation.investigate.retrial import Retrial
from rocmlab.investigation.investigate.runs import Runs
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.call_candidates import candidates
from rocmlab.investigation.search.of_call import CallSearch
from rocmlab.investigation.search.proof import FADED, FAILS, Proof, prove, so_far
from rocmlab.investigation.search.result import SearchResult
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.widening import wider, wider_optimizer
from rocmlab.privacy.arguments import without_stand_ins

MOST_TRIES = 8  # changes that the program is run with, for one fault
COMPILATION_OFF = Change("Turn torch.compile off", switches={"compile": "off"})
STEADY_CALL = "By itself the call fails each time, and passes with this."


@dataclass(frozen=True)
class Fault:
    culprit: Culprit
    run: ProgramRun  # that showed it
    alone: Result | None = None  # the same failure without the program
    search: SearchResult | None = None  # for what mends that
    change: Change | None = None  # the program has passed with it
    proof: Proof | None = None  # of that change
    after: ProgramRun | None = None  # the run with it, which no longer has this fault
    failed: tuple[str, ...] = ()  # the changes that the program was run with in vain
    untested: tuple[str, ...] = ()  # those with which no run came far enough to tell
    faded: bool = False  # the unchanged program stopped failing

    @property
    def is_mended(self) -> bool:
        return self.proof is not None and self.proof.holds

    @property
    def lacks_proof(self) -> bool:
        """Whether the program has passed with a change, but luck has not been ruled out."""
        return self.change is not None and not self.is_mended


def remedies_for(culprit: Culprit, machine: Machine) -> list[Remedy]:
    """Return the changes for a call that only the program can test.

    Variables are left to the search over switches.
    """
    assert culprit.result
    results = [replace(culprit.result, case=case) for case in valid_cases(culprit, {})]
    found = itertools.chain.from_iterable(candidates(result, machine) for result in results)
    return list({one.change: one for one in found if not one.env}.values())


class Fixer:
    """Tries changes on the program until one mends a faulty call. `fault` has what is known so far."""

    def __init__(self, runs: Runs, machine: Machine, culprit: Culprit, run: ProgramRun) -> None:
        self.runs, self.machine, self.culprit = runs, machine, culprit
        self.trials = Retrial(runs, machine, run, culprit, allows_others=True)
        self.log = self.trials.new_log()
        self._fault = Fault(culprit, run)
        self._call_search: CallSearch | None = None
        self._options = Options(False, runs.limits.call_seconds, stop=runs.control.stop)

    @property
    def fault(self) -> Fault:
        log, fault = self.log, self._fault
        tried = [change for change in log.tried.values() if change.words]
        fault = replace(
            fault,
            search=self._call_search.found if self._call_search else None,
            failed=tuple(change.words for change in tried if log.rate(change).failures),
            untested=tuple(change.words for change in tried if not log.runs(change)),
        )
        for change in () if fault.faded else tried:
            if log.runs(change) and not log.rate(change).failures:
                after = self.trials.last_run[change.key]
                return replace(fault, change=change, proof=fault.proof or so_far(log, change), after=after)
        return fault

    def _alone(self, culprit: Culprit) -> Result | None:
        runs = self.runs
        activity.step(f"Repeating the {culprit.op} call by itself")
        env = without_stand_ins(self._fault.run.change.variables)
        return alone(runs.pool, self.machine, culprit, env, self._options)

    def _mends_call(self, search: CallSearch) -> Generator[tuple[Change, str]]:
        """Yield each change that mends the call by itself, with why one pass would prove it."""
        activity.step(f"Trying workarounds on the {self.culprit.op} call")
        with closing(search.workarounds()) as workarounds:
            for one in workarounds:
                # A variable that is read early takes another interpreter, which may be a luckier one.
                steady = search.found.rate and not search.found.rate.intermittent and not one.before_import
                yield replace(one.applied, words=one.change), STEADY_CALL if steady else ""

    def _mends_kernel(self, failed_alone: Result) -> Generator[tuple[Change, str]]:
        """Yield changes to the ATen operator, for a program that does not call it by its usual function."""
        cases = tuple(case for case in self.culprit.cases if case.op != failed_alone.case.op)
        if result := self._alone(replace(self.culprit, cases=cases, data="")) if cases else None:
            yield from self._mends_call(CallSearch(self.runs.pool, self.machine, result, self._options))

    def _call_changes(self) -> Generator[tuple[Change, str]]:
        """Yield what mends the call by itself. If it does not fail so, yield all that might mend it."""
        runs, at_risk = self.runs, self._fault.run.gpu_risk
        runs.session.require_permission(runs.program.python, runs.control.stop)
        # Repeating a call takes many runs of it, and nobody is asked before each.
        result = self._alone(self.culprit) if not at_risk or runs.session.may_hang_freely else None
        if result:
            self._fault = replace(self._fault, alone=result)
            self._call_search = search = CallSearch(runs.pool, self.machine, result, self._options)
            with closing(self._mends_call(search)) as usual, closing(self._mends_kernel(result)) as direct:
                yield from itertools.islice(usual, 1)
                yield from itertools.islice(direct, 1)
                yield from itertools.chain(usual, direct)
            if search.found.reproduced:
                return
            self._fault = replace(self._fault, alone=None)  # it failed there only once
        yield from self._plain(remedies_for(self.culprit, self.machine))

    def _plain(self, remedies: Iterable[Remedy]) -> Generator[tuple[Change, str]]:
        return ((Change.of_remedy(remedy), "") for remedy in remedies)

    def _changes(self) -> Generator[tuple[Change, str]]:
        culprit, growth = self.culprit, self.culprit.growth
        if culprit.how == "overflow" and growth:
            yield from self._plain(wider(culprit.site.model, culprit.site.layers, growth.dtype))
        elif culprit.how == "underflow":
            yield from self._plain(wider_optimizer())
        elif culprit.how == "compile":
            yield COMPILATION_OFF, ""
        elif culprit.outcome == "kernel" and culprit.result and not culprit.owner:
            yield from self._call_changes()

    def _wider_dtype_held(self, after: ProgramRun) -> str:
        """Return what shows that a wider dtype has met the values that failed, which rules out luck."""
        culprit, growth = self.culprit, self.culprit.growth
        if culprit.how == "overflow" and growth and growth.limit:
            held = after.journals.peak(culprit.site, culprit.backward) > growth.limit
            return f"That line again gave values beyond {growth.dtype}, and they were kept." if held else ""
        if culprit.how == "underflow":
            steps = [one for one in after.seen.results if one.details["function"] == culprit.function]
            wide = steps and not any("float16" in str(one.case.axes) for one in steps)
            return "The optimizer then made that step in float32, which holds its eps." if wide else ""
        return ""

    def _try(self, change: Change, explained: str) -> bool:
        """Run the program with a change, prove it if it passes, and return whether to look no further."""
        log = self.log
        if (
            log.key(change) not in log.tried
            and log.run("Running it with a workaround", change).verdict == "pass"
        ):
            proof = prove(log, change, explained or self._wider_dtype_held(self.trials.last_run[change.key]))
            if proof.verdict != FAILS:
                self._fault = replace(self._fault, proof=proof, faded=proof.verdict == FADED)
                return True
        return len(log.tried) > MOST_TRIES

    def fix(self) -> Fault:
        """Try the changes in turn, and return the fault with what became of them.

        A stop returns what is known.
        """
        try:
            with closing(self._changes()) as changes:
                any(self._try(*pair) for pair in changes)
        except (Stopped, KeyboardInterrupt):
            self.runs.control.stop.request()
        return self.fault
