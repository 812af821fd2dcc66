"""The doctor's checks, and what they add up to."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.toolchain.probe import Status
from rocmlab.model.codec import encode
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

WORDS: dict[Status, str] = {
    "pass": "passed",
    "fail": "failed",
    "minor": "minor",
    "warn": "warning",
    "blocked": "not run",
    "skip": "not applicable",
}


@dataclass(frozen=True)
class Answer:
    """What one check concludes."""

    status: Status
    summary: str
    findings: tuple[Finding, ...] = ()
    actions: tuple[Action, ...] = ()  # fitted to this machine, so they come before a finding's fixes
    log: str = ""


@dataclass(frozen=True)
class Check:
    id: str
    title: str
    answer: Answer
    run: tuple[Result, Machine] | None = None  # of an operator
    first: bool = False  # if this cannot run on a device, nothing can

    def to_dict(self) -> dict[str, Any]:
        ran = {"case": encode(self.run[0].case), "device": self.run[1].device} if self.run else {}
        if self.run and self.run[0].known:
            ran["known"] = encode(self.run[0].known)
        return {"id": self.id, "title": self.title, **asdict(self.answer), **ran}


@dataclass(frozen=True, repr=False)
class Checkup:
    python: str
    machine: str
    facts: Facts
    checks: tuple[Check, ...]

    def having(self, status: Status) -> list[Check]:
        return [check for check in self.checks if check.answer.status == status]

    @property
    def healthy(self) -> bool:
        return not self.having("fail")

    @property
    def unjudged(self) -> list[Check]:
        return [check for check in self.checks if check.run and check.run[0].is_unjudged]

    @property
    def own_error(self) -> bool:
        return any(check.run and check.run[0].is_own_error for check in self.checks)

    def _no_failure(self) -> str:
        minor, unjudged = self.having("minor"), self.unjudged
        parts = ["Nothing serious was found." if minor or unjudged else "No problem found."]
        for what, checks in ("A minor error", minor), ("Not judged", unjudged):
            if checks:
                parts.append(f"{what}: {'; '.join(check.title for check in checks)}.")
        return " ".join(parts)

    @property
    def tally(self) -> str:
        counts = Counter(check.answer.status for check in self.checks)
        plural = {"warn": "s"}
        parts = (
            f"{n} {word}{plural.get(status, '') * (n > 1)}"
            for status, word in WORDS.items()
            if (n := counts[status])
        )
        return ", ".join(parts)

    @property
    def headline(self) -> str:
        if self.healthy:
            return self._no_failure()
        first = self.having("fail")[0]
        causes = [f for f in first.answer.findings if f.confidence != "low" and f.severity == "error"]
        if first.run:
            return f"{first.title} fails: {causes[0].title + '.' if causes else first.answer.summary}"
        return first.answer.summary

    def to_dict(self) -> dict[str, Any]:
        checks = [check.to_dict() for check in self.checks]
        findings = (f for check in self.having("fail") for f in check.answer.findings)
        return {
            "healthy": self.healthy,
            "headline": self.headline,
            "python": self.python,
            "machine": self.machine,
            "facts": asdict(self.facts),
            "checks": checks,
            "findings": [asdict(finding) for finding in {f.id: f for f in findings}.values()],
        }

    def __repr__(self) -> str:
        return f"<Checkup: {self.headline} ({self.tally})>"
