"""Fixing one faulty call: make it fail by itself, find changes for it, and prove one on the program."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from rocmlab.engine import activity
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.search_runner import run_alone
from rocmlab.engine.stop import Stopped
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.investigate.compiled_search import COMPILATION_OFF, CompiledSearch
from rocmlab.investigation.investigate.custom_search import CustomOperatorSearch
from rocmlab.investigation.investigate.graph_search import GraphSearch
from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.investigate.triton_search import TritonSearch
from rocmlab.investigation.investigate.watched_trials import WatchedTrials
from rocmlab.investigation.investigate.work_search import ChangeToTry, WorkFindings, WorkSearch
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.repro import reducer
from rocmlab.investigation.search.application_candidates import application_changes
from rocmlab.investigation.search.call_candidates import candidates
from rocmlab.investigation.search.of_call import CallSearch
from rocmlab.investigation.search.proof import FAILS, STOPPED_FAILING, Proof, proof_so_far, prove
from rocmlab.investigation.search.result import SearchResult
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.work_kinds import COMPILED, CUSTOM, GRAPH, TRITON
from rocmlab.ops import operator
from rocmlab.ops.core.hardware import cause_of
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.widening import wider_layer_remedies, wider_optimizer_remedies
from rocmlab.privacy.arguments import without_stand_ins

MOST_TRIES = 8  # changes that the program is run with, for one fault
MOST_SETTINGS = 3  # of those, the application's own
QUICK_WORK, QUICK_ELEMENTS = 1 << 30, 1 << 21  # the size of a case that is judged within a second or so
LONGEST_ATTEMPT_S = 30.0  # to make the call fail by itself
WORK_SEARCHES: dict[str, type[WorkSearch]] = {
    COMPILED: CompiledSearch,
    CUSTOM: CustomOperatorSearch,
    GRAPH: GraphSearch,
    TRITON: TritonSearch,
}  # by the kind of work
AVOIDED_CALL = "By itself the call fails each time, and with this the program no longer makes it."
STEADY_CALL = "By itself the call fails each time, and passes with this."


@dataclass(frozen=True)
class ProgramFault:
    """One fault of a program, and what became of the changes that were tried for it."""

    culprit: Culprit
    run: ProgramRun  # the run that showed it
    alone: Result | None = None  # the same failure without the program
    search: SearchResult | None = None  # for a workaround to that failure
    narrowed: WorkFindings | None = None  # in the place of those two, if it is no ATen call
    change: Change | None = None  # the program has passed with it
    proof: Proof | None = None  # of that change
    run_after: ProgramRun | None = None  # the run with that change, which no longer has this fault
    failed: tuple[str, ...] = ()  # the changes that the program was run with in vain
    untested: tuple[str, ...] = ()  # those with which no run came far enough to tell
    stopped_failing: bool = False  # the unchanged program stopped failing

    @property
    def is_fixed(self) -> bool:
        """True if a change is proven to get past it."""
        return self.proof is not None and self.proof.holds

    @property
    def lacks_proof(self) -> bool:
        """True if the program has passed with a change, but luck has not been ruled out."""
        return self.change is not None and not self.is_fixed


def _valid_cases(culprit: Culprit, env: Env) -> list[Case]:
    """Return those of the culprit's cases that a worker can run."""
    cases = []
    for case in culprit.cases:
        with suppress(LabError):  # such as another library's operator
            cases.append(make_case(case.op, case.axes, env))
    return cases


def _is_quick(case: Case) -> bool:
    op = operator(case.op)
    return op.costs.multiplications(case) <= QUICK_WORK and op.footprint(case) <= 8 * QUICK_ELEMENTS


def _cases_like(culprit: Culprit, env: Env) -> Iterator[Case]:
    """Yield cases that may fail as the culprit did, the cheapest first.

    Some faults need the real size, sums that do not cancel, or the real numbers.
    """
    for case in _valid_cases(culprit, env):
        if not _is_quick(case) and (small := next(filter(_is_quick, reducer.halves(case)), None)):
            yield small
        yield case
        if case.op != "aten" and (uniform := reducer.varied(case, values="uniform")):
            yield uniform
        has_real_numbers = culprit.data and case.op == culprit.cases[0].op
        if has_real_numbers and (real := reducer.varied(case, data=culprit.data)):
            yield real


