"""Reading what each process's recorder writes, as it is written.

`worker/recorder/journal.py` describes the two files, and lists the events.
"""

from __future__ import annotations

import json
import time
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil

from rocmlab.engine.log import whole_lines_from
from rocmlab.engine.supervisor import is_alive
from rocmlab.model.call import Site
from rocmlab.model.work_kinds import COMPILED, CUSTOM
from rocmlab.worker.miopen_search import may_search
from rocmlab.worker.recorder import journal

Event = dict[str, Any]
_WORTH_REPORTING = ("origin", "raised", "invalid", "stray", "noticed", "enough", "ranked")  # kinds of events
_CASTS = ("aten._to_copy", "aten.copy_", "aten.clone")  # a change adds and removes these


@dataclass(frozen=True)
class BusyThread:
    """A thread that is inside the recorder, with the call that it is at."""

    process: ProcessJournal
    call: int
    step: int
    doing: int  # one of the journal's constants, such as CALLING
    thread: int
    since: float  # by `time.monotonic`

    @property
    def function(self) -> str:
        """The name of the function that it calls."""
        return str(self.process.steps.get(self.step, {}).get("function", ""))

    @property
    def is_collective(self) -> bool:
        """Whether its call needs the other ranks."""
        return "c10d" in self.function

    @property
    def on_gpu(self) -> bool:
        """Whether its call runs on a GPU. Work outside ATen is taken to, if the process has used one."""
        if self.doing == journal.OUTSIDE:
            return self.process.used_gpu
        return str(self.process.calls.get(self.call, {}).get("device")).startswith("cuda")


@dataclass(frozen=True)
class UnfinishedCall:
    """A call that has not returned, with what may excuse a long wait for it."""

    since: float  # by `time.monotonic`
    searches: bool  # it is the first of its shape, and MIOpen may be timing its kernels for that
    first: bool = False  # of its shape, so a library may be building its kernel
    foreign: bool = False  # it is no operator of PyTorch's
    invalid: bool = False  # its input is one that the kernel refuses


class CallFigures(NamedTuple):
    """How often a distinct call was made, and the seconds in its first run and in all later ones."""

    made: int
    first_s: float
    later_s: float  # worked out from those that were timed
    untimed: int  # later ones that were not


def _reaches_miopen(name: str, device: str, axes: Mapping[str, Any]) -> bool:
    return may_search(name) and device.startswith("cuda") and bool(axes.get("vendor", True))


def is_foreign(function: str) -> bool:
    """Return whether a step's function is another library's: no ATen operator, and no collective."""
    return not function.startswith("aten.") and "c10d" not in function


def work_kind(step: Event) -> str:
    """Return the kind of a step's work, or nothing for an ATen call."""
    return str(step.get("work") or (CUSTOM if is_foreign(step["function"]) else ""))


def work_owner(step: Event) -> str:
    """Return whose code a step runs, or nothing for PyTorch's own."""
    return str(step.get("owner", step["function"].partition(".")[0] if work_kind(step) else ""))


def _read_numbers(file: BinaryIO, start: int, count: int) -> array[float]:
    numbers = array("d", bytes(8 * count))
    file.seek(8 * start)
    file.readinto(memoryview(numbers))  # type: ignore[attr-defined]
    return numbers


