"""What is done about faulty work that is no ATen call. Each kind of work has its own search."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.machine import Machine


class ChangeToTry(NamedTuple):
    """A change that the program is to be run with."""

    change: Change
    why_no_luck: str = ""  # if set, one pass of the program proves the change, for this reason


@dataclass(frozen=True)
class WorkFindings:
    """What a search has learnt of a fault. A kind of work may have a subclass with more."""

    lines: tuple[str, ...] = ()  # of source, that the fault needs, each as file:number
    script: str = ""  # the text of repro.py, which has been seen to fail in a process of its own
    tensors: str = ""  # a file that the script needs beside it, as tensors.safetensors
    script_is_private: bool = False  # it has the user's source, so nothing that is shared may hold it

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as the answer's JSON has them."""
        return {name: value for name, value in vars(self).items() if name not in ("script", "tensors")}


class WorkSearch(ABC):
    """Narrows down a culprit of one kind of work, and finds the changes that may fix it."""

    def __init__(self, runs: WatchedRuns, machine: Machine, culprit: Culprit, run: ProgramRun) -> None:
        self.runs, self.machine, self.culprit, self.run = runs, machine, culprit, run
        self.found = WorkFindings()  # it is renewed as the search goes, so that a stop loses nothing

    @abstractmethod
    def changes(self) -> Generator[ChangeToTry]:
        """Yield the changes, the best first. The culprit may be wrong, or have crashed, hung or raised."""
