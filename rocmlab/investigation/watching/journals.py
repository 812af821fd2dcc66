"""Reading what each process's recorder writes, as it is written."""

from __future__ import annotations

import json
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmlab.investigation.capture.journal import Journal
from rocmlab.model.site import Site
from rocmlab.worker.recorder import journal as j
from rocmlab.worker.search import may_search

Event = dict[str, Any]
_KINDS = ("call", "step", "judged", "origin", "raised", "noticed", "enough", "process")


@dataclass(frozen=True)
class Busy:
    """A thread inside the recorder."""

    process: Process
    call: int
    step: int
    doing: int
    since: float  # by `time.monotonic`

    @property
    def is_collective(self) -> bool:
        return "c10d" in self.process.calls.get(self.call, {}).get("function", "")


@dataclass(frozen=True)
class Wait:
    """A call that has not returned."""

    since: float  # by `time.monotonic`
    searches: bool  # it is the first of its shape, and MIOpen may be timing its kernels for that


def _reaches_miopen(name: str, device: str, axes: Mapping[str, Any]) -> bool:
    return may_search(name) and device.startswith("cuda") and bool(axes.get("vendor", True))


class Process:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.events: defaultdict[str, list[Event]] = defaultdict(list)
        self.calls: dict[int, Event] = {}
        self.steps: dict[int, Event] = {}
        self.cases = Journal()  # capture's
        self.numbers = array("d", bytes(8 * j.SIZE))
        self._busy: dict[tuple[float, ...], Busy] = {}

    @property
    def rank(self) -> str:
        return str(next((event["rank"] for event in self.events["process"]), ""))

    def site(self, step: int) -> Site:
        *texts, layers = self.steps[step]["site"]
        return Site(*texts, tuple(layers))  # type: ignore[call-arg]

    def of_call(self, call: int, field: int) -> float:
        return self.numbers[j.DISTINCT + j.ONE_CALL * call + field]

    def of_step(self, step: int, field: int) -> float:
        return self.numbers[j.STEPS + j.ONE_STEP * step + field]

    @property
    def busy(self) -> list[Busy]:
        """A call that the events do not name yet has not begun, though its inputs may be being read."""
        return [
            one
            for one in self._busy.values()
            if one.doing == j.JUDGING or (one.call in self.calls and one.step in self.steps)
        ]

    @property
    def waits(self) -> Iterator[Wait]:
        searches = any(event["searches"] for event in self.events["process"])
        for call in self.cases.open_calls.values():
            entry = call.entry if searches and call.is_first else None
            yield Wait(call.began, bool(entry and _reaches_miopen(entry.op, entry.device, entry.axes)))
        for busy in self.busy:
            first = searches and busy.doing == j.CALLING and self.of_call(busy.call, j.COUNT) == 1
            told = self.calls.get(busy.call, {})
            yield Wait(busy.since, first and _reaches_miopen(told["function"], told["device"], told["case"]))

    def read(self) -> bool:
        """Take in what is new, and say whether there was any."""
        before = self.numbers[j.CALLS]
        with self._path.with_suffix(".numbers").open("rb") as file:
            file.readinto(memoryview(self.numbers))
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            event = json.loads(line)
            if kind := next((kind for kind in _KINDS if kind in event), ""):
                numbered = {"call": self.calls, "step": self.steps}.get(kind)
                self.events[kind].append(event) if numbered is None else numbered.update({event[kind]: event})
            else:
                self.cases.apply(event)
        slots = (tuple(self.numbers[at : at + j.THREAD]) for at in range(j.THREADS, j.DISTINCT, j.THREAD))
        self._busy = {
            slot: self._busy.get(slot)
            or Busy(self, int(slot[j.CALL]), int(slot[j.STEP]), int(slot[j.DOING]), time.monotonic())
            for slot in slots
            if slot[j.DOING] != j.IDLE
        }
        return bool(lines) or before != self.numbers[j.CALLS]


class Journals:
    """Of one run. The processes are in the order of their first calls."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, Process] = {}

    def __iter__(self) -> Iterator[Process]:
        return iter(self._known.values())

    def read(self) -> bool:
        for path in sorted(set(self._folder.glob("*.events")) - set(self._known)):
            self._known[path] = Process(path)
        return any([process.read() for process in self])  # noqa: C419  # each must read

    def events(self, kind: str) -> list[tuple[Process, Event]]:
        found = [(process, event) for process in self for event in process.events[kind]]
        return sorted(found, key=lambda pair: pair[1].get("time", 0))

    @property
    def calls(self) -> int:
        return int(sum(process.numbers[j.CALLS] for process in self))

    @property
    def noticed(self) -> set[str]:
        return {event["noticed"] for _, event in self.events("noticed")}

    @property
    def cases(self) -> Journal:
        return next((process.cases for process in self if process.cases.entries), Journal())

    @property
    def busy(self) -> list[Busy]:
        """The oldest first. A rank that waits for the others is not the one at fault."""
        found = [one for process in self for one in process.busy]
        return sorted(found, key=lambda one: (one.is_collective, one.since))

    @property
    def waits(self) -> list[Wait]:
        return [wait for process in self for wait in process.waits]

    def passes(self, site: Site, backward: bool) -> int:
        """How often every process that has been at this site has been there."""
        counts = [
            max((process.of_step(step, j.COUNT) for step in steps), default=0)
            for process in self
            for steps in [
                [
                    n
                    for n, one in process.steps.items()
                    if one["backward"] == backward
                    and (one["site"][0], one["site"][2]) == (site.line, site.module)
                ]
            ]
        ]
        return int(min(filter(None, counts), default=0))
