"""Give each run of a program the user's files as they were, and keep what the run wrote."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rocmlab.engine import undo
from rocmlab.engine.activity import doing
from rocmlab.engine.folder_scan import FileState, FolderScan, changes_since, scan
from rocmlab.engine.stop import Stop
from rocmlab.model.errors import LabError

# Small files are also copied ahead, in case a writer that cannot be seen destroys one.
BACKUP_FILES, BACKUP_FILE_BYTES, BACKUP_BYTES = 500, 4 << 20, 32 << 20
MOST_KEPT = 5  # programs whose last files are kept in the state folder
_JANITOR = (
    "import sys; sys.stdin.read(); sys.path.insert(0, sys.argv[1]); "
    "from rocmlab.engine.undo import finish_abandoned; finish_abandoned(patience=2)"
)


@dataclass
class RunFiles:
    """What became of one run's files. It is filled in as the run ends."""

    worked: bool = False  # the caller sets it. A later run that fails does not replace this one's files
    written: list[Path] = field(default_factory=list)
    dropped: list[Path] = field(default_factory=list)  # written, with no room to keep them
    strays: list[Path] = field(default_factory=list)  # made by a writer that was not seen, and left
    unrestored: dict[Path, str] = field(default_factory=dict)  # not as they were, and why
    originals: list[Path] = field(default_factory=list)  # of those, the ones whose original is kept


def file_stem(program_name: str) -> str:
    """Return a program's name as the start of a folder's name, without `.py` or any odd character."""
    return re.sub(r"[^\w.-]", "_", program_name.removesuffix(".py"))


def _digest(text: object) -> str:
    return hashlib.sha256(os.fsencode(str(text))).hexdigest()[:8]


def _writable_state() -> Path:
    """Return the user's state folder, or its stand-in if that cannot be written."""
    problem = None
    for sessions in undo.sessions_folders():
        try:
            sessions.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            sessions.mkdir(exist_ok=True)
            Path(tempfile.mkdtemp(dir=sessions)).rmdir()
            return sessions.parent.resolve()
        except OSError as error:
            problem = problem or f"{sessions}: {error.strerror}"
    raise LabError(f"cannot keep the originals of your files in {problem}")


@contextmanager
def named_lock(kind: str, path: Path) -> Iterator[bool]:
    """Try to take a lock for a path, without making a file there, and yield whether it is held."""
    marker = _writable_state() / "locks" / f"{kind}-{_digest(path.resolve())}"
    marker.parent.mkdir(exist_ok=True)
    lock = FileLock(marker, thread_local=False)
    with suppress(Timeout):
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with suppress(OSError):  # Windows refuses while it is held, and there filelock removes it
                marker.unlink()
            lock.release()


