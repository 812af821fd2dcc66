"""Running a tool in a scratch folder, with a time limit."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocmlab.engine.exits import describe_exit
from rocmlab.engine.log import decoded

TOOL_S = 120.0  # each takes about a second, but a compiler may sit on a cold network disk
_MOST_BYTES = 1 << 20  # of output; a compiler's first error is near the start


@dataclass(frozen=True)
class Ran:
    passed: bool
    output: str


def command_line(words: Sequence[str], windows: bool = sys.platform == "win32") -> str:
    return subprocess.list2cmdline(words) if windows else shlex.join(words)


@dataclass(frozen=True)
class Scratch:
    folder: Path

    def write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    def run(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, timeout: float = TOOL_S
    ) -> Ran:
        """Whatever happens to the tool is in the output. Its temporary files stay in this folder."""
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder))
        # Messages are parsed in English, and ROCm's compiler would keep a cache in the home folder.
        environ = {**os.environ, **temporary, "LANGUAGE": "en", "AMD_COMGR_CACHE": "0", **(env or {})}
        with tempfile.TemporaryFile() as log:  # a grandchild could hold a pipe open for ever
            try:
                process = subprocess.Popen(
                    command, cwd=self.folder, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            except OSError as error:
                return Ran(False, f"{command[0]} cannot be started: {error.strerror}")
            try:
                status = process.wait(timeout)
                ending = "" if status in (0, 1) else describe_exit(status)
            except subprocess.TimeoutExpired:
                status, ending = 1, f"no answer after {timeout:g} s"
            finally:
                _end(process)
            log.seek(0)
            output = decoded(log.read(_MOST_BYTES))
        for spelling in (str(self.folder), self.folder.as_posix()):
            output = output.replace(spelling, "<scratch>")
        return Ran(status == 0, f"{output.strip()}\n{ending}".strip())


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


@contextmanager
def scratch_folder() -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
        yield Scratch(Path(folder).resolve())
