"""Finding a change for one fault, and running the program with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rocmlab.investigation.candidates import candidates
from rocmlab.investigation.inquiry.alone import alone, valid_cases
from rocmlab.investigation.inquiry.runs import Runs, Watched
from rocmlab.investigation.program.launcher import Setup
from rocmlab.investigation.watching.culprits import Culprit
from rocmlab.investigation.workaround import Search, search, setup_of
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.widening import wider

MOST_TRIES = 8  # changes that the program is run with, for one fault
PROOFS = 3  # runs, where only the program shows a crash, a hang or an error: it may do so by chance
GAIN = 0.7  # for speed, a change must bring the time in all operators down to this share, twice


@dataclass(frozen=True)
class Change:
    words: str
    setup: Setup
    cost: float | None = None  # of the mended call's time, over the faulty one's


@dataclass(frozen=True)
class Fault:
    culprit: Culprit
    run: Watched  # that showed it
    alone: Result | None = None  # the same failure without the program
    search: Search | None = None
    change: Change | None = None
    after: Watched | None = None  # the run with that change, which no longer has this fault
    failed: tuple[str, ...] = ()  # the changes that the program was run with in vain


def _seconds(run: Watched) -> float:
    return sum(one.total_s for one in run.seen.times)


class Fixer:
    """`fault` has what is known so far, also after a stop."""

    def __init__(self, runs: Runs, machine: Machine, culprit: Culprit, run: Watched) -> None:
        self.runs, self.machine, self.fault = runs, machine, Fault(culprit, run)
        self.reserve: tuple[Change, Watched] | None = None

    def _run(self, change: Change, doing: str = "Running it") -> Watched:
        words = change.words[0].lower() + change.words[1:]
        return self.runs.watch(
            f"{doing} with a workaround: {words}", self.fault.run.setup.plus(change.setup), self.fault.culprit
        )

    def _is_gone(self, after: Watched) -> bool:
        culprit = self.fault.culprit
        if culprit.how == "slow":
            return (
                not after.failed
                and after.reached(culprit)
                and _seconds(after) <= GAIN * _seconds(self.fault.run)
            )
        if culprit.outcome == "overflow":  # if it has only moved, a larger part must be widened
            return after.reached(culprit) and all(one.outcome != "overflow" for one in after.culprits)
        # A healthy library's known method stays when another fault of that operator is mended.
        left = (one for one in after.culprits if culprit.cause or not one.cause)
        return after.reached(culprit) and all(one.op != culprit.op for one in left)

    def tries(self, change: Change) -> bool:
        """Whether to look no further."""
        fault = self.fault
        after = self._run(change)
        chancy = fault.culprit.how in ("crash", "timeout", "error") and not fault.alone
        for _ in range(PROOFS - 1 if chancy else fault.culprit.how == "slow"):
            if not after.failed and self._is_gone(after):
                after = self._run(change, "Running it again")
        if self._is_gone(after):
            own = after.culprits and after.culprits[0].outcome in ("kernel", "overflow")
            if own or not after.ending.failure or after.symptom[0] == fault.run.symptom[0]:
                self.fault = replace(fault, change=change, after=after)
                return True
            if self.reserve and after.symptom == self.reserve[1].symptom:  # so it is not the change's doing
                self.fault = replace(fault, change=self.reserve[0], after=self.reserve[1])
                return True
            self.reserve = self.reserve or (change, after)
        self.fault = replace(fault, failed=(*fault.failed, change.words))
        return len(self.fault.failed) >= MOST_TRIES

    def _each(self, remedies: Iterable[Remedy]) -> None:
        untried = (remedy for remedy in remedies if remedy.change not in self.fault.failed)
        any(self.tries(Change(remedy.change, setup_of(remedy))) for remedy in untried)

    def _remedies(self) -> list[Remedy]:
        """For a call that only the program can test. Variables are left to the search over switches."""
        culprit = self.fault.culprit
        assert culprit.result
        results = [replace(culprit.result, case=case) for case in valid_cases(culprit, {})]
        found = itertools.chain.from_iterable(candidates(result, self.machine) for result in results)
        return [one for one in found if not one.env and not (one.last_resort and culprit.how == "slow")]

    def _kernel(self) -> None:
        runs, culprit = self.runs, self.fault.culprit
        runs.control.say(f"Repeating the {culprit.op} call by itself", "")
        result = alone(runs.pool, self.machine, culprit, self.fault.run.setup.variables, runs.options)
        self.fault = replace(self.fault, alone=result)
        if result is None:
            self._each(self._remedies())
            return
        runs.control.say(f"Trying workarounds on the {culprit.op} call", "")
        found = search(
            runs.pool,
            self.machine,
            result,
            timeout=runs.options.timeout,
            stop=runs.options.stop,
            enough=lambda one: self.tries(Change(one.change, one.setup, one.cost)),
        )
        self.fault = replace(self.fault, search=found)
        runs.options.stop.check()

    def fix(self) -> None:
        culprit, growth = self.fault.culprit, self.fault.culprit.growth
        if culprit.how == "overflow" and growth:
            self._each(wider(culprit.site.model, culprit.site.layers, growth.dtype))
        elif culprit.how == "slow":
            self._each(self._remedies())
        elif culprit.outcome == "kernel" and culprit.result:
            self._kernel()
