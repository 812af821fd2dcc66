"""Run files: JSON Lines, a header and then one line for each result."""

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
from rocmlab.model.case import Case
from rocmlab.model.codec import decode_machine, decode_result, encode
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, without

T = TypeVar("T")

FORMAT = 1
MOST_BYTES = 1 << 30  # after decompression
MOST_LINES = 1_000_000  # ten times the largest sweep
MOST_LINE = 16 << 20  # a result with the longest log is under 1 MB
MOST_PLANNED, MOST_PLAN_BYTES = 600, 1 << 19  # the header of a larger run only counts its cases
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def line(data: Any) -> bytes:
    return json.dumps(encode(data), separators=(", ", ": ")).encode() + b"\n"


def _plan(run: RunRecord) -> list[Case]:
    """Every case of an unfinished run, so that a reader can name those that have no result."""
    if not run.pending or len(run.results) + len(run.pending) > MOST_PLANNED:
        return []
    order = {case: index for index, case in enumerate(run.plan)}
    cases = sorted((*(result.case for result in run.results), *run.pending), key=lambda c: order.get(c, -1))
    return cases if len(line(cases)) <= MOST_PLAN_BYTES else []


def content(run: RunRecord) -> bytes:
    lines = list(map(line, run.results))
    whole = {"format": FORMAT, "created": run.created, "planned": len(set(lines)) + run.missing}
    rare = {
        "other_machines": run.machines[1:],
        "notes": run.notes,
        "ending": run.ending,
        "left_out": run.left_out,
        "gaps": run.gaps,
        "plan": _plan(run),
    }
    header = {**whole, "machine": run.machine, **{key: value for key, value in rare.items() if value}}
    return b"".join((line(header), *lines))


def in_flight_path(path: Path) -> Path:
    return path.with_name(path.name + ".inflight")


def _is_gzip(file: io.BufferedReader) -> bool:
    return file.peek(2)[:2] == b"\x1f\x8b"


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    """Also as PowerShell's redirection, Notepad or gzip leave it."""
    with path.open("rb") as file:
        raw: Any = gzip.GzipFile(fileobj=file) if _is_gzip(file) else file
        yield io.TextIOWrapper(raw, encoding=unicode_form(raw.peek(1)), errors="replace")


def _fits(path: Path) -> bool:
    """Counted before anything is parsed, which takes fifty times as long and several times the memory."""
    size = lines = 0
    with path.open("rb") as file, suppress(EOFError):
        raw = gzip.GzipFile(fileobj=file) if _is_gzip(file) else file
        while size <= MOST_BYTES and lines <= MOST_LINES and (chunk := raw.read(1 << 20)):
            size, lines = size + len(chunk), lines + chunk.count(b"\n")
    return size <= MOST_BYTES and lines <= MOST_LINES


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    limits = f"1 GiB and {MOST_LINES:,} lines in all, 16 MiB a line"
    too_large = LabError(f"{path} is over the limit for a run file: {limits}")
    try:
        if path.stat().st_size > MOST_BYTES or (path.is_file() and not _fits(path)):
            raise too_large
        with _text(path) as file:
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
    if type(value) is not kind:  # to isinstance, true is a number
        raise TypeError(f"it cannot be {json.dumps(value):.40}")
    return value


def _each(decode: Callable[[Any], T], kind: type) -> Callable[[Any], tuple[T, ...]]:
    return lambda items: tuple(decode(_of_type(kind, item)) for item in _of_type(list, items))


def _count(value: Any) -> int:
    if not 0 <= _of_type(int, value) < 2**63:
        raise ValueError(f"it cannot be {value!s:.40}")
    return int(value)


def _read_header(path: Path, text: str) -> tuple[dict[str, Any], RunRecord]:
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
    if field("format", 0, _count) != FORMAT:
        raise LabError(
            f"{path} has format {version}, and this rocmlab reads format {FORMAT}; upgrade rocmlab"
        )
    field("planned", 0, _count)
    first = field("machine", {}, lambda data: decode_machine(_of_type(dict, data)))
    return header, RunRecord(
        (first, *field("other_machines", [], _each(decode_machine, dict))),
        (),
        field("created", "", partial(_of_type, str)),
        field("notes", [], _each(str, str)),
        field("ending", None, lambda data: decode_result(_of_type(dict, data)) if data else None),
        left_out=field("left_out", "", partial(_of_type, str)),
        gaps=field("gaps", [], _each(str, str)),
        plan=field("plan", [], _each(Case.from_json, dict)),
    )


def in_flight(path: Path) -> list[Case]:
    """The cases that had begun when the run that wrote `path` was cut off."""
    with suppress(OSError, *_DAMAGE):
        return [Case.from_json(case) for case in json.loads(in_flight_path(path).read_bytes())]
    return []


def _is_being_written(path: Path) -> bool:
    """A lock outlasts a killed run only as a file, which can then be taken."""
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
class Stored:
    """A run file, with all that continuing it must keep: a later release's keys too."""

    path: Path
    run: RunRecord
    header: dict[str, Any]
    lines: list[str]  # the whole ones

    @property
    def planned(self) -> int:
        """0 in a file of the first release, which did not say."""
        return int(self.header.get("planned", 0))

    def continued(self, run: RunRecord) -> bytes:
        """The file without its damaged lines, and with `run.missing` cases to come."""
        header = {**self.header, "planned": len(set(self.lines)) + run.missing}
        header.pop("plan", None)
        if plan := _plan(run):
            header["plan"] = plan
        return line(header) + "".join(f"{text}\n" for text in self.lines).encode()


def stored(path: Path, to_continue: bool = False) -> Stored:
    """A damaged line costs only itself. It is named in the run's notes, and counts as a missing case."""
    lines = _lines(path)
    header, head = _read_header(path, next(lines, (0, ""))[1])
    if to_continue:
        with path.open("rb") as file:
            if _is_gzip(file):
                raise LabError(f"{path} is compressed; only a plain run file can be resumed")
    results, damaged, kept, distinct = [], [], [], set()
    for number, text in lines:
        try:
            results.append(decode_result(json.loads(text)))
        except _DAMAGE:
            damaged.append(number)
            continue
        distinct.add(hash(text))  # a line that was copied cannot stand in for one that was lost
        if to_continue:
            kept.append(text)
    notes = list(head.notes)
    if damaged:
        where = ", ".join(map(str, damaged[:10])) + (" and more" if damaged[10:] else "")
        notes.append(f"Line {where} of the run file is cut short or damaged, and was skipped.")
    short, done = header.get("planned", 0) - len(distinct), {result.case for result in results}
    # Beside a file that has all that it planned, the marker is another run's.
    flying = [case for case in in_flight(path) if case not in done and (short > 0 or "planned" not in header)]
    missing = max(short, len(damaged), len(flying))
    if missing and not to_continue and _is_being_written(path):
        notes += ["This run is still going.", *(f"Running now: {case.label()}." for case in flying)]
    else:
        notes += [f"Running when the run stopped: {case.label()}." for case in flying]
    run = replace(head, results=tuple(results), notes=tuple(notes), missing=missing, plan=())
    pending = without(head.plan, results)
    if missing and len(pending) == missing:  # an earlier release may have continued it with other cases
        run = replace(run, pending=pending, plan=head.plan)
    return Stored(path, run, header, kept)


def read(path: str | os.PathLike[str]) -> RunRecord:
    try:
        return stored(Path(path)).run
    except MemoryError:
        raise LabError(f"{path} is too large for this machine's free memory") from None