class UserFiles:
    """Protects the user's files for as long as one command runs a program. Close it.

    `kept` is where the last run's files are, and `originals` where those are that could not be put back.
    `temporary` is deleted at the end, also after a kill. `named` are further folders to compare.
    """

    def __init__(self, name: str, cwd: Path, named: Sequence[Path] = ()) -> None:
        self.cwd = cwd.resolve()
        self._roots = [self.cwd, *(folder.resolve() for folder in named)]
        self.recovered = undo.finish_abandoned()
        self._backups: dict[str, FileState] = {}
        self.kept_paths: list[Path] = []  # as the program knew them
        self._kept_run_worked = False
        with ExitStack() as stack:
            self._state = _writable_state()
            self.folder = Path(tempfile.mkdtemp(dir=self._state / "sessions"))
            stack.callback(self._delete_session)
            stack.enter_context(FileLock(self.folder / undo.LOCK, thread_local=False))
            self.temporary = Path(tempfile.mkdtemp(prefix="rocmlab-")).resolve()
            stack.callback(undo.remove, self.temporary)
            stem = file_stem(name)
            self.kept = self._state / "last-run" / f"{stem}-{_digest(self.cwd)}"
            self.originals = self._state / "originals" / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
            settings = {name: str(getattr(self, name)) for name in ("cwd", "kept", "originals", "temporary")}
            part = self.folder / "settings.part"
            part.write_text(json.dumps({**settings, "name": name}))
            part.replace(self.folder / undo.SETTINGS)
            stack.callback(self._end_janitor, self._start_janitor())
            self._stack = stack.pop_all()

    def _start_janitor(self) -> subprocess.Popen[bytes]:
        """Start a process that waits for this one to die, and then puts the files back."""
        return subprocess.Popen(
            [sys.executable, "-B", "-c", _JANITOR, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._state,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    @staticmethod
    def _end_janitor(janitor: subprocess.Popen[bytes]) -> None:
        with janitor:
            janitor.kill()

    def _delete_session(self) -> None:
        if not any(self.log.glob("*.json")):  # else the next command tries again
            undo.remove(self.folder)

    def close(self) -> None:
        """End the session: stop its janitor, and delete its folders."""
        self._stack.close()

    @property
    def log(self) -> Path:
        """The folder of the undo log. It exists only during a run."""
        return self.folder / undo.LOG

    @property
    def heartbeat(self) -> Path:
        """The file that the program's supervisor touches for as long as the program may write."""
        return self.folder / undo.HEARTBEAT

    @property
    def _own_folders(self) -> list[str]:
        """The folders that rocmlab itself writes during a run, which are not the user's files."""
        return [str(self._state), str(self.temporary)]

    def guard_settings(self, insists: bool) -> dict[str, Any]:
        """Return the arguments of the `Guard` in each of the program's Pythons."""
        ignored = self._own_folders
        return {"log": str(self.log), "working_folder": str(self.cwd), "ignored": ignored, "insists": insists}

    @contextmanager
    def _exclusive_use(self, stop: Stop) -> Iterator[None]:
        """Let one program at a time run in a folder. Two would take each other's files for the user's."""
        while True:
            with named_lock("turn", self.cwd) as held:
                if held:
                    yield
                    return
            with doing(f"Waiting for another rocmlab, which runs a program in {self.cwd}"):
                time.sleep(0.3)
            stop.check()

    def _backup_path(self, path: str) -> Path:
        return self.folder / f"spare-{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _back_up_small_files(self, before: FolderScan) -> None:
        small = [item for item in before.files.items() if item[1].size <= BACKUP_FILE_BYTES][:BACKUP_FILES]
        room = BACKUP_BYTES
        for path, state in small:
            room -= state.size
            if room >= 0 and self._backups.get(path) != state:
                with suppress(OSError):
                    shutil.copyfile(path, self._backup_path(path))
                    self._backups[path] = state

    def changed_paths(self) -> list[Path]:
        """Return the paths that the running program has written, moved or deleted so far."""
        return [Path(entry["path"]) for entry in undo.read_entries(self.log).values()]

    def note_unlogged_changes(self, before: FolderScan, files: RunFiles) -> None:
        """Note in `files` what has changed since `before` without an entry in the undo log.

        The user may be the writer, so nothing is put back. An original that has a backup is kept for them.
        """
        changes = changes_since(before, self.cwd, self.changed_paths())
        files.strays = changes.new
        for path in changes.destroyed:
            how = "changed" if path.exists() else "deleted"
            files.unrestored[path] = f"it was {how} by a writer that rocmlab cannot see"
            if self._backups.get(str(path)) == before.files[str(path)]:
                target = self.originals / undo.kept_name(path, self.cwd)
                with suppress(OSError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    if not target.exists():
                        shutil.copyfile(self._backup_path(str(path)), target)
                    files.originals.append(path)

    def _keep_as_last_run(self, written: Path, files: RunFiles) -> None:
        """Keep the folder of what a run wrote, unless that run failed and an earlier one worked."""
        if self._kept_run_worked and not files.worked:
            undo.remove(written)
            return
        self._kept_run_worked, self.kept_paths = files.worked, files.written
        undo.remove(self.kept)
        self.kept.parent.mkdir(exist_ok=True)
        written.rename(self.kept)
        os.utime(self.kept)
        with suppress(OSError):  # another rocmlab may be doing the same
            for old in sorted(self.kept.parent.iterdir(), key=lambda folder: -folder.stat().st_mtime)[
                MOST_KEPT:
            ]:
                undo.remove(old)

    def _put_back(self, files: RunFiles) -> None:
        """Undo the run, and note in `files` what was done. Ctrl-C has to wait for that."""
        written, interrupted = self.folder / "written", False
        while self.log.exists():
            try:
                with doing("Putting your files back"):
                    restored = undo.undo(self.log, self.cwd, written, self.originals)
            except KeyboardInterrupt:
                interrupted = True
            else:
                files.written, files.dropped = restored.written, restored.dropped
                files.unrestored.update(restored.failed)
                files.originals += restored.originals
        if written.exists():
            self._keep_as_last_run(written, files)
        if interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def protected(self, stop: Stop) -> Iterator[tuple[FolderScan, RunFiles]]:
        """Guard one run: put the files back after the block, however it ends.

        It yields the scan from before the run, and the run's record. Call `note_unlogged_changes`
        with both once the program has ended.
        """
        with self._exclusive_use(stop):
            before = scan(self._roots, self.cwd, self._own_folders)
            files = RunFiles()
            self._back_up_small_files(before)
            self.log.mkdir()
            try:
                yield before, files
            finally:
                self._put_back(files)
