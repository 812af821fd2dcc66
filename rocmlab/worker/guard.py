"""Keep the original of each file before the program changes it, so that the lab can put it back.

Every Python of the program loads this file by its path, so it imports nothing of rocmlab. An audit hook sees
what Python itself writes. Libraries that write from native code are wrapped, and the files that a command
line names are kept before that command starts.

The undo log is a folder. Each path has one entry, a JSON file, which is complete before the path is touched.
`engine/undo.py` reads them.
"""

from __future__ import annotations

import _thread
import errno
import functools
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha1
from typing import Any, Callable

# What a path was before the run. A download, or a tensor that rocmlab saves for the user, stays as the run
# leaves it.
ABSENT, FILE, LINK, FOLDER, STAYS = "absent", "file", "link", "folder", "stays"
LEAST_FREE_BYTES = 64 << 20  # a copy leaves at least this much of the disk free
MOST_ARGUMENT_BYTES = 256 << 20  # a larger file on a command line is taken to be an input

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"),
    *("MIOPEN_CUSTOM_CACHE_DIR", "AITER_JIT_DIR", "PIP_CACHE_DIR", "UV_CACHE_DIR", "MPLCONFIGDIR"),
)
_CACHES_AT_HOME = (
    ".cache",
    ".triton",
    ".miopen",
    ".aiter",
    ".nv",
    ".matplotlib",
    "AppData/Local/torch_extensions",
)
_CACHE_NAMES = re.compile(
    r"[\\/](__pycache__|torchinductor_[^\\/]*|(models|datasets)--[^\\/]+|aiter[\\/]jit"
    r"|tunableop_\w*\d\.csv)([\\/]|$)"
)
# These check or rename what they fetch, so a download that is cut short never passes for a whole one.
_DOWNLOADERS = (
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download", "datasets.builder"),
    *("torch.hub", "torchvision.datasets.utils", "pooch.core"),
)
_RECORDER = ("rocmlab.worker.recorder.findings",)  # the module that saves tensors for the user
# By module: the functions that write from native code, each with the place of the path among its arguments.
NATIVE_WRITERS = {
    "torch.serialization": {"_open_zipfile_writer": 0},
    "torch.jit._script": {"RecursiveScriptModule.save": 1},
    "torch.jit._serialization": {"save": 1},
    "torch.package.package_exporter": {"PackageExporter.__init__": 1},
    "torch.export.pt2_archive._package": {"PT2ArchiveWriter.__init__": 1},
    "torch.profiler.profiler": {"_KinetoProfile.export_chrome_trace": 1},
    "safetensors": {"serialize_file": 1},
    "tokenizers": {"Tokenizer.save": 1},
    "cv2": {"imwrite": 0},
    "h5py": {"File.__init__": 1},
    "soundfile": {"SoundFile.__init__": 1},
    "pyarrow.parquet.core": {"ParquetWriter.__init__": 1},
}
_READ_BY_DEFAULT = ("h5py", "soundfile")  # their mode follows the path
_PATH_KEYWORDS = ("f", "file", "filename", "name", "path", "where")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_COMMAND_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"<>|;&=()]+)""")
_MOVES_FOLDERS = {"rm", "mv", "rmdir", "rd", "del", "move", "ren"}


class Unprotected(OSError):
    """Raised in the program, in place of a change to a file whose original cannot be kept."""


def is_inside(path: str, folder: str) -> bool:
    """Return whether a path is a folder or lies below it. Both are absolute."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


@functools.lru_cache(maxsize=8)
def _cache_folders(named: tuple[str | None, ...], working_folder: str) -> list[str]:
    """Return the caches that variables have `named` and the usual ones, but none that holds the project."""
    at_home = (os.path.join("~", name) for name in _CACHES_AT_HOME)
    folders = (os.path.realpath(os.path.expanduser(name)) for name in (*named, *at_home) if name)
    return [folder for folder in folders if not is_inside(working_folder, folder)]


def is_cache(path: str, working_folder: str) -> bool:
    """Return whether a path is in a cache of downloads or kernels.

    A folder that holds the project does not count as a cache.
    """
    folders = _cache_folders(tuple(map(os.environ.get, _CACHE_VARIABLES)), working_folder)
    rest = path[len(working_folder) :] if is_inside(path, working_folder) else path
    return bool(_CACHE_NAMES.search(rest)) or any(is_inside(path, folder) for folder in folders)


def entry_name(path: str) -> str:
    """Return the name of a path's entry in an undo log."""
    return sha1(os.fsencode(os.path.normcase(path)), usedforsecurity=False).hexdigest() + ".json"


