"""The search for the smallest set of changes with which a failing program works.

One failure settles that a set does not help, while passes only make it likely that it does. So the search
takes a few passes on trust, and spends the many that a proof needs on its final answer alone.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.change import together
from rocmlab.investigation.program.folder import missed_beside_script
from rocmlab.investigation.program.results import merge_runs
from rocmlab.investigation.repro.reducer import reduce_list
from rocmlab.investigation.search.program_candidates import ProgramCandidate, compatible, program_candidates
from rocmlab.investigation.search.proof import (
    FAILS,
    QUIET_AGAIN_RUNS,
    STOPPED_FAILING,
    Proof,
    chance_of_luck,
    proof_so_far,
    prove,
)
from rocmlab.investigation.search.result import SearchResult, completed_result, empty_result, workaround_from
from rocmlab.investigation.search.trials import AS_IT_IS, TrialLog
from rocmlab.model.ending import Ending
from rocmlab.model.result import BAD_START, UNTESTED

TRUST = 0.15  # the accepted chance that the passes which the search takes on trust are luck
FAILURES = 4  # that are waited for once a change has passed, to know the rate
QUIET_RUNS = 12  # passes in a row after which a program that has never failed is taken to work
BASELINE_SHARE = 0.25  # of the time allowed
LIKELY = 3  # changes that are tried alone before any group
PAIRED = 6  # the likeliest changes, whose pairs are the last thing tried

ChangeSet = Sequence[ProgramCandidate]


class _StoppedFailing(Exception):
    """The program no longer fails by itself."""


class _NoTimeToReduce(Exception):
    """The time that is left is needed for the proof."""


def _cures(changes: ChangeSet) -> ChangeSet:
    """Return the changes that apply to this build, and that could do more than hide a race."""
    return [change for change in changes if change.applies and not change.clue]


def _likely_pairs(cures: ChangeSet) -> list[ChangeSet]:
    """Return the pairs of the likeliest cures that can be made at once."""
    return [pair for pair in itertools.combinations(cures[:PAIRED], 2) if len(compatible(pair)) == 2]


def _groups(changes: ChangeSet) -> list[ChangeSet]:
    """Return sets that together hold every change, each with as many as can be applied at once."""
    groups: list[ChangeSet] = []
    left = list(changes)
    while left:
        chosen = compatible([*left, *changes])
        groups.append([change for change in changes if change in chosen])
        left = [change for change in left if change not in chosen]
    return groups


def sets_to_try(changes: ChangeSet) -> Iterator[ChangeSet]:
    """Yield sets of changes, in the order in which they are tried."""
    cures = _cures(changes)
    yield from ([change] for change in cures[:LIKELY] if change.score > 0)
    groups = _groups(cures)
    yield from groups
    yield from ([change] for change in cures)  # one member of a group may itself break the program
    # The tables may be wrong about this build, and the program may read a variable itself.
    yield from _groups([change for change in changes if not change.clue])
    clues = [change for change in changes if change.clue]
    yield from ([change] for change in clues if change.applies)
    yield from _groups(clues)
    if groups:
        for left_out in groups[0]:
            yield [change for change in groups[0] if change is not left_out]
    yield from _likely_pairs(cures)
    yield from _groups(changes)


class _ProgramSearch:
    """The state of one search. `best` is the smallest set with which the program has passed."""

    def __init__(self, log: TrialLog, timed_proof: bool) -> None:
        self.log, self.timed_proof = log, timed_proof
        self.passes_needed = 1  # in a row, for a set to be taken on trust
        self.best: ChangeSet = ()
        self.is_smallest = False

    def run_unchanged(self, failures: int, quiet: int) -> bool:
        """Run the program as it is until it has failed `failures` times, or has had its share of the time.

        Return False if it first passes `quiet` times in a row.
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
        """Learn how often the unchanged program fails, and from that how many passes a set needs."""
        if not self.run_unchanged(FAILURES, QUIET_AGAIN_RUNS):
            raise _StoppedFailing
        if self.log.rate().intermittent:
            self.passes_needed = max(self.passes_needed, self.log.rate().runs_to_show(TRUST))

    def passes(self, changes: ChangeSet) -> bool:
        """Return whether the program passes with these changes often enough to take them on trust."""
        log, change = self.log, together(changes)
        while not (rate := log.rate(change)).failures and rate.runs < self.passes_needed:
            if not changes or log.key(change) in log.untested:
                return False
            log.run("Trying", change)
        if rate.intermittent and not log.rate().intermittent:
            self.passes_needed = max(self.passes_needed, rate.runs)
        return not rate.failures

    def first_that_passes(self, changes: ChangeSet) -> ChangeSet:
        """Return the first set of changes with which the program passes, or an empty one.

        A switch that this build refuses is left out, since it would spoil every group that has it.
        """
        refused: set[ProgramCandidate] = set()
        for group in sets_to_try(changes):
            while True:
                usable = [change for change in group if change not in refused]
                if self.passes(usable):
                    return usable
                names = {run.details.get("refused") for run in self.log.runs(together(usable))}
                newly_refused = {change for change in usable if names & change.switches.keys()}
                if not newly_refused:
                    break
                refused |= newly_refused
        return ()

    def needs_time_for_proof(self) -> bool:
        """Return whether the time left is needed for the proof."""
        log = self.log
        run_seconds = statistics.median(Ending.of(run).seconds or 0 for run in log.runs(together(self.best)))
        enough = (
            passes for passes in range(1, 100) if chance_of_luck(log.rate(), passes) <= log.luck_allowed
        )
        needed = 1 + next(enough, 100)
        return (
            self.timed_proof
            and log.seconds - log.used_s < run_seconds * (needed + self.passes_needed) < log.seconds
        )

    def adopts(self, smaller: ChangeSet) -> bool:
        """Make a smaller set the best one if the program passes with it, and return whether it does."""
        if not self.log.rate(together(smaller)).failures and self.needs_time_for_proof():
            raise _NoTimeToReduce
        if not self.passes(smaller):
            return False
        self.best = smaller
        return True

    def reduce(self, changes: ChangeSet) -> None:
        """Make `best` smaller for as long as the program still passes, and time is left for the proof.

        It ends when no member can go, and no single change or, for a larger set, no likely pair does as well.
        """
        cures = _cures(changes)
        self.is_smallest = False
        with suppress(_NoTimeToReduce):
            while len(self.best) > 1:
                size = len(self.best)
                # That drops the start of a list first, and the likeliest and mildest changes should go last.
                reduce_list(self.best[::-1], lambda fewer: self.adopts(fewer[::-1]))
                if len(self.best) < size:
                    continue
                others: list[ChangeSet] = [[change] for change in cures]
                if size > 2:
                    others += _likely_pairs(cures)
                if not any(map(self.adopts, others)):
                    break
            self.is_smallest = True

    def search(self) -> Proof | None:
        """Find a set that passes, reduce it and prove it.

        Return None if the program does not fail, or none passes.
        """
        log = self.log
        if not self.run_unchanged(1, QUIET_RUNS):
            return None
        failure = merge_runs(log.runs())
        if failure.details.get(BAD_START) or missed_beside_script(log.trials.program, failure.log):
            return None
        changes = program_candidates(
            failure, log.trials.machine, log.operators(), "failure", log.trials.program
        )
        while best := self.first_that_passes(changes):
            self.best = best
            with nullcontext() if self.timed_proof else log.stop.paused():
                self.learn_rate()
                if self.passes(best):
                    self.reduce(changes)
                    proof = prove(log, together(self.best))
                    if proof.verdict != FAILS:
                        return proof
                    self.passes_needed = max(self.passes_needed + 1, proof.passes + 1)
            self.best = ()
        return None


