"""Running a tool in a scratch folder, with a time limit."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.exits import describe_exit
from rocmlab.model.words import last_line

TOOL_S = 120.0  # each takes about a second, but a compiler may sit on a cold network disk
_MOST_BYTES = 1 << 20  # of output; a compiler's first error is near the start


@dataclass(frozen=True)
class Ran:
    passed: bool
    output: str


def reason_in(output: str) -> str:
    return last_line(output, most=None) or "it gave no reason"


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
        # From pip, hipcc and cmake are Python scripts, which would leave bytecode in their environment.
        traceless = {"AMD_COMGR_CACHE": "0", "PYTHONDONTWRITEBYTECODE": "1"}
        changes = {**temporary, **traceless, "LANGUAGE": "en", **(env or {})}
        with Child(command, env=changes, cwd=self.folder, scratch=self.folder, head=_MOST_BYTES) as tool:
            answered = tool.wait(timeout)
        status, output = tool.status, tool.output
        if status is None:
            ending = "" if answered else f"no answer after {timeout:g} s"
        else:
            ending = "" if status in (0, 1) else describe_exit(status)
        for spelling in (str(self.folder), self.folder.as_posix()):
            output = output.replace(spelling, "<scratch>")
        return Ran(status == 0, f"{output.strip()}\n{ending}".strip())


@contextmanager
def scratch_folder() -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as folder:
        yield Scratch(Path(folder).resolve())
