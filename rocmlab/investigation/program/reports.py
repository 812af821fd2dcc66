"""Reading what each Python of a program tells the lab through `worker/observe.py`, as it is written."""

from __future__ import annotations

import json
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocmlab.engine.exits import died_of
from rocmlab.engine.log import whole_lines_from

# A process that dies of one of these was asked to stop, and has not crashed. The last is Windows' Ctrl-C.
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE", "SIGQUIT", "0xC000013A")


class Reports:
    """Reads what the Pythons of one run report. `reports[name]` lists the values sent under that name.

    `on_page` is given each web page that the program has wanted to open.
    """

    def __init__(self, folder: Path, on_page: Callable[[str], None]) -> None:
        self._folder, self._on_page = folder, on_page
        self._offsets: defaultdict[Path, int] = defaultdict(int)
        self._received: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        # The id of each Python's real process, under that id and under the id of any that stands for it.
        self.pythons: dict[int, int] = {}
        self.open_ports: set[tuple[int, int]] = set()  # on which Python code listens, each after its process

    def read(self) -> None:
        """Take in the reports that have been written since the last call."""
        for path in sorted(self._folder.iterdir()):
            if path.stat().st_size > self._offsets[path]:
                for line in whole_lines_from(path, self._offsets[path]):
                    self._offsets[path] += len(line)
                    with suppress(ValueError):  # the disk was full
                        self._add(**json.loads(line))

    def _add(self, pid: int, **report: Any) -> None:
        if "started" in report:
            self.pythons.update(dict.fromkeys(filter(None, (pid, report.pop("started"))), pid))
        if "listens" in report:
            self.open_ports.add((pid, report["listens"][1]))
        self.open_ports.discard((pid, report.get("stops_listening", 0)))
        if "opens" in report:
            self._on_page(report["opens"])
        for name, value in report.items():
            self._received[name].append((pid, value))

    def __getitem__(self, name: str) -> list[Any]:
        return [value for _, value in self._received[name]]

    def senders(self, name: str) -> set[int]:
        """Return the processes that have sent anything under a name."""
        return {pid for pid, _ in self._received[name]}

    @property
    def main(self) -> int:
        """The id of the program's first process, or 0 before it has reported."""
        return next(iter(self.pythons.values()), 0)

    @property
    def ended_on_purpose(self) -> set[int]:
        """The processes that the program itself has signalled. A 0 among them stands for a whole group."""
        return {self.pythons.get(pid, pid) for pid in self["killed"]}

    @property
    def dead_children(self) -> dict[int, int]:
        """The status of each Python that crashed, or that something outside the program killed."""
        dead, on_purpose = {}, self.ended_on_purpose
        for child, status in self["child_ended"]:
            death, pid = died_of(status), self.pythons.get(child)
            killed_by_program = status == -getattr(signal, "SIGKILL", 9) and on_purpose & {pid, 0}
            if pid and death and death[0] not in _STOP_SIGNALS and not killed_by_program:
                dead[pid] = status
        return dead
