"""What the hipRTC probe compiles: MIOpen's batch norm as MIOpen would build it, or a kernel of our own."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

from rocmlab.checkup.toolchain.site import Site
from rocmlab.checkup.toolchain.tools import Scratch, reason_in
from rocmlab.engine.process import BOOT

NEEDS_HEADERS = 7  # from this HIP release, MIOpen includes the real <type_traits>
# ROCm 7.2 has the first beside an OpenCL kernel with the second's name, which later releases give to it.
_BATCH_NORMS = ("MIOpenBatchNormFwdTrainSpatialHIP.cpp", "MIOpenBatchNormFwdTrainSpatial.cpp")
_FOLDER = "miopen"
SHAPE = (20, 100, 35, 45)  # the reporter's. In ROCm 7.2, planes of up to 1,024 elements may still use OpenCL
_THREADS = 1024


@dataclass(frozen=True)
class Kernel:
    title: str
    file: str
    source: str = ""  # empty for MIOpen's, which is in the scratch folder already
    options: tuple[str, ...] = ()


PLAIN = Kernel(
    "a plain kernel",
    "plain.cpp",
    """#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#pragma message("HIP " TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR) "." TEXT(HIP_VERSION_PATCH))
extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }
""",
)
_USES_TRAITS = """#include <type_traits>
// What MIOpen's batch norm takes from that header.
using Sum = std::conditional<std::is_same<float, _Float16>::value, void, float>::type;
extern "C" __global__ void twice(std::enable_if<sizeof(Sum) == 4, Sum>::type* x) { x[threadIdx.x] *= 2; }
"""
TRAITS = Kernel("a small test of <type_traits>", "traits.cpp", _USES_TRAITS)
FINDS_TRAITS = Kernel(
    "a small test of <type_traits>",
    "traits.cpp",
    f"""// Before HIP {NEEDS_HEADERS} the real header clashes with hipRTC's, so only look for it.
#if !__has_include(<type_traits>)
#include <type_traits>
#endif
extern "C" __global__ void twice(float* x) {{ x[threadIdx.x] *= 2; }}
""",
)


@dataclass(frozen=True)
class BatchNorm:
    """MIOpen's kernel for training, copied out of its library."""

    file: str
    text: str  # with its headers
    hip: tuple[int, ...]

    def families(self, gfx: str) -> dict[str, int]:
        """MIOpen has a flag for each kind of RDNA that it knows, and takes any other GPU for GCN or CDNA."""
        known = sorted(set(re.findall(r"\bMIO_BN_GFX(\d+)X\b", self.text)))
        return {f"MIO_BN_GFX{family}X": int(gfx.startswith(f"gfx{family}")) for family in known}

    def kernel(self, gfx: str) -> Kernel:
        """As MIOpen's forward_spatial.cpp and comgr.cpp build it for SHAPE in float32."""
        n, c, h, w = SHAPE
        major, minor, patch = self.hip
        # Until it asked for the wave's size, the kernel counted on 64 lanes.
        lanes = 32 if "warpSize" in self.text and not gfx.startswith("gfx9") else 64
        groups = {f"GRP{i}{end}": size for end in ("", "_FINAL") for i, size in enumerate((_THREADS, 1, 1))}
        layer = {
            **{"VARIANT": 1, "LDS_SIZE": _THREADS, "LDSGCN_SIZE": _THREADS // lanes, **groups},
            **{"NGRPS": 1, "NGRPS2": 1, "N_ELEMENTS": 1, "VECTORIZE": 0, "VEC_SIZE": 1, "STASH_METHOD": 0},
            **{"N": n, "C": c, "HW": h * w, "NHW": n * h * w, "CHW": c * h * w, "NCHW": math.prod(SHAPE)},
        }
        settings = {
            **{f"MIOPEN_USE_{kind}": int(kind == "FP32") for kind in ("FP16", "FP32", "FPMIX", "BFPMIX")},
            **{"MIO_SAVE_MEAN_VARIANCE": 1, "MIO_RUNNING_RESULT": 1, "MIO_LAYOUT_NHWC": 0},
            **{f"MIO_BN_{name}": value for name, value in layer.items()},
            **self.families(gfx),
            **{"MIOPEN_NRN_OP_ID": 0, "MIOPEN_USE_RNE_BFLOAT16": 1, "HIP_ENABLE_EXTRA_WARP_SYNC_TYPES": 1},
            **{"MIOPEN_DONT_USE_HIP_RUNTIME_HEADERS": 1, "MIOPEN_HIP_RUNTIME_COMPILE": 1},  # old and new name
            **{"__HIP_PLATFORM_AMD__": 1, "HIP_PACKAGE_VERSION_FLAT": major * 10**9 + minor * 10**6 + patch},
        }
        flags = ("-Wno-everything", "-fno-gpu-rdc", "-O3", "-fno-offload-uniform-block")
        options = (*(f"-D{name}={value}" for name, value in settings.items()), *flags)
        return Kernel("MIOpen's batch norm", self.file, options=options)


def batch_norm_of(miopen: str, hip: tuple[int, ...], site: Site, scratch: Scratch) -> BatchNorm | str:
    """The kernel, or else the reason why there is none."""
    if not miopen:
        return "no MIOpen was found beside this hipRTC"
    name, folder = Path(miopen).name, scratch.folder / _FOLDER
    unexported = f"{name} does not export its batch norm kernel"
    if name.endswith(".dll"):  # a DLL exports only MIOpen's functions
        return unexported
    ran = scratch.run([site.python, "-B", BOOT, "kernels", miopen, _FOLDER, *_BATCH_NORMS])
    if not ran.passed:
        return f"{name} could not be loaded ({reason_in(ran.output)})"
    texts = {path.name: path.read_text("latin-1") for path in sorted(folder.rglob("*.*"))}
    exported = [file for file in _BATCH_NORMS if file in texts]
    if not exported:
        return unexported
    if "__kernel" in texts[exported[0]]:
        return "this MIOpen's batch norm is in OpenCL, which hipRTC does not compile"
    included = (text for file, text in texts.items() if file not in _BATCH_NORMS)
    return BatchNorm(f"{_FOLDER}/{exported[0]}", "\n".join((texts[exported[0]], *included)), hip)