class ProcessJournal:
    """One process's journal. Only the numbers that it has used are held."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.pid = int(path.stem.partition("-")[2])
        self.calls: dict[int, Event] = {}
        self.steps: dict[int, Event] = {}
        # In a capture, for each case: how many of its calls each line has made.
        self.case_lines: defaultdict[int, dict[str, int]] = defaultdict(dict)
        self.events: defaultdict[str, list[Event]] = defaultdict(list)  # all the others, by their kind
        self.header = array("d", bytes(8 * journal.THREADS))
        self._call_numbers = self._step_numbers = array("d")
        self._busy: dict[tuple[float, ...], BusyThread] = {}
        self.ended = False
        self.stands_for = 1  # processes, if others that did the same have been added to it

    @property
    def rank(self) -> str:
        """Its rank in a distributed program, or nothing."""
        return str(next((event["rank"] for event in self.events["process"]), ""))

    @property
    def used_gpu(self) -> bool:
        """Whether it has made a call on a GPU."""
        return any(call["device"].startswith("cuda") for call in self.calls.values())

    def site(self, step: int) -> Site:
        """Return where in the program a step is."""
        site = Site(*self.steps[step]["site"])
        return site._replace(layers=tuple(site.layers))

    def of_call(self, call: int, field: int) -> float:
        """Return one of a distinct call's numbers, such as its COUNT."""
        return self._call_numbers[journal.ONE_CALL * call + field]

    def of_step(self, step: int, field: int) -> float:
        """Return one of a step's numbers, such as its PEAK."""
        return self._step_numbers[journal.ONE_STEP * step + field]

    def call_figures(self, call: int) -> CallFigures:
        """Return a distinct call's count and times."""
        count, first_s, timed, timed_s = (self.of_call(call, field) for field in range(journal.ONE_CALL))
        later_s = timed_s * max(0, count - 1) / timed if timed else 0.0
        return CallFigures(int(count), first_s, later_s, int(max(0, count - 1 - timed)))

    def _has_begun(self, busy: BusyThread) -> bool:
        """Return False for a call that the events do not name yet, unless its inputs are being read."""
        if busy.doing == journal.JUDGING:
            return True
        return busy.step in self.steps and (busy.doing == journal.OUTSIDE or busy.call in self.calls)

    @property
    def busy(self) -> list[BusyThread]:
        """Its threads that are inside the recorder."""
        return [busy for busy in self._busy.values() if self._has_begun(busy)]

    @property
    def waits(self) -> Iterator[UnfinishedCall]:
        """The calls of those threads."""
        can_search = any(event["searches"] for event in self.events["process"])
        for busy in self.busy:
            if busy.doing == journal.OUTSIDE:
                yield UnfinishedCall(
                    busy.since, False, self.of_step(busy.step, journal.COUNT) == 1, foreign=True
                )
            elif busy.doing == journal.CALLING:
                call, is_first = self.calls[busy.call], self.of_call(busy.call, journal.COUNT) == 1
                searches = (
                    is_first
                    and can_search
                    and _reaches_miopen(call["function"], call["device"], call["case"])
                )
                yield UnfinishedCall(busy.since, searches, is_first, is_foreign(call["function"]))
            else:
                yield UnfinishedCall(busy.since, False, invalid=busy.doing == journal.INVALID)

    def _read_events(self) -> bool:
        lines = whole_lines_from(self._path, self._offset)
        for line in lines:
            self._offset += len(line)
            event = json.loads(line)
            kind = next(iter(event))
            if kind == "call":
                self.calls[event[kind]] = event
            elif kind == "step":
                self.steps[event[kind]] = event
            elif kind == "called":
                self.case_lines[event[kind]][event["line"]] = event["count"]
            else:
                self.events[kind].append(event)
        return bool(lines)

    def _busy_thread(self, slot: tuple[float, ...]) -> BusyThread:
        call, step, doing, thread = (
            int(slot[field]) for field in (journal.CALL, journal.STEP, journal.DOING, journal.IDENT)
        )
        return BusyThread(self, call, step, doing, thread, time.monotonic())

    def read(self) -> bool:
        """Take in what is new, and return whether there was any."""
        calls_before = self.header[journal.CALLS]
        with self._path.with_suffix(".numbers").open("rb") as file:
            front = _read_numbers(file, 0, journal.DISTINCT)
            has_news = self._read_events()
            self._call_numbers = _read_numbers(
                file, journal.DISTINCT, journal.ONE_CALL * (max(self.calls, default=0) + 1)
            )
            self._step_numbers = _read_numbers(
                file, journal.STEPS, journal.ONE_STEP * (max(self.steps, default=0) + 1)
            )
        self.header = front[: journal.THREADS]
        slots = (
            tuple(front[at : at + journal.THREAD])
            for at in range(journal.THREADS, journal.DISTINCT, journal.THREAD)
        )
        if calls_before != self.header[journal.CALLS]:  # work inside which calls are made does not hang
            self._busy = {
                slot: busy
                for slot, busy in self._busy.items()
                if self.steps.get(busy.step, {}).get("work") != COMPILED
            }
        self._busy = {
            slot: self._busy.get(slot) or self._busy_thread(slot)  # one that has not moved keeps its time
            for slot in slots
            if slot[journal.DOING] != journal.IDLE and not self.header[journal.LOST]
        }
        return has_news or calls_before != self.header[journal.CALLS]

    def is_running(self) -> bool:
        """Return whether its process is still alive."""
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
        is_eventful = any(self.events[kind] for kind in _WORTH_REPORTING)
        has_finding = any(event["judged"] not in ("pass", "not judged") for event in self.events["judged"])
        if is_eventful or has_finding or self.busy or self.header[journal.LOST]:
            return None
        return json.dumps([self.rank, [call["name"] for call in self.calls.values()], self.steps])

    def add(self, other: ProcessJournal) -> None:
        """Count the calls of a process with the same likeness as this one's."""
        self.stands_for += 1
        self.header[journal.CALLS] += other.header[journal.CALLS]
        for at in range(journal.COUNT, len(self._call_numbers), journal.ONE_CALL):
            self._call_numbers[at] += other._call_numbers[at]


