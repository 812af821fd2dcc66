"""The runs that the public functions return. Each displays itself, and gives its results as a table."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmlab.engine.saving import Output
from rocmlab.investigation.analysis.workload import call_count, ranked
from rocmlab.model.codec import encode
from rocmlab.model.record import RunRecord, is_captured
from rocmlab.views.as_markdown import fenced
from rocmlab.views.document import Document, Documented
from rocmlab.views.frame import ranking_frame, run_frame
from rocmlab.views.ranking import ranking_document
from rocmlab.views.redaction import redactor_for
from rocmlab.views.run import run_document

if TYPE_CHECKING:
    import pandas

    from rocmlab.diagnosis.diagnose import Diagnosis
    from rocmlab.diagnosis.library_commands.layers import SkippedCommand
    from rocmlab.investigation.sweeps import SweptProgram


class Run(RunRecord, Documented):
    """A set of results, with `state`, `results`, `findings`, `serious`, `machine`, `frame` and `save`."""

    @classmethod
    def of(cls, record: RunRecord) -> Run:
        """Return a bare record as a run that displays itself."""
        return cls(**{part.name: getattr(record, part.name) for part in fields(RunRecord)})

    @property
    def frame(self) -> pandas.DataFrame:
        """A table with one row for each case."""
        return run_frame(self.results)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write it as a run file, which `rocmlab.load` and the commands read."""
        Output(Path(path), overwrite).save(self)

    def document(self) -> Document:
        return run_document(self)


@dataclass(frozen=True, repr=False)
class ProgramSweep(Run):
    """A run of the user's program. Unlike its file, it knows what the caller chose to start."""

    _swept: SweptProgram = field(kw_only=True, compare=False)


class Ranking(Run):
    """A run whose cases have counts. Its `frame` is in order of total time."""

    @property
    def frame(self) -> pandas.DataFrame:
        """A table with one row for each case, with `count`, `total_us` and the calling `line`."""
        return ranking_frame(self.results)

    def document(self) -> Document:
        return ranking_document(self)


@dataclass(frozen=True, repr=False)
class Capture(Ranking):
    """A run, and how its script ended. A failure is its last result too."""

    failure: str = ""  # error, crash or timeout, if the script failed
    status: int | None = None  # its exit status; None if rocmlab stopped it
    stderr: str = ""
    diagnosis: Diagnosis | None = None  # of `stderr`, if the script failed in a known way


@dataclass(frozen=True, repr=False)
class Replay(Ranking):
    """A run of a log's cases, and the commands that were `skipped`."""

    skipped: tuple[SkippedCommand, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return what `rocmlab replay --json` prints: its listing in the order of time, with the results."""
        from rocmlab.views.replay import Listing

        results = ranked(self.results)
        cases, counts = tuple(result.case for result in results), tuple(map(call_count, results))
        listing = Listing(cases, counts, self.skipped, self.notes)
        return {**listing.to_dict(), "results": encode(results), "state": self.state}


@dataclass(frozen=True, repr=False)
class Study(Run):
    """A run that shows itself as the study that it belongs to. `text` is that for pasting."""

    _read: Callable[[RunRecord], Document] = field(kw_only=True, compare=False)

    @property
    def text(self) -> str:
        """The study as one fenced block, which reads the same in a terminal and in a pull request."""
        return fenced(redactor_for(self)(self.document().text()))

    def document(self) -> Document:
        return self._read(self)


def as_run(record: RunRecord) -> Run:
    """Return a record as a run. A saved capture or replay opens as its ranking."""
    is_counted = all("count" in result.details or is_captured(result) for result in record.results)
    return Ranking.of(record) if record.results and is_counted else Run.of(record)
