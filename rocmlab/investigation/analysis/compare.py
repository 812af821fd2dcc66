"""Two runs side by side: which cases were fixed, broke, or changed speed, and how the machines differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.noise import Timing, best_case_us, compare_timing
from rocmlab.model.case import Case, format_value
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, is_captured
from rocmlab.model.result import Result
from rocmlab.model.status import OWN_ERROR, Status
from rocmlab.ops import operators

# In the order in which a reader needs them.
CHANGES = ("broken", "slower", "fixed", "faster", "changed", "not judged", "failing", "same")
REGRESSIONS = CHANGES[:2]
RETIMINGS = 2  # a passing load rarely hits the same side three times
_TRAITS = (
    *("device_name", "kind", "arch", "torch", "torch_commit", "hip", "cuda"),
    *("vendor_library", "magma", "threads", "python", "executable", "os"),
)


@dataclass(frozen=True)
class Pair:
    """The results of one case in the baseline and in another run."""

    before: Result
    after: Result
    timing: Timing | None
    same_device: bool

    @property
    def change(self) -> str:
        """What became of the case: one of CHANGES."""
        old, new = self.before, self.after
        if old.verdict == new.verdict == "pass":
            speed = self.timing.change if self.timing and self.same_device else ""
            return speed if speed in CHANGES else "same"
        if old.is_unjudged != new.is_unjudged and not new.is_finding:
            return "not judged"  # the judge's doing, not the build's
        if new.verdict == "pass":  # but a call that failed only in its script passed by itself before, too
            if old.details.get("only_in_script") and "count" not in new.details:
                return "failing"
            return "fixed"
        # Losing support breaks a program as surely as a wrong answer does.
        if (
            old.verdict == "pass"
            or (new.is_finding and not old.is_finding)
            or (new.is_serious and old.is_minor)
        ):
            return "broken"
        if (old.verdict, old.failed_checks) != (new.verdict, new.failed_checks):
            return "changed"
        if old.impact == "serious" and new.is_minor:  # an empty impact means "not rated"
            return "changed"
        return "failing" if new.is_finding else "same"


@dataclass(frozen=True)
class Difference:
    """The results of a baseline and of one other run, paired by their cases."""

    pairs: tuple[Pair, ...]
    only_before: tuple[Result, ...]
    only_after: tuple[Result, ...]
    missing: int = 0  # planned cases that either run has no result for


def regressions(differences: Sequence[Difference]) -> tuple[Pair, ...]:
    """Return the pairs that broke or got slower. Those that end in a minor finding come last."""
    pairs = (pair for difference in differences for pair in difference.pairs if pair.change in REGRESSIONS)
    return tuple(sorted(pairs, key=lambda pair: pair.after.is_minor))


def status_between(differences: Sequence[Difference]) -> Status:
    """Return the status of a comparison, in which only a regression is a finding."""
    pairs = regressions(differences)
    later = (
        result
        for difference in differences
        for result in (*(pair.after for pair in difference.pairs), *difference.only_after)
    )
    minor = bool(pairs) and all(pair.after.is_minor for pair in pairs)
    gaps = {
        "a run was cut short or is damaged, and may hide a regression": any(
            difference.missing for difference in differences
        ),
        OWN_ERROR: any(result.is_own_error for result in later),
    }
    return Status(bool(pairs), minor, tuple(filter(gaps.get, gaps)))


def _device_of(machine: Machine) -> Hashable:
    return machine.kind, machine.device_name


def _run_wide_variables(runs: Sequence[RunRecord]) -> set[str]:
    """Return the variables that no run toggles. Like a build, they belong to the run and not to its cases."""
    names = {name for run in runs for result in run.results for name in result.case.env}
    return {
        name
        for name in names
        if all(len({format_value(result.case.env.get(name)) for result in run.results}) <= 1 for run in runs)
    }


def without_repeats(case: Case) -> Case:
    """Return a case as one run of it. How often a setting is repeated does not make it another setting."""
    return replace(case, axes={name: value for name, value in case.axes.items() if name != "repeat"})


def _results_by_case(run: RunRecord, run_wide: set[str], other: RunRecord) -> dict[Case, list[Result]]:
    """Return a run's results under their cases, in the form in which those can meet the `other` run's."""
    results = list(run.results)
    if run.ending and any(map(is_captured, other.results)):  # a good ending matters only beside a failure
        results.append(run.ending)
    # A release that adds an axis must still meet the cases of an earlier one.
    defaults = {
        name: {axis.name: axis.default for axis in op.axes if axis.default is not None}
        for name, op in operators().items()
    }
    groups = defaultdict(list)
    for result in results:
        case = without_repeats(result.case)
        env = {name: value for name, value in case.env.items() if name not in run_wide}
        groups[replace(case, axes={**defaults.get(case.op, {}), **case.axes}, env=env)].append(result)
    return groups


def _take_match(
    results: list[Result], run: RunRecord, key: Callable[[Machine], Hashable], like: Machine
) -> Result | None:
    """Remove and return the first of the results whose machine has the same `key` as the machine `like`."""
    wanted = key(like)
    index = next((i for i, result in enumerate(results) if key(run.machine_of(result)) == wanted), None)
    return None if index is None else results.pop(index)


def difference(before: RunRecord, after: RunRecord) -> Difference:
    """Pair the results of two runs. Where a case ran on several machines, like is paired with like first."""
    run_wide = _run_wide_variables((before, after))
    others = _results_by_case(after, run_wide, before)
    keys: tuple[Callable[[Machine], Hashable], ...] = (
        lambda machine: (_device_of(machine), machine.name),
        _device_of,
        lambda machine: None,
    )
    pairs, only_before = [], []
    for case, waiting in _results_by_case(before, run_wide, after).items():
        for key in keys:
            unpaired = []
            for old in waiting:
                machine = before.machine_of(old)
                if new := _take_match(others.get(case, []), after, key, machine):
                    timing = compare_timing(old, new, gpu=machine.kind != "cpu")
                    pairs.append(
                        Pair(old, new, timing, _device_of(machine) == _device_of(after.machine_of(new)))
                    )
                else:
                    unpaired.append(old)
            waiting = unpaired
        only_before += waiting
    only_after = tuple(result for left in others.values() for result in left)
    return Difference(tuple(pairs), tuple(only_before), only_after, before.missing + after.missing)


def machine_differences(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Return each trait or variable that is not the same in all the runs, with its value in each."""
    inherited = {name for run in runs for machine in run.machines for name in machine.env}
    run_wide = _run_wide_variables(runs)

    def values(run: RunRecord, name: str) -> str:
        if name in _TRAITS:
            traits = [getattr(machine, name) for machine in run.machines]
            shown = {"none" if trait in (None, "") else format_value(trait) for trait in traits}
        else:
            case_env = run.results[0].case.env if run.results and name in run_wide else {}
            shown = {format_value(case_env.get(name, machine.env.get(name))) for machine in run.machines}
        return ", ".join(sorted(shown))

    rows = {name: [values(run, name) for run in runs] for name in (*_TRAITS, *sorted(inherited | run_wide))}
    return {name: row for name, row in rows.items() if len(set(row)) > 1}


Rerun = Callable[[Case, Machine, CaseOptions], Result]


def retimed(runs: Sequence[RunRecord], runners: Sequence[Rerun], options: CaseOptions) -> list[RunRecord]:
    """Time each case whose speed seems to differ again, by turns, and keep each side's best timing."""
    runs = list(runs)
    for _ in range(RETIMINGS):
        suspects = {
            pair.before.case: None
            for run in runs[1:]
            for pair in difference(runs[0], run).pairs
            if pair.same_device
            and pair.before.verdict == pair.after.verdict == "pass"
            and pair.timing
            and pair.timing.change != "same"
        }
        results = [{result.case: result for result in run.results} for run in runs]
        for case in suspects:
            for run, rerun, kept in zip(runs, runners, results):
                if kept[case].verdict == "pass":
                    again = rerun(case, run.machine_of(kept[case]), options)
                    kept[case] = again if again.is_finding else min(kept[case], again, key=best_case_us)
        runs = [replace(run, results=tuple(kept.values())) for run, kept in zip(runs, results)]
    return runs
