"""What this Python's torch is, and which devices it has."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.ops.core.lazy import torch


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip() + " CPU"
    return f"{platform.processor() or platform.machine()} CPU"


def _vendor_library() -> str:
    """Return the name and the version of MIOpen or cuDNN, or an empty string."""
    name = "MIOpen" if torch.version.hip else "cuDNN"
    try:
        version = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # it has loaded, and is not the version that torch was built with
        complaint = " ".join(str(error).partition(". ")[0].split())
        return f"{name} (torch says: {complaint[:200].rstrip('.')})"
    if not version:
        return ""
    if torch.version.hip:
        major, minor = 1_000_000, 1000
    elif version >= 90_000:
        major, minor = 10_000, 100
    else:
        major, minor = 1000, 100
    return f"{name} {version // major}.{version % major // minor}.{version % minor}"


def gpu_count() -> int:
    """Return the runtime's own count. Until a GPU has started, `device_count` believes amdsmi, even its 0."""
    return int(getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)())


def _describe_gpu(host: Machine, index: int, library: str) -> Machine:
    gpu = torch.cuda.get_device_properties(index)
    return replace(
        host,
        name=f"cuda:{index}",
        device=f"cuda:{index}",
        device_name=gpu.name,
        kind="rocm" if host.hip else "cuda",
        arch=gpu.gcnArchName.split(":")[0] if host.hip else f"sm_{gpu.major}{gpu.minor}",
        memory_bytes=gpu.total_memory,
        vendor_library=library,
        integrated=bool(getattr(gpu, "is_integrated", False)),
        profiles=torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities(),  # type: ignore[no-untyped-call]
    )


def machines(device: str, variables: Sequence[str]) -> list[Machine]:
    """Return one machine for each device that `device` selects: "", cpu, cuda or cuda:N."""
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 3):
        raise LabError(f"its torch is {torch.__version__}, and rocmlab needs 2.3 or later")
    host = Machine(
        device_name=_processor_name(),
        arch=torch.backends.cpu.get_cpu_capability(),
        # With `--device cpu`, a GPU runtime that crashes on start must not get in the way.
        gpus=gpu_count() if device != "cpu" else 0,
        torch=str(torch.__version__),
        torch_commit=torch.version.git_version or "",
        hip=torch.version.hip,
        rocm=getattr(torch.version, "rocm", None),
        cuda=torch.version.cuda,
        vendor_library="oneDNN" if torch.backends.mkldnn.is_available() else "",  # type: ignore[no-untyped-call]
        magma=torch.cuda.has_magma,
        threads=torch.get_num_threads(),
        python=platform.python_version(),
        executable=sys.executable,
        os=f"{platform.system()} {platform.release()}",
        env={name: os.environ[name] for name in variables if name in os.environ},
    )
    if device == "cpu" or not (device or host.gpus):
        return [host]
    index = device.partition(":")[2]
    if int(index or 0) >= host.gpus:
        raise LabError(f"torch {host.torch} sees {host.gpus or 'no'} GPU(s), so there is no device {device}")
    library = _vendor_library()  # torch complains only the first time
    numbers = [int(index)] if index else range(host.gpus)
    return [_describe_gpu(host, number, library) for number in numbers]


def build() -> dict[str, Any]:
    """Return the GPU targets that this torch is built for, and whether it has MAGMA.

    This starts no GPU runtime. `torch.cuda.get_arch_list` would, and is empty when that fails.
    """
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return {"targets": (flags or "").replace(";", " ").split(), "magma": bool(torch.cuda.has_magma)}
