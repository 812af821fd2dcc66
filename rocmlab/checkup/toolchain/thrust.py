"""Which Thrust does the compiler really find, and in what order does it search?"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.checkup.toolchain import devel
from rocmlab.checkup.toolchain.probe import Place, Probe, Step, amd_facts, with_recording
from rocmlab.checkup.toolchain.site import SYSTEM_ROCM, Site
from rocmlab.checkup.toolchain.tools import Ran, Scratch, scratch_folder
from rocmlab.diagnosis.findings import finding_for
from rocmlab.model import shell
from rocmlab.model.errors import LabError

SHADOWED = "nvidia-thrust-shadows-rocthrust"
_SOURCE = "#include <thrust/complex.h>\n"
_ORDER = re.compile(r"#include <\.\.\.> search starts here:\n(.*?)\nEnd of search list", re.DOTALL)
_OPENED = re.compile(r"^\. (.*)[/\\]thrust[/\\]complex\.h$", re.MULTILINE)
_PLACEHOLDER = "// Stands where rocThrust's header would be, to show which folder wins.\n"
_ROC = "rocThrust"


def _thrust_in(folder: Path) -> str:
    """Both libraries have the same headers and version macro; only rocThrust has a HIP backend."""
    try:
        text = (folder / "thrust" / "version.h").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
    number = re.search(r"#\s*define\s+THRUST_VERSION\s+(\d+)", text)
    version = f" {int(number[1]) // 100_000}.{int(number[1]) // 100 % 1000}" if number else ""
    roc = (folder / "thrust" / "system" / "hip").is_dir()
    return f"{_ROC} (Thrust{version})" if roc else f"NVIDIA's Thrust{version}"


@dataclass(frozen=True)
class _Compiler:
    site: Site
    path: str
    scratch: Scratch

    def _flags(self, include: str) -> list[str]:
        # A build passes ROCm's folder with -I. HIP's clang adds it again with -idirafter, which wins.
        if Path(self.path).stem == "hipcc":
            return ["-x", "hip", "--cuda-host-only", "--offload-arch=gfx90a", f"-I{include}"]
        return ["-DTHRUST_DEVICE_SYSTEM=5", "-D__HIP_PLATFORM_AMD__", f"-I{include}", "-idirafter", include]

    def _run(self, flags: list[str], env: dict[str, str]) -> Ran:
        self.scratch.write("use.cpp", _SOURCE)
        amd = {"HIP_PLATFORM": "amd", **env}  # hipcc may hand over to nvcc where it finds one
        return self.scratch.run([self.path, *flags, "-E", "use.cpp", "-o", "use.ii"], amd)

    def search(self, include: str, env: dict[str, str]) -> tuple[tuple[Place, ...], str]:
        """The compiler's own list of folders, and the one from which it opened the header."""
        said = self._run([*self._flags(include), "-v", "-H"], env).output
        order, opened = _ORDER.search(said), _OPENED.search(said)
        folders = [os.path.normpath(line.strip()) for line in order[1].splitlines()] if order else []
        winner = os.path.normpath(opened[1]) if opened else ""
        return tuple(Place(f, _thrust_in(Path(f)), f == winner) for f in dict.fromkeys(folders)), winner

    def step(self, title: str, include: str, *extra: str, env: dict[str, str], note: str = "") -> Step:
        flags = [*self._flags(include), *extra]
        ran = self._run(flags, env)
        words = [*(f"{name}={value}" for name, value in env.items()), Path(self.path).name, *flags]
        shown = shell.command([*words, "-E", "use.cpp"])
        return Step(title, shown, ran.passed, ran.output, _SOURCE, note).diagnosed(amd_facts(self.site))


def _roc_folder(site: Site) -> str:
    folders = (root / "include" for root in site.roots())
    return next((str(folder) for folder in folders if _thrust_in(folder).startswith(_ROC)), "")


