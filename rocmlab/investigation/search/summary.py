"""From the runs of a search over a program to its result."""

from __future__ import annotations

from dataclasses import replace

from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.results import merged
from rocmlab.investigation.search.proof import Proof
from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.investigation.search.trials import UNCHANGED, TrialLog
from rocmlab.model.case import DEFAULT, SCRIPT, Case


def nothing_yet(log: TrialLog, for_speed: bool) -> SearchResult:
    trials = log.trials
    case = Case(SCRIPT, trials.program.axes, trials.start.env, trials.start.switches)
    return SearchResult(trials.machine, case, for_speed)


def workaround(log: TrialLog, change: Change, proof: Proof | None = None, evidence: str = "") -> Workaround:
    """Return a change with all its runs. `evidence` is by default the proof's."""
    whole, runs = log.trials.start.plus(change), log.runs(change) or [log.untested[log.key(change)]]
    return Workaround(
        change.words,
        whole.snippet(held=any(run.details.get("held") for run in runs)),
        merged(runs),
        proof.seconds[0] / proof.seconds[1] if proof and proof.seconds else None,
        before_import=bool(whole.variables),
        applied=whole,
        label=change.label,
        price=change.price,
        evidence=evidence or (proof.evidence if proof else ""),
        proof=proof,
    )


def with_all_runs(log: TrialLog, found: SearchResult) -> SearchResult:
    """Add the unchanged program's runs to a result, and the changes that it does not offer."""
    passed_over = {log.key(UNCHANGED), *(one.applied.key for one in found.offered)}
    others = [change for key, change in log.tried.items() if key not in passed_over]
    failed = [change for change in others if log.runs(change)]
    if not found.for_speed:  # the larger sets that also passed are no news
        failed = [change for change in failed if log.rate(change).failures]
    own = {**found.case.switches, **found.case.env}
    for one in found.offered:
        now = {**one.applied.switches, **one.applied.env}
        if kept := [name for name in own if own[name] not in (DEFAULT, None) and now.get(name) == own[name]]:
            log.notes.append(f"The answer keeps what you had set: {found.case.label(kept)}.")
    return replace(
        found,
        baseline=merged(log.runs()) if log.runs() else None,
        rate=log.rate(),
        failed=tuple(workaround(log, change) for change in failed),
        untested=tuple(workaround(log, change) for change in others if not log.runs(change)),
        notes=tuple(dict.fromkeys(log.notes)),
        results=tuple(merged(runs) for runs in map(log.runs, log.tried.values()) if runs),
    )
