"""Can hipRTC compile MIOpen's batch norm for this GPU? If it lacks the C++ headers, ours are tried."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.checkup.toolchain import headers
from rocmlab.checkup.toolchain.compiler import Compiler
from rocmlab.checkup.toolchain.hiprtc_kernels import (
    FINDS_TRAITS,
    NEEDS_HEADERS,
    PLAIN,
    TRAITS,
    BatchNorm,
    Kernel,
    batch_norm_of,
)
from rocmlab.checkup.toolchain.hiprtc_library import miopen_for, search_order
from rocmlab.checkup.toolchain.hiprtc_staging import OLD_RDNA, staged
from rocmlab.checkup.toolchain.probe import Probe, Step, with_recording
from rocmlab.checkup.toolchain.site import SYSTEM_ROCM, Site
from rocmlab.checkup.toolchain.tools import reason_in, scratch_folder
from rocmlab.knowledge.gpus import gfx_of
from rocmlab.model.errors import LabError

REPORTED = "gfx1200"  # the RX 9060 XT of the report, for a machine that has no AMD GPU
# The causes that are the installation's own, whatever the kernel's settings.
_PROBLEMS = {
    "miopen-missing-std-headers-linux": "it finds no C++ standard headers",
    "miopen-missing-std-headers-windows": "it finds no C++ standard headers",
    "miopen-partial-std-headers": "the C++ headers that it finds are incomplete",
    "miopen-std-redefinition": "MIOpen's own definitions clash with the C++ headers",
    "miopen-batchnorm-inline-asm": "the kernel uses an instruction that this GPU lacks",
}


def target(given: str) -> str:
    """Read `gfx1200`, `gfx90a:xnack-` or a product's name."""
    name = str(given).strip().lower()
    if re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}(:(xnack|sramecc)[+-])*", name):
        return name
    if found := gfx_of(name):
        return found
    raise LabError(f"{given!r} is no AMD GPU; give a target such as gfx1200, or a name such as RX 9060 XT")


def _problem(step: Step) -> str:
    known = (_PROBLEMS.get(finding.id) for finding in step.findings if finding.confidence != "low")
    return next(filter(None, known), "")


def _caveat(weaker: str) -> str:
    return weaker and f" The check is weaker than with MIOpen's own kernel: {weaker}."


@dataclass(frozen=True)
class _Check:
    """Of a hipRTC that compiles a plain kernel for `gfx`."""

    compiler: Compiler
    gfx: str
    hip: tuple[int, ...]

    @property
    def tool(self) -> str:
        return f"hipRTC of HIP {self.hip[0]}.{self.hip[1]}"

    def compile(self, kernel: Kernel, *flags: str, title: str = "", note: str = "", value: str = "") -> Step:
        """With the folder that MIOpen adds. `value` is for the headers' variable."""
        rocm = self.compiler.site.environ.get("ROCM_PATH") or SYSTEM_ROCM.as_posix()
        title, env = title or f"Compile {kernel.title} for {self.gfx}", {headers.VARIABLE: value}
        flags = (f"-I{rocm}/include", *flags)
        return self.compiler.step(title, kernel, self.gfx, *flags, note=note, env=env if value else None)

    def verdict(self, real: BatchNorm | str, miopen: str, folder: Path | None) -> Probe:
        old = self.hip[0] < NEEDS_HEADERS
        steps, weaker = [], real if isinstance(real, str) else ""
        if isinstance(real, BatchNorm):
            kernel = real.kernel(self.gfx)
            steps.append(self.compile(kernel, note=f"Its source is taken from {miopen}."))
            if not steps[-1].passed and not _problem(steps[-1]):
                weaker = "MIOpen's batch norm did not compile, perhaps only because of rocmlab's settings"
        if weaker:
            kernel = FINDS_TRAITS if old else TRAITS
            steps.append(self.compile(kernel))
        last, what = steps[-1], f"{kernel.title} for {self.gfx}"
        found = Probe("hiprtc", "pass", f"{self.tool} compiles {what}.", self.tool, (*steps,), weaker=weaker)
        if last.passed:
            return replace(found, status="warn", summary=found.summary + _caveat(weaker)) if weaker else found
        summary = f"{self.tool} cannot compile {what}: {_problem(last) or 'its errors are below'}."
        found = replace(found, status="fail", summary=summary, findings=last.findings)
        if old:
            summary += f" Some of MIOpen's kernels need them from HIP {NEEDS_HEADERS} on."
            return replace(found, status="warn", summary=summary)
        return self.mend(found, kernel, folder) if "file not found" in last.output else found

    def mend(self, found: Probe, kernel: Kernel, folder: Path | None) -> Probe:
        """Our headers are offered, and written, only where they are seen to work."""
        site = self.compiler.site
        tried = self.compile(kernel, self.compiler.our_headers(), title="Again, with rocmlab's own headers")
        if not tried.passed:
            both = {finding.id: finding for finding in (*found.findings, *tried.findings)}
            return replace(found, steps=(*found.steps, tried), findings=(*both.values(),))
        if not folder:
            return replace(found, steps=(*found.steps, tried), actions=(headers.offer(site, self.gfx),))
        headers.write(folder)
        value = headers.setting(folder, site)
        note = f"Only the variable is new: {headers.VARIABLE}={value}"
        proof = self.compile(kernel, title=f"Again, with the headers in {folder}", note=note, value=value)
        found = replace(found, steps=(*found.steps, proof))
        if not proof.passed:
            summary = f"{found.summary} The headers are in {folder}, but naming it did not help."
            return replace(found, summary=summary)
        summary = (
            f"The headers are in {folder}, and with them {self.tool} compiles {kernel.title} for {self.gfx}. "
            f"One variable is left for you to set.{_caveat(found.weaker)}"
        )
        actions = headers.ways_to_use(folder, site)
        return replace(found, status="warn", summary=summary, findings=(), actions=actions)


