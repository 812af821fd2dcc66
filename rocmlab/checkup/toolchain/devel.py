"""Keeping the build probes from unpacking ROCm's development package.

From pip, hipcc and its kin are scripts that first run `rocm-sdk init` if rocm[devel] is still packed. That
rewrites their environment, which need not be the one under test, and a time limit could cut it short.
"""

from __future__ import annotations

from pathlib import Path

from rocmlab.checkup.toolchain.probe import Probe
from rocmlab.checkup.toolchain.site import Site
from rocmlab.worker.installation import ARCHIVE, DEVEL

_TOOLS = ("hipcc", "hipconfig", "amdclang++")  # that a probe or a package's CMake file may start
_PACKAGES = ("lib*/python*/*-packages", "Lib/site-packages", "site-packages")  # beside the scripts' folder


def _init_command(site: Site, compiler: str | None) -> list[str]:
    names = filter(None, (compiler, *site.environ.get("CXX", "").split(), site.environ.get("CXX"), *_TOOLS))
    for tool in filter(None, map(site.which, names)):
        scripts = Path(tool).resolve().parent
        if any(any(scripts.parent.glob(f"{packages}/{DEVEL}/{ARCHIVE}")) for packages in _PACKAGES):
            return [str(scripts / "rocm-sdk"), "init"]
    return [site.python, "-m", "rocm_sdk", "init"] if site.packed else []


def blocks(name: str, site: Site, compiler: str | None = None) -> Probe | None:
    """The answer of the probe `name`, if it must not run."""
    command = _init_command(site, compiler)
    if not command:
        return None
    action = site.action("Unpack ROCm's development package, and run this again.", command)
    summary = "rocm[devel] is still packed, and starting its compiler would unpack it."
    return Probe(name, "blocked", summary, actions=(action,))
