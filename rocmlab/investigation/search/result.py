"""What a search has found, whether it was about one call or a whole program."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.fixed_py import shell_lines
from rocmlab.investigation.repro.reproduce import Rate
from rocmlab.investigation.search.proof import Proof
from rocmlab.model.case import Case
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
    leaves: tuple[Case, ...] = ()  # those of the search's other findings that it does not mend
    applied: Change = field(default_factory=Change)  # for a launcher; a program's own setting is part of it
    # Of a change to a program:
    label: str = ""  # as the command line takes it
    price: str = ""  # in words
    evidence: str = ""
    proof: Proof | None = None

    @property
    def verdict(self) -> str:
        return self.result.verdict

    @property
    def median_us(self) -> float | None:
        return self.result.latency.median_us if self.result.latency else None

    def to_dict(self) -> dict[str, Any]:
        told = {name: getattr(self, name) for name in ("change", "snippet", "verdict", "median_us", "cost")}
        told |= {"message": self.result.message, "leaves": [case.to_json() for case in self.leaves]}
        if self.result.case.is_script:
            ending = Ending.of(self.result)
            told |= {"env": dict(self.applied.env), "switches": self.applied.active_switches}
            told |= {"lines": shell_lines(self.applied), "price": self.price}
            told |= {"runs": ending.runs, "failures": ending.failures, "evidence": self.evidence}
        return told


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
    faded: bool = False  # the failure stopped by itself during the search, so that no change is proven
    others: tuple[Result, ...] = ()  # of a call: the run's other findings of this operator that fail here too
    results: tuple[Result, ...] = ()  # of a program: one for each setting

    @property
    def offered(self) -> tuple[Workaround, ...]:
        return *self.workarounds, *self.clues, *self.unproven

    @property
    def reproduced(self) -> bool:
        return self.baseline is not None and self.baseline.verdict != "pass"

    @property
    def finding(self) -> bool:
        """Whether the case fails without a change. One that could not be run again counts as failing."""
        known = self.baseline or self.result
        return known.is_finding if known else not self.for_speed

    def to_dict(self) -> dict[str, Any]:
        told = {"case": self.case.to_json(), "reproduced": self.reproduced, "notes": list(self.notes)}
        if self.case.is_script:
            names = ("workarounds", "clues", "unproven", "failed", "untested")
            lists = {name: getattr(self, name) for name in names}
            ending = self.baseline and Ending.of(self.baseline)
            told |= {
                "before_import": [],  # each of a program's workarounds says where it goes
                "baseline": ending and {"runs": ending.runs, "failures": ending.failures},
                "stopped": self.stopped,
            }
        else:
            lists = {
                "workarounds": [one for one in self.workarounds if not one.before_import],
                "before_import": [one for one in self.workarounds if one.before_import],
                "failed": self.failed,
            }
        return {**{name: [one.to_dict() for one in tried] for name, tried in lists.items()}, **told}
