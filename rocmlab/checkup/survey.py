"""Everything that the checks judge, gathered once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.checkup.hardware import Hardware, compile_target, read_hardware
from rocmlab.checkup.toolchain.site import Site, best_of, survey_site
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Finding, finding_for
from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.engine.activity import doing
from rocmlab.engine.pool import Pool
from rocmlab.engine.process import Reply
from rocmlab.engine.stop import Deadline, Stop, Stopped
from rocmlab.engine.workers import CaseOptions
from rocmlab.knowledge.gpus import is_integrated
from rocmlab.model.codec import decode_machine
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine


@dataclass(frozen=True)
class Survey:
    site: Site
    hardware: Hardware = field(default_factory=Hardware)
    imported: Reply = field(default_factory=Reply)  # how `import torch` went
    started: Reply = field(default_factory=Reply)  # and how listing the GPUs did
    targets: Sequence[str] = ()  # that torch was built for
    magma: bool = False
    gpus: tuple[Machine, ...] = ()  # as torch sees them, in its order
    chosen: tuple[Machine, ...] = ()  # where operators run
    cpu_only: bool = False  # the user asked for the CPU, so the GPU runtime was not started

    @property
    def usable(self) -> bool:
        return bool(self.site.torch_folder) and not self.imported.failure

    @property
    def amd_gpus(self) -> tuple[Machine, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.kind == "rocm")

    @property
    def gfx(self) -> str | None:
        used = (machine.arch for machine in self.chosen if machine.kind == "rocm")
        return min(used, key=is_integrated, default=None) or compile_target(self.site, self.hardware)

    def facts(self, gfx: str | None = None) -> Facts:
        return replace(self.site.facts(gfx or self.gfx), wsl=self.hardware.wsl)

    def known(self, name: str, gfx: str | None = None, confidence: str = "high") -> tuple[Finding]:
        return (finding_for(name, self.facts(gfx), confidence=confidence),)

    def explain(self, log: str, gfx: str | None = None) -> tuple[Finding, ...]:
        """The causes in a log. Beside another build of torch, ROCm is blamed only if the log names it."""
        diagnosis = diagnose_text(log, self.facts(gfx))
        return best_of(diagnosis.findings) if diagnosis.facts.platform == "amd" else ()


def ask(pool: Pool, function: str, timeout: float, stop: Stop, **arguments: Any) -> Reply:
    """`Pool.call`, with the import of torch inside the time limit."""
    try:
        with doing("Starting torch"):
            options = CaseOptions(timeout=timeout, stop=Deadline(stop, timeout))
            return pool.call(function, options=options, **arguments)
    except Stopped:
        stop.check()
        return Reply(failure="timeout", message=f"no answer after {timeout:g} s")


def _representatives(machines: Sequence[Machine]) -> tuple[Machine, ...]:
    """The first GPU of each kind. An integrated one behind a card is never used unless it is asked for."""
    firsts = {m.arch: m for m in reversed(machines) if m is machines[0] or not is_integrated(m.arch)}
    return tuple(machine for machine in machines if machine in firsts.values())


def take_survey(pool: Pool, device: str | None, timeout: float, stop: Stop | None = None) -> Survey:
    stop = stop or Stop()
    pool.warm([{}])
    site = survey_site(pool.python)
    survey = Survey(site, read_hardware(site), cpu_only=str(device).strip().lower() == "cpu")
    if not site.torch_folder:
        return survey
    survey = replace(survey, imported=ask(pool, "describe.build", timeout, stop))
    if not survey.usable:
        return survey
    started = ask(pool, "describe.machines", timeout, stop, device="cpu" * survey.cpu_only, variables=[])
    survey = replace(survey, started=started, **survey.imported.value)
    if started.failure:
        return survey
    machines = [decode_machine(data) for data in started.value]
    survey = replace(survey, gpus=tuple(machine for machine in machines if machine.kind != "cpu"))
    try:
        return replace(
            survey, chosen=_representatives(pool.machines(device, stop=stop) if device else machines)
        )
    except LabError as error:
        # The checks can say why an AMD GPU is missing. Any other missing device is a slip of the user's.
        if survey.gpus or not (site.hip or survey.hardware.amd) or "unknown device" in str(error):
            raise
        return survey
