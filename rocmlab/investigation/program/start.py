"""Starting a program with a setting, and reading what it says."""

from __future__ import annotations

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.engine.child import Child
from rocmlab.engine.databases import private_databases
from rocmlab.engine.exits import describe_exit
from rocmlab.engine.log import decoded
from rocmlab.engine.pool import Options
from rocmlab.investigation.program import launcher
from rocmlab.investigation.program.program import Program, parse_pattern
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check, Result
from rocmlab.model.words import last_line
from rocmlab.ops import operators

LONGEST_LINE = 16 << 10
_NOT_FOUND = (126, 127, 9009)  # what shells exit with
# In the stacks that a crash or a hang prints: the launcher's thread, and its frames.
_OWN_FRAMES = re.compile(
    r"^(Current t|T)hread .*\n  File .* in show_where_it_hangs\n\n?"
    r'|^  File "(site.sitecustomize.py|.*rocmlab.worker.recorder.\w+.py)", line \d+ in .*\n'
    r'|^  File ".*rocmlab.worker.recorder.\w+.py", line \d+, in .*\n(    .*\n)*',
    re.MULTILINE,
)

Told = dict[str, list[Any]]


class Lines:
    """Looks for the failure pattern in all of one stream, of which only the ends are kept."""

    def __init__(self, pattern: str, matches: list[str]) -> None:
        self._pattern, self._matches, self._held = pattern and parse_pattern(pattern), matches, b""

    def __call__(self, data: bytes) -> None:
        if self._pattern and not self._matches:
            *lines, self._held = re.split(rb"[\r\n]", self._held + data)
            if not data or len(self._held) > LONGEST_LINE:
                lines.append(self._held)
                self._held = self._held[-LONGEST_LINE // 16 :]
            texts = (decoded(line) for line in lines if line)
            self._matches += [text.strip()[:400] for text in texts if self._pattern.search(text)][:1]


def told_in(folder: Path) -> Told:
    told: Told = defaultdict(list)
    for file in folder.iterdir():
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):  # it was killed as it wrote
                for name, value in json.loads(line).items():
                    told[name] += value if isinstance(value, list) else [value]
    return told


def log_of(child: Child, scratch: Path) -> str:
    return _OWN_FRAMES.sub("", child.output.replace(f"{scratch}{os.sep}", ""))


@dataclass(frozen=True)
class Start:
    """A program under one Python."""

    program: Program
    python: str

    @property
    def cwd(self) -> Path:
        return Path(self.program.cwd or ".").absolute()

    def command(
        self,
        case: Case,
        setup: launcher.Setup,
        scratch: Path,
        seconds: float,
        survey: bool = False,
        orders: Mapping[str, Any] | None = None,
    ) -> list[str]:
        program, words = self.program, self.program.words(self.python)
        if program.cell:
            words = [str(scratch / "cell.py")]
            Path(words[0]).write_text(program.cell.source(case.axes), encoding="utf-8")
        kernels = {op.name: list(op.kernels) for op in operators().values() if op.kernels and survey}
        observed = launcher.Observed(
            str(scratch / "told"), time.time() + min(seconds, 1e6), kernels, orders or {}
        )
        file = scratch / "site" / "sitecustomize.py"  # under that name it needs no temporary copy
        for folder in ("told", "site"):
            (scratch / folder).mkdir()
        file.write_text(launcher.source(setup, words, program.args, observed=observed), encoding="utf-8")
        return [self.python, "-u", "-B", str(file)]

    def env(self, setup: launcher.Setup, databases: Path) -> dict[str, str | None]:
        env: dict[str, str | None] = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        if "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):  # a notebook's, which needs a notebook
            env["MPLBACKEND"] = "Agg"
        if self.program.cell:  # it may import what lies beside the notebook
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(self.cwd), os.environ.get("PYTHONPATH"))))
        return {**env, **setup.variables, **private_databases(setup.variables, databases, self.cwd)}

    def checked(self, result: Result, scratch: Path, options: Options) -> Result:
        """It runs without the setting, which could bend its judgement. Its `python` is the program's."""
        path = os.pathsep.join((str(Path(self.python).parent), os.environ.get("PATH", "")))
        own = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        with Child(self.program.check, env=own, cwd=self.cwd, scratch=scratch) as child:
            child.wait(options.timeout, options.stop)
        said = last_line(child.output)
        if child.status in _NOT_FOUND or "is not recognized as an internal" in child.output:
            raise LabError(f"the check cannot be run: {said}")
        if child.status is None:
            message = f"the check timed out after {options.timeout:g} s"
            return replace(result, verdict="unsupported", unjudged="method", message=message)
        result = replace(result, checks=(*result.checks, Check("check", child.status == 0, note=said)))
        if child.status == 0:
            return result
        message = describe_exit(child.status).replace("the process", "the check") + (said and f": {said}")
        return replace(result, verdict="wrong", impact="serious", message=message)