def _absent(site: Site) -> Probe:
    if site.hip:
        action = site.action("Set ROCM_PATH to the ROCm that torch uses.")
        return Probe(
            "hiprtc", "blocked", "This torch uses hipRTC, but its library was not found.", actions=(action,)
        )
    action = site.action("hipRTC comes with a ROCm build of torch, and with AMD's HIP SDK (set HIP_PATH).")
    if site.os == "linux":
        action = site.action(
            "hipRTC comes with a ROCm build of torch. conda-forge has it too; it needs no GPU.",
            ["conda", "install", "-c", "conda-forge", "hip-runtime-amd"],
        )
    return Probe("hiprtc", "skip", "There is no hipRTC library here.", actions=(action,))


def _examine(compiler: Compiler, gfx: str | None, stage: bool, folder: Path | None) -> Probe:
    site, plain = compiler.site, []
    for usable in dict.fromkeys((gfx or REPORTED, OLD_RDNA)):
        plain.append(compiler.step(f"Compile {PLAIN.title} for {usable}", PLAIN, usable))
        if plain[-1].passed:
            break
    else:
        summary = f"hipRTC cannot compile a plain kernel: {reason_in(plain[-1].output)}."
        again = site.action("Install this ROCm, or the torch that ships it, again.")
        return Probe("hiprtc", "fail", summary, "hipRTC", (*plain,), (), plain[-1].findings, (again,))
    version = re.search(r"HIP (\d+)\.(\d+)\.(\d+)", f"{plain[-1].output}\nHIP {site.hip}")
    check = _Check(compiler, usable, tuple(map(int, version.groups())) if version else (NEEDS_HEADERS, 0, 0))
    miopen = miopen_for(compiler.library, site, compiler.scratch)
    real = batch_norm_of(miopen, check.hip, site, compiler.scratch)
    if gfx and usable != gfx:
        newer = site.action(f"Install a ROCm, or a build of torch, whose release lists {gfx}.")
        summary = f"{check.tool} compiles for {usable}, but not for {gfx}: it does not know that target."
        found = Probe("hiprtc", "fail", summary, check.tool, actions=(newer,))
    else:
        found = check.verdict(real, miopen, folder)
    # A kernel that failed for no known reason would tell another story.
    shown = real if isinstance(real, BatchNorm) and not found.weaker else None
    stories = staged(compiler, shown, usable) if stage else ()
    return replace(found, steps=(*plain, *found.steps), staged=stories)


def probe(site: Site, gfx: str | None = None, *, stage: bool = True, folder: Path | None = None) -> Probe:
    """`folder` is where to write rocmlab's headers, if they mend it. Nothing is staged then."""
    stage = stage and not folder
    with scratch_folder() as scratch:
        search = search_order(site, scratch)
        library = next((place.holds for place in search if place.chosen), "")
        found = _examine(Compiler(site, library, scratch), gfx, stage, folder) if library else _absent(site)
    if folder and not any(folder.glob("*")):
        found = replace(found, summary=f"{found.summary} So no headers were written.")
    found = replace(found, search=search)
    return with_recording(found) if stage and not found.staged else found