def _examine(compiler: _Compiler) -> Probe:
    site, name = compiler.site, Path(compiler.path).name
    roc = _roc_folder(site)
    include = roc or str(next(iter(site.roots()), SYSTEM_ROCM) / "include")
    search, winner = compiler.search(include, {})
    if not search:
        step = compiler.step("Include Thrust as a HIP build does", include, env={})
        summary = f"{name} does not list its include folders, as GCC and clang do."
        return Probe("thrust", "blocked", summary, name, (step,), findings=step.findings)
    library = _thrust_in(Path(winner)) if winner else ""
    seen = f"{name} finds {library or 'a Thrust'} in {winner}" if winner else f"{name} finds no Thrust"
    found = Probe("thrust", "pass", f"{seen}.", name, search=search)
    if library.startswith(_ROC):
        return found
    if not (site.has_sdk or site.hip):
        return replace(found, status="skip", summary=f"Nothing here builds for ROCm. {seen}.")
    steps = [compiler.step("Include Thrust as a HIP build does", include, env={})]
    cause = SHADOWED if winner else "rocm-dev-headers-missing"
    findings = steps[0].findings or (finding_for(cause, amd_facts(site), evidence=[seen]),)
    found = replace(found, status="fail", steps=(*steps,), findings=findings)
    if not roc:
        return replace(found, summary=f"{seen}, and {_ROC} is not installed.")
    variable = "CPLUS_INCLUDE_PATH"
    env = {variable: os.pathsep.join(filter(None, (roc, site.environ.get(variable))))}
    _, after = compiler.search(include, env)
    mended = after == os.path.normpath(roc)
    note = f"The header now comes from {after}."
    steps.append(compiler.step(f"The same, with {_ROC} as a system folder", include, env=env, note=note))
    action = (
        site.action(f"Put {_ROC} first, which worked here, and build again in a fresh build folder.", env=env)
        if mended
        else site.action(
            f"Take {winner} out of CPATH and your flags: it is searched before any system folder."
        )
    )
    return replace(found, summary=f"{seen}, before {_ROC} in {roc}.", steps=(*steps,), actions=(action,))


def _stage(compiler: _Compiler) -> tuple[Step, ...]:
    """Nothing, unless NVIDIA's Thrust is on the compiler's own path."""
    include = "rocm/include"
    compiler.scratch.write(f"{include}/thrust/complex.h", _PLACEHOLDER)
    _, winner = compiler.search(include, {})
    if not _thrust_in(Path(winner)).startswith("NVIDIA"):
        return ()
    note = (
        f"{include} is given with -I, but HIP's clang also adds it with -idirafter, which moves it behind "
        f"{winner}. 5 is the number of HIP's backend, which NVIDIA's Thrust does not have."
    )
    failure = compiler.step("The failure: NVIDIA's Thrust comes first", include, env={}, note=note)
    note = (
        f"The header now comes from {include}. The one there is an empty placeholder for {_ROC}'s, "
        "so this proves the search order and no more."
    )
    return failure, compiler.step("The remedy: -isystem", include, "-isystem", include, env={}, note=note)


def probe(site: Site, compiler: str | None = None, *, stage: bool = True) -> Probe:
    host = site.which(*filter(None, (site.environ.get("CXX"), "c++", "g++", "clang++", "amdclang++")))
    path = site.which(compiler) if compiler else site.which("hipcc") or host
    if compiler and not path:
        raise LabError(f"there is no compiler at {compiler}")
    if waiting := devel.blocks("thrust", site, compiler):
        return with_recording(waiting) if stage else waiting
    get = site.action(
        "To run the reproduction live, install a compiler and NVIDIA's Thrust, in a container or on a "
        "machine that does not build for ROCm. On Debian or Ubuntu:",
        ["sudo", "apt", "install", "g++", "libthrust-dev"],
    )
    get = replace(get, shell="bash")
    if not path:
        found = Probe("thrust", "skip", "There is no hipcc, GCC or clang here.", actions=(get,))
        return with_recording(found) if stage else found
    with scratch_folder() as scratch:
        found = _examine(_Compiler(site, path, scratch))
        # hipcc would add the real ROCm folder, and not the staged one, with -idirafter.
        plain = host if Path(path).stem == "hipcc" else path
        staged = _stage(_Compiler(site, plain, scratch)) if stage and plain else ()
    if staged or not stage:
        return replace(found, staged=staged)
    return with_recording(replace(found, actions=(get,)) if found.status == "skip" else found)
