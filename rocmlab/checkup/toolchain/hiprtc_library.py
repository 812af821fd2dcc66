"""Finding the hipRTC library that matters, and the MIOpen that goes with it."""

from __future__ import annotations

import re
from pathlib import Path

from rocmlab.checkup.toolchain.probe import Place
from rocmlab.checkup.toolchain.site import Site
from rocmlab.checkup.toolchain.tools import Scratch

_DISTRIBUTIONS = (Path("/usr/lib/x86_64-linux-gnu"), Path("/usr/lib64"))


def _library_in(name: str, *folders: Path) -> str:
    """Not hipRTC's builtins, nor MIOpen's plug-ins."""
    file = re.compile(rf"lib{name}(-[0-9a-f]{{8}})?\.so[-.\w]*|{name}\d*\.dll")
    found = (path for folder in folders for path in sorted(folder.glob(f"*{name}*")))
    return next((str(path) for path in found if file.fullmatch(path.name) and path.is_file()), "")


def _under(name: str, root: Path) -> str:
    return _library_in(name, root / "lib", root / "lib64", root / "bin")


def _of_torch(name: str, site: Site, scratch: Scratch) -> str:
    """A torch that was built from source ships no ROCm: ask the loader which library it gets."""
    ldd, folder = site.which("ldd"), Path(site.torch_folder, "lib")
    if (shipped := _library_in(name, folder)) or not site.hip or site.sdks:
        return shipped
    users = [str(path) for user in ("torch_hip", "caffe2_nvrtc") for path in folder.glob(f"lib{user}.so")]
    found = ldd and users and re.search(rf"lib{name}\.so\S* => (/.*) \(0x", scratch.run([ldd, *users]).output)
    return found[1] if found else ""


def search_order(site: Site, scratch: Scratch) -> tuple[Place, ...]:
    """Every folder that was tried. The first that holds a library is chosen."""
    tried = {Path(site.torch_folder, "lib"): _of_torch("hiprtc", site, scratch)} if site.torch_folder else {}
    tried |= {root: _under("hiprtc", root) for root in site.roots()}
    tried |= {folder: library for folder in _DISTRIBUTIONS if (library := _library_in("hiprtc", folder))}
    first = next((folder for folder, library in tried.items() if library), None)
    return tuple(Place(str(folder), library, folder == first) for folder, library in tried.items())


def miopen_for(hiprtc: str, site: Site, scratch: Scratch) -> str:
    """torch's own, else the one beside this hipRTC. Another ROCm's kernels would not fit it."""
    own = _of_torch("MIOpen", site, scratch) if site.torch_folder else ""
    from_pip = (_under("MIOpen", Path(sdk)) for sdk in site.sdks)
    return own or next(filter(None, from_pip), "") or _library_in("MIOpen", Path(hiprtc).parent)
