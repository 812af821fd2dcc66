"""Run files: JSON Lines, a header and then one line for each result.

Every stored result comes in through `_read_result`, which checks its details and upgrades it.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from rocmlab.engine.encoding import unicode_form
from rocmlab.engine.upgrade import planned_count, upgrade
from rocmlab.model.case import Case
from rocmlab.model.codec import decode_machine, decode_result, encode
from rocmlab.model.details import checked_details
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, cases_without_result
from rocmlab.model.result import Result

T = TypeVar("T")

FORMAT = 1
MOST_BYTES = 1 << 30  # after decompression
MOST_LINES = 1_000_000  # ten times the largest sweep
MOST_LINE = 16 << 20  # a result with the longest log is under 1 MB
MOST_PLANNED, MOST_PLAN_BYTES = 600, 1 << 19  # the header of a larger run only counts its cases
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def json_line(data: Any) -> bytes:
    """Return a record as one line of a run file."""
    return json.dumps(encode(data), separators=(", ", ": ")).encode() + b"\n"


def _plan(run: RunRecord) -> list[Case]:
    """Return every case of an unfinished run, so that a reader can name those that have no result."""
    if not run.pending or len(run.results) + len(run.pending) > MOST_PLANNED:
        return []
    order = {case: index for index, case in enumerate(run.plan)}
    cases = sorted(
        (*(result.case for result in run.results), *run.pending), key=lambda case: order.get(case, -1)
    )
    return cases if len(json_line(cases)) <= MOST_PLAN_BYTES else []


def content(run: RunRecord) -> bytes:
    """Return the bytes of a run's file."""
    lines = list(map(json_line, run.results))
    required = {"format": FORMAT, "created": run.created, "planned": len(set(lines)) + run.missing}
    optional = {
        "other_machines": run.machines[1:],
        "notes": run.notes,
        "ending": run.ending,
        "left_out": run.left_out,
        "gaps": run.gaps,
        "plan": _plan(run),
    }
    header = {**required, "machine": run.machine, **{key: value for key, value in optional.items() if value}}
    return b"".join((json_line(header), *lines))


def in_flight_path(path: Path) -> Path:
    """Return the file beside a run file that lists the cases which are running."""
    return path.with_name(path.name + ".inflight")


def _is_gzip(file: io.BufferedReader) -> bool:
    return file.peek(2)[:2] == b"\x1f\x8b"


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    """Open a file as text, also as PowerShell's redirection, Notepad or gzip leave it."""
    with path.open("rb") as file:
        raw: Any = gzip.GzipFile(fileobj=file) if _is_gzip(file) else file
        yield io.TextIOWrapper(raw, encoding=unicode_form(raw.peek(1)), errors="replace")


def _is_within_limits(path: Path) -> bool:
    """Return whether a file's size and lines are within the limits.

    They are counted before anything is parsed, which takes fifty times as long and several times the memory.
    """
    size = lines = 0
    with path.open("rb") as file, suppress(EOFError):
        raw = gzip.GzipFile(fileobj=file) if _is_gzip(file) else file
        while size <= MOST_BYTES and lines <= MOST_LINES and (chunk := raw.read(1 << 20)):
            size, lines = size + len(chunk), lines + chunk.count(b"\n")
    return size <= MOST_BYTES and lines <= MOST_LINES


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. Raise LabError if the file cannot be read."""
    limits = f"1 GiB and {MOST_LINES:,} lines in all, 16 MiB a line"
    too_large = LabError(f"{path} is over the limit for a run file: {limits}")
    try:
        if path.stat().st_size > MOST_BYTES or (path.is_file() and not _is_within_limits(path)):
            raise too_large
        with _open_text(path) as file:
            size = 0  # a pipe cannot be counted first
            for number, text in enumerate(iter(lambda: file.readline(MOST_LINE), ""), 1):
                size += len(text)
                if size > MOST_BYTES or number > MOST_LINES + 1 or len(text) == MOST_LINE:
                    raise too_large
                if text := text.strip("\0\x1a\ufeff \t\r\n"):  # a power cut can leave zeros at the end
                    yield number, text
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _of_type(kind: type[T], value: Any) -> T:
    """Return `value` if it is exactly of this type, or raise TypeError."""
    if type(value) is not kind:  # to isinstance, true is a number
        raise TypeError(f"it cannot be {json.dumps(value):.40}")
    return value


def _list_of(decode: Callable[[Any], T], kind: type) -> Callable[[Any], tuple[T, ...]]:
    """Return a decoder for a list whose items are of `kind`."""
    return lambda items: tuple(decode(_of_type(kind, item)) for item in _of_type(list, items))


def _as_count(value: Any) -> int:
    if not 0 <= _of_type(int, value) < 2**63:
        raise ValueError(f"it cannot be {value!s:.40}")
    return int(value)


def _read_result(data: dict[str, Any]) -> Result:
    """Return a stored result as this release would have made it, without details of the wrong type."""
    result = decode_result(data)
    return upgrade(replace(result, details=checked_details(result.details)))


def _read_header(path: Path, text: str) -> tuple[dict[str, Any], RunRecord]:
    """Return a file's first line as JSON, and as a run without results. Raise LabError if it is damaged."""

    def field(name: str, absent: Any, decode: Callable[[Any], T]) -> T:
        try:
            return decode(header.get(name, absent))
        except _DAMAGE as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise LabError(f'{path} has a bad "{name}" in its first line: {why}') from None

    try:
        header = json.loads(text)
        version = header["format"]
    except _DAMAGE:
        version = 0
    if version == 0:
        raise LabError(f'{path} is not a run file: its first line is not a header with "format": 1')
    if field("format", 0, _as_count) != FORMAT:
        raise LabError(
            f"{path} has format {version}, and this rocmlab reads format {FORMAT}; upgrade rocmlab"
        )
    field("planned", 0, _as_count)
    first = field("machine", {}, lambda data: decode_machine(_of_type(dict, data)))
    return header, RunRecord(
        (first, *field("other_machines", [], _list_of(decode_machine, dict))),
        (),
        field("created", "", partial(_of_type, str)),
        field("notes", [], _list_of(str, str)),
        field("ending", None, lambda data: _read_result(_of_type(dict, data)) if data else None),
        left_out=field("left_out", "", partial(_of_type, str)),
        gaps=field("gaps", [], _list_of(str, str)),
        plan=field("plan", [], _list_of(Case.from_json, dict)),
    )


