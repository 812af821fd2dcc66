"""The work of `rocmlab.probe`: from a tool's name and options to its probe."""

from __future__ import annotations

import os
from dataclasses import replace

from rocmlab.checkup.examine import hiprtc_here
from rocmlab.checkup.toolchain import cmake, hiprtc, thrust
from rocmlab.checkup.toolchain.headers import checked
from rocmlab.checkup.toolchain.probe import Probe
from rocmlab.checkup.toolchain.site import survey_site
from rocmlab.engine.interpreter import find_python
from rocmlab.model.errors import LabError, unknown_name

_OPTIONS_OF = {"hiprtc": ("gfx", "headers"), "thrust": ("compiler",), "cmake": ("package",)}


def run_probe(
    name: str,
    python: str | os.PathLike[str] | None,
    *,
    gfx: str | None,
    compiler: str | os.PathLike[str] | None,
    package: str | None,
    headers: str | os.PathLike[str] | None,
) -> Probe:
    """Probe one build tool of this Python's installation. An option of another tool is refused."""
    if name not in _OPTIONS_OF:
        raise unknown_name("probe", name, _OPTIONS_OF)
    for option, value in {"gfx": gfx, "compiler": compiler, "package": package, "headers": headers}.items():
        if value and option not in _OPTIONS_OF[name]:
            raise LabError(f"the {name} probe takes no {option}, only {' and '.join(_OPTIONS_OF[name])}")
    target = hiprtc.target(gfx) if gfx else None
    site = survey_site(find_python(python))
    if name == "hiprtc":
        folder = checked(headers, site) if headers else None
        probe = hiprtc.probe(site, target, folder=folder) if target else hiprtc_here(site, folder)
    elif name == "thrust":
        probe = thrust.probe(site, os.fspath(compiler or ""))
    else:
        probe = cmake.probe(site, str(package or "").strip())
    return replace(probe, machine=str(site), python=site.python)
