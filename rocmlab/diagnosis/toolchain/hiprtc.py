"""Can hipRTC compile for this GPU, and does it find the C++ headers?"""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from rocmlab.diagnosis.findings import Action
from rocmlab.diagnosis.gpus import gfx_of
from rocmlab.diagnosis.toolchain.hiprtc_library import search_order
from rocmlab.diagnosis.toolchain.probe import Probe, Step, amd_facts, with_recording
from rocmlab.diagnosis.toolchain.site import SYSTEM_ROCM, Site
from rocmlab.diagnosis.toolchain.tools import Scratch, command_line, scratch_folder
from rocmlab.engine.process import BOOT
from rocmlab.model.errors import LabError

REPORTED = "gfx1200"  # the RX 9060 XT of the report, for a machine that has no AMD GPU
OLD_RDNA, OLD_CDNA = "gfx1030", "gfx90a"  # every hipRTC that torch 2.3 can use knows these
NEEDS_HEADERS = 7  # from this HIP release, MIOpen includes the real <type_traits>

_PLAIN = """#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#pragma message("HIP " TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR))
extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }
"""
_HEADERS = f"""// Before HIP {NEEDS_HEADERS} the real header clashes with hipRTC's, so only look for it.
#if HIP_VERSION_MAJOR >= {NEEDS_HEADERS} || !__has_include(<type_traits>)
#include <type_traits>
#endif
extern "C" __global__ void twice(float* x) {{ x[threadIdx.x] *= 2; }}
"""
_TRAITS = """#include <type_traits>
extern "C" __global__ void twice(std::remove_extent<float[1]>::type* x) { x[threadIdx.x] *= 2; }
"""
_SMALL_HEADER = """namespace std {
template <class T> struct remove_extent { using type = T; };
template <class T, unsigned long long N> struct remove_extent<T[N]> { using type = T; };
}
"""
_SUM = """extern "C" __global__ void sum(float* x) {
  float v = x[threadIdx.x];
  %s
  x[threadIdx.x] = v;
}
"""
_BROADCAST = _SUM % 'asm volatile("v_add_f32 %0 %0 %0 row_bcast:15 row_mask:0xa" : "+v"(v));'
_SHUFFLE = _SUM % "float below = __shfl(v, 15, 32);\n  if (threadIdx.x & 16) v += below;"
_NO_HEADERS = ("-nostdinc++", "-nostdlibinc")  # Visual Studio's headers count as the system's


def target(given: str) -> str:
    """Read `gfx1200`, `gfx90a:xnack-` or a product's name."""
    name = str(given).strip().lower()
    if re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}(:(xnack|sramecc)[+-])*", name):
        return name
    if found := gfx_of(name):
        return found
    raise LabError(f"{given!r} is no AMD GPU; give a target such as gfx1200, or a name such as RX 9060 XT")


@dataclass(frozen=True)
class _Compiler:
    site: Site
    library: str
    scratch: Scratch

    def step(self, title: str, file: str, source: str, gfx: str, *flags: str, note: str = "") -> Step:
        self.scratch.write(file, source)
        options = [f"--offload-arch={gfx}", "-std=c++17", *flags]
        ran = self.scratch.run([self.site.python, "-B", BOOT, "hiprtc", self.library, file, *options])
        shown = f"hiprtcCompileProgram: {command_line([file, *options])}"
        return Step(title, shown, ran.passed, ran.output, source, note).diagnosed(amd_facts(self.site, gfx))

    def plain(self, gfx: str) -> Step:
        return self.step(f"Compile a plain kernel for {gfx}", "plain.cpp", _PLAIN, gfx)

    def headers(self, gfx: str) -> Step:
        include = f"-I{self.site.environ.get('ROCM_PATH') or SYSTEM_ROCM.as_posix()}/include"  # as MIOpen
        return self.step("Find the C++ standard headers", "headers.cpp", _HEADERS, gfx, include)

    def missing_header(self, gfx: str) -> list[Step]:
        self.scratch.write("rocm/include/type_traits", _SMALL_HEADER)
        hidden = "The flags hide the C++ library, as on a Windows machine without Visual Studio."
        supplied = (
            "MIOpen adds -I$ROCM_PATH/include, and that folder now holds a type_traits with what this "
            "kernel needs. Installing a C++ library supplies the complete one."
        )
        failure = (f"The failure: no <type_traits> for {gfx}", "traits.cpp", _TRAITS, gfx, *_NO_HEADERS)
        return [
            self.step(*failure, note=hidden),
            self.step("The remedy: supply the header", *failure[1:], "-Irocm/include", note=supplied),
        ]

    def look_alike(self, gfx: str) -> list[Step]:
        note = "MIOpen reports this as miopenStatusUnknownError too. Only GCN and CDNA have the instruction."
        here = self.step(f"The look-alike: row_bcast for {gfx}", "sum.cpp", _BROADCAST, gfx, note=note)
        other = OLD_RDNA if here.passed else OLD_CDNA
        there = self.step(f"The same kernel for {other}", "sum.cpp", _BROADCAST, other)
        failing = other if here.passed else gfx
        note = "This change is MIOpen's to make, so it reaches you with a newer build."
        return [
            here,
            there,
            self.step(
                f"Its remedy: a portable shuffle for {failing}", "sum.cpp", _SHUFFLE, failing, note=note
            ),
        ]


