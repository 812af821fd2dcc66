"""A run: results, and the machines that produced them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rocmlab.model.machine import Machine
from rocmlab.model.result import VERDICTS, Result


@dataclass(frozen=True, repr=False)
class RunRecord:
    machines: tuple[Machine, ...]
    results: tuple[Result, ...]
    created: str = ""  # ISO 8601, UTC
    notes: tuple[str, ...] = ()  # about the run as a whole: a cut file, a case that was in flight

    @property
    def machine(self) -> Machine:
        return self.machines[0]

    @property
    def findings(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.is_finding)

    @property
    def serious(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.is_serious)

    def machine_of(self, result: Result) -> Machine:
        return next((m for m in self.machines if m.name == result.machine), self.machine)

    def __repr__(self) -> str:
        return f"<Run on {self.machine}: {tally(self.results) or 'no results'}>"


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def settings(result: Result) -> dict[str, str]:
    """All that was chosen for a result, as text."""
    return {**result.case.settings, "machine": result.machine}


def varying(results: Sequence[Result]) -> dict[str, list[str]]:
    """The settings that differ among `results`, each with its values in order of appearance."""
    rows = [settings(result) for result in results]
    names = dict.fromkeys(name for row in rows for name in row)
    values = {name: list(dict.fromkeys(row.get(name, "-") for row in rows)) for name in names}
    return {name: seen for name, seen in values.items() if len(seen) > 1}
