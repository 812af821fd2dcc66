"""Reading what each process's recorder writes, as it is written."""

from __future__ import annotations

import json
import time
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from rocmlab.engine.log import whole_lines_from
from rocmlab.engine.supervisor import is_alive
from rocmlab.investigation.recording.capture_journal import Journal
from rocmlab.model.site import Site
from rocmlab.worker.miopen_search import may_search
from rocmlab.worker.recorder import journal as j

Event = dict[str, Any]
_KINDS = ("call", "step", "judged", "origin", "raised", "invalid", "noticed", "enough", "process")
_CASTS = ("aten._to_copy", "aten.copy_", "aten.clone")  # a change adds and removes these


@dataclass(frozen=True)
class Busy:
    """A thread inside the recorder."""

    process: Process
    call: int
    step: int
    doing: int
    thread: int
    since: float  # by `time.monotonic`

    @property
    def function(self) -> str:
        return str(self.process.steps.get(self.step, {}).get("function", ""))

    @property
    def is_collective(self) -> bool:
        return "c10d" in self.function

    @property
    def on_gpu(self) -> bool:
        if self.doing == j.OUTSIDE:
            return self.process.used_gpu
        return str(self.process.calls.get(self.call, {}).get("device")).startswith("cuda")


@dataclass(frozen=True)
class Wait:
    """A call that has not returned."""

    since: float  # by `time.monotonic`
    searches: bool  # it is the first of its shape, and MIOpen may be timing its kernels for that
    first: bool = False  # of its shape, so a library may be building its kernel
    foreign: bool = False  # it is no operator of PyTorch's
    invalid: bool = False  # its input is one that the kernel refuses


def _reaches_miopen(name: str, device: str, axes: Mapping[str, Any]) -> bool:
    return may_search(name) and device.startswith("cuda") and bool(axes.get("vendor", True))


def is_foreign(function: str) -> bool:
    """Return whether a step's function is another library's: no ATen operator, and no collective."""
    return not function.startswith("aten.") and "c10d" not in function


def _numbers(file: BinaryIO, start: int, count: int) -> array[float]:
    numbers = array("d", bytes(8 * count))
    file.seek(8 * start)
    file.readinto(memoryview(numbers))  # type: ignore[attr-defined]
    return numbers


