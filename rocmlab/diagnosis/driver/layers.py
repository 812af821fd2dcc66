"""From a log to its distinct layers, with counts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from rocmlab.diagnosis.driver.finding import Sighting, sightings
from rocmlab.diagnosis.driver.meaning import FORWARD, meaning
from rocmlab.diagnosis.reader import Source, read_log
from rocmlab.engine.plan import MOST_CASES, vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError


@dataclass
class Layer:
    forward: Case
    passes: Counter[str] = field(default_factory=Counter)  # a pass that was only searched for counts 0
    running_stats: set[bool] = field(default_factory=set)
    layout_known: bool = False

    @property
    def calls(self) -> int:
        return max(self.passes.values())

    @property
    def case(self) -> Case:
        backward = set(self.passes) != {FORWARD}
        if self.forward.op == "conv":
            return vary(self.forward, mode="train") if backward else self.forward
        return vary(self.forward, backward=backward, running_stats=self.running_stats != {False})


@dataclass(frozen=True)
class Skipped:
    command: str
    reason: str
    count: int


def read_layers(source: Source) -> tuple[list[Layer], list[Skipped]]:
    """Both in the order of their first command."""
    seen: Counter[Sighting] = Counter()
    for sighting in sightings(read_log(source)):
        seen[sighting] += 1
        if len(seen) > MOST_CASES:
            raise LabError(f"the log has over {MOST_CASES:,} distinct commands, which is the limit")
    layers: dict[Case, Layer] = {}
    skipped: Counter[tuple[str, str]] = Counter()
    for sighting, times in seen.items():
        calls = 0 if sighting.search else times
        try:
            meant = meaning(sighting.command, sighting.logged)
        except LabError as reason:
            skipped[sighting.command.text, str(reason)] += calls
            continue
        layer = layers.setdefault(meant.layer, Layer(meant.layer))
        layer.passes.update(dict.fromkeys(meant.passes, calls))
        layer.running_stats.update(() if meant.running_stats is None else (meant.running_stats,))
        layer.layout_known |= meant.layout_known
    return list(layers.values()), [Skipped(*key, count) for key, count in skipped.items()]