def is_called_from(modules: tuple[str, ...]) -> bool:
    """Return whether a function of one of these modules is on this thread's stack."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame is not None


def _real_path(path: Any, folder_handle: int | None = None, follow: bool = True) -> str:
    """Return the absolute path that a system call would act on. `follow` is for a link at its end."""
    if isinstance(path, int):
        return os.readlink(f"/proc/self/fd/{path}")
    name = os.fsdecode(path).removeprefix("\\\\?\\")
    if folder_handle is not None and folder_handle >= 0:
        name = os.path.join(_real_path(folder_handle), name)
    if follow:
        return os.path.realpath(name)
    folder, last = os.path.split(name.rstrip(os.sep) or name)
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


def _paths_below(folder: str) -> Iterator[str]:
    """Yield the path of everything in a folder, each folder before what it holds."""
    if not os.path.islink(folder):
        for parent, folders, files in os.walk(folder):
            yield from (os.path.join(parent, name) for name in (*folders, *files))


class Guard:
    """Writes the undo log `log` for one process.

    `refused` is called with a file whose original cannot be kept, and the reason. With `insists`, the program
    may not change such a file. Nothing below an `ignored` folder is kept. What the recorder saves in the
    folder `tensors` stays.
    """

    def __init__(
        self,
        log: str,
        working_folder: str,
        ignored: list[str],
        insists: bool,
        tensors: str,
        refused: Callable[..., None],
    ) -> None:
        self.tensors = tensors and os.path.realpath(tensors)
        self.log, self.working_folder, self.insists, self.refused = log, working_folder, insists, refused
        self.ignored = [*ignored, "/dev", "/proc", "/sys", "\\\\."]
        self.kinds: dict[str, str] = {}  # of the entries that have been read; an entry never changes
        self.writing_threads: set[int] = set()  # the hook sees their writes to the log too

    def _logged_kind(self, path: str) -> str:
        """Return what the log says that a path was, or nothing if it has no entry."""
        if path not in self.kinds:
            with suppress(OSError, ValueError), open(os.path.join(self.log, entry_name(path)), "rb") as file:
                self.kinds[path] = json.load(file)["kind"]
        return self.kinds.get(path, "")

    def _is_in_new_folder(self, path: str) -> bool:
        """Return whether a folder above the path is the run's own. The undo then takes all of it away."""
        parent = os.path.dirname(path)
        if parent == path:
            return False
        return self._logged_kind(parent) in (ABSENT, FILE, LINK) or self._is_in_new_folder(parent)

    def _copy(self, path: str, copy: str) -> None:
        """Copy a file safely to the disk. Raise OSError if that would leave too little of it free."""
        if shutil.disk_usage(self.log).free < os.path.getsize(path) + LEAST_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        part = f"{copy}.{os.urandom(4).hex()}"
        with open(path, "rb") as original, open(part, "wb") as file:
            shutil.copyfileobj(original, file, 1 << 20)
            file.flush()
            os.fsync(file.fileno())  # a GPU hang can end in a reboot
        with suppress(OSError):
            shutil.copystat(path, part)
        os.replace(part, copy)

    def _link_path(self, status: os.stat_result) -> str:
        """Return the place in the log of the hard link to the file with this status."""
        return os.path.join(self.log, f"link-{status.st_dev}-{status.st_ino}")

    def _keep_original(self, path: str, status: os.stat_result, in_place: bool) -> str:
        """Keep a file's bytes, and return their name in the log.

        Unless the file is about to be written `in_place`, it only loses its name, so a hard link is enough.
        """
        link = self._link_path(status)
        if not in_place and status.st_ino:
            with suppress(OSError):  # another drive, or one without links
                if not os.path.exists(link):
                    os.link(path, link)
                return os.path.basename(link)
        name = f"copy-{os.urandom(8).hex()}"
        self._copy(path, os.path.join(self.log, name))
        return name

    def _make_entry(self, path: str, in_place: bool) -> dict[str, Any] | None:
        """Return a path's entry, having kept its original if it is a file.

        Return None for a device or a pipe.
        """
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return {"kind": ABSENT}
        entry = {"mode": status.st_mode, "owner": [status.st_uid, status.st_gid], "inode": status.st_ino}
        if stat.S_ISLNK(status.st_mode):
            return {**entry, "kind": LINK, "target": os.readlink(path)}
        if stat.S_ISDIR(status.st_mode):
            return {**entry, "kind": FOLDER}
        if not stat.S_ISREG(status.st_mode):
            return None
        times = {"times": [status.st_atime_ns, status.st_mtime_ns], "size": status.st_size}
        return {**entry, **times, "kind": FILE, "original": self._keep_original(path, status, in_place)}

    def _write_entry(self, path: str, entry: dict[str, Any]) -> None:
        """Write a path's entry into the log, unless another process, which saw the original, has done so."""
        with suppress(FileExistsError), open(os.path.join(self.log, entry_name(path)), "x") as file:
            json.dump({**entry, "path": path}, file)
            if entry["kind"] == FILE:
                file.flush()
                os.fsync(file.fileno())

    def _require_no_other_log(self, path: str) -> None:
        """Raise OSError if another rocmlab's program has changed this file, which is then no original."""
        sessions, name = os.path.dirname(os.path.dirname(self.log)), os.path.basename(self.log)
        for session in os.listdir(sessions):
            log = os.path.join(sessions, session, name)
            if log != self.log and os.path.exists(os.path.join(log, entry_name(path))):
                raise OSError(errno.EBUSY, "another rocmlab is running a program that changes it")

    def _log_path(self, path: str, in_place: bool, temporary: bool) -> None:
        """Give a path its entry, if it needs one. Raise OSError if its original cannot be kept."""
        if in_place and os.path.isfile(path):
            link = self._link_path(os.stat(path))
            if os.path.exists(link) and os.path.samefile(link, path):  # it was only renamed, until now
                self._copy(path, link)
        if self._logged_kind(path):
            return
        is_saved_tensor = os.path.dirname(path) == self.tensors and is_called_from(_RECORDER)
        if is_saved_tensor or (not os.path.lexists(path) and is_called_from(_DOWNLOADERS)):
            self._write_entry(path, {"kind": STAYS})
        elif not self._is_in_new_folder(path) and (entry := self._make_entry(path, in_place)):
            if entry["kind"] == FILE:
                self._require_no_other_log(path)
            self._write_entry(path, {**entry, "temporary": temporary})

    def keep(self, path: str, in_place: bool = True, temporary: bool = False) -> None:
        """Log a path that is about to change. `in_place` says that the bytes of its file may.

        With `insists`, it raises Unprotected if the original cannot be kept.
        """
        if any(is_inside(path, folder) for folder in self.ignored) or is_cache(path, self.working_folder):
            return
        try:
            self._log_path(path, in_place, temporary)
        except OSError as error:
            if not os.access(path, os.W_OK) and not os.access(os.path.dirname(path), os.W_OK):
                return  # the program's own attempt is about to fail
            self.refused(path, error.strerror or str(error))
            if self.insists:
                raise Unprotected(
                    error.errno, "rocmlab cannot keep the original of this file", path
                ) from None

    def _on_open(self, path: Any, mode: Any, flags: int) -> None:
        if flags & _WRITING and not isinstance(path, int):
            self.keep(_real_path(path))

    def _on_change(self, path: Any, *rest: Any) -> None:
        self.keep(_real_path(path))

    def _on_name_change(self, path: Any, *rest: Any) -> None:
        """Log a name that is about to be made or removed. The last of `rest` is the handle of its folder."""
        self.keep(_real_path(path, rest[-1], follow=False), in_place=False)

    def _on_mkdir(self, path: Any, mode: int, folder_handle: int) -> None:
        if not os.path.lexists(resolved := _real_path(path, folder_handle, follow=False)):
            self.keep(resolved)

    def _on_rename(self, old: Any, new: Any, old_handle: int, new_handle: int) -> None:
        source, target = _real_path(old, old_handle, follow=False), _real_path(new, new_handle, follow=False)
        for path in (source, *_paths_below(source)):
            self.keep(path, in_place=False)
            self.keep(target + path[len(source) :], in_place=False)

    def _on_temporary_file(self, path: Any) -> None:
        self.keep(_real_path(path), temporary=True)

    def _on_database(self, path: Any) -> None:
        """Log the file of an SQLite database and its journals, which native code writes."""
        name = os.fsdecode(path)
        if name and not re.search(r":memory:|mode=(ro|memory)\b", name):
            file = _real_path(re.sub(r"^file:([^?]*).*", r"\1", name))
            for suffix in ("", "-journal", "-wal", "-shm"):
                self.keep(file + suffix)

    def _on_command(self, arguments: Any, folder: Any = None) -> None:
        """Keep the files that a command line names, as in `cp a b`. A Python keeps its own."""
        import glob

        if isinstance(arguments, (str, bytes, os.PathLike)):
            arguments = [arguments]
        texts = [os.fsdecode(text) for text in arguments]
        words = ["".join(parts) for text in texts for parts in _COMMAND_WORD.findall(text)]
        if not words or os.path.basename(words[0]).lower().startswith("python"):
            return
        moves_folders = bool(_MOVES_FOLDERS.intersection(map(os.path.basename, words)))
        for word in dict.fromkeys((*texts, *words)):
            if word.startswith("-") or word.endswith(".py") or len(word) > 240 or "\n" in word:
                continue
            name = os.path.join(os.fsdecode(folder or ""), os.path.expanduser(word))
            for path in map(_real_path, glob.glob(name) or [name]):
                if is_inside(path, self.working_folder) and path != self.working_folder:
                    self._keep_argument(path, moves_folders)

    def _keep_argument(self, path: str, whole_folder: bool) -> None:
        """Log a path that a command line names. A folder counts only with `whole_folder`."""
        if os.path.isdir(path) and not whole_folder:
            return
        for member in (path, *_paths_below(path)):
            with suppress(OSError):  # it may be only read; the lab notices if it was not
                too_large = os.path.isfile(member) and os.path.getsize(member) > MOST_ARGUMENT_BYTES
                if not (too_large or is_cache(member, self.working_folder)):
                    self._log_path(member, in_place=True, temporary=False)

    def _as_hook(self, handler: Callable[..., None]) -> Callable[..., None]:
        """Return a handler that does nothing for the log's own writes, and raises only Unprotected."""

        def call(*arguments: Any) -> None:
            if (thread := _thread.get_ident()) in self.writing_threads:
                return
            self.writing_threads.add(thread)
            try:
                handler(*arguments)
            except Unprotected:
                raise
            except (OSError, TypeError, ValueError):  # a bad path is for the call itself to refuse
                pass
            finally:
                self.writing_threads.discard(thread)

        return call

    def audit_handlers(self) -> dict[str, Callable[..., None]]:
        """Return what to call for each of Python's audit events, with that event's arguments."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            **dict.fromkeys(("os.truncate", "os.chmod", "os.chown", "os.utime"), self._on_change),
            **dict.fromkeys(("os.remove", "os.rmdir"), self._on_name_change),
            **dict.fromkeys(("os.link", "os.symlink"), lambda old, *rest: self._on_name_change(*rest)),
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            **dict.fromkeys(
                ("shutil.copyfile", "_winapi.CopyFile2"), lambda old, *rest: self._on_change(*rest)
            ),
            **dict.fromkeys(("tempfile.mkstemp", "tempfile.mkdtemp"), self._on_temporary_file),
            "sqlite3.connect": self._on_database,
            "os.system": self._on_command,
            "subprocess.Popen": lambda program, arguments, folder, env: self._on_command(arguments, folder),
        }
        return {event: self._as_hook(handler) for event, handler in handlers.items()}

    def wrap_writers(self, module: Any) -> None:
        """Make one of NATIVE_WRITERS log a path before it writes there."""
        for name, place in NATIVE_WRITERS[module.__name__].items():
            owner_name, _, attribute = name.rpartition(".")
            with suppress(AttributeError, TypeError):  # this version lacks it
                owner = getattr(module, owner_name) if owner_name else module
                has_mode = module.__name__ in _READ_BY_DEFAULT
                setattr(owner, attribute, self._logging_writer(getattr(owner, attribute), place, has_mode))

    def _logging_writer(self, write: Callable[..., Any], place: int, has_mode: bool) -> Callable[..., Any]:
        """Return `write` as a function that first logs its path, the argument at `place`.

        With `has_mode`, the next argument is a mode, and a file that is only read is not logged.
        """
        changed = self._as_hook(self._on_change)

        @functools.wraps(write)
        def logged(*args: Any, **kwargs: Any) -> Any:
            mode = args[place + 1] if len(args) > place + 1 else kwargs.get("mode")
            if not has_mode or mode not in (None, "r"):
                for path in (*args[place : place + 1], *map(kwargs.get, _PATH_KEYWORDS)):
                    if isinstance(path, (str, bytes, os.PathLike)):
                        changed(path)
            return write(*args, **kwargs)

        return logged
