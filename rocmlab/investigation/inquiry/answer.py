"""What an inquiry has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.inquiry.fixing import Fault
from rocmlab.investigation.logs import symptom_of
from rocmlab.investigation.program.launcher import Setup
from rocmlab.investigation.program.search import Mending
from rocmlab.investigation.watching.culprits import Culprit
from rocmlab.investigation.watching.seen import Seen
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


@dataclass(frozen=True)
class Fix:
    """All the changes together. `proven`: the program was run with them, and was mended."""

    change: str
    snippet: str
    proven: bool
    evidence: str
    setup: Setup = field(default_factory=Setup)


@dataclass(frozen=True, repr=False)
class Answer:
    name: str  # of the program
    outcome: str  # healthy, kernel, overflow, script, setup, slow or unknown
    seen: Seen
    machines: tuple[Machine, ...]
    ending: Result | None = None  # of the program as it is
    culprit: Culprit | None = None
    workaround: Fix | None = None
    faults: tuple[Fault, ...] = ()  # in the order in which they were met
    diagnosis: Diagnosis | None = None
    switches: Mending | None = None  # the search over them, if it came to that
    smallest: Result | None = None  # a case that shows the culprit's fault
    evidence: Evidence | None = None
    notes: tuple[str, ...] = ()
    stopped: bool = False
    created: str = ""
    missing: str = ""  # if it failed for a file that it could not find: where it looked
    example: bool = False  # the program comes with rocmlab

    @property
    def machine(self) -> Machine:
        device = self.culprit.device if self.culprit else ""
        return next((one for one in self.machines if one.name == device), self.machines[0])

    @property
    def symptom(self) -> Symptom | None:
        """What kind of failure it was, where nothing explains it."""
        return symptom_of(self.ending, self.machine) if self.ending and self.outcome == "unknown" else None

    @property
    def coverage(self) -> dict[str, Any]:
        return self.seen.coverage

    @property
    def fault(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.culprit is self.culprit), None)

    @property
    def record(self) -> RunRecord:
        """The culprit leads, as a case that fails by itself if there is one."""
        results, ending, fault = list(self.seen.results), self.ending, self.fault
        if self.culprit and (guilty := self.culprit.result) and self.culprit.outcome == "kernel":
            same = (one for one in results if one.case == guilty.case and one.machine == guilty.machine)
            counted = next(same, None)
            details = {"count": 1, **(counted.details if counted else {}), **guilty.details}
            lead = (fault and fault.alone) or guilty
            results = [
                Result(**{**vars(lead), "details": {**details, **lead.details}}),
                *(r for r in results if r is not counted),
            ]
        failed = [ending] if ending and ending.is_finding else []
        ended = ending if ending and not failed and ending.details.get("status") == 0 else None
        notes = (*([f"{self.name} {ending.message}"] if ending else []), *self.notes)
        return RunRecord(self.machines, (*results, *failed), self.created, notes, ended)


def outcome_of(culprit: Culprit | None, seen: Seen) -> str:
    """Of a program that did not fail in any other way. Nothing checked is not healthy."""
    return culprit.outcome if culprit else "healthy" if seen.judged else "unknown"