def find_workaround(log: TrialLog, timed_proof: bool = True) -> SearchResult:
    """Search the switches for a set with which the program works, and prove it.

    Ctrl-C, a stop and the end of the time return what is known. Without `timed_proof`, the time limit holds
    only until some change passes.
    """
    search, result = _ProgramSearch(log, timed_proof), empty_result(log, for_speed=False)
    try:
        proof = search.search()
    except _StoppedFailing:
        proof = Proof(STOPPED_FAILING)
    except (Stopped, KeyboardInterrupt):
        best = together(search.best)
        proof = proof_so_far(log, best) if search.best and not log.rate(best).failures else None
        result = replace(result, stopped=True)
    if not proof or proof.verdict == STOPPED_FAILING:
        return completed_result(log, replace(result, stopped_failing=bool(proof)))
    if len(search.best) > 1:
        if search.is_smallest:
            log.notes.append("Without any one of these changes it failed.")
        else:
            log.notes.append("There was no time to learn whether all of these changes are needed.")
    best = together(search.best)
    offered = (workaround_from(log, best, proof),)
    if not proof.proven:
        result = replace(result, unproven=offered)
    elif best.clue:
        result = replace(result, clues=offered)
    else:
        result = replace(result, workarounds=offered)
    return completed_result(log, result)