class Process:
    """One process's journal. Only the numbers that it has used are held."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.pid = int(path.stem.partition("-")[2])
        self.events: defaultdict[str, list[Event]] = defaultdict(list)
        self.calls: dict[int, Event] = {}
        self.steps: dict[int, Event] = {}
        self.cases = Journal()  # capture's
        self.header = array("d", bytes(8 * j.THREADS))
        self._of_calls = self._of_steps = array("d")
        self._busy: dict[tuple[float, ...], Busy] = {}
        self.ended = False
        self.stands_for = 1  # processes, if others that did the same have been added to it

    @property
    def rank(self) -> str:
        return str(next((event["rank"] for event in self.events["process"]), ""))

    @property
    def used_gpu(self) -> bool:
        return any(call["device"].startswith("cuda") for call in self.calls.values())

    def site(self, step: int) -> Site:
        *texts, layers = self.steps[step]["site"]
        return Site(*texts, tuple(layers))  # type: ignore[call-arg]

    def of_call(self, call: int, field: int) -> float:
        return self._of_calls[j.ONE_CALL * call + field]

    def of_step(self, step: int, field: int) -> float:
        return self._of_steps[j.ONE_STEP * step + field]

    @property
    def busy(self) -> list[Busy]:
        """A call that the events do not name yet has not begun, though its inputs may be being read."""
        return [
            one
            for one in self._busy.values()
            if one.doing == j.JUDGING
            or (one.step in self.steps and (one.doing == j.OUTSIDE or one.call in self.calls))
        ]

    @property
    def waits(self) -> Iterator[Wait]:
        searches = any(event["searches"] for event in self.events["process"])
        for call in self.cases.open_calls.values():
            entry = call.entry if searches and call.is_first else None
            yield Wait(
                call.began, bool(entry and _reaches_miopen(entry.op, entry.device, entry.axes)), call.is_first
            )
        for busy in self.busy:
            if busy.doing == j.OUTSIDE:
                yield Wait(busy.since, False, self.of_step(busy.step, j.COUNT) == 1, foreign=True)
            elif busy.doing == j.CALLING:
                told, first = self.calls[busy.call], self.of_call(busy.call, j.COUNT) == 1
                searching = (
                    first and searches and _reaches_miopen(told["function"], told["device"], told["case"])
                )
                yield Wait(busy.since, searching, first, is_foreign(told["function"]))
            else:
                yield Wait(busy.since, False, invalid=busy.doing == j.INVALID)

    def _read_events(self) -> bool:
        lines = whole_lines_from(self._path, self._offset)
        for line in lines:
            self._offset += len(line)
            event = json.loads(line)
            if kind := next((kind for kind in _KINDS if kind in event), ""):
                numbered = {"call": self.calls, "step": self.steps}.get(kind)
                self.events[kind].append(event) if numbered is None else numbered.update({event[kind]: event})
            else:
                self.cases.apply(event)
        return bool(lines)

    def read(self) -> bool:
        """Take in what is new, and say whether there was any."""
        before = self.header[j.CALLS]
        with self._path.with_suffix(".numbers").open("rb") as file:
            front = _numbers(file, 0, j.DISTINCT)
            news = self._read_events()
            self._of_calls = _numbers(file, j.DISTINCT, j.ONE_CALL * (max(self.calls, default=0) + 1))
            self._of_steps = _numbers(file, j.STEPS, j.ONE_STEP * (max(self.steps, default=0) + 1))
        self.header = front[: j.THREADS]
        slots = (tuple(front[at : at + j.THREAD]) for at in range(j.THREADS, j.DISTINCT, j.THREAD))
        self._busy = {
            slot: self._busy.get(slot)
            or Busy(
                self, *(int(slot[field]) for field in (j.CALL, j.STEP, j.DOING, j.IDENT)), time.monotonic()
            )  # type: ignore[call-arg]
            for slot in slots
            if slot[j.DOING] != j.IDLE and not self.header[j.LOST]
        }
        return news or before != self.header[j.CALLS]

    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return is_alive(psutil.Process(self.pid))
        return False

    def retire(self) -> None:
        """Delete the files of a process that has ended, and whose journal has been read."""
        self.ended = True
        for path in (self._path, self._path.with_suffix(".numbers")):
            with suppress(OSError):
                path.unlink()

    @property
    def likeness(self) -> Hashable:
        """A key that processes share if they made the same calls. None for one with anything to report."""
        eventful = any(self.events[kind] for kind in ("origin", "raised", "invalid", "noticed", "enough"))
        unsound = any(event["judged"] not in ("pass", "not judged") for event in self.events["judged"])
        if eventful or unsound or self.busy or self.cases.entries or self.header[j.LOST]:
            return None
        return json.dumps([self.rank, [call["name"] for call in self.calls.values()], self.steps])

    def add(self, other: Process) -> None:
        """Count the calls of a process with the same likeness as this one's."""
        self.stands_for += 1
        self.header[j.CALLS] += other.header[j.CALLS]
        for at in range(j.COUNT, len(self._of_calls), j.ONE_CALL):
            self._of_calls[at] += other._of_calls[at]


