"""Run files: JSON Lines, a header and then one line for each result."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from rocmlab.model.case import Case
from rocmlab.model.codec import decode_machine, decode_result, encode
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result

FORMAT = 1
MOST_BYTES = 1 << 30  # after decompression
MOST_LINE = 16 << 20  # a result with the longest log is under 1 MB
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def _line(data: Any) -> bytes:
    return json.dumps(encode(data), separators=(", ", ": ")).encode() + b"\n"


def _header(run: RunRecord) -> dict[str, Any]:
    others = {"other_machines": run.machines[1:]} if run.machines[1:] else {}
    notes = {"notes": run.notes} if run.notes else {}
    ending = {"ending": run.ending} if run.ending else {}
    return {"format": FORMAT, "created": run.created, "machine": run.machine, **others, **notes, **ending}


def _in_flight_path(path: Path) -> Path:
    return path.with_name(path.name + ".inflight")


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    """Also as PowerShell's redirection, Notepad or gzip leave it."""
    with path.open("rb") as file:
        raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        start = raw.peek(2)[:2]
        wide = {
            codecs.BOM_UTF16_LE: "utf-16",
            codecs.BOM_UTF16_BE: "utf-16",
            b"{\0": "utf-16-le",
            b"\0{": "utf-16-be",
        }
        yield io.TextIOWrapper(raw, encoding=wide.get(start, "utf-8-sig"), errors="replace")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    too_large = LabError(f"{path} is over the limit for a run file: 1 GiB in all, 16 MiB a line")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise too_large
        with _text(path) as file:
            size = 0
            for number, line in enumerate(iter(lambda: file.readline(MOST_LINE), ""), 1):
                size += len(line)
                if size > MOST_BYTES or len(line) == MOST_LINE:
                    raise too_large
                if line := line.strip("\0\x1a\ufeff \t\r\n"):  # a power cut can leave zeros at the end
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _read_header(path: Path, line: str) -> RunRecord:
    try:
        header = json.loads(line)
        version = header["format"]
        if isinstance(version, int) and version > FORMAT:
            raise LabError(
                f"{path} has format {version}, and this rocmlab reads format {FORMAT}; upgrade rocmlab"
            )
        if version != FORMAT:
            raise ValueError
        machines = tuple(map(decode_machine, (header.get("machine", {}), *header.get("other_machines", ()))))
        notes, ending = tuple(map(str, header.get("notes", ()))), header.get("ending")
        created = str(header.get("created", ""))
        return RunRecord(machines, (), created, notes, decode_result(ending) if ending else None)
    except LabError:
        raise
    except _DAMAGE:
        raise LabError(f'{path} is not a run file: its first line is not a header with "format": 1') from None


def in_flight(path: Path) -> list[Case]:
    """The cases that had begun when the run that wrote `path` was cut off."""
    with suppress(OSError, *_DAMAGE):
        return [Case.from_json(case) for case in json.loads(_in_flight_path(path).read_bytes())]
    return []


def read(path: str | os.PathLike[str]) -> RunRecord:
    """A damaged line costs only itself, and is named in the run's notes."""
    path = Path(path)
    lines = _lines(path)
    head = _read_header(path, next(lines, (0, ""))[1])
    results, damaged = [], []
    for number, line in lines:
        try:
            results.append(decode_result(json.loads(line)))
        except _DAMAGE:
            damaged.append(number)
    notes = list(head.notes)
    if damaged:
        where = ", ".join(map(str, damaged[:10])) + (" and more" if damaged[10:] else "")
        notes.append(f"Line {where} of the run file is cut short or damaged, and was skipped.")
    done = {result.case for result in results}
    notes += [
        f"In flight when the run stopped: {case.label()}." for case in in_flight(path) if case not in done
    ]
    return replace(head, results=tuple(results), notes=tuple(notes))


def require_new(path: str | os.PathLike[str] | None, overwrite: bool, alternative: str = "") -> None:
    """Refuse an output file before the work begins, rather than after it."""
    if path is None:
        return
    if Path(path).is_dir():
        raise LabError(f"{path} is a folder; name a file")
    if Path(path).is_file() and not overwrite:
        raise LabError(f"{path} exists; choose another name, or pass --overwrite{alternative}")
    Path(path).parent.mkdir(parents=True, exist_ok=True)


def _mend_end(path: Path) -> bytes:
    """Drop a last line that was cut short. Returns what the file lacks before another line can follow."""
    with path.open("r+b") as file:
        if file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()[:2] not in (b'{"', b"{ "):
            raise LabError(f"{path} was compressed or saved as UTF-16; only a plain run file can be resumed")
        file.seek(max(0, path.stat().st_size - MOST_LINE))
        last = file.read().rpartition(b"\n")[2]
        try:
            json.loads(last)
        except ValueError:
            file.truncate(file.tell() - len(last))
            return b""
    return b"\n"


class Writer:
    """Each line reaches the disk before the next case starts, because a GPU hang can end in a reboot."""

    def __init__(self, path: str | os.PathLike[str], run: RunRecord | None, overwrite: bool = False) -> None:
        """Start a file with `run`'s header and results, or with None continue one."""
        self.path = Path(path)
        self._flying: list[Case] = []
        self._lock = threading.Lock()
        if run is None:
            start = _mend_end(self.path)
        else:
            require_new(path, overwrite)
            start = b"".join(map(_line, (_header(run), *run.results)))
        self._file = self.path.open("ab" if run is None else "wb", buffering=0)
        self._append(start)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        if not self._flying:
            with suppress(OSError):
                _in_flight_path(self.path).unlink()

    def begin(self, case: Case) -> None:
        """Kept beside the run file, so that every line of that file after the first is a result."""
        with self._lock, suppress(OSError):
            self._flying.append(case)
            # Rewritten in place: truncating first would leave nothing if the lab died in between.
            with os.fdopen(
                os.open(_in_flight_path(self.path), os.O_WRONLY | os.O_CREAT, 0o666), "wb", 0
            ) as file:
                file.write(_line(self._flying).ljust(os.fstat(file.fileno()).st_size))
                os.fsync(file.fileno())

    def add(self, result: Result) -> None:
        with self._lock:
            self._append(_line(result))
            self._flying = [case for case in self._flying if case != result.case]

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            if self.path.is_file():
                os.fsync(self._file.fileno())
        except OSError as error:
            raise LabError(
                f"cannot write {self.path}: {error.strerror}; the results before this one are kept, "
                "and --resume continues from them"
            ) from None


def write(path: str | os.PathLike[str], run: RunRecord, overwrite: bool = False) -> None:
    with Writer(path, run, overwrite):
        pass


def require_same_machines(path: Path, old: RunRecord, machines: Sequence[Machine]) -> None:
    """Results of two builds in one file would be labelled as one build's."""
    known = {(m.name, m.device_name, m.torch, m.python) for m in old.machines}
    for machine in machines:
        if (machine.name, machine.device_name, machine.torch, machine.python) not in known:
            raise LabError(f"cannot resume {path}: it was run on {old.machine}, and this is {machine}")
