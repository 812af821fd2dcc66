"""Saving a run as it goes, and continuing one."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from rocmlab.engine import outputs, runfile
from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option

# What a verdict depends on, as a reader names it. Not the system's release, which a reboot can change.
_BUILD = {
    "device_name": "the device",
    "executable": "the Python",
    "python": "Python's version",
    "torch": "torch",
    "torch_commit": "torch's commit",
    "vendor_library": "the GPU's library",
}


class Output:
    """Where a run is saved, if anywhere.

    A path that cannot be written is refused at once. Inside `with`, it is this command's alone.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        resume: bool = False,
        *,
        resumable: bool = True,
    ) -> None:
        """Check the path. `resumable` says whether the command has --resume."""
        if resume and not path:
            raise LabError(f"{spell_option('resume')} needs {spell_option('out')}, the run file to continue")
        if resume and overwrite:
            raise LabError(f"pass either {spell_option('resume')} or {spell_option('overwrite')}, not both")
        self.path = Path(path) if path else None
        self._replaces, self._resume, self._resumable = overwrite or resume, resume, resumable
        self._held: list[ExitStack] = []
        with self:
            pass

    def __enter__(self) -> Output:
        stack = ExitStack()
        if self.path and not self._held:
            self.path = stack.enter_context(outputs.claim(self.path, self._replaces))
        self._held.append(stack)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.pop().close()

    @property
    def advice(self) -> str:
        """What to add to an error that cuts the run short."""
        more = f", and {spell_option('resume')} continues from them" if self._resumable else ""
        return f"; {self.path} keeps the finished results{more}" if self.path else ""

    def run_to_continue(self) -> runfile.StoredRun | None:
        """Return the stored run, if this output resumes one."""
        if self._resume and self.path and self.path.is_file() and self.path.stat().st_size:
            return runfile.read_stored(self.path, to_continue=True)
        return None

    def save(self, run: RunRecord) -> None:
        """Write a whole run in place of the file."""
        with self:
            if self.path:
                outputs.write_whole(self.path, runfile.content(run))
                with suppress(OSError):
                    runfile.in_flight_path(self.path).unlink()


def save_under_free_name(name: str, run: RunRecord) -> Path:
    """Save a run whose name nobody chose, such as a button's, and return its path. It replaces nothing."""
    path = outputs.free_name(Path(name))
    Output(path).save(run)
    return path


def _build_changes(old: Machine, new: Machine) -> Iterator[str]:
    """Yield a clause for each difference between two machines that a verdict may depend on."""
    for trait, name in _BUILD.items():
        then, now = getattr(old, trait), getattr(new, trait)
        if then != now:
            yield f"{name} was {then or 'unknown'}, and is now {now or 'unknown'}"
    for name in sorted(old.env.keys() | new.env.keys()):
        if old.env.get(name) != new.env.get(name):
            before, now = format_value(old.env.get(name)), format_value(new.env.get(name))
            yield f"{name} was {before}, and is now {now}"


def require_same_run(old: runfile.StoredRun, machines: Sequence[Machine], cases: Sequence[Case]) -> None:
    """Raise LabError unless `cases` on `machines` continue the `old` run.

    Results of two environments in one file would be labelled as one's, and the cases blamed instead.
    """
    refusal, known = f"cannot resume {old.path}", {machine.name: machine for machine in old.run.machines}
    for machine in machines:
        if machine.name not in known:
            raise LabError(f"{refusal}: it was run on {old.run.machine}, and this is {machine}")
        if changes := list(_build_changes(known[machine.name], machine)):
            advice = f"Restore that, or choose another {spell_option('out')}"
            raise LabError(f"{refusal}: {'; '.join(changes)}. {advice}")
    begun = (*(result.case for result in old.run.results), *runfile.in_flight(old.path))
    if others := sorted({case.op for case in begun} - {case.op for case in cases}):
        raise LabError(f"{refusal}: it is a run of {', '.join(others)}; repeat that command")


class RunWriter:
    """Appends results to a run file.

    Each line reaches the disk before the next case starts, because a GPU hang can end in a reboot.
    """

    def __init__(self, output: Output, run: RunRecord, earlier: runfile.StoredRun | None) -> None:
        """Start the file, or continue `earlier` without its damaged lines.

        `run` has the number of cases to come as its `missing`.
        """
        assert output.path
        self._path, self._advice = output.path, output.advice
        self._running: list[Case] = []
        self._lock = threading.Lock()
        if earlier:
            outputs.write_whole(self._path, earlier.continued(run))
        else:
            output.save(replace(run, results=()))
        self._file = self._path.open("ab", buffering=0)
        self._marker = runfile.in_flight_path(self._path) if self._path.is_file() else None

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        if self._marker and not self._running:
            with suppress(OSError):
                self._marker.unlink()

    def begin(self, case: Case) -> None:
        """Note that a case is running.

        That is kept beside the run file, so that every line of that file after the first is a result.
        """
        with self._lock, suppress(OSError):
            self._running.append(case)
            if self._marker:
                # Rewritten in place: truncating first would leave nothing if the lab died in between.
                with os.fdopen(os.open(self._marker, os.O_WRONLY | os.O_CREAT, 0o666), "wb", 0) as file:
                    file.write(runfile.json_line(self._running).ljust(os.fstat(file.fileno()).st_size))
                    os.fsync(file.fileno())

    def add(self, result: Result) -> None:
        """Write a result through to the disk."""
        data = runfile.json_line(result)
        with self._lock:
            try:
                while data:
                    data = data[self._file.write(data) :]
                if self._marker:
                    os.fsync(self._file.fileno())
            except OSError as error:
                raise LabError(f"cannot write {self._path}: {error.strerror}{self._advice}") from None
            self._running = [case for case in self._running if case != result.case]
