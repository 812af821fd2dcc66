"""What a probe gives: a verdict on this installation, and a known failure staged beside it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from rocmlab.checkup.toolchain.site import Site, best_of
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.model.resources import DATA
from rocmlab.model.status import Status as Standing

# `skip` does not apply here; `blocked` applies, but something kept it from running.
Status = Literal["pass", "minor", "warn", "fail", "skip", "blocked"]


@dataclass(frozen=True)
class Step:
    title: str
    command: str
    passed: bool
    output: str = ""
    source: str = ""  # the file that the tool was given
    note: str = ""
    findings: tuple[Finding, ...] = ()

    def diagnosed(self, facts: Facts) -> Step:
        if self.passed:
            return self
        return replace(self, findings=best_of(diagnose_text(self.output, facts).findings))


@dataclass(frozen=True)
class Place:
    """One entry of a search order."""

    path: str
    holds: str = ""
    chosen: bool = False


@dataclass(frozen=True, repr=False)
class Probe:
    name: str
    status: Status  # of this installation: what is staged never counts
    summary: str
    tool: str = ""  # empty if it is missing
    steps: tuple[Step, ...] = ()
    search: tuple[Place, ...] = ()
    findings: tuple[Finding, ...] = ()
    actions: tuple[Action, ...] = ()  # what mends the real build, or gets the missing tool
    staged: tuple[Step, ...] = ()
    recorded: str = ""  # where `staged` was recorded, if it could not run here
    machine: str = ""
    python: str = ""
    weaker: str = ""  # why a stand-in was checked in place of the real thing

    @property
    def is_unfaulted(self) -> bool:
        """It ran and found nothing to mend, though perhaps by a weaker check."""
        return self.status in ("pass", "warn") and not (self.findings or self.actions)

    @property
    def overall_status(self) -> Standing:
        gaps = (
            (f"the {self.name} probe could not check this installation",) if self.status == "blocked" else ()
        )
        skipped = self.status == "skip" or bool(self.weaker)
        return Standing(finding=self.status == "fail", gaps=gaps, skipped=skipped)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "state": self.overall_status.state}

    def __repr__(self) -> str:
        return f"<Probe {self.name}: {self.summary}>"


def amd_facts(site: Site, gfx: str | None = None) -> Facts:
    """A probe compiles for ROCm, whichever torch is installed."""
    return replace(site.facts(gfx), platform="amd")


def with_recording(probe: Probe) -> Probe:
    """Stand the stored output of the same steps in for those that cannot run. It is diagnosed afresh."""
    stored = json.loads((DATA / "probes" / f"{probe.name}.json").read_text(encoding="utf-8"))
    facts = Facts(os="linux", platform="amd")
    steps = tuple(Step(**step).diagnosed(facts) for step in stored["staged"])
    return replace(probe, staged=steps, recorded=stored["recorded"])
