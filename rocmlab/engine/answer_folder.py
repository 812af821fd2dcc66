"""The folder for an investigation's files. Only what rocmlab wrote there is ever replaced or deleted."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rocmlab.engine import outputs, undo
from rocmlab.engine.outputs import free_name
from rocmlab.engine.user_files import named_lock
from rocmlab.model.errors import LabError

MANIFEST = ".rocmlab.json"  # the digest of each file that rocmlab wrote, and whether that answer was finished
UNFINISHED = "unfinished"  # the subfolder for an answer that may not replace an earlier one


def _digest(path: Path) -> str:
    """Return a hash that tells whether a file, or a folder of files, is still as it was written."""
    digest = hashlib.sha256()
    if path.is_dir():
        for inner in sorted(path.rglob("*")):
            size_or_is_folder = inner.is_dir() or inner.lstat().st_size
            digest.update(repr((inner.relative_to(path).parts, size_or_is_folder)).encode())
    else:
        with path.open("rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
    return digest.hexdigest()


class AnswerFolder:
    """Writes an answer's files into a folder, and replaces only those that rocmlab wrote there.

    The folder is made only when there is something to write, so that every run finds the same files.
    """

    def __init__(self, path: Path, names: Collection[str]) -> None:
        self.path = path
        self._digests, self._finished = self._read_manifest(names)
        self._had_answer = self._finished and any(map(self._is_ours, map(path.joinpath, self._digests)))

    def _read_manifest(self, names: Collection[str]) -> tuple[dict[str, str], bool]:
        """Return the digests of the files that rocmlab wrote here, and whether their answer was finished.

        Only the `names` of an answer count, so that a damaged or foreign manifest costs no other file.
        """
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            stems = "|".join(re.escape(Path(name).stem) for name in names)
            answer_file = re.compile(rf"({UNFINISHED}/)?({stems})(-\d+)?(\.\w+)?")
            digests = {
                name: digest
                for name, digest in dict(manifest["files"]).items()
                if answer_file.fullmatch(name)
            }
            return digests, bool(manifest["finished"])
        with suppress(OSError):  # an answer from before there were manifests lists its files on its page
            page = (self.path / "report.html").read_text(encoding="utf-8", errors="replace")
            listed = (name for name in names if f"<b>{name}</b>" in page and (self.path / name).is_file())
            if re.search("<title>Investigation of .* · rocmlab</title>", page):
                return {name: _digest(self.path / name) for name in listed}, True
        return {}, False

    def _manifest_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _is_ours(self, path: Path) -> bool:
        """Return whether rocmlab wrote this path, and nobody has changed it since."""
        recorded = self._digests.get(self._manifest_name(path))
        return bool(recorded) and path.exists() and not path.is_symlink() and _digest(path) == recorded

    def places(self, names: Collection[str], finished: bool) -> dict[str, Path]:
        """Return where an answer's files go. Where the user has a file of that name, ours gets a number."""
        folder = self.path / UNFINISHED if self._had_answer and not finished else self.path
        return {name: free_name(folder / name, reusable=self._is_ours) for name in names}

    def write(self, contents: Mapping[Path, str | bytes | Path], finished: bool) -> None:
        """Write an answer to its `places`, and delete what is left of the last answer.

        A content that is a path is moved. An unfinished answer leaves a finished one in place.
        """
        keeps_earlier_answer = self._had_answer and not finished
        earlier = [self.path / name for name in self._digests]
        if keeps_earlier_answer:  # only the last unfinished answer is replaced
            earlier = [path for path in earlier if path.parent != self.path]
        stale = [path for path in earlier if path not in contents and self._is_ours(path)]
        try:
            for path, content in contents.items():
                if isinstance(content, Path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    undo.remove(path)
                    shutil.move(content, path)
                else:
                    outputs.write_whole(path, content)
                self._digests[self._manifest_name(path)] = _digest(path)
            for path in stale:
                undo.remove(path)
                del self._digests[self._manifest_name(path)]
            with suppress(OSError):
                (self.path / UNFINISHED).rmdir()
        finally:
            manifest = {"files": self._digests, "finished": finished or keeps_earlier_answer}
            outputs.write_whole(self.path / MANIFEST, json.dumps(manifest, indent=1))


def _require_writable(folder: Path) -> None:
    """Raise LabError unless files can be written into `folder`. Leave no new folder behind."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        outputs.writable_path(folder / MANIFEST)
    finally:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()


@contextmanager
def answer_folder(
    out: str | os.PathLike[str] | None, stem: str, names: Collection[str], overwrite: bool
) -> Iterator[AnswerFolder]:
    """Claim the folder `out`, or a new one named after `stem`, until the block ends.

    A folder that cannot be used is refused now, rather than after the work.
    """
    with ExitStack() as stack:
        if out:
            folder = outputs.expand_home(out).absolute()
            if folder.is_file():
                raise LabError(f"{folder} is a file; name a folder for the answer")
            if not stack.enter_context(named_lock("answer", folder)):
                raise LabError(f"another rocmlab is writing {folder}; wait for it, or choose another name")
            for name in names:
                if (folder / name).is_file():
                    outputs.writable_path(folder / name, overwrite)
        else:
            for number in itertools.count(1):
                folder = Path(stem if number == 1 else f"{stem}-{number}").absolute()
                if not os.path.lexists(folder) and stack.enter_context(named_lock("answer", folder)):
                    break
        _require_writable(folder)
        yield AnswerFolder(folder, names)
