"""From a log to its distinct layers, with counts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rocmlab.diagnosis.driver.log_commands import READERS, Sighting, sightings
from rocmlab.diagnosis.reader import Source, read_log
from rocmlab.engine.plan import MOST_CASES, make_case, vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core.logs import CommandFormat, Flags, LoggedCall, RowFormat


@dataclass
class Layer:
    forward: Case
    guesses: set[str]
    passes: Counter[str] = field(default_factory=Counter)  # a pass that was only searched for counts 0
    axes: dict[str, Any] = field(default_factory=dict)  # what single passes told
    caveats: set[str] = field(default_factory=set)

    def add(self, meant: LoggedCall, calls: int) -> None:
        self.passes.update(dict.fromkeys(meant.passes, calls))
        self.axes.update({name: max(value, self.axes.get(name, value)) for name, value in meant.axes.items()})
        self.caveats.update(meant.caveats)
        self.guesses.intersection_update(meant.guesses)

    @property
    def calls(self) -> int:
        return max(self.passes.values())

    @property
    def case(self) -> Case:
        return vary(self.forward, None, **self.axes) if self.axes else self.forward


@dataclass(frozen=True)
class Skipped:
    command: str
    reason: str
    count: int


def _meaning(sighting: Sighting) -> LoggedCall:
    """Raises LabError with the reason, if no case can stand for the command."""
    command, reader = sighting.command, sighting.command.reader
    if reader is None:
        known = (
            op.logs.title
            for one, op in READERS.items()
            if op.logs and isinstance(one, CommandFormat) and one.base
        )
        raise LabError(f"{command.base} is neither {' nor '.join(known)}")
    if command.problem:
        raise LabError(command.problem)
    make = partial(make_case, READERS[reader].name)
    if isinstance(reader, RowFormat):
        return reader.read_call(command.text, make)
    return reader.read_call(Flags(command.base, dict(command.flags), reader.flags, sighting.logged), make)


def read_layers(source: Source) -> tuple[list[Layer], list[Skipped]]:
    """Both in the order of their first command."""
    # By the command's text, since its flags would take ten times the memory.
    meanings: dict[tuple[str, bool], LoggedCall | str] = {}  # or why there is none
    calls: Counter[tuple[str, bool]] = Counter()
    for sighting in sightings(read_log(source)):
        key = sighting.command.text, sighting.logged
        if key not in meanings:
            if len(meanings) == MOST_CASES:
                raise LabError(f"the log has over {MOST_CASES:,} distinct commands, which is the limit")
            try:
                meanings[key] = _meaning(sighting)
            except LabError as reason:
                meanings[key] = str(reason)
        if not sighting.search:
            calls[key] = 1 if isinstance(sighting.command.reader, RowFormat) else calls[key] + 1
    layers: dict[Case, Layer] = {}
    skipped: Counter[tuple[str, str]] = Counter()
    for key, meant in meanings.items():
        if isinstance(meant, str):
            skipped[key[0], meant] += calls[key]
        else:
            layers.setdefault(meant.layer, Layer(meant.layer, set(meant.guesses))).add(meant, calls[key])
    return list(layers.values()), [Skipped(*key, count) for key, count in skipped.items()]
