"""Reading where each rank of a distributed program stands. `worker/recorder/flight_recorder.py` writes it."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.worker.recorder.flight_recorder import SUFFIX

# What Gloo, NCCL and torch's watchdog say when another rank has gone, or has not come in time.
PEER_ERROR = re.compile(
    r"Connection (closed|reset) by peer|Timed out waiting \d+ms for (send|recv)|pair closure"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted|remote process exited"
    r"|retrieving ncclUniqueId"
)
# Every rank must give these the same number of elements. A gather's or a scatter's root gives more.
_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base", "_reduce_scatter_base")


@dataclass(frozen=True)
class Collective:
    """One rank's call of a collective. The ranks of a group must all make the same call under each number."""

    group: str  # torch's name for the process group
    members: tuple[int, ...]  # the ranks in that group
    backend: str
    number: int  # in that group, from 1
    name: str
    finished: bool
    time: float  # when it was called, by `time.time`
    line: str = ""  # this and `own_line` are as in a `Site`
    own_line: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()  # of its inputs
    dtypes: tuple[str, ...] = ()
    recorded: bool = True  # if not, it is known from the rank's stack alone

    @property
    def series(self) -> Hashable:
        """What the collectives have in common whose numbers can be compared."""
        return self.group, self.members, self.backend

    def differs_from(self, other: Collective) -> bool:
        """Return whether two ranks' calls under one number cannot work together."""
        if not (self.recorded and other.recorded):
            return False
        if self.name != other.name:
            return True
        sizes = {sum(map(math.prod, call.shapes)) for call in (self, other)}
        return self.name in _OF_ONE_SIZE and (len(sizes) > 1 or self.dtypes != other.dtypes)

    def to_dict(self) -> dict[str, Any]:
        """Return the collective as the answer's JSON has it."""
        names = ("name", "number", "backend", "group", "members", "shapes", "dtypes", "line", "own_line")
        return {name: getattr(self, name) for name in (*names, "finished")}


@dataclass(frozen=True)
class RankState:
    """Where one rank stands. Without a `time`, it has not said more than that it is a rank."""

    rank: int
    size: int = 0  # the number of ranks in its job
    pid: int = 0  # 0 for a rank that was never seen, such as one on another machine
    job: str = ""
    time: float = 0.0  # when it wrote this, by `time.time`
    collectives: tuple[Collective, ...] = ()  # the last of each group, the oldest first
    line: str = ""  # where it is, or where it ended; as in a `Site`
    own_line: str = ""
    in_torch: bool = False  # its innermost frame is torch's, so it may be waiting for its GPU
    function: str = ""  # of torch.distributed, if it is in one
    has_answered: bool = False  # it wrote this because the lab asked
    has_ended: bool = False  # or has destroyed its process group
    has_failed: bool = False  # it ended with an exception, or with a status other than 0
    error: str = ""  # that exception

    @property
    def error_name(self) -> str:
        """The class of its exception. Unlike the message, that holds none of the program's secrets."""
        return self.error.partition(":")[0]

    @property
    def waits_in(self) -> Collective | None:
        """The collective in which this rank waits for the others, or None.

        That is the oldest unfinished one. If the rank failed because another was gone, it may be the last.
        """
        unfinished = next((call for call in self.collectives if not call.finished), None)
        if self.collectives and PEER_ERROR.search(self.error):  # a collective that fails counts as finished
            return unfinished or self.collectives[-1]
        return None if self.has_failed else unfinished

    def calls_like(self, collective: Collective) -> dict[int, Collective]:
        """Return its last collectives of the same group and backend as this one, by their numbers."""
        return {call.number: call for call in self.collectives if call.series == collective.series}

    def has_called(self, collective: Collective) -> bool:
        """Return whether it has come as far as this collective of another rank."""
        return max(self.calls_like(collective), default=0) >= collective.number


def _collective_of(fields: dict[str, Any]) -> Collective:
    call = Collective(**fields)
    return replace(
        call, members=tuple(call.members), shapes=tuple(map(tuple, call.shapes)), dtypes=tuple(call.dtypes)
    )


def _state_of(fields: dict[str, Any]) -> RankState:
    collectives = sorted(map(_collective_of, fields.pop("collectives", ())), key=lambda call: call.time)
    return RankState(**fields, collectives=tuple(collectives))


class RankFiles:
    """Reads the files of one run's ranks, as they are written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._states: dict[Path, RankState] = {}
        self._versions: dict[Path, Hashable] = {}

    def read(self) -> None:
        """Take in the files that have changed."""
        for path in self._folder.glob(f"*{SUFFIX}"):
            with suppress(OSError, ValueError):  # Windows refuses a file while it is being replaced
                about = path.stat()
                if (version := (about.st_mtime_ns, about.st_size)) != self._versions.get(path):
                    self._states[path] = _state_of(json.loads(path.read_bytes()))
                    self._versions[path] = version

    @property
    def jobs(self) -> list[list[RankState]]:
        """The ranks of each job that has several, in order. Of a job that began anew, only its last start."""
        starts: defaultdict[tuple[str, int], defaultdict[int, list[RankState]]]
        starts = defaultdict(lambda: defaultdict(list))
        for _, state in sorted(self._states.items()):
            starts[state.job, state.size][state.rank].append(state)
        jobs = []
        for (_, size), by_rank in starts.items():
            most = max(map(len, by_rank.values()))
            latest = {rank: states[-1] for rank, states in by_rank.items() if len(states) == most}
            if size > 1:
                jobs.append([latest.get(rank, RankState(rank, size)) for rank in range(size)])
        return jobs
