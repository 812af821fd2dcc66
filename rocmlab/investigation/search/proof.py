"""The only source of the word "proven".

A change is proven if, from the same files and input, the unchanged program fails, and the changed one reaches
the same place and finishes its work rightly, more often than luck explains.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from rocmlab.engine.search_runner import Rate
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.search.trials import AS_IT_IS, LUCK, UNCHANGED, TrialLog
from rocmlab.model.result import UNFINISHED, UNTESTED

QUIET_AGAIN_RUNS = 20  # passes in a row that show that a program no longer fails by itself
GAIN = 0.9  # a faster change must take at most this share of the time
ROUNDS = 4  # of both, by turns. Luck makes every changed run beat every unchanged one 1 time in 70
# How an attempt at a proof ends.
HOLDS, FAILS, NOT_TESTED, STOPPED_FAILING, STOPPED = "holds", "fails", "not tested", "faded", "stopped"


@dataclass(frozen=True)
class Proof:
    """The verdict on a change, and the runs that it rests on."""

    verdict: str
    passes: int = 0  # of the changed program
    unchanged: Rate = Rate(0, 0)  # noqa: RUF009  # it is frozen
    finished: bool = True  # each of those passes ran to its end, with its check, and nothing else went wrong
    explained: str = ""  # the evidence that took the place of statistics, as a sentence
    seconds: tuple[float, float] | None = None  # for speed: the medians with the change and without

    @property
    def holds(self) -> bool:
        """Whether the change is known to remove its fault.

        Another fault may be left, or the runs may have been cut short.
        """
        return self.verdict == HOLDS

    @property
    def proven(self) -> bool:
        """Whether the change removes its fault, and the program then does all of its work rightly."""
        return self.holds and self.finished

    @property
    def evidence(self) -> str:
        """What the runs show, as sentences for the user."""
        if self.seconds:
            new, old = self.seconds
            return f"It took {new:.3g} s with this and {old:.3g} s without, and won all {ROUNDS} rounds."
        if self.explained:
            return self.explained
        counts = (
            f"It passed {self.passes} of {self.passes} runs with this, and failed {self.unchanged} without"
        )
        if not self.holds:
            return f"{counts}, which is too few to rule out luck."
        return f"{counts}, also at the end. Luck does that less than 1 time in {1 / LUCK:.0f}."


def chance_of_luck(unchanged: Rate, passes: int) -> float:
    """Return the chance that every failure would fall among the unchanged runs, were the change useless.

    This is Fisher's exact test.
    """
    among_unchanged = math.comb(unchanged.runs, unchanged.failures)
    among_all = math.comb(unchanged.runs + passes, unchanged.failures)
    return among_unchanged / among_all


def proof_so_far(log: TrialLog, change: Change, verdict: str = STOPPED, explained: str = "") -> Proof:
    """Return a proof with this verdict, from the runs that a change has had so far."""
    passes = [run for run in log.runs(change) if run.verdict == "pass"]
    finished = not any(run.details.get(UNFINISHED) for run in passes)
    return Proof(verdict, len(passes), log.rate(), finished, explained)


def _run_until_it_fails(log: TrialLog) -> str:
    """Run the unchanged program until it fails. Return nothing if it does, and else the proof's verdict.

    It may have stopped failing, for instance because a cache is now warm.
    """
    for _ in range(max(QUIET_AGAIN_RUNS, log.rate().runs_to_show(LUCK / 10))):
        result = log.run(f"{AS_IT_IS} again")
        if result.details.get(UNTESTED):
            return NOT_TESTED
        if result.verdict != "pass":
            return ""
    return STOPPED_FAILING


def prove(log: TrialLog, change: Change, explained: str = "") -> Proof:
    """Run the program with and without a change that has passed, until luck is ruled out or the change fails.

    `explained` is evidence from outside these runs that the fault is steady and that the change removes it.
    With that, the pass that it has had is enough.
    """
    if explained:
        return proof_so_far(log, change, HOLDS, explained)
    new_passes, failed_last = 0, False
    while True:
        rate = log.rate()
        # The runs that chose the change could have been the lucky ones, so they do not count. Only where the
        # unchanged program fails every time, one of them does.
        passes = new_passes if rate.intermittent else new_passes + 1
        if failed_last and chance_of_luck(rate, passes) <= log.luck_allowed:
            return proof_so_far(log, change, HOLDS)
        one_failure_short = chance_of_luck(Rate(rate.failures + 1, rate.runs + 1), passes) <= log.luck_allowed
        failed_last = one_failure_short or passes > rate.runs  # equal numbers of both tell the most
        if failed_last:
            if why_not := _run_until_it_fails(log):
                return proof_so_far(log, change, why_not)
            continue
        result = log.run("Proving", change)
        if result.details.get(UNTESTED):
            return proof_so_far(log, change, NOT_TESTED)
        if result.verdict != "pass":
            log.luck_allowed /= 2
            return proof_so_far(log, change, FAILS)
        new_passes += 1


def prove_faster(time: Callable[[str, Change], float], change: Change) -> Proof:
    """Race a change against the unchanged program, in new runs.

    `time` gives infinity for a run that fails.
    """
    new, old = [], []
    for _ in range(ROUNDS):
        new.append(time("Proving", change))
        old.append(time(f"{AS_IT_IS} again", UNCHANGED))
        if math.inf in old:
            return Proof(NOT_TESTED)
        if max(new) >= min(old):
            return Proof(FAILS)
    medians = statistics.median(new), statistics.median(old)
    return Proof(HOLDS, ROUNDS, seconds=medians) if medians[0] <= GAIN * medians[1] else Proof(FAILS)
