"""Finding the hipRTC library that matters."""

from __future__ import annotations

import re
from pathlib import Path

from rocmlab.diagnosis.toolchain.probe import Place
from rocmlab.diagnosis.toolchain.site import Site
from rocmlab.diagnosis.toolchain.tools import Scratch

_NAME = re.compile(r"libhiprtc(-[0-9a-f]{8})?\.so[-.\w]*|hiprtc\d*\.dll", re.IGNORECASE)  # not its builtins
_DISTRIBUTIONS = (Path("/usr/lib/x86_64-linux-gnu"), Path("/usr/lib64"))


def _library_in(*folders: Path) -> str:
    found = (path for folder in folders for path in sorted(folder.glob("*hiprtc*")))
    return next((str(path) for path in found if _NAME.fullmatch(path.name) and path.is_file()), "")


def _linked(site: Site, scratch: Scratch) -> str:
    """A torch that was built from source ships no hipRTC: ask the loader which one it gets."""
    ldd, folder = site.which("ldd"), Path(site.torch_folder, "lib")
    users = [str(path) for name in ("torch_hip", "caffe2_nvrtc") for path in folder.glob(f"lib{name}.so")]
    found = ldd and users and re.search(r"libhiprtc\.so\S* => (/.*) \(0x", scratch.run([ldd, *users]).output)
    return found[1] if found else ""


def search_order(site: Site, scratch: Scratch) -> tuple[Place, ...]:
    """Every folder that was tried. The first that holds a library is chosen."""
    tried = {}
    if site.torch_folder:
        folder = Path(site.torch_folder, "lib")
        tried[folder] = _library_in(folder) or (_linked(site, scratch) if site.hip and not site.sdks else "")
    for root in site.roots():
        tried[root] = _library_in(root / "lib", root / "lib64", root / "bin")
    tried |= {folder: library for folder in _DISTRIBUTIONS if (library := _library_in(folder))}
    first = next((folder for folder, library in tried.items() if library), None)
    return tuple(Place(str(folder), library, folder == first) for folder, library in tried.items())