def in_flight(path: Path) -> list[Case]:
    """Return the cases that had begun when the run that wrote `path` was cut off."""
    with suppress(OSError, *_DAMAGE):
        return [Case.from_json(case) for case in json.loads(in_flight_path(path).read_bytes())]
    return []


def _is_being_written(path: Path) -> bool:
    """Return whether another command holds the file's lock.

    A lock outlasts a killed run only as a file, which can then be taken.
    """
    marker = Path(f"{path.resolve()}.lock")
    if not marker.is_file():
        return False
    from filelock import FileLock, Timeout

    try:
        with FileLock(marker, timeout=0):
            return False
    except OSError as error:  # another user's cannot be tried, and is most likely in use
        return isinstance(error, (Timeout, PermissionError))


@dataclass(frozen=True)
class StoredRun:
    """A run file, with all that continuing it must keep: a later release's keys too."""

    path: Path
    run: RunRecord
    header: dict[str, Any]
    lines: list[str]  # the results that are not damaged, if it was read to be continued

    @property
    def planned(self) -> int:
        """The number of cases that the header promises, or 0 if it names none."""
        return int(self.header.get("planned", 0))

    def continued(self, run: RunRecord) -> bytes:
        """Return the file without its damaged lines, and with `run.missing` cases to come."""
        header = {**self.header, "planned": len(set(self.lines)) + run.missing}
        header.pop("plan", None)
        if plan := _plan(run):
            header["plan"] = plan
        return json_line(header) + "".join(f"{text}\n" for text in self.lines).encode()


def _notes_on_damage(numbers: list[int]) -> list[str]:
    if not numbers:
        return []
    where = ", ".join(map(str, numbers[:10]))
    if numbers[10:]:
        where += " and more"
    return [f"Line {where} of the run file is cut short or damaged, and was skipped."]


def read_stored(path: Path, to_continue: bool = False) -> StoredRun:
    """Read a run file, and work out which of its cases have no result.

    A damaged line costs only itself. It is named in the run's notes, and counts as a missing case.
    """
    lines = _numbered_lines(path)
    header, head = _read_header(path, next(lines, (0, ""))[1])
    if to_continue:
        with path.open("rb") as file:
            if _is_gzip(file):
                raise LabError(f"{path} is compressed; only a plain run file can be resumed")
    results, damaged, kept, distinct = [], [], [], set()
    for number, text in lines:
        try:
            results.append(_read_result(json.loads(text)))
        except _DAMAGE:
            damaged.append(number)
            continue
        distinct.add(hash(text))  # a line that was copied cannot stand in for one that was lost
        if to_continue:
            kept.append(text)

    done = {result.case for result in results}
    running = [case for case in in_flight(path) if case not in done]
    shortfall = planned_count(header, len(distinct), len(running)) - len(distinct)
    if shortfall <= 0:
        running = []  # beside a file that has all that it planned, the marker is another run's
    missing = max(shortfall, len(damaged), len(running))

    notes = [*head.notes, *_notes_on_damage(damaged)]
    if missing and not to_continue and _is_being_written(path):
        notes += ["This run is still going.", *(f"Running now: {case.label()}." for case in running)]
    else:
        notes += [f"Running when the run stopped: {case.label()}." for case in running]
    run = replace(head, results=tuple(results), notes=tuple(notes), missing=missing, plan=())
    pending = cases_without_result(head.plan, results)
    if missing and len(pending) == missing:  # a plan that disagrees with the count is out of date
        run = replace(run, pending=pending, plan=head.plan)
    return StoredRun(path, run, header, kept)


def read(path: str | os.PathLike[str]) -> RunRecord:
    """Return the run in a file. Raise LabError if it is no run file."""
    try:
        return read_stored(Path(path)).run
    except MemoryError:
        raise LabError(f"{path} is too large for this machine's free memory") from None
