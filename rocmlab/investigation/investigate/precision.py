"""Fixing a dtype that is too coarse: the smallest part in float32 with which the results are float32's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.stop import Stop
from rocmlab.investigation.analysis.layer_comparison import (
    APART_FROM_FLOAT32,
    CHOICE,
    COARSE,
    DRAWN,
    DRIFT,
    FLOAT32,
    LayerComparison,
    Parting,
    compare_layers,
    difference_between,
    earlier_places,
)
from rocmlab.investigation.analysis.layer_matching import is_input, match_tensors
from rocmlab.investigation.investigate.compared_runs import culprit_of
from rocmlab.investigation.investigate.fixing import ProgramFault
from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.investigate.watched_trials import WatchedTrials
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.search.proof import FAILS, STOPPED_FAILING, proof_so_far, prove
from rocmlab.model.layer_trace import NARROW, PART, UPDATED, LayerTrace
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.widening import (
    float32_remedy,
    wider_layer_remedy,
    wider_lines_remedy,
    wider_optimizer_remedies,
)

MOST_LINES = 8  # that one change names
MOST_TRIES = 5  # changes that the program is run with
# All of the program in float32 agrees with float32 whatever it computes. So where no smaller part helps, the
# dtype is blamed only if a result differs by this much.
SPOILT = 0.3
LEAST_MATCHED = 0.9  # of the spoilt results, which a run with a change must have too
FLOAT32_ROUNDING = 1e-4  # a larger difference comes from 16 bits


def suspect_parting(trace: LayerTrace, comparison: LayerComparison) -> Parting | None:
    """Return where the dtype may be too coarse: at one call, or else in the steps of an optimizer.

    Steps that are too small for their weights are lost, which shows only as a drift of the results.
    """
    if comparison.fault:
        return comparison.fault
    drifted = {place for parting in comparison.partings if parting.why == DRIFT for place in parting.results}
    results = {at: d for at, d in comparison.results.items() if at in drifted and COARSE < d <= 2}
    for place, tensor in enumerate(trace.tensors[: max(results, default=0)]):
        if tensor.step.role == UPDATED and tensor.dtype in NARROW:
            return Parting(DRIFT, place, tensor, 0.0, 0.0, results)
    return None


def has_float32s_results(trace: LayerTrace, parting: Parting, parted: LayerTrace, wide: LayerTrace) -> bool:
    """Return whether a run that is made of other calls has the results which the run `parted` has spoilt."""
    matches, own = match_tensors(parted, wide), [trace.tensors[place] for place in trace.results]
    return all(
        any(mine.size == true.size and difference_between(mine, true) <= APART_FROM_FLOAT32 for mine in own)
        for true in (wide.tensors[matches[place]] for place in parting.results)
    )


def _lines_behind(trace: LayerTrace, comparison: LayerComparison, parting: Parting) -> list[dict[str, int]]:
    """Return sets of lines whose rounding leads to a parting, each with its mark, the smallest set first.

    That is the call's line with those that feed it, and then all lines before it, if they are few.
    """
    nearest: dict[str, int] = {}
    every: dict[str, int] = {}
    own, feeding = parting.tensor.step.site.line, {parting.place}
    rounded = {compared.place for compared in comparison.tensors if compared.difference > FLOAT32_ROUNDING}
    for place in earlier_places(trace, parting.place):
        tensor = trace.tensors[place]
        line, is_call = tensor.step.site.line, not is_input(tensor) and tensor.step.role != PART
        if place in feeding and (line == own or not is_call):
            feeding.update(tensor.sources)
        if is_call and tensor.step.line_mark and (tensor.dtype in NARROW or place in rounded):
            every.setdefault(line, tensor.step.line_mark)
            if place in feeding:
                nearest.setdefault(line, tensor.step.line_mark)
        if len(every) > MOST_LINES:
            break
    return [lines for lines in (nearest, every) if 0 < len(lines) <= MOST_LINES]


def _coarse_dtype(trace: LayerTrace, parting: Parting) -> str:
    """Return the dtype whose rounding a parting shows. Its own call may be in float32."""
    dtypes = (trace.tensors[place].dtype for place in earlier_places(trace, parting.place))
    return next((dtype for dtype in dtypes if dtype in NARROW), trace.narrow_dtypes[-1])


def _smaller_remedies(trace: LayerTrace, comparison: LayerComparison, parting: Parting) -> Iterator[Remedy]:
    """Yield the changes that run a part of the program in float32, the smallest first."""
    step, dtypes = parting.tensor.step, trace.narrow_dtypes
    if step.role == UPDATED:
        yield wider_optimizer_remedies(parting.tensor.dtype)[0]
        return
    for lines in _lines_behind(trace, comparison, parting):
        yield wider_lines_remedy(lines, dtypes)
    for path in list(dict.fromkeys(step.site.layers))[:2]:
        yield wider_layer_remedy(step.site.model, path, _coarse_dtype(trace, parting), "float32")


class _AgainstFloat32(WatchedTrials):
    """Trials that pass if the results which a parting had spoilt are those of the run in float32."""

    def __init__(
        self, runs: WatchedRuns, machine: Machine, run: ProgramRun, wide: LayerTrace, before: LayerComparison
    ) -> None:
        super().__init__(runs, machine, run, None, allows_others=False)
        self.wide, self.before = wide, before
        self.spoilt: dict[int, float] = {}  # the differences of those results, by their places in `wide`
        self.comparisons: dict[str, LayerComparison] = {}  # by a change's key: of its last run
        self.results_after: dict[str, list[float]] = {}  # and the differences of those that could be compared
        self._latest = run

    def aim_at(self, parting: Parting) -> None:
        matches = match_tensors(self.failing_run.layers, self.wide)
        self.spoilt = {matches[place]: difference for place, difference in parting.results.items()}

    def _as_result(self, run: ProgramRun) -> Result:
        self._latest, result = run, super()._as_result(run)
        return _as_wrong(result, "its results are not float32's") if run is self.failing_run else result

    def run(self, change: Change, stop: Stop, limit: float = math.inf, tuned: Path | None = None) -> Result:
        result = super().run(change, stop, limit, tuned)
        if result.verdict == "pass" and (why := self._why_not_float32s(self._latest.layers, change)):
            return _as_wrong(result, why)
        return result

    def _why_not_float32s(self, trace: LayerTrace, change: Change) -> str:
        after = self.comparisons[change.key] = compare_layers(trace, self.wide, FLOAT32, self.before.other)
        if after.fault:
            return "it still parts from float32"
        matches = match_tensors(trace, self.wide)
        spoilt = [compared for compared in after.tensors if matches[compared.place] in self.spoilt]
        # A sample or a tie that goes the other way is no fault, and nothing can be compared after it.
        comparable = [c for c in spoilt if not (c.parting and c.parting.why in (CHOICE, DRAWN))]
        has_chosen = any(parting.why in (CHOICE, DRAWN) for parting in after.partings)
        if len(spoilt) < LEAST_MATCHED * len(self.spoilt) and not has_chosen:
            return "it no longer computes the same results"
        for compared in comparable:
            # What is left may be the usual drift of the rest, if it is far less than it was.
            if (
                compared.parting
                and not compared.difference < min(2, self.spoilt[matches[compared.place]]) / 4
            ):
                return "its results are still not float32's"
        differences = self.results_after[change.key] = [compared.difference for compared in comparable]
        if max(differences, default=0.0) > max(self.spoilt.values()) / 2:
            return "its results are hardly nearer to float32's"
        return ""


def _as_wrong(result: Result, why: str) -> Result:
    return replace(result, verdict="wrong", impact="serious", message=why, unjudged="")


class PrecisionFixer:
    """Tries ever larger parts of a program in float32, until its results are those of the run in float32.

    `is_steady` says that the program's repeat gave the same numbers, so that one pass proves a change.
    """

    def __init__(
        self,
        runs: WatchedRuns,
        machine: Machine,
        run: ProgramRun,
        wide: LayerTrace,
        comparison: LayerComparison,
        parting: Parting,
        is_steady: bool,
    ) -> None:
        self._parting, self._is_steady, self._trace = parting, is_steady, run.layers
        self._trials = _AgainstFloat32(runs, machine, run, wide, comparison)
        self._trials.aim_at(parting)
        self._log = self._trials.new_log()
        self.fault = ProgramFault(
            culprit_of(parting, comparison, dtype=_coarse_dtype(run.layers, parting)), run
        )
        self.with_fix: LayerComparison | None = None
        self.float32_differs = False  # a second run in float32 has not given the results of the first

    @property
    def is_dtypes_fault(self) -> bool:
        """Whether the dtype is to blame: a smaller part mends the results, or one call has spoilt them."""
        is_spoilt = max(self._parting.results.values()) > SPOILT and self._parting.why != DRIFT
        return (is_spoilt and not self.float32_differs) or self.fault.change is not None

    def fix(self) -> None:
        """Try the changes in turn. `fault` keeps up, so that it holds after a stop too."""
        remedies = list(_smaller_remedies(self._trace, self._trials.before, self._parting))[: MOST_TRIES - 1]
        for change in map(Change.of_remedy, remedies):
            if self._log.key(change) not in self._log.tried and self._is_settled_by(change):
                return
        whole = Change.of_remedy(float32_remedy(self._trace.narrow_dtypes))
        if self.is_dtypes_fault and not self._is_settled_by(whole):
            self.float32_differs = bool(self._log.runs(whole))

    def _is_settled_by(self, change: Change) -> bool:
        log, trials, before = self._log, self._trials, self.fault
        if log.run("Running a part of it in float32", change).verdict == "pass":
            after = trials.last_run[change.key]
            self.fault = replace(before, change=change, proof=proof_so_far(log, change), run_after=after)
            self.with_fix = trials.comparisons[change.key]
            proof = prove(log, change, self._evidence(change) if self._is_steady else "")
            if proof.verdict == STOPPED_FAILING:
                self.fault, self.with_fix = replace(before, stopped_failing=True), None
                return True
            if proof.verdict != FAILS:
                self.fault = replace(self.fault, proof=proof)
                return True
        tried = "failed" if log.runs(change) else "untested"
        self.fault = replace(before, **{tried: (*getattr(before, tried), change.words)})  # type: ignore[arg-type]
        self.with_fix = None
        return False

    def _evidence(self, change: Change) -> str:
        """Return what rules out luck: the program is steady, and has changed from one result to float32's."""
        steady = "As it is, the program gives the same numbers in each run, and they are not float32's."
        if not (differences := self._trials.results_after[change.key]):
            return (
                f"{steady} With this its layers agree with float32, until a sample or a tie goes another way."
            )
        if not (worst := max(differences)):
            return f"{steady} With this its results are float32's."
        return f"{steady} With this its results are float32's, to within {100 * worst:.2g}%."
