"""The GPUs that the operating system reports, whatever torch makes of them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocmlab.checkup.toolchain.site import Site
from rocmlab.checkup.toolchain.tools import scratch_folder
from rocmlab.knowledge.gpus import gfx_name, gfx_of, is_integrated

_VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA"}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators such as the MI300


@dataclass(frozen=True)
class Adapter:
    vendor: str  # AMD or NVIDIA
    name: str = ""
    gfx: str | None = None  # the real target: HSA_OVERRIDE_GFX_VERSION does not change it

    def __str__(self) -> str:
        name = self.name or f"an {self.vendor} GPU"
        return f"{name} ({self.gfx})" if self.gfx else name


@dataclass(frozen=True)
class Node:
    """A device file through which ROCm reaches the GPU."""

    path: str
    usable: bool
    group: str = ""


@dataclass(frozen=True)
class Hardware:
    adapters: tuple[Adapter, ...] = ()
    nodes: tuple[Node, ...] = ()
    wsl: bool = False
    unread: str = ""  # why the system could not be asked, so that no adapters does not mean no GPU

    @property
    def amd(self) -> tuple[Adapter, ...]:
        return tuple(adapter for adapter in self.adapters if adapter.vendor == "AMD")

    @property
    def targets(self) -> list[str]:
        """Cards before integrated GPUs."""
        return sorted(dict.fromkeys(a.gfx for a in self.amd if a.gfx), key=is_integrated)


def _text(path: Path) -> str:
    with suppress(OSError):  # a container may not read the properties of a GPU that it was not given
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""


def _node(root: Path, path: Path) -> Node:
    group = ""
    with suppress(KeyError, OSError, NotImplementedError):  # in a container the group may have no name
        group = str(path.stat().st_gid)
        group = path.group()
    return Node(f"/{path.relative_to(root).as_posix()}", os.access(path, os.R_OK | os.W_OK), group)


def read_linux(root: Path = Path("/")) -> Hardware:
    known = []
    for path in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda p: p.name.zfill(9)):
        number = re.search(r"^gfx_target_version (\d+)", _text(path / "properties"), re.MULTILINE)
        if number and (version := int(number[1])):  # 0 is a CPU
            known.append(Adapter("AMD", gfx=gfx_name(version // 10_000, version // 100 % 100, version % 100)))
    devices = sorted(root.glob("sys/bus/pci/devices/*"))
    vendors = (_text(d / "vendor") for d in devices if _text(d / "class").startswith(_GPU_CLASSES))
    listed = [Adapter(_VENDORS[vendor]) for vendor in vendors if vendor in _VENDORS]
    files = (*root.glob("dev/kfd"), *sorted(root.glob("dev/dri/renderD*")), *root.glob("dev/dxg"))
    return Hardware(
        (*known, *(adapter for adapter in listed if adapter.vendor != "AMD" or not known)),
        tuple(_node(root, path) for path in files),
        "microsoft" in _text(root / "proc/sys/kernel/osrelease").lower(),
        "" if known or (root / "sys/bus").is_dir() else "/sys/bus cannot be read",
    )


def read_windows(names: str) -> Hardware:
    """From the names of the video controllers, one on each line."""
    adapters = []
    for name in map(str.strip, names.splitlines()):
        if re.search(r"\b(AMD|Radeon)\b", name):
            adapters.append(Adapter("AMD", name, gfx_of(name)))
        elif "NVIDIA" in name:
            adapters.append(Adapter("NVIDIA", name))
    return Hardware(tuple(adapters))


def read_hardware(site: Site) -> Hardware:
    if site.os != "windows":
        return read_linux() if site.os == "linux" else Hardware()
    query = "(Get-CimInstance Win32_VideoController -ErrorAction Stop).Name"
    with scratch_folder() as scratch:
        ran = scratch.run([site.which("powershell", "pwsh") or "powershell", "-NoProfile", "-Command", query])
    if ran.passed and ran.output:  # even a machine without a GPU has a basic display adapter
        return read_windows(ran.output)
    return Hardware(unread=ran.output or "PowerShell listed no video controller")


def overridden(site: Site) -> str | None:
    """The target that HSA_OVERRIDE_GFX_VERSION names."""
    parts = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", site.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    return gfx_name(*map(int, parts.groups())) if parts and site.os == "linux" else None


def compile_target(site: Site, hardware: Hardware) -> str | None:
    """What MIOpen would compile for on this machine."""
    return (overridden(site) or hardware.targets[0]) if hardware.targets else None
