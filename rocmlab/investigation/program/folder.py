"""Advice for a program that misses a file, which has often been started in the wrong folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from rocmlab.investigation.program.program import Program

_TAIL_CHARACTERS = 4000  # the error that ended the program stands in this much of the end of its log
_MISSING = re.compile(
    r"FileNotFoundError|No such file|cannot find the (file|path)|(does not|doesn't) exist|non-existent dir"
    r"|not found|is not a local folder|can't open/read file",
    re.IGNORECASE,
)
_OF_A_LIBRARY = re.compile(r"shared object|Could not find module|fatal error|\.(dll|so)\b")
_QUOTED = re.compile(r"""'([^'\n]+)'|"([^"\n]+)\"""")
_FILE = re.compile(r"[\w.-]+[/\\]\S*|\S+\.[a-z]\w{0,10}")
_DIRECTORY = re.compile(r"(?<=directory )\S+(?= does not exist)")


def _missing_file_errors(log: str) -> list[str]:
    """Return the lines of a log's last error that complain of a missing file other than a library."""
    last = log[-_TAIL_CHARACTERS:].rpartition("Traceback (most recent call last)")[2]
    lines = (line for line in last.splitlines() if not line.startswith("  ") and "Warning" not in line)
    return [line for line in lines if _MISSING.search(line) and not _OF_A_LIBRARY.search(line)]


def without_folder(error: str, folder: Path) -> str:
    """Return an error with the paths in `folder` made relative.

    Some libraries make a path absolute before they complain, and Python doubles its backslashes.
    """
    return error.replace("\\\\", "\\").replace(f"{folder}{os.sep}", "")


def first_only_in(home: Path, folder: Path, names: Iterable[str]) -> str:
    """Return the first of `names` that `home` has and `folder` lacks, or nothing. A name may be any text."""
    exists = os.path.exists
    return next((name for name in names if exists(home / name) and not exists(folder / name)), "")


def _relative_paths(error: str, folder: Path) -> list[str]:
    """Return whatever in an error could be a path relative to `folder`."""
    error = without_folder(error, folder)
    quoted = [single or double for single, double in _QUOTED.findall(error)]
    words = (word.strip("`()[],:;").rstrip(".") for word in error.split())
    paths = quoted or _DIRECTORY.findall(error) or filter(_FILE.fullmatch, words)
    return [path for path in paths if not PureWindowsPath(path).anchor]


def missed_beside_script(program: Program, log: str) -> str:
    """Return what a failed program missed, if it would have found that from its script's own folder."""
    if not program.path:
        return ""
    folder, home = program.folder, Path(program.path).absolute().parent
    paths = (path for error in _missing_file_errors(log) for path in _relative_paths(error, folder))
    # A file that is to be written needs only its folder.
    return first_only_in(home, folder, (part for path in paths for part in (path, str(Path(path).parent))))


def missing_file_notes(program: Program, log: str) -> tuple[str, ...]:
    """Return a note on where a failed program ran, if its last error is a missing file."""
    folder = program.folder
    if beside := missed_beside_script(program, log):
        there = program.option("cwd", str(Path(program.path).absolute().parent))
        return (f"It ran in the folder {folder}, but {beside} lies beside {program.name}. Set {there}.",)
    for error in _missing_file_errors(log):
        if "FileNotFoundError" in error or any(map(_FILE.fullmatch, _relative_paths(error, folder))):
            return (
                f"It ran in the folder {folder}. If the file is in another, set {program.option('cwd')}.",
            )
    return ()
