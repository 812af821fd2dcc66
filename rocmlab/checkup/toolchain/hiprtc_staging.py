"""The missing header and its look-alike, made on purpose: in MIOpen's batch norm, else in small kernels."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from rocmlab.checkup.toolchain.compiler import Compiler
from rocmlab.checkup.toolchain.headers import VARIABLE
from rocmlab.checkup.toolchain.hiprtc_kernels import TRAITS, BatchNorm, Kernel
from rocmlab.checkup.toolchain.probe import Step

OLD_RDNA, OLD_CDNA = "gfx1030", "gfx90a"  # every hipRTC that torch 2.3 can use knows these
NO_LIBRARY = ("-nostdinc++", "-nostdlibinc")  # Visual Studio's headers count as the system's
_UNSET = {VARIABLE: ""}  # it may name headers, which would spoil the failure

_SUM = """extern "C" __global__ void sum(float* x) {
  float v = x[threadIdx.x];
  %s
  x[threadIdx.x] = v;
}
"""
_BROADCAST = 'asm volatile("v_add_f32 %0 %0 %0 row_bcast:15 row_mask:0xa" : "+v"(v));'
_SHUFFLE = "float below = __shfl(v, 15, 32);\n  if (threadIdx.x & 16) v += below;"
_ALIKE = "MIOpen reports this as miopenStatusUnknownError too. Only GCN and CDNA have the instruction."
_UPSTREAM = "This change is MIOpen's to make, so it reaches you with a newer build."


def _missing_header(compiler: Compiler, kernel: Kernel, gfx: str, ours: str) -> list[Step]:
    step = partial(compiler.step, env=_UNSET)
    hidden = "The flags hide the C++ library, as on a Windows machine without Visual Studio."
    supplied = "The C++ library is still hidden. Four small headers of rocmlab's own stand in for it."
    return [
        step(f"The failure: no <type_traits> for {gfx}", kernel, gfx, *NO_LIBRARY, note=hidden),
        step("The remedy: supply the header", kernel, gfx, *NO_LIBRARY, ours, note=supplied),
    ]


def _look_alike(compiler: Compiler, real: BatchNorm | None, gfx: str, ours: str) -> list[Step]:
    rdna, flags, note = OLD_RDNA if gfx.startswith("gfx9") else gfx, [], _ALIKE
    if real and "row_bcast" in real.text:
        broken, mended, flags = real.kernel(OLD_CDNA), real.kernel(rdna), [*NO_LIBRARY, ours]
        note = f"It is built as by an MIOpen that does not know {rdna} for an RDNA GPU. {note}"
        remedy = f"MIOpen's setting for {rdna}"
    else:
        broken = Kernel("a sum across lanes", "sum.cpp", _SUM % _BROADCAST)
        mended, remedy = replace(broken, source=_SUM % _SHUFFLE), f"a portable shuffle for {rdna}"
    step = partial(compiler.step, env=_UNSET)
    return [
        step(f"The look-alike: row_bcast for {rdna}", broken, rdna, *flags, note=note),
        step(f"The same kernel for {OLD_CDNA}", broken, OLD_CDNA, *flags),
        step(f"Its remedy: {remedy}", mended, rdna, *flags, note=_UPSTREAM),
    ]


def staged(compiler: Compiler, real: BatchNorm | None, gfx: str) -> tuple[Step, ...]:
    ours = compiler.our_headers()
    if real and not gfx.startswith("gfx9") and not any(real.families(gfx).values()):
        gfx = OLD_RDNA  # else the look-alike would be in the way of the header's remedy
    with ThreadPoolExecutor() as threads:
        first = threads.submit(_missing_header, compiler, real.kernel(gfx) if real else TRAITS, gfx, ours)
        second = threads.submit(_look_alike, compiler, real, gfx, ours)
        return (*first.result(), *second.result())