class Journals:
    """Of one run. The processes are in the order of their first calls."""

    def __init__(self, folder: Path, watched: bool = True) -> None:
        self.folder, self.watched = folder, watched
        self._known: dict[Path, Process] = {}
        self._running: dict[Path, Process] = {}
        self._ended: dict[Hashable, Process] = {}  # by likeness
        self._no_room = False

    def __iter__(self) -> Iterator[Process]:
        return iter(self._known.values())

    def read(self, retire: bool = False) -> bool:
        """Take in what is new, and say whether there was any.

        With `retire`, a process that has ended is read no more. A data loader starts thousands.
        """
        if not self.watched:
            return False
        self._no_room = (self.folder / j.NO_ROOM).exists()
        for path in sorted(self.folder.glob("*.events")):
            if path not in self._known:
                self._known[path] = self._running[path] = Process(path)
        news = False
        for path, process in list(self._running.items()):
            ended = retire and not process.is_running()
            news |= process.read()
            if ended:
                self._retire(path, process)
        return news

    def _retire(self, path: Path, process: Process) -> None:
        process.retire()
        del self._running[path]
        likeness = None if path.exists() else process.likeness
        if likeness and (twin := self._ended.setdefault(likeness, process)) is not process:
            twin.add(process)
            del self._known[path]

    def events(self, kind: str) -> list[tuple[Process, Event]]:
        found = [(process, event) for process in self for event in process.events[kind]]
        return sorted(found, key=lambda pair: pair[1].get("time", 0))

    def first_kernel_error(self) -> str:
        """Return the first exception that a kernel raised on valid input, or nothing."""
        return next((event["raised"] for _, event in self.events("raised") if event["blame"] == "kernel"), "")

    @property
    def calls(self) -> int:
        return int(sum(process.header[j.CALLS] for process in self))

    @property
    def lost(self) -> bool:
        """Whether a process found no room for its journal."""
        return self._no_room or any(process.header[j.LOST] for process in self)

    @property
    def used_gpu(self) -> bool:
        return any(process.used_gpu for process in self)

    @property
    def noticed(self) -> set[str]:
        return {event["noticed"] for _, event in self.events("noticed")}

    @property
    def cases(self) -> Journal:
        return next((process.cases for process in self if process.cases.entries), Journal())

    @property
    def busy(self) -> list[Busy]:
        """The calls in flight, the likeliest cause of a crash or a hang first.

        That is the oldest. But a rank that waits for the others is not at fault, nor an extension for a call
        in it.
        """
        found = [one for process in self for one in process.busy]
        return sorted(found, key=lambda one: (one.is_collective, one.doing == j.OUTSIDE, one.since))

    @property
    def live_calls(self) -> list[Busy]:
        """The calls in flight in the processes that still run, since only those can hang."""
        return [busy for busy in self.busy if not busy.process.ended]

    @property
    def waits(self) -> list[Wait]:
        return [wait for process in self._running.values() for wait in process.waits]

    def _steps_at(self, process: Process, site: Site, backward: bool) -> Iterator[int]:
        for number, step in process.steps.items():
            if (step["backward"], step["site"][0], step["site"][2]) == (backward, site.line, site.module):
                yield number

    def passes(self, site: Site, backward: bool) -> int:
        """Return how often every process that has been at this site has been there."""
        counts = (
            max(
                (process.of_step(step, j.COUNT) for step in self._steps_at(process, site, backward)),
                default=0,
            )
            for process in self
        )
        return int(min(filter(None, counts), default=0))

    def peak(self, site: Site, backward: bool) -> float:
        """Return the largest finite value that a call at this site has given."""
        peaks = (
            process.of_step(step, j.PEAK)
            for process in self
            for step in self._steps_at(process, site, backward)
        )
        return max(peaks, default=0.0)

    def _computing_steps(self) -> list[tuple[Process, int]]:
        steps = ((process, number, step) for process in self for number, step in process.steps.items())
        return [
            (process, number) for process, number, step in steps if not step["function"].startswith(_CASTS)
        ]

    @property
    def work(self) -> int:
        """The number of calls that compute something."""
        return int(sum(process.of_step(step, j.COUNT) for process, step in self._computing_steps()))

    def covers(self, other: Journals) -> bool:
        """Return whether this run has done another's work: as many calls, or its last place as often."""
        for process, step in other._computing_steps()[-1:]:
            place = process.site(step), process.steps[step]["backward"]
            if self.passes(*place) >= other.passes(*place) > 0:
                return True
        return self.work >= other.work
