"""One compile with hipRTC, as a step of its probe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from rocmlab.checkup.toolchain import headers
from rocmlab.checkup.toolchain.hiprtc_kernels import Kernel
from rocmlab.checkup.toolchain.probe import Step, amd_facts
from rocmlab.checkup.toolchain.site import Site
from rocmlab.checkup.toolchain.tools import Scratch
from rocmlab.engine.process import BOOT
from rocmlab.model import shell

_OURS = "headers"


@dataclass(frozen=True)
class Compiler:
    site: Site
    library: str
    scratch: Scratch

    def our_headers(self) -> str:
        """The flag that supplies them, from the scratch folder."""
        headers.write(self.scratch.folder / _OURS)
        return headers.flag(_OURS)

    def step(
        self,
        title: str,
        kernel: Kernel,
        gfx: str,
        *flags: str,
        note: str = "",
        env: Mapping[str, str] | None = None,
    ) -> Step:
        if kernel.source:
            self.scratch.write(kernel.file, kernel.source)
        options = [f"--offload-arch={gfx}", "-std=c++17", *flags, *kernel.options]
        ran = self.scratch.run(
            [self.site.python, "-B", BOOT, "hiprtc", self.library, kernel.file, *options], env
        )
        shown = f"hiprtcCompileProgram: {shell.command([PurePath(kernel.file).name, *options])}"
        step = Step(title, shown, ran.passed, ran.output, kernel.source, note)
        return step.diagnosed(amd_facts(self.site, gfx))