def _missing(site: Site) -> Action:
    if site.os != "linux":
        return site.action("hipRTC comes with a ROCm build of torch, and with AMD's HIP SDK (set HIP_PATH).")
    return site.action(
        "hipRTC comes with a ROCm build of torch. Without one, install it from conda-forge; it needs no GPU.",
        ["conda", "install", "-c", "conda-forge", "hip-runtime-amd"],
    )


def _examine(compiler: _Compiler, gfx: str | None) -> tuple[Probe, str | None]:
    """The verdict, and a target that this hipRTC can compile for."""
    wanted, site = gfx or REPORTED, compiler.site
    steps = [compiler.plain(wanted)]
    usable = wanted if steps[0].passed else OLD_RDNA
    if usable != wanted:
        steps.append(compiler.plain(usable))
    if not steps[-1].passed:
        reason = steps[-1].output.splitlines()[-1] if steps[-1].output else "it gave no reason"
        summary = f"hipRTC cannot compile a plain kernel: {reason}."
        again = site.action("Install this ROCm, or the torch that ships it, again.")
        return Probe(
            "hiprtc", "fail", summary, "hipRTC", tuple(steps), (), steps[-1].findings, (again,)
        ), None
    version = re.search(r"HIP (\d+)\.\d+", steps[-1].output)
    tool = f"hipRTC of {version[0]}" if version else "hipRTC"
    steps.append(headers := compiler.headers(usable))
    found = Probe(
        "hiprtc", "pass", f"{tool} compiles for {usable}, and finds the C++ headers.", tool, (*steps,)
    )
    if gfx and usable != gfx:
        newer = site.action(f"Install a ROCm, or a build of torch, whose release lists {gfx}.")
        summary = f"{tool} compiles for {usable}, but not for {gfx}: it does not know that target."
        found = replace(found, status="fail", summary=summary, actions=(newer,))
    elif not headers.passed:
        old = bool(version and int(version[1]) < NEEDS_HEADERS)
        problem = "finds no" if "file not found" in headers.output else "cannot compile the"
        summary = f"{tool} compiles for {usable}, but {problem} C++ standard headers."
        if old:
            summary += f" Some of MIOpen's kernels need them from HIP {NEEDS_HEADERS} on."
        found = replace(found, status="warn" if old else "fail", summary=summary, findings=headers.findings)
    return found, usable


def probe(site: Site, gfx: str | None = None, *, stage: bool = True) -> Probe:
    with scratch_folder() as scratch:
        search = search_order(site, scratch)
        library = next((place.holds for place in search if place.chosen), "")
        if library:
            compiler = _Compiler(site, library, scratch)
            found, usable = _examine(compiler, gfx)
        else:
            found = Probe("hiprtc", "skip", "There is no hipRTC library here.", actions=(_missing(site),))
            usable = None
            if site.hip:
                summary = "This torch uses hipRTC, but its library was not found."
                action = site.action("Set ROCM_PATH to the ROCm that torch uses.")
                found = replace(found, status="blocked", summary=summary, actions=(action,))
        found = replace(found, search=search)
        if not stage:
            return found
        if not usable:
            return with_recording(found)
        with ThreadPoolExecutor() as threads:
            stories = [
                threads.submit(story, usable) for story in (compiler.missing_header, compiler.look_alike)
            ]
            return replace(found, staged=tuple(step for story in stories for step in story.result()))
