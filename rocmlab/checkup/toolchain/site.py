"""The Python under test and the ROCm installations around it, known without importing torch."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmlab.checkup.toolchain.tools import scratch_folder
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Action, Finding
from rocmlab.engine.process import BOOT
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.shell import assignment, command
from rocmlab.model.words import last_line

SYSTEM_ROCM = Path("/opt/rocm")
_SYSTEMS = {"win32": "windows", "darwin": "macos"}


@dataclass(frozen=True)
class Site:
    python: str
    version: str = ""
    prefix: str = ""
    torch_folder: str = ""  # empty if there is no torch
    torch: str = ""
    hip: str = ""
    rocm: str = ""  # its version, which older builds do not state
    cuda: str = ""
    packages: Mapping[str, str] = field(default_factory=dict)
    requires: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of torch's companions
    conda: Sequence[str] = ()
    sdks: Sequence[str] = ()  # the folders of ROCm from pip
    packed: bool = False  # rocm[devel] is installed, and still in its archive
    os: str = _SYSTEMS.get(sys.platform, "linux")
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def kind(self) -> str:
        return "rocm" if self.hip else "cuda" if self.cuda else "cpu"

    @property
    def build(self) -> str:
        return f"ROCm (HIP {self.hip})" if self.hip else f"CUDA {self.cuda}" if self.cuda else "the CPU"

    def __str__(self) -> str:
        torch = f"torch {self.torch}" if self.torch else "no torch"
        return f"{torch}, Python {self.version}, {self.os.title()}"

    def roots(self) -> list[Path]:
        """Where ROCm may be, the one that this torch uses first."""
        env = self.environ.get
        conda = [Path(prefix) for prefix in (env("CONDA_PREFIX"), self.prefix * bool(self.conda)) if prefix]
        named = (*self.sdks, env("ROCM_PATH"), env("HIP_PATH"), env("ROCM_HOME"), SYSTEM_ROCM)
        roots = (*(Path(root) for root in named if root), *conda, *(root / "Library" for root in conda))
        return list(dict.fromkeys(root.absolute() for root in roots if os.path.isdir(root)))  # noqa: PTH112

    def which(self, *names: str) -> str | None:
        """A program in ROCm's folders, on the PATH, or beside the Python under test."""
        folders = [*self.environ.get("PATH", "").split(os.pathsep), str(Path(self.python).parent)]
        path = os.pathsep.join(filter(None, (*folders, *(str(root / "bin") for root in self.roots()))))
        found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
        return found and str(Path(found).absolute())

    @property
    def has_sdk(self) -> bool:
        """Whether anything can be compiled for ROCm here."""
        headers = (root / "include" / part for root in self.roots() for part in ("hip", "thrust/system/hip"))
        return bool(self.which("hipcc")) or any(path.is_dir() for path in headers)

    def facts(self, gfx: str | None = None) -> Facts:
        machine = Machine(kind=self.kind, torch=self.torch, hip=self.hip, rocm=self.rocm, os=self.os)
        return replace(
            Facts.from_machine(machine), gfx=gfx, platform="amd" if self.hip else None, python=self.python
        )

    def action(
        self, text: str, *commands: Sequence[str], env: Mapping[str, str | None] | None = None
    ) -> Action:
        """Something to do, in this system's shell. Each command is a list of words."""
        shell = "powershell" if self.os == "windows" else "bash"
        lines = [assignment(name, value, shell) for name, value in (env or {}).items()]
        lines += [command(words, shell) for words in commands]
        return Action(text, tuple(lines), shell, env or {})


def best_of(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """One short run has one cause: once that is certain, the lesser matches are its symptoms."""
    return findings[:1] if findings and findings[0].confidence == "high" else findings


def survey_site(python: str) -> Site:
    with scratch_folder() as scratch:
        ran = scratch.run([python, "-B", BOOT, "installation", "site.json"])
        answer = scratch.folder / "site.json"
        if not answer.exists():
            said = last_line(ran.output, 200) or "it does not behave as a Python"
            raise LabError(f"cannot use {python}: {said}")
        return Site(python, **json.loads(answer.read_text(encoding="utf-8")), environ=dict(os.environ))
