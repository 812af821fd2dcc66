"""All that one log tells."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.symptoms.symptom import Symptom


@dataclass(frozen=True, repr=False)
class Diagnosis:
    facts: Facts
    findings: tuple[Finding, ...]
    first_error: str | None = None  # the first error that no finding cites
    source: str = ""  # where the log came from, for the reader
    empty: bool = False
    symptom: Symptom | None = None  # the kind of failure, with or without a cause

    @property
    def candidates(self) -> tuple[Finding, ...]:
        """The findings that the text cannot choose among."""
        return tuple(f for f in self.findings if f.confidence == "low")

    @property
    def settle(self) -> Action | None:
        """The one thing to run when the best finding is not certain."""
        return self.findings[0].settle if self.findings else None

    @property
    def open_symptom(self) -> Symptom | None:
        """The symptom, unless a cause is certain."""
        certain = any(f.severity == "error" and f.confidence == "high" for f in self.findings)
        return None if certain else self.symptom

    @property
    def headline(self) -> str:
        if self.empty:
            return "The log is empty. Errors go to standard error: capture them with 2>&1."
        best, seen = next(iter(self.findings), None), f"{self.symptom.title}. " if self.symptom else ""
        if best is None:
            return f"{seen}No known {'cause' if seen else 'ROCm failure'} matches this log."
        if seen and best.severity == "warning":
            return f"{seen}The log also holds a known warning, which may be related."
        if best.severity == "warning" and self.first_error:
            return "No known ROCm failure explains this error; the log also holds a known warning."
        if len(self.candidates) > 1:
            return f"{seen}The log fits {len(self.candidates)} known causes, and does not say which."
        hedge = {"high": "", "medium": "Probably: ", "low": f"{seen}Possibly: "}[best.confidence]
        return f"{'A warning only: ' if best.severity == 'warning' else hedge}{best.title}."

    def to_dict(self) -> dict[str, Any]:
        settle = asdict(self.settle) if self.settle else None
        return {**asdict(self), "headline": self.headline, "settle": settle}

    def __repr__(self) -> str:
        return f"<Diagnosis: {self.headline}>"
