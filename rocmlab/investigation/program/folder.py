"""A program that misses a file has often been started in the wrong folder."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from rocmlab.investigation.program.program import Program

_END = 4000  # characters of a log, in which the error that ended the program stands
_MISSING = re.compile(
    r"FileNotFoundError|No such file|cannot find the (file|path)|(does not|doesn't) exist|non-existent dir"
    r"|not found|is not a local folder|can't open/read file",
    re.IGNORECASE,
)
_OF_A_LIBRARY = re.compile(r"shared object|Could not find module|fatal error|\.(dll|so)\b")
_QUOTED = re.compile(r"""'([^'\n]+)'|"([^"\n]+)\"""")
_FILE = re.compile(r"[\w.-]+[/\\]\S*|\S+\.[a-z]\w{0,10}")
_DIRECTORY = re.compile(r"(?<=directory )\S+(?= does not exist)")


def _errors(log: str) -> list[str]:
    last = log[-_END:].rpartition("Traceback (most recent call last)")[2]
    lines = (line for line in last.splitlines() if not line.startswith("  ") and "Warning" not in line)
    return [line for line in lines if _MISSING.search(line) and not _OF_A_LIBRARY.search(line)]


def _relative_paths(error: str, folder: Path) -> list[str]:
    """Whatever in it could be one. Some libraries make a path absolute before they complain."""
    error = error.replace("\\\\", "\\").replace(f"{folder}{os.sep}", "")  # Python doubles backslashes
    quoted = [one or other for one, other in _QUOTED.findall(error)]
    words = (word.strip("`()[],:;").rstrip(".") for word in error.split())
    paths = quoted or _DIRECTORY.findall(error) or filter(_FILE.fullmatch, words)
    return [path for path in paths if not PureWindowsPath(path).anchor]


def _folder(program: Program) -> Path:
    return Path(program.cwd or ".").absolute()


def beside_script(program: Program, log: str) -> str:
    """What a failed program missed, if it would have found that from its script's own folder."""
    folder, home = _folder(program), Path(program.path).absolute().parent
    for error in _errors(log) if program.path else ():
        for path in _relative_paths(error, folder):
            for part in (path, str(Path(path).parent)):  # a file that is to be written needs only its folder
                if os.path.exists(home / part) and not os.path.exists(folder / part):  # noqa: PTH110  # any text
                    return part
    return ""


def missing_file(program: Program, log: str) -> tuple[str, ...]:
    """A note for a failed program, if its last error is a missing file."""
    folder = _folder(program)
    if beside := beside_script(program, log):
        there = program.option("cwd", str(Path(program.path).absolute().parent))
        return (f"It ran in the folder {folder}, but {beside} lies beside {program.name}. Set {there}.",)
    for error in _errors(log):
        if "FileNotFoundError" in error or any(map(_FILE.fullmatch, _relative_paths(error, folder))):
            return (
                f"It ran in the folder {folder}. If the file is in another, set {program.option('cwd')}.",
            )
    return ()
