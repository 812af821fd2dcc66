"""The user's output files: checked before the work, replaced whole, and written by one command at a time."""

from __future__ import annotations

import errno
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rocmlab.model.errors import LabError
from rocmlab.model.words import spell_option

LEAST_FREE = 1 << 20  # bytes; a disk with less is as good as full
_REPORT_BYTES = 1 << 17  # an issue has half as many
# The title of a page, the first field of an issue, and the name in a JUnit file.
_A_REPORT = re.compile(
    r"<title>[^<]* · rocmlab</title>"
    r"|\A# .*\s+### (🐛 Describe the bug|Problem Description)\s[\s\S]*PyTorch version: "
    r'|<testsuites[^>]* name="rocmlab'.encode()
)


def expand_home(given: str | os.PathLike[str]) -> Path:
    """Return a path with `~` expanded. A notebook, and any Windows shell, passes it on as it is."""
    return Path(os.path.expanduser(given))  # noqa: PTH111  # Path's own raises for ~NAME of no user


def _is_stream(path: Path) -> bool:
    """Return whether a path is a stream, such as /dev/stdout, which can be neither replaced nor locked."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    """Turn an OSError of the block into a LabError that names `path`."""
    try:
        yield
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _temporary_beside(path: Path, data: bytes) -> Iterator[Path]:
    """Make a file with `data` in `path`'s folder, for a `with` block."""
    part = path.with_name(f".{uuid.uuid4().hex[:8]}.part")
    try:
        with part.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield part
    finally:
        with suppress(OSError):
            part.unlink()


def writable_path(given: str | os.PathLike[str], overwrite: bool = True) -> Path:
    """Return where an output goes. If it cannot be written, raise LabError now rather than after the work."""
    path = expand_home(given)
    with _reporting_errors(path):
        if path.is_dir():
            raise LabError(f"{given} is a folder; name a file")
        if path.is_file() and not overwrite:
            raise LabError(f"{given} exists; choose another name, or pass {spell_option('overwrite', True)}")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if _is_stream(path):
            return path
        folder = path.resolve().parent
        if file := next((parent for parent in (folder, *folder.parents) if parent.is_file()), None):
            raise OSError(errno.ENOTDIR, f"{file} is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        with _temporary_beside(path.resolve(), b"\n"):
            disk = shutil.disk_usage(folder)
        if disk.total and disk.free < LEAST_FREE:  # some network drives give no sizes
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return path


def writable_report_path(given: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Return a report's path, or raise LabError if it may not be written there.

    Without `overwrite`, a report replaces only an empty file or an earlier report.
    """
    path = writable_path(given)
    if path.is_file() and not overwrite:
        with _reporting_errors(path), path.open("rb") as file:
            start = file.read(_REPORT_BYTES)
        return writable_path(given, not start.strip() or bool(_A_REPORT.search(start)))
    return path


def write_whole(given: str | os.PathLike[str], content: str | bytes) -> Path:
    """Write a file, and return its path. Text is written as UTF-8.

    If this fails, or the process dies, the earlier file is untouched.
    """
    path = writable_path(given)
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with _reporting_errors(path):
        if _is_stream(path):
            path.write_bytes(data)
            return path
        target = path.resolve()  # a link stays one
        with _temporary_beside(target, data) as part:
            with suppress(OSError):  # it is new, or its drive has no modes
                shutil.copymode(target, part)
            part.replace(target)
    return path


@contextmanager
def claim(given: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Give a `with` block the `writable_path`, and refuse every other claim to it meanwhile.

    The system lets go if this process dies.
    """
    from filelock import FileLock, Timeout

    path = writable_path(given)
    if _is_stream(path):
        yield path
        return
    marker = Path(f"{path.resolve()}.lock")
    lock = FileLock(marker, timeout=0, thread_local=False)
    with _reporting_errors(path):
        try:
            lock.acquire()
        except Timeout:
            raise LabError(
                f"another rocmlab is writing {given}; wait for it, or choose another name"
            ) from None
    try:
        yield writable_path(given, overwrite)
    finally:
        with suppress(OSError):  # Windows refuses while it is held, and there filelock removes it
            marker.unlink()
        lock.release()


def free_name(first: Path, reusable: Callable[[Path], bool] = lambda path: False) -> Path:
    """Return `repro.py`, or else `repro-2.py`, and so on: the first that does not exist, or is `reusable`."""
    later = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
    return next(
        path for path in itertools.chain([first], later) if not os.path.lexists(path) or reusable(path)
    )


def write_under_free_name(name: str, text: str) -> Path:
    """Write a file whose name nobody chose, such as a button's, and return its path. It replaces nothing."""
    return write_whole(free_name(Path(name)), text)