class Journals:
    """The journals of one run's processes, in the order of their first calls."""

    def __init__(self, folder: Path, watched: bool = True) -> None:
        self.folder, self.watched = folder, watched
        self._known: dict[Path, ProcessJournal] = {}
        self._running: dict[Path, ProcessJournal] = {}
        self._ended: dict[Hashable, ProcessJournal] = {}  # by likeness
        self._no_room = False
        self.held_up: set[int] = set()  # processes that wait for another rank, whose calls are not what hangs

    def __iter__(self) -> Iterator[ProcessJournal]:
        return iter(self._known.values())

    def read(self, retire: bool = False) -> bool:
        """Take in what is new, and return whether there was any.

        With `retire`, a process that has ended is read no more. A data loader starts thousands.
        """
        if not self.watched:
            return False
        self._no_room = (self.folder / journal.NO_ROOM).exists()
        for path in sorted(self.folder.glob("*.events")):
            if path not in self._known:
                self._known[path] = self._running[path] = ProcessJournal(path)
        has_news = False
        for path, process in list(self._running.items()):
            ended = retire and not process.is_running()
            has_news |= process.read()
            if ended:
                self._retire(path, process)
        return has_news

    def _retire(self, path: Path, process: ProcessJournal) -> None:
        """Stop reading an ended process, and fold it into an earlier one that did just the same."""
        process.retire()
        del self._running[path]
        likeness = None if path.exists() else process.likeness
        if likeness and (twin := self._ended.setdefault(likeness, process)) is not process:
            twin.add(process)
            del self._known[path]

    def events(self, kind: str) -> list[tuple[ProcessJournal, Event]]:
        """Return every process's events of one kind, the earliest first."""
        pairs = [(process, event) for process in self for event in process.events[kind]]
        return sorted(pairs, key=lambda pair: pair[1].get("time", 0))

    def first_kernel_error(self) -> str:
        """Return the first exception that a kernel raised on valid input, or nothing."""
        return next((event["raised"] for _, event in self.events("raised") if event["blame"] == "kernel"), "")

    @property
    def calls(self) -> int:
        """The number of calls in all processes."""
        return int(sum(process.header[journal.CALLS] for process in self))

    @property
    def lost(self) -> bool:
        """Whether a process found no room for its journal."""
        return self._no_room or any(process.header[journal.LOST] for process in self)

    @property
    def used_gpu(self) -> bool:
        """Whether any process has made a call on a GPU."""
        return any(process.used_gpu for process in self)

    @property
    def noticed(self) -> set[str]:
        """The kinds of things that were noticed about the program as a whole."""
        return {event["noticed"] for _, event in self.events("noticed")}

    @property
    def busy_threads(self) -> list[BusyThread]:
        """The calls in flight, the likeliest cause of a crash or a hang first.

        That is the oldest. But a rank that waits for the others is not at fault, nor an extension for a call
        in it.
        """
        threads = [busy for process in self for busy in process.busy]
        return sorted(
            threads, key=lambda busy: (busy.is_collective, busy.doing == journal.OUTSIDE, busy.since)
        )

    @property
    def live_calls(self) -> list[BusyThread]:
        """The calls in flight in the processes that still run, since only those can hang."""
        return [
            busy for busy in self.busy_threads if not (busy.process.ended or busy.process.pid in self.held_up)
        ]

    @property
    def unfinished_calls(self) -> list[UnfinishedCall]:
        """The unfinished calls of the processes that are still read."""
        processes = (process for process in self._running.values() if process.pid not in self.held_up)
        return [wait for process in processes for wait in process.waits]

    def _steps_at(self, process: ProcessJournal, site: Site, backward: bool) -> Iterator[int]:
        for number, step in process.steps.items():
            if (step["backward"], step["site"][0], step["site"][2]) == (backward, site.line, site.module):
                yield number

    def passes(self, site: Site, backward: bool) -> int:
        """Return how often every process that has been at this site has been there."""
        counts = []
        for process in self:
            steps = self._steps_at(process, site, backward)
            counts.append(max((process.of_step(step, journal.COUNT) for step in steps), default=0))
        return int(min(filter(None, counts), default=0))

    def peak(self, site: Site, backward: bool) -> float:
        """Return the largest finite value that a call at this site has given."""
        peaks = (
            process.of_step(step, journal.PEAK)
            for process in self
            for step in self._steps_at(process, site, backward)
        )
        return max(peaks, default=0.0)

    def _computing_steps(self) -> list[tuple[ProcessJournal, int]]:
        steps = ((process, number, step) for process in self for number, step in process.steps.items())
        return [
            (process, number) for process, number, step in steps if not step["function"].startswith(_CASTS)
        ]

    @property
    def work(self) -> int:
        """The number of calls that compute something."""
        return int(sum(process.of_step(step, journal.COUNT) for process, step in self._computing_steps()))

    def covers(self, other: Journals) -> bool:
        """Return whether this run has done another's work: as many calls, or its last place as often."""
        for process, step in other._computing_steps()[-1:]:
            place = process.site(step), process.steps[step]["backward"]
            if self.passes(*place) >= other.passes(*place) > 0:
                return True
        return self.work >= other.work
