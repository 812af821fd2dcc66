"""What the two searches over a program's switches share: the runs made, the time left, and the outcome."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Deadline, Stop
from rocmlab.investigation.program.changes import Change, changed
from rocmlab.investigation.program.launcher import Setup, shell_lines
from rocmlab.investigation.program.trial import Trials, merged
from rocmlab.investigation.reproduce import Rate
from rocmlab.investigation.workaround import Workaround
from rocmlab.model.case import DEFAULT, Case
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

SECONDS = 600.0
# Called before each run with what is being tried, and the seconds used and allowed.
Report = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Tried(Workaround):
    """Changes that the program was run with. `result` stands for all those runs."""

    label: str = ""  # the changes as the command line takes them
    price: str = ""  # in words
    evidence: str = ""

    def to_dict(self) -> dict[str, Any]:
        case, ending = self.result.case, Ending.of(self.result)
        told = {
            "env": dict(case.env),
            "switches": dict(self.setup.switches),
            "lines": shell_lines(self.setup),
        }
        runs = {"runs": ending.runs, "failures": ending.failures, "evidence": self.evidence}
        return {**super().to_dict(), **told, "price": self.price, **runs}


@dataclass(frozen=True, repr=False)
class Mending:
    """At most one of `workarounds`, `clues` and `unproven` has an entry."""

    machine: Machine
    case: Case
    for_speed: bool
    baseline: Result | None = None  # all the runs without a change
    workarounds: tuple[Tried, ...] = ()
    clues: tuple[Tried, ...] = ()  # it passes with these, but they only hide a race
    unproven: tuple[Tried, ...] = ()  # the time ran out, or nothing shows that the results stay right
    failed: tuple[Tried, ...] = ()
    notes: tuple[str, ...] = ()
    stopped: bool = False
    faded: bool = False  # it failed at first, and then no longer did by itself
    results: tuple[Result, ...] = ()  # one for each setting

    @property
    def offered(self) -> tuple[Tried, ...]:
        return *self.workarounds, *self.clues, *self.unproven

    @property
    def reproduced(self) -> bool:
        return self.baseline is not None and self.baseline.verdict != "pass"

    @property
    def finding(self) -> bool:
        return self.baseline.is_finding if self.baseline else not self.for_speed

    def to_dict(self) -> dict[str, Any]:
        lists = ("workarounds", "clues", "unproven", "failed")
        ending = Ending.of(self.baseline) if self.baseline else None
        return {
            **{name: [tried.to_dict() for tried in getattr(self, name)] for name in lists},
            "before_import": [],
            "case": self.case.to_json(),
            "reproduced": self.reproduced,
            "baseline": ending and {"runs": ending.runs, "failures": ending.failures},
            "stopped": self.stopped,
            "notes": list(self.notes),
        }


def in_words(changes: Sequence[Change]) -> str:
    first, *rest = [change.words for change in changes] or ["No change"]
    return "; ".join((first, *(words[0].lower() + words[1:] for words in rest)))


class Ledger:
    """Every run of one search. Past `seconds`, or on a stop, `run` raises Stopped."""

    def __init__(
        self, trials: Trials, case: Case, timeout: float, seconds: float, stop: Stop, report: Report
    ) -> None:
        self.trials, self.case, self.seconds, self._report = trials, case, seconds, report
        self.machine = trials.build.machine
        self._start = time.monotonic()
        self.options = Options(True, timeout, stop=Deadline(stop, seconds))
        self._runs: defaultdict[Case, list[Result]] = defaultdict(list)
        self.tried: dict[Case, Sequence[Change]] = {}
        self.notes = list(filter(None, [trials.build.problem]))

    @property
    def used_s(self) -> float:
        return time.monotonic() - self._start

    def runs(self, changes: Sequence[Change] = ()) -> list[Result]:
        return self._runs[changed(self.case, changes)]

    def rate(self, changes: Sequence[Change] = ()) -> Rate:
        runs = self.runs(changes)
        return Rate(sum(run.verdict != "pass" for run in runs), len(runs))

    def attempt(
        self,
        doing: str,
        changes: Sequence[Change],
        limit: float | None = None,
        survey: bool = False,
        keep: Path | None = None,
    ) -> Result:
        """A run that is not counted."""
        self.options.stop.check()
        self._report(
            f"{doing}: {in_words(changes)}" if changes else doing, int(self.used_s), int(self.seconds)
        )
        options = replace(self.options, timeout=min(limit or self.options.timeout, self.options.timeout))
        return self.trials.once(changed(self.case, changes), options, survey=survey, keep=keep)

    def run(self, doing: str, changes: Sequence[Change] = ()) -> Result:
        return self.add(changes, self.attempt(doing, changes))

    def add(self, changes: Sequence[Change], result: Result) -> Result:
        self.runs(changes).append(result)
        self.tried.setdefault(changed(self.case, changes), changes)
        return result

    def survey(self) -> list[str] | None:
        """The operators that the program uses. Noting them disturbs it, so this run is not counted."""
        return (
            self.attempt("Noting which operators it uses", (), survey=True).details.get("operators") or None
        )

    def outcome(self, changes: Sequence[Change], evidence: str = "", cost: float | None = None) -> Tried:
        case = changed(self.case, changes)
        setup = Setup(case.env, {name: word for name, word in case.switches.items() if word != DEFAULT})
        price = " ".join(change.price for change in changes if change.price)
        result, early = merged(self.runs(changes)), bool(setup.variables)
        held = any(run.details.get("held") for run in self.runs(changes))
        label = " ".join(change.label for change in changes)
        return Tried(
            in_words(changes), setup.snippet(held), result, cost, early, (), setup, label, price, evidence
        )

    def close(self, found: Mending) -> Mending:
        chosen = [tried.result.case for tried in found.offered]
        others = (changes for case, changes in self.tried.items() if changes and case not in chosen)
        if chosen and not found.for_speed:  # the larger sets that also passed are no news
            others = (changes for changes in others if self.rate(changes).failures)
        own = {**self.case.switches, **self.case.env}
        for now in ({**case.switches, **case.env} for case in chosen):
            if kept := [
                name for name in own if own[name] not in (DEFAULT, None) and now.get(name) == own[name]
            ]:
                self.notes.append(f"The answer keeps what you had set: {self.case.label(kept)}.")
        return replace(
            found,
            baseline=merged(self.runs()) if self.runs() else None,
            failed=tuple(map(self.outcome, others)),
            notes=tuple(dict.fromkeys(self.notes)),
            results=tuple(merged(self._runs[case]) for case in self.tried),
        )