def reproduce_alone(
    pool: Pool, machine: Machine, culprit: Culprit, env: Env, options: CaseOptions
) -> Result | None:
    """Make the culprit's call fail in the same way in a worker. Return that result, if it does."""
    assert culprit.result
    options, verdict = (
        replace(options, timeout=min(options.timeout, LONGEST_ATTEMPT_S)),
        culprit.result.verdict,
    )
    with_other_fault: set[str] = set()  # the operators that showed another fault, which has a known cause
    for case in _cases_like(culprit, env):
        if with_other_fault and case.op not in with_other_fault:
            break  # this operator would show that fault too, and cannot tell it apart
        result = run_alone(pool, machine, case, options)
        if result.verdict == "wrong" and cause_of(result) != culprit.cause:
            if cause_of(result):
                with_other_fault.add(case.op)
            continue
        fails_alike = result.verdict == verdict or {result.verdict, verdict} == {"crash", "error"}
        if result.is_serious and fails_alike:
            return replace(result, known=known_fault(result, machine))
    return None


def remedies_for(culprit: Culprit, machine: Machine) -> list[Remedy]:
    """Return the changes for a call that only the program can test.

    Variables are left to the search over switches.
    """
    assert culprit.result
    remedies: dict[str, Remedy] = {}
    for case in _valid_cases(culprit, {}):
        for remedy in candidates(replace(culprit.result, case=case), machine):
            if not remedy.env:
                remedies[remedy.change] = remedy
    return list(remedies.values())


def _untested(remedies: Iterable[Remedy]) -> Iterator[ChangeToTry]:
    return (ChangeToTry(Change.of_remedy(remedy)) for remedy in remedies)


