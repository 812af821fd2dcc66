"""Put the user's files back from the undo log that `worker/guard.py` writes during a run.

Each command that runs a program has a session folder in the user's own state folder, which outlasts a reboot.
If rocmlab is killed, a janitor process finishes the session. If that is killed too, the next command does.
"""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import stat
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmlab.worker import guard

# The names in a session's folder. The heartbeat is the file that the program's supervisor touches.
LOG, HEARTBEAT, LOCK, SETTINGS = "undo", "heartbeat", "lock", "settings.json"
SILENT_S = 3.0  # a supervisor whose heartbeat is this old is dead
OUTSIDE = "outside"  # among the kept files, the folder for those from outside the working folder


def state_folder() -> Path:
    """Return the user's own folder for what rocmlab keeps between commands."""
    from platformdirs import user_state_path

    return user_state_path("rocmlab", appauthor=False)


def sessions_folders() -> tuple[Path, Path]:
    """Return where sessions are kept, and where they are if the home folder is read-only."""
    user = getattr(os, "getuid", lambda: "")()
    return state_folder() / "sessions", Path(tempfile.gettempdir(), f"rocmlab-state-{user}", "sessions")


@dataclass
class Restored:
    """What an undo did. Each list has the paths as the program knew them."""

    written: list[Path] = field(default_factory=list)  # the run's versions, which were set aside
    dropped: list[Path] = field(default_factory=list)  # those of them for which there was no room
    logged: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)  # not put back, and why
    originals: list[Path] = field(default_factory=list)  # of those, the ones whose original was set aside


def kept_name(path: Path, working_folder: Path) -> Path:
    """Return the relative path under which a file is kept in one of rocmlab's folders."""
    if path.is_relative_to(working_folder):
        return path.relative_to(working_folder)
    return Path(OUTSIDE, *path.parts[1:])


def read_entries(log: Path) -> dict[Path, dict[str, Any]]:
    """Return the entries of an undo log, each under the path of its own file."""
    entries = {}
    for file in log.glob("*.json"):
        with suppress(ValueError):  # it was cut short, and so its path was not touched
            entries[file] = json.loads(file.read_bytes())
    return entries


def _allow_removal(function: Any, path: str, error: Any) -> None:
    """Make a path that `shutil.rmtree` could not delete writable, and try it again."""
    with suppress(OSError):
        Path(path).parent.chmod(stat.S_IRWXU)
        if sys.platform == "win32":  # it refuses to delete a read-only file
            Path(path).chmod(stat.S_IWRITE)
        function(path)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, onerror=_allow_removal)
    elif os.path.lexists(path):
        try:
            path.unlink()
        except PermissionError:
            path.chmod(stat.S_IWRITE)
            path.unlink()


def _last_change(path: Path) -> float:
    """Return when a file, or anything in a folder, was last written."""
    members = [path]
    if path.is_dir() and not path.is_symlink():
        members += path.rglob("*")
    return max(member.lstat().st_mtime for member in members)


