"""The user's output files: checked before the work, replaced whole, and written by one command at a time."""

from __future__ import annotations

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rocmlab.model.errors import LabError
from rocmlab.model.words import option

LEAST_FREE = 1 << 20  # bytes; a disk with less is as good as full
_REPORT_BYTES = 1 << 17  # an issue has half as many
# The title of a page, the first field of an issue, and the name in a JUnit file.
_A_REPORT = re.compile(
    r"<title>[^<]* · rocmlab</title>"
    r"|\A# .*\s+### (🐛 Describe the bug|Problem Description)\s[\s\S]*PyTorch version: "
    r'|<testsuites[^>]* name="rocmlab'.encode()
)


def expanded(given: str | os.PathLike[str]) -> Path:
    """A notebook, and any Windows shell, passes `~` as it is."""
    return Path(os.path.expanduser(given))  # noqa: PTH111  # Path's own raises for ~NAME of no user


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which can be neither replaced nor locked."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _beside(path: Path, data: bytes) -> Iterator[Path]:
    """A file with `data` in `path`'s folder, which is gone afterwards."""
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


def checked(given: str | os.PathLike[str], overwrite: bool = True) -> Path:
    """Where an output goes. It is refused now, rather than after the work, unless it can be written."""
    path = expanded(given)
    with _writing(path):
        if path.is_dir():
            raise LabError(f"{given} is a folder; name a file")
        if path.is_file() and not overwrite:
            raise LabError(f"{given} exists; choose another name, or pass {option('overwrite', True)}")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if _is_stream(path):
            return path
        folder = path.resolve().parent
        if file := next((one for one in (folder, *folder.parents) if one.is_file()), None):
            raise OSError(errno.ENOTDIR, f"{file} is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        with _beside(path.resolve(), b"\n"):
            disk = shutil.disk_usage(folder)
        if disk.total and disk.free < LEAST_FREE:  # some network drives give no sizes
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return path


def checked_report(given: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Return a report's path, or raise LabError if it may not be written there.

    Without `overwrite`, a report replaces only an empty file or an earlier report.
    """
    path = checked(given)
    if path.is_file() and not overwrite:
        with _writing(path), path.open("rb") as file:
            start = file.read(_REPORT_BYTES)
        return checked(given, not start.strip() or bool(_A_REPORT.search(start)))
    return path


def replace(given: str | os.PathLike[str], content: str | bytes) -> Path:
    """If this fails, or the process dies, the earlier file is untouched. Text is written as UTF-8."""
    path, data = checked(given), content.encode(errors="replace") if isinstance(content, str) else content
    with _writing(path):
        if _is_stream(path):
            path.write_bytes(data)
            return path
        target = path.resolve()  # a link stays one
        with _beside(target, data) as part:
            with suppress(OSError):  # it is new, or its drive has no modes
                shutil.copymode(target, part)
            part.replace(target)
    return path


@contextmanager
def claimed(given: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """`checked`, and refused to every other claim meanwhile. The system lets go if this process dies."""
    from filelock import FileLock, Timeout

    path = checked(given)
    if _is_stream(path):
        yield path
        return
    marker = Path(f"{path.resolve()}.lock")
    lock = FileLock(marker, timeout=0, thread_local=False)
    with _writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise LabError(
                f"another rocmlab is writing {given}; wait for it, or choose another name"
            ) from None
    try:
        yield checked(given, overwrite)
    finally:
        with suppress(OSError):  # Windows refuses while it is held, and there filelock removes it
            marker.unlink()
        lock.release()
