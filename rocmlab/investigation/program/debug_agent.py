"""Running a program under AMD's debug agent, which names the kernel behind a GPU's memory fault.

All of this rests on the source of the agent and of ROCm's runtime. It has never run on an AMD GPU.
"""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.engine.installation import TorchInstallation, read_installation
from rocmlab.engine.log import decoded
from rocmlab.engine.scratch import scratch_folder
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.recording.faulted_kernel import FaultedKernel, read_agent_output
from rocmlab.model.errors import LabError
from rocmlab.model.side_environment import SideEnvironment

LIBRARY = "librocm-debug-agent.so.2"
TOOLS = "HSA_TOOLS_LIB"  # the libraries that ROCm's runtime loads as it starts
MOST_LINES = 200_000  # of one process's output, which has some hundreds for each of thousands of waves
DEMANGLE_S = 10.0
_WSL_GPU = Path("/dev/dxg")  # the agent needs Linux's own driver
_FITS_OPTIONS = re.compile(r"[^\s%]+")  # the agent splits its options at spaces, and expands a %


def shows_memory_fault(log: str) -> bool:
    """Return whether a program's standard error says that a GPU faulted on a memory access."""
    symptom = diagnose_log(log, Facts()).symptom if log else None
    return bool(symptom and symptom.id == "gpu-memory-fault")


@dataclass(frozen=True)
class DebugAgent:
    """An installed debug agent."""

    library: Path
    installation: TorchInstallation

    def change(self, folder: Path) -> Change:
        """Return the variables that load the agent, and have it write nowhere but into `folder`."""
        library = str(self.library)
        if re.search(r'[ "\\]', library):
            library = '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", library))
        variables = {
            TOOLS: library,
            "HSA_ENABLE_DEBUG": "1",
            # New agents put the process's id for %p. The user's own options could save code objects.
            "ROCM_DEBUG_AGENT_OPTIONS": f"--disable-linux-signals --output={folder}/waves-%p",
        }
        return Change(env=variables)

    def _demangled(self, name: str) -> str:
        """Return a C++ name as it is written. The agent leaves those that its own C++ library cannot read."""
        if not name.startswith("_Z"):
            return name
        own = (
            root / folder / "llvm-cxxfilt"
            for root in self.installation.rocm_roots()
            for folder in ("llvm/bin", "lib/llvm/bin")
        )
        tool = self.installation.which(*map(str, own), "llvm-cxxfilt", "c++filt")
        if not tool:
            return name
        with scratch_folder() as scratch:
            run = scratch.run([tool, name], timeout=DEMANGLE_S)
        return run.output if run.passed and run.output else name

    def kernel_in(self, folder: Path) -> FaultedKernel:
        """Return what the agent has written into `folder`: the first process's kernel, or else its error."""
        found = []
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns):
            with path.open("rb") as file:
                found.append(read_agent_output(map(decoded, itertools.islice(file, MOST_LINES))))
        kernel = min(found, key=lambda one: (not one.name, not one.agent_error), default=FaultedKernel())
        return replace(kernel, name=self._demangled(kernel.name), function=self._demangled(kernel.function))


def find_agent(python: str, side: SideEnvironment | None, env: Mapping[str, str | None]) -> DebugAgent | None:
    """Return the agent of the ROCm beside this Python's torch, or else the system's, or None.

    `env` has the variables that the program is given. Tools that the user loads are left alone.
    """
    environ = {name: value for name, value in {**os.environ, **env}.items() if value}
    if TOOLS in environ or _WSL_GPU.exists():
        return None
    with suppress(LabError):
        installation = replace(read_installation(python, side), environ=environ)
        if installation.os == "linux" and installation.kind != "cuda":
            libraries = (root / "lib" / LIBRARY for root in installation.rocm_roots())
            if library := next(filter(os.path.isfile, libraries), None):
                return DebugAgent(library, installation)
    return None


@contextmanager
def output_folder(parent: Path) -> Iterator[Path]:
    """Make a private folder for the agent's output, in `parent` if the agent can be told of that path."""
    inside = parent if _FITS_OPTIONS.fullmatch(str(parent)) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rocmlab-", dir=inside, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
