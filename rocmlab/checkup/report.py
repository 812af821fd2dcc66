"""The doctor's checks, and what they add up to."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rocmlab.checkup.toolchain.probe import Status
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.model.codec import encode
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.status import Status as Standing
from rocmlab.model.status import status_of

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


def _titles(checks: list[Check]) -> str:
    return "; ".join(check.title for check in checks)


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
    def overall_status(self) -> Standing:
        """An operator's run counts as it does in a sweep. Any other check that did not run is a gap."""
        results = [check.run[0] for check in self.checks if check.run]
        runs = status_of(results) if results else Standing()
        missed = [check for check in self.having("blocked") if not check.run]
        gaps = (*runs.gaps, *([f"not run: {_titles(missed)}"] if missed else []))
        minor = self.healthy and bool(self.having("minor"))
        return Standing(minor or not self.healthy, minor, gaps, runs.skipped)

    @property
    def tested(self) -> str:
        machines = {check.run[1].device: check.run[1] for check in self.checks if check.run}.values()
        devices = ", ".join(f"{machine.device} ({machine.device_name})" for machine in machines)
        if devices:
            return f"Tested {self.python}, with operators on {devices}."
        return f"Tested {self.python}. No operator was run."

    def _no_failure(self) -> str:
        kinds = {
            "Not run": [check for check in self.having("blocked") if check not in self.unjudged],
            "Not judged": self.unjudged,
            "A minor error": self.having("minor"),
            "A warning": self.having("warn"),
        }
        named = [f"{what}: {_titles(checks)}." for what, checks in kinds.items() if checks]
        if self.overall_status.gaps:
            return " ".join(("Incomplete: not every check ran.", *named))
        return " ".join(("Nothing serious was found.", *named)) if named else "No problem found."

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
            "state": self.overall_status.state,
            "headline": self.headline,
            "python": self.python,
            "machine": self.machine,
            "facts": asdict(self.facts),
            "checks": checks,
            "findings": [asdict(finding) for finding in {f.id: f for f in findings}.values()],
        }

    def __repr__(self) -> str:
        return f"<Checkup: {self.headline} ({self.tally})>"