class FaultFixer:
    """Tries changes on the program until one fixes a faulty call."""

    def __init__(self, runs: WatchedRuns, machine: Machine, culprit: Culprit, run: ProgramRun) -> None:
        self.runs, self.machine, self.culprit = runs, machine, culprit
        self.pool = runs.pool_for(run)
        self.trials = WatchedTrials(runs, machine, run, culprit, allows_others=True)
        self.log = self.trials.new_log()
        self._fault = ProgramFault(culprit, run)
        self._call_search: CallSearch | None = None
        self._work_search: WorkSearch | None = None
        self._options = CaseOptions(False, runs.limits.call_seconds, stop=runs.stop)

    def fix(self) -> ProgramFault:
        """Try the changes in turn, and return the fault with what became of them, also after a stop."""
        try:
            with closing(self._changes()) as changes:
                for change, why_no_luck in changes:
                    if self._is_settled_by(change, why_no_luck) or len(self.log.tried) > MOST_TRIES:
                        break
        except (Stopped, KeyboardInterrupt):
            self.runs.stop.request()
        return self.fault

    @property
    def fault(self) -> ProgramFault:
        """The fault, with all that has been learnt of it so far."""
        log = self.log
        tried = [change for change in log.tried.values() if change.words]
        fault = replace(
            self._fault,
            search=self._call_search.found if self._call_search else None,
            narrowed=self._work_search.found if self._work_search else None,
            failed=tuple(change.words for change in tried if log.rate(change).failures),
            untested=tuple(change.words for change in tried if not log.runs(change)),
        )
        if fault.stopped_failing:
            return fault
        for change in tried:
            if log.runs(change) and not log.rate(change).failures:
                after = self.trials.last_run[change.key]
                return replace(
                    fault, change=change, proof=fault.proof or proof_so_far(log, change), run_after=after
                )
        return fault

    def _is_settled_by(self, change: Change, why_no_luck: str) -> bool:
        """Run the program with a change, prove it if it passes, and return whether to look no further."""
        log = self.log
        if log.key(change) in log.tried:
            return False
        if log.run("Running it with a workaround", change).verdict != "pass":
            return False
        after = self.trials.last_run[change.key]
        proof = prove(
            log, change, why_no_luck or self._why_wider_dtype_held(after) or self._why_call_is_gone(after)
        )
        if proof.verdict == FAILS:
            return False
        self._fault = replace(self._fault, proof=proof, stopped_failing=proof.verdict == STOPPED_FAILING)
        return True

    def _why_wider_dtype_held(self, after: ProgramRun) -> str:
        """Return what shows that a wider dtype has met the values that failed, which rules out luck."""
        culprit, growth = self.culprit, self.culprit.growth
        if culprit.how == "overflow" and growth and growth.limit:
            if after.journals.peak(culprit.site, culprit.backward) > growth.limit:
                return f"That line again gave values beyond {growth.dtype}, and they were kept."
        elif culprit.how == "underflow":
            steps = [call for call in after.summary.results if call.details["function"] == culprit.function]
            if steps and not any("float16" in str(step.case.axes) for step in steps):
                return "The optimizer then made that step in float32, which holds its eps."
        return ""

    def _why_call_is_gone(self, after: ProgramRun) -> str:
        """Return what shows that the program no longer makes a call that always fails. That is no luck."""
        rate = self._call_search.found.rate if self._call_search else None
        if not (rate and rate.failures == rate.runs and self.culprit.result):
            return ""
        faulty = self.culprit.result.case
        is_made = any(
            (call.case.op, call.case.axes) == (faulty.op, faulty.axes) for call in after.summary.results
        )
        return "" if is_made else AVOIDED_CALL

    def _application_settings(self) -> Iterator[ChangeToTry]:
        """Yield the application's own settings that bear on the fault. Its user can keep one without us."""
        culprit, run = self.culprit, self._fault.run
        dtype = str(culprit.result.case.get("dtype") or "") if culprit.result else ""
        dtype = culprit.growth.dtype if culprit.growth else dtype
        changes = application_changes(
            run.program, self.machine, culprit.how, culprit.op, culprit.site, dtype, run.end.log
        )
        return map(ChangeToTry, changes[:MOST_SETTINGS])

    def _changes(self) -> Generator[ChangeToTry]:
        """Yield the changes that suit this kind of fault, the best first."""
        culprit, growth = self.culprit, self.culprit.growth
        if culprit.outcome == "kernel" and culprit.result and not culprit.work:
            yield from self._changes_for_kernel()
            return
        search = WORK_SEARCHES.get(culprit.work)
        if search and culprit.outcome == "kernel" and culprit.how != "stray":
            self._work_search = search(self.runs, self.machine, culprit, self._fault.run)
            yield from self._work_search.changes()
        yield from self._application_settings()
        if culprit.how == "overflow" and growth:
            yield from _untested(wider_layer_remedies(culprit.site.model, culprit.site.layers, growth.dtype))
        elif culprit.how == "underflow":
            yield from _untested(wider_optimizer_remedies())
        elif culprit.how == "compile":
            yield ChangeToTry(COMPILATION_OFF)

    def _changes_for_kernel(self) -> Generator[ChangeToTry]:
        """Yield the application's settings, and then what fixes the call by itself.

        If it does not fail by itself, yield all that might fix it.
        """
        runs = self.runs
        runs.session.require_permission(runs.program.python, runs.stop)
        # Repeating a call takes many runs of it, and nobody is asked before each.
        may_repeat = not self._fault.run.gpu_risk or runs.session.may_hang_freely
        if may_repeat and (alone := self._reproduce_alone(self.culprit)):
            self._fault = replace(self._fault, alone=alone)
            self._call_search = search = CallSearch(self.pool, self.machine, alone, self._options)
            with (
                closing(self._workarounds(search)) as usual,
                closing(self._aten_workarounds(alone)) as direct,
            ):
                best = list(itertools.islice(usual, 1))  # that also shows whether the call always fails
                yield from self._application_settings()
                yield from best
                yield from itertools.islice(direct, 1)
                yield from itertools.chain(usual, direct)
            if search.found.reproduced:
                return
            self._fault = replace(self._fault, alone=None)  # it failed there only once
        yield from self._application_settings()
        yield from _untested(remedies_for(self.culprit, self.machine))

    def _reproduce_alone(self, culprit: Culprit) -> Result | None:
        activity.step(f"Repeating the {culprit.op} call by itself")
        env = without_stand_ins(self._fault.run.change.variables)
        return reproduce_alone(self.pool, self.machine, culprit, env, self._options)

    def _workarounds(self, search: CallSearch) -> Generator[ChangeToTry]:
        """Yield each change with which the call passes by itself."""
        activity.step(f"Trying workarounds on the {self.culprit.op} call")
        with closing(search.workarounds()) as workarounds:
            for workaround in workarounds:
                always_fails = search.found.rate and not search.found.rate.intermittent
                # A variable that is read early takes another interpreter, which may be a luckier one.
                is_steady = always_fails and not workaround.before_import
                change = replace(workaround.applied, words=workaround.change)
                yield ChangeToTry(change, STEADY_CALL if is_steady else "")

    def _aten_workarounds(self, alone: Result) -> Generator[ChangeToTry]:
        """Yield changes to the ATen operator, for a program that does not call it by its usual function."""
        cases = tuple(case for case in self.culprit.cases if case.op != alone.case.op)
        if cases and (result := self._reproduce_alone(replace(self.culprit, cases=cases, data=""))):
            yield from self._workarounds(CallSearch(self.pool, self.machine, result, self._options))