class _Restorer:
    """Puts back every path of one undo log.

    What the run wrote goes to `kept`. A file that is newer than `ended` is not the run's, and stays.
    """

    def __init__(
        self, log: Path, working_folder: Path, kept: Path, originals: Path, ended: float | None
    ) -> None:
        self.log, self.working_folder, self.kept, self.originals = log, working_folder, kept, originals
        self.ended, self.restored = ended, Restored()
        self.entries = read_entries(log)
        self.staying = {
            Path(entry["path"]) for entry in self.entries.values() if entry["kind"] == guard.STAYS
        }
        self.folders_of_staying = {folder for path in self.staying for folder in path.parents}

    def set_aside(self, path: Path, copy: bool = False) -> None:
        """Take away the run's version of a path. With `copy` it stays, to be overwritten."""
        target = self.kept / kept_name(path, self.working_folder)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(target)
            if copy:
                shutil.copy2(path, target)
            else:
                shutil.move(path, target)
            self.restored.written.append(path)
        except OSError:
            self.restored.dropped.append(path)
            if os.path.lexists(path):
                remove(target)
            if not copy:
                remove(path)

    def remove_new(self, path: Path, temporary: bool) -> None:
        """Take away a path that the run has made, but for the caches and downloads in it.

        A temporary file outside the working folder is deleted. Anything else is set aside.
        """
        if not os.path.lexists(path) or path in self.staying:
            return
        if path in self.folders_of_staying or self.has_cache_inside(path):
            for inner in list(path.iterdir()):
                if not guard.is_cache(str(inner), str(self.working_folder)):
                    self.remove_new(inner, temporary)
        elif temporary and not path.is_relative_to(self.working_folder):
            remove(path)
        else:
            self.set_aside(path)

    def has_cache_inside(self, path: Path) -> bool:
        """Return whether a folder is, or holds, a cache of downloads or kernels."""
        if path.is_symlink():
            return False
        return any(
            guard.is_cache(folder, str(self.working_folder)) and "__pycache__" not in folder
            for folder, _, _ in os.walk(path)
        )

    def restore_file(self, path: Path, entry: dict[str, Any], begun: Path) -> None:
        """Give a file its original bytes, unless it still has them.

        The marker `begun` is made once the run's version is safe, so that a second attempt does not set a
        half-restored file aside in its place.
        """
        original = self.log / entry["original"]
        if original.stat().st_size != entry["size"]:
            raise OSError("a writer that rocmlab cannot see changed it under another name")
        is_file = path.is_file() and not path.is_symlink()
        # The same file is written again, so that its other names, its owner and its permissions stay.
        in_place = is_file and path.stat().st_ino == entry["inode"]
        same_time = in_place and path.stat().st_mtime_ns == entry["times"][1]
        if is_file and path.samefile(original):
            return
        if same_time and filecmp.cmp(original, path, shallow=False):
            return
        if os.path.lexists(path) and not begun.exists():
            self.set_aside(path, copy=in_place)
        begun.touch()
        if in_place:
            with suppress(OSError):
                path.chmod(stat.S_IMODE(entry["mode"]) | stat.S_IWUSR)
            shutil.copyfile(original, path)
            return
        remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(original, path)
        except OSError:  # another drive
            shutil.copy2(original, path)

    def restore(self, path: Path, entry: dict[str, Any], begun: Path) -> None:
        """Make a path what its entry says that it was, with its owner, its mode and its times."""
        kind = entry["kind"]
        if kind == guard.ABSENT:
            self.remove_new(path, entry["temporary"])
            return
        if kind == guard.FILE:
            self.restore_file(path, entry, begun)
        elif kind == guard.FOLDER:
            if path.is_symlink() or path.is_file():
                self.set_aside(path)
            path.mkdir(parents=True, exist_ok=True)
        elif not (path.is_symlink() and str(path.readlink()) == str(Path(entry["target"]))):
            if os.path.lexists(path):
                self.set_aside(path)
            path.symlink_to(entry["target"])
        if sys.platform != "win32":
            with suppress(OSError):  # only root may give a file away
                os.lchown(path, *entry["owner"])
        with suppress(OSError):  # some drives have no modes
            if kind != guard.LINK:
                path.chmod(stat.S_IMODE(entry["mode"]))
        with suppress(OSError):
            if kind == guard.FILE:
                os.utime(path, ns=tuple(entry["times"]))

    def give_up(self, path: Path, entry: dict[str, Any], why: str) -> None:
        """Note why a path is not put back, and keep its original among the `originals`."""
        self.restored.failed[path] = why
        if entry["kind"] == guard.FILE:
            target = self.originals / kept_name(path, self.working_folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.log / entry["original"], target)
            self.restored.originals.append(path)

    def run(self) -> Restored:
        """Undo each entry, a folder before what it holds. It can be cut short anywhere, and begun again."""
        for file, entry in sorted(self.entries.items(), key=lambda item: Path(item[1]["path"]).parts):
            path, begun = Path(entry["path"]), file.with_suffix(".begun")
            self.restored.logged.append(path)
            if entry["kind"] == guard.STAYS:
                continue
            try:
                may_be_newer = entry["kind"] != guard.FOLDER and os.path.lexists(path) and not begun.exists()
                if self.ended and may_be_newer and _last_change(path) > self.ended:
                    self.give_up(path, entry, "it has been changed since")
                else:
                    self.restore(path, entry, begun)
            except OSError as error:
                self.give_up(path, entry, error.strerror or str(error))
            file.unlink()
        remove(self.log)
        return self.restored


def undo(
    log: Path, working_folder: Path, kept: Path, originals: Path, ended: float | None = None
) -> Restored:
    """Put back every path of an undo log, and delete the log.

    The run's own versions go to `kept`. An original that cannot be put back goes to `originals`.
    """
    return _Restorer(log, working_folder, kept, originals, ended).run()


def _wait_for_last_write(heartbeat: Path) -> float:
    """Wait until the program has ended, and return the latest time at which it could have written."""
    while heartbeat.exists():
        status = heartbeat.stat()
        if status.st_size or abs(time.time() - status.st_mtime) > SILENT_S:
            return status.st_mtime + SILENT_S
        time.sleep(0.05)
    return time.time()


def _finish_session(session: Path) -> list[str]:
    """Put back the files of a session whose rocmlab was killed, and return what to tell the user."""
    settings = json.loads((session / SETTINGS).read_bytes())
    messages = []
    if (session / LOG).exists():
        kept, originals = Path(settings["kept"]), Path(settings["originals"])
        restored = undo(
            session / LOG, Path(settings["cwd"]), kept, originals, _wait_for_last_write(session / HEARTBEAT)
        )
        if restored.logged:
            messages.append(
                f"rocmlab was killed while it ran {settings['name']}, and has now put its files back."
            )
        if restored.written:
            messages.append(f"What that run wrote is kept in {kept}.")
        messages += [f"{path} was left as it is: {why}." for path, why in restored.failed.items()]
        if restored.originals:
            messages.append(f"The originals of those are in {originals}.")
    remove(Path(settings["temporary"]))
    return messages


def finish_abandoned(patience: float = 0) -> list[str]:
    """Finish each session whose rocmlab was killed, and return what to tell the user.

    A session's lock is waited for `patience` seconds. One that stays held belongs to a living rocmlab.
    """
    messages = []
    for settings in [file for folder in sessions_folders() for file in folder.glob(f"*/{SETTINGS}")]:
        from filelock import FileLock, Timeout

        session = settings.parent
        with suppress(Timeout, FileNotFoundError):
            if sys.platform != "win32" and session.stat().st_uid != os.getuid():
                continue
            with FileLock(session / LOCK, timeout=patience):
                messages += _finish_session(session)
                settings.unlink()
            remove(session)
    return messages
