"""What a search has found, about one call or a whole program, and how a program's runs become that."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine.search_runner import Rate
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.fixed_py import shell_lines
from rocmlab.investigation.program.results import merge_runs
from rocmlab.investigation.search.proof import Proof
from rocmlab.investigation.search.trials import UNCHANGED, TrialLog
from rocmlab.model.case import DEFAULT, SCRIPT, Case
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result


@dataclass(frozen=True)
class Workaround:
    """A change that was tried. `result` stands for every run with `snippet` in force."""

    change: str
    snippet: str
    result: Result
    cost: float | None = None  # its time over the time without it, if that could be measured
    before_import: bool = False  # it sets a variable that is read too early for a pasted snippet
    leaves: tuple[Case, ...] = ()  # those of the search's other findings that it does not cure
    applied: Change = field(default_factory=Change)  # for a launcher; a program's own setting is part of it
    # Of a change to a program:
    label: str = ""  # as the command line takes it
    price: str = ""  # in words
    evidence: str = ""
    proof: Proof | None = None

    @property
    def verdict(self) -> str:
        """The verdict of the runs with this change."""
        return self.result.verdict

    @property
    def median_us(self) -> float | None:
        """The time with this change, if it was timed."""
        return self.result.latency.median_us if self.result.latency else None

    def to_dict(self) -> dict[str, Any]:
        """Return the change and how it did, as `--json` gives them."""
        data = {name: getattr(self, name) for name in ("change", "snippet", "verdict", "median_us", "cost")}
        data |= {"message": self.result.message, "leaves": [case.to_json() for case in self.leaves]}
        if self.result.case.is_script:
            ending = Ending.of(self.result)
            data |= {"env": dict(self.applied.env), "switches": self.applied.active_switches}
            data |= {
                "arguments": list(self.applied.added_arguments),
                "removes": list(self.applied.removed_flags),
            }
            data |= {"lines": shell_lines(self.applied), "price": self.price}
            data |= {"runs": ending.runs, "failures": ending.failures, "evidence": self.evidence}
        return data


@dataclass(frozen=True, repr=False)
class SearchResult:
    """The changes that a search has tried on a call or a program, sorted by how they did.

    For a program, at most one of `workarounds`, `clues` and `unproven` has an entry.
    """

    machine: Machine
    case: Case
    for_speed: bool = False
    result: Result | None = None  # of a call: the one that was asked about
    baseline: Result | None = None  # the same case, run here without a change
    rate: Rate | None = None  # how often that failed
    workarounds: tuple[Workaround, ...] = ()  # least invasive first; for speed, fastest first
    clues: tuple[Workaround, ...] = ()  # it passes with these, but they only hide a race
    unproven: tuple[Workaround, ...] = ()  # the time ran out, or nothing shows that the results stay right
    failed: tuple[Workaround, ...] = ()  # for speed, also those that were no faster
    untested: tuple[Workaround, ...] = ()  # no run with these came far enough to tell
    notes: tuple[str, ...] = ()
    stopped: bool = False
    # The failure stopped by itself during the search, so that no change is proven.
    stopped_failing: bool = False
    others: tuple[Result, ...] = ()  # of a call: the run's other findings of this operator that fail here too
    results: tuple[Result, ...] = ()  # of a program: one for each setting

    @property
    def offered(self) -> tuple[Workaround, ...]:
        """All the changes with which it passed, the proven cures first."""
        return *self.workarounds, *self.clues, *self.unproven

    @property
    def reproduced(self) -> bool:
        """Whether the case also failed here, without a change."""
        return self.baseline is not None and self.baseline.verdict != "pass"

    @property
    def finding(self) -> bool:
        """Whether the case fails without a change. One that could not be run again counts as failing."""
        known = self.baseline or self.result
        return known.is_finding if known else not self.for_speed

    def to_dict(self) -> dict[str, Any]:
        """Return the search as `--json` gives it."""
        data = {"case": self.case.to_json(), "reproduced": self.reproduced, "notes": list(self.notes)}
        if self.case.is_script:
            names = ("workarounds", "clues", "unproven", "failed", "untested")
            lists = {name: getattr(self, name) for name in names}
            ending = self.baseline and Ending.of(self.baseline)
            data |= {
                "baseline": ending and {"runs": ending.runs, "failures": ending.failures},
                "stopped": self.stopped,
            }
        else:
            lists = {
                "workarounds": [
                    workaround for workaround in self.workarounds if not workaround.before_import
                ],
                "before_import": [workaround for workaround in self.workarounds if workaround.before_import],
                "failed": self.failed,
            }
        return {
            **{name: [workaround.to_dict() for workaround in tried] for name, tried in lists.items()},
            **data,
        }


def empty_result(log: TrialLog, for_speed: bool) -> SearchResult:
    """Return the result of a search over a program that has found nothing so far."""
    trials = log.trials
    case = Case(SCRIPT, trials.program.axes, trials.start.env, trials.start.switches)
    return SearchResult(trials.machine, case, for_speed)


def workaround_from(
    log: TrialLog, change: Change, proof: Proof | None = None, evidence: str = ""
) -> Workaround:
    """Return a change to a program with all its runs. `evidence` is by default the proof's."""
    whole = log.trials.start.plus(change)
    runs = log.runs(change) or [log.untested[log.key(change)]]
    return Workaround(
        change.words,
        whole.snippet(held=any(run.details.get("held") for run in runs)),
        merge_runs(runs),
        proof.seconds[0] / proof.seconds[1] if proof and proof.seconds else None,
        before_import=bool(whole.variables),
        applied=whole,
        label=change.label,
        price=change.price,
        evidence=evidence or (proof.evidence if proof else ""),
        proof=proof,
    )


def completed_result(log: TrialLog, result: SearchResult) -> SearchResult:
    """Return a result with the unchanged program's runs added, and the changes that it does not offer."""
    passed_over = {log.key(UNCHANGED), *(offer.applied.key for offer in result.offered)}
    others = [change for key, change in log.tried.items() if key not in passed_over]
    failed = [change for change in others if log.runs(change)]
    if not result.for_speed:  # the larger sets that also passed are no news
        failed = [change for change in failed if log.rate(change).failures]
    users_settings = {**result.case.switches, **result.case.env}
    for offer in result.offered:
        settings = {**offer.applied.switches, **offer.applied.env}
        kept = [
            name
            for name, value in users_settings.items()
            if value not in (DEFAULT, None) and settings.get(name) == value
        ]
        if kept:
            log.notes.append(f"The answer keeps what you had set: {result.case.label(kept)}.")
    return replace(
        result,
        baseline=merge_runs(log.runs()) if log.runs() else None,
        rate=log.rate(),
        failed=tuple(workaround_from(log, change) for change in failed),
        untested=tuple(workaround_from(log, change) for change in others if not log.runs(change)),
        notes=tuple(dict.fromkeys(log.notes)),
        results=tuple(merge_runs(runs) for runs in map(log.runs, log.tried.values()) if runs),
    )
