"""The smallest set of changes that mends a failing program, and the proof that it is no luck.

One failure settles that a set does not mend it, while passes only make that likely. So the search takes a few
passes on trust, and spends the many that a proof needs on its final answer alone.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.change import together
from rocmlab.investigation.program.folder import beside_script
from rocmlab.investigation.program.results import merged
from rocmlab.investigation.search import summary
from rocmlab.investigation.search.program_candidates import ProgramCandidate, candidates, compatible
from rocmlab.investigation.search.proof import FADED, FAILS, QUIET_AGAIN, Proof, luck, prove, so_far
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.trials import AS_IT_IS, TrialLog
from rocmlab.model.ending import Ending
from rocmlab.model.result import BAD_START, UNTESTED

TRUST = 0.15  # the accepted chance that the passes which the search takes on trust are luck
FAILURES = 4  # that are waited for once a change has passed, to know the rate
QUIET = 12  # passes in a row after which a program that has never failed is taken to work
BASELINE_SHARE = 0.25  # of the time allowed
LIKELY = 3  # changes that are tried alone before any group
PAIRED = 6  # the likeliest changes, whose pairs are the last thing tried

Set = Sequence[ProgramCandidate]


class _Faded(Exception):
    """The program no longer fails by itself."""


def _cures(changes: Set) -> Set:
    return [change for change in changes if change.applies and not change.clue]


def _likely_pairs(cures: Set) -> list[Set]:
    return [pair for pair in itertools.combinations(cures[:PAIRED], 2) if compatible(pair)[1:]]


def _groups(changes: Set) -> list[Set]:
    """Return sets that together hold every change, each with as many as can be applied at once."""
    groups: list[Set] = []
    left = list(changes)
    while left:
        chosen = compatible([*left, *changes])
        groups.append([change for change in changes if change in chosen])
        left = [change for change in left if change not in chosen]
    return groups


def sets_to_try(changes: Set) -> Iterator[Set]:
    cures = _cures(changes)
    yield from ([change] for change in cures[:LIKELY] if change.score > 0)
    yield from (groups := _groups(cures))
    yield from ([change] for change in cures)  # one member of a group may itself break the program
    # The tables may be wrong about this build, and the program may read a variable itself.
    yield from _groups([change for change in changes if not change.clue])
    clues = [change for change in changes if change.clue]
    yield from ([change] for change in clues if change.applies)
    yield from _groups(clues)
    yield from ([change for change in group if change is not out] for group in groups[:1] for out in group)
    yield from _likely_pairs(cures)
    yield from _groups(changes)


class _Search:
    def __init__(self, log: TrialLog, timed_proof: bool) -> None:
        self.log, self.timed_proof = log, timed_proof
        self.trusted = 1  # passes in a row
        self.best: Set = ()
        self.smallest = False

    def run_unchanged(self, failures: int, quiet: int) -> bool:
        """Run the program as it is until it has failed this often.

        False if it passes `quiet` times in a row.
        """
        log, passes, began = self.log, 0, self.log.used_s
        while log.rate().failures < failures and passes < quiet:
            if log.rate().failures and log.used_s - began > BASELINE_SHARE * log.seconds:
                break
            result = log.run(AS_IT_IS)
            if result.details.get(UNTESTED):
                raise Stopped
            passes = passes + 1 if result.verdict == "pass" else 0
        return passes < quiet

    def learn_rate(self) -> None:
        if not self.run_unchanged(FAILURES, QUIET_AGAIN):
            raise _Faded
        if self.log.rate().intermittent:
            self.trusted = max(self.trusted, self.log.rate().runs_to_show(TRUST))

    def passes(self, changes: Set) -> bool:
        log, change = self.log, together(changes)
        while not (rate := log.rate(change)).failures and rate.runs < self.trusted:
            if not changes or log.key(change) in log.untested:
                return False
            log.run("Trying", change)
        if rate.intermittent and not log.rate().intermittent:
            self.trusted = max(self.trusted, rate.runs)
        return not rate.failures

    def first_that_passes(self, changes: Set) -> Set:
        """Return the first set of changes with which the program passes, or an empty one.

        A switch that this build refuses is left out, since it would spoil every group that has it.
        """
        refused: set[ProgramCandidate] = set()
        for group in sets_to_try(changes):
            known = -1
            while known < len(refused):
                known, usable = len(refused), [change for change in group if change not in refused]
                if self.passes(usable):
                    return usable
                names = {run.details.get("refused") for run in self.log.runs(together(usable))}
                refused |= {change for change in usable if names & change.switches.keys()}
        return ()

    def hurried(self) -> bool:
        """Return whether the time left is needed for the proof."""
        log = self.log
        each = statistics.median(Ending.of(run).seconds or 0 for run in log.runs(together(self.best)))
        needed = 1 + next((n for n in range(1, 100) if luck(log.rate(), n) <= log.luck_allowed), 100)
        return self.timed_proof and log.seconds - log.used_s < each * (needed + self.trusted) < log.seconds

    def drops(self, changes: Set) -> Iterator[Set]:
        """Yield the set without one part, for ever smaller parts. The likeliest and mildest go last."""
        size = len(changes)
        while size > 1:
            size = math.ceil(size / 2)
            yield from (
                [*changes[: max(0, end - size)], *changes[end:]] for end in range(len(changes), 0, -size)
            )

    def reduce(self, changes: Set) -> None:
        """Make `best` smaller for as long as the program still passes.

        It ends when no member can go, and no one change or, for a larger set, no likely pair does as well.
        """
        cures = _cures(changes)
        self.smallest = False
        while self.best[1:]:
            others = [*([change] for change in cures), *(_likely_pairs(cures) if self.best[2:] else ())]
            for smaller in (*self.drops(self.best), *others):
                if not self.log.rate(together(smaller)).failures and self.hurried():
                    return
                if self.passes(smaller):
                    self.best = smaller
                    break
            else:
                break
        self.smallest = True

    def search(self) -> Proof | None:
        """Find a set that passes, reduce it and prove it.

        Return None if the program does not fail, or none passes.
        """
        log = self.log
        if not self.run_unchanged(1, QUIET):
            return None
        failure = merged(log.runs())
        if failure.details.get(BAD_START) or beside_script(log.trials.program, failure.log):
            return None
        changes = candidates(failure, log.trials.machine, log.operators(), "failure")
        while best := self.first_that_passes(changes):
            self.best = best
            with nullcontext() if self.timed_proof else log.stop.paused():
                self.learn_rate()
                if self.passes(best):
                    self.reduce(changes)
                    proof = prove(log, together(self.best))
                    if proof.verdict != FAILS:
                        return proof
                    self.trusted = max(self.trusted + 1, proof.passes + 1)
            self.best = ()
        return None


def mend(log: TrialLog, timed_proof: bool = True) -> SearchResult:
    """Search the switches for what mends a program.

    Ctrl-C, a stop and the end of the time return what is known.
    Without `timed_proof`, the time limit holds only until some change passes.
    """
    search, found = _Search(log, timed_proof), summary.nothing_yet(log, for_speed=False)
    try:
        proof = search.search()
    except _Faded:
        proof = Proof(FADED)
    except (Stopped, KeyboardInterrupt):
        best = together(search.best)
        proof = so_far(log, best) if search.best and not log.rate(best).failures else None
        found = replace(found, stopped=True)
    if not proof or proof.verdict == FADED:
        return summary.with_all_runs(log, replace(found, faded=bool(proof)))
    if search.best[1:]:
        log.notes.append(
            "Without any one of these changes it failed."
            if search.smallest
            else "There was no time to learn whether all of these changes are needed."
        )
    best = together(search.best)
    kind = "unproven" if not proof.proven else "clues" if best.clue else "workarounds"
    offered: dict[str, Any] = {kind: (summary.workaround(log, best, proof),)}
    return summary.with_all_runs(log, replace(found, **offered))
