"""The smallest set of changes that mends a failing program, and the proof that it is no luck.

One failure settles that a set does not mend it, while passes only make that likely. So the search takes a few
passes on trust, and spends the many that a proof needs on its final answer alone.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocmlab.engine.stop import Stopped
from rocmlab.investigation.program.changes import Change, changes_for, compatible
from rocmlab.investigation.program.folder import beside_script
from rocmlab.investigation.program.search import Ledger, Mending
from rocmlab.investigation.program.trial import merged
from rocmlab.investigation.reproduce import Rate
from rocmlab.model.ending import Ending

LUCK = 0.01  # the accepted chance that a whole search proves a useless change
TRUST = 0.15  # the same for the passes that the search takes on trust
FAILURES = 4  # that are waited for at the start, to know the rate
QUIET, QUIET_AGAIN = 12, 20  # passes in a row that end that wait: with no failure yet, and after one
BASELINE_SHARE = 0.25  # of the time allowed
LIKELY = 3  # changes that are tried alone before any group
PAIRED = 6  # the likeliest changes, whose pairs are the last thing tried
AS_IT_IS = "Running it as it is"

Set = Sequence[Change]


class _Faded(Exception):
    """The program no longer fails by itself."""


def luck(baseline: Rate, passes: int) -> float:
    """Fisher's exact test: the chance that every failure falls among the unchanged runs, were all alike."""
    return math.comb(baseline.runs, baseline.failures) / math.comb(baseline.runs + passes, baseline.failures)


def _cures(changes: Set) -> Set:
    return [change for change in changes if change.applies and not change.clue]


def _likely_pairs(cures: Set) -> list[Set]:
    return [pair for pair in itertools.combinations(cures[:PAIRED], 2) if compatible(pair)[1:]]


def _groups(changes: Set) -> list[Set]:
    """All at once. Changes that clash take turns."""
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


class _Mender:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.trusted = 1  # passes in a row
        self.best: Set = ()
        self.smallest = False
        self.allowed = LUCK / 2  # for the next proof; each that fails halves it, so they add up to LUCK

    def sample(self) -> None:
        ledger = self.ledger
        quiet = ledger.rate().runs - ledger.rate().failures
        while (failures := ledger.rate().failures) < FAILURES:
            if quiet >= (QUIET_AGAIN if failures else QUIET):
                if failures:
                    raise _Faded
                return
            if failures and ledger.used_s > BASELINE_SHARE * ledger.seconds:
                return
            quiet = quiet + 1 if ledger.run(AS_IT_IS).verdict == "pass" else 0

    def passes(self, changes: Set) -> bool:
        if not changes:
            return False
        while not (rate := self.ledger.rate(changes)).failures and rate.runs < self.trusted:
            self.ledger.run("Trying", changes)
        if rate.intermittent and not self.ledger.rate().intermittent:
            self.trusted = max(self.trusted, rate.runs)
        return not rate.failures

    def first_that_passes(self, changes: Set) -> Set:
        """A switch that this build refuses would spoil every group that has it."""
        refused: set[Change] = set()
        for group in sets_to_try(changes):
            known = -1
            while known < len(refused):
                known, usable = len(refused), [change for change in group if change not in refused]
                if self.passes(usable):
                    return usable
                names = {run.details.get("refused") for run in self.ledger.runs(usable)}
                refused |= {change for change in usable if names & change.switches.keys()}
        return ()

    def hurried(self) -> bool:
        """Whether the time left is needed for the proof."""
        ledger = self.ledger
        each = statistics.median(Ending.of(run).seconds or 0 for run in ledger.runs(self.best))
        rate = ledger.rate()
        needed = 1 + next((n for n in range(1, 100) if luck(rate, n) <= self.allowed), 100)
        return ledger.seconds - ledger.used_s < each * (needed + self.trusted) < ledger.seconds

    def drops(self, changes: Set) -> Iterator[Set]:
        """Without one part, for ever smaller parts. The likeliest and mildest changes go last."""
        size = len(changes)
        while size > 1:
            size = math.ceil(size / 2)
            yield from (
                [*changes[: max(0, end - size)], *changes[end:]] for end in range(len(changes), 0, -size)
            )

    def reduce(self, changes: Set) -> None:
        """Until no member can go, and no one change or, for a larger set, no likely pair does as well."""
        cures = _cures(changes)
        self.smallest = False
        while self.best[1:]:
            others = [*([change] for change in cures), *(_likely_pairs(cures) if self.best[2:] else ())]
            for smaller in (*self.drops(self.best), *others):
                if not self.ledger.rate(smaller).failures and self.hurried():
                    return
                if self.passes(smaller):
                    self.best = smaller
                    break
            else:
                break
        self.smallest = True

    def fails_still(self) -> None:
        """A cache or a file that an earlier run left could have mended it."""
        for _ in range(max(QUIET_AGAIN, self.ledger.rate().runs_to_show(LUCK / 10))):
            if self.ledger.run(f"{AS_IT_IS} again").verdict != "pass":
                return
        raise _Faded

    def proof(self) -> int:
        """How many new runs it passed, or 0. The runs that chose it could have been the lucky ones."""
        ledger, passes, confirmed = self.ledger, 0, False
        while luck(ledger.rate(), passes) > self.allowed or not confirmed:
            confirmed = False
            if luck(ledger.rate(), passes) <= self.allowed:
                self.fails_still()
                confirmed = True
            elif passes > ledger.rate().runs:  # equal numbers of both tell the most
                self.fails_still()
            elif ledger.run("Proving", self.best).verdict == "pass":
                passes += 1
            else:
                self.trusted = max(self.trusted + 1, passes + 2)
                self.allowed /= 2
                return 0
        return passes

    def search(self) -> int:
        """As `proof`."""
        ledger = self.ledger
        first = ledger.run(AS_IT_IS)
        if first.verdict == "error" and beside_script(ledger.trials.program, first.log):
            return 0
        self.sample()
        if not ledger.rate().failures:
            return 0
        self.trusted = ledger.rate().runs_to_show(TRUST) if ledger.rate().intermittent else 1
        changes = changes_for(merged(ledger.runs()), ledger.machine, ledger.survey(), "failure")
        while True:
            self.best = ()
            self.best = self.first_that_passes(changes)
            if not self.best:
                return 0
            self.reduce(changes)
            if passes := self.proof():
                return passes


def mend(ledger: Ledger) -> Mending:
    """Ctrl-C, a stop and the end of the time all return what is known so far."""
    mender, found = _Mender(ledger), Mending(ledger.machine, ledger.case, for_speed=False)
    try:
        passes = mender.search()
    except _Faded:
        return ledger.close(replace(found, faded=True))
    except (Stopped, KeyboardInterrupt):
        passes, found = 0, replace(found, stopped=True)
    if best := mender.best:
        if best[1:]:
            ledger.notes.append(
                "Without any one of these changes it failed."
                if mender.smallest
                else "There was no time to learn whether all of these changes are needed."
            )
        said = f"It passed {ledger.rate(best).runs} of {ledger.rate(best).runs} runs with this"
        said += f", and failed {ledger.rate()} without"
        if not passes:
            return ledger.close(replace(found, unproven=(ledger.outcome(best, f"{said}."),)))
        odds = f"Luck does that less than 1 time in {1 / LUCK:.0f}."
        tried = (ledger.outcome(best, f"{said}, also at the end. {odds}"),)
        hides = any(change.clue for change in best)
        found = replace(found, clues=tried) if hides else replace(found, workarounds=tried)
    return ledger.close(found)
