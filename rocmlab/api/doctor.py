"""`rocmlab.doctor` and `rocmlab.probe`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from rocmlab.doctor.examine import examine, hiprtc_here
from rocmlab.doctor.report import Checkup
from rocmlab.doctor.toolchain import cmake, hiprtc, thrust
from rocmlab.doctor.toolchain.headers import checked
from rocmlab.doctor.toolchain.site import survey_site
from rocmlab.engine import activity
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.stop import Deadline, Stop
from rocmlab.investigation.search.of_call import search
from rocmlab.investigation.search.result import SearchResult
from rocmlab.model.errors import LabError, unknown
from rocmlab.views.doctor import DoctorReport
from rocmlab.views.probe import ProbeReport
from rocmlab.views.progress import working

PathLike = str | os.PathLike[str]
_OPTIONS_OF = {"hiprtc": ("gfx", "headers"), "thrust": ("compiler",), "cmake": ("package",)}
_SEARCH_LIMITS = 3  # a search ends after this many time limits: each change that hangs uses one up


def _workarounds(pool: Pool, checkup: Checkup, timeout: float, stop: Stop) -> dict[str, SearchResult]:
    """One search for each operator that fails. If the first check cannot run, the others only repeat it."""
    searches: dict[str, SearchResult] = {}
    dead = set()
    for check in checkup.having("fail"):
        if not check.run or check.run[1].device in dead:
            continue
        result, machine = check.run
        if check.first and result.verdict != "wrong":
            dead.add(machine.device)
            if result.verdict == "timeout":
                continue
        if not any(s.case.op == result.case.op and s.machine == machine for s in searches.values()):
            bounded = Deadline(stop, _SEARCH_LIMITS * timeout)
            with activity.doing("Looking for a workaround", check.title):
                searches[check.id] = search(pool, machine, result, timeout=timeout, stop=bounded)
            stop.check()
    return searches


def check_installation(
    python: PathLike | None, device: str | None, timeout: float, stop: Stop
) -> DoctorReport:
    """Do what `doctor` does, for a caller that may stop it. A stop raises Stopped."""
    timeout = Options(timeout=timeout).timeout
    with working("Checking the installation"), Pool(python) as pool:
        found = examine(pool, device, timeout, stop)
        return DoctorReport(**vars(found), searches=_workarounds(pool, found, timeout, stop))


def checkup(
    python: PathLike | None, device: str | None, timeout: float, say: Callable[[str, str], None], stop: Stop
) -> DoctorReport:
    # TEMPORARY: call check_installation inside activity.listening
    with activity.shown(lambda task, seconds: say(task.doing, task.detail)):
        return check_installation(python, device, timeout, stop)


def doctor(
    *, python: PathLike | None = None, device: str | None = None, timeout: float = TIMEOUT_S
) -> DoctorReport:
    """Check an installation, from its files to small real operator runs. Nothing in it is changed.

    An operator that fails is diagnosed, and workarounds are tried for it. `timeout` is the seconds
    that the import of torch, or one run, may take.
    """
    return check_installation(python, device, timeout, Stop())


@working("Trying the build tool")
def probe(
    name: str,
    *,
    python: PathLike | None = None,
    gfx: str | None = None,
    compiler: PathLike | None = None,
    package: str | None = None,
    headers: PathLike | None = None,
) -> ProbeReport:
    """Check one tool of this installation, and stage its known failure and remedy in a scratch folder.

    `hiprtc` compiles MIOpen's batch norm for `gfx`: a target or a product's name, by default this
    machine's GPU, else gfx1200. If it lacks C++ headers and rocmlab's own mend that, they are written to the
    new folder `headers`.
    `thrust` asks `compiler` which Thrust it finds; by default hipcc, else the C++ compiler.
    `cmake` looks for `package`, by default migraphx. None needs a GPU or torch.
    """
    if name not in _OPTIONS_OF:
        raise unknown("probe", name, _OPTIONS_OF)
    for option, value in {"gfx": gfx, "compiler": compiler, "package": package, "headers": headers}.items():
        if value and option not in _OPTIONS_OF[name]:
            raise LabError(f"the {name} probe takes no {option}, only {' and '.join(_OPTIONS_OF[name])}")
    target = hiprtc.target(gfx) if gfx else None
    site = survey_site(find_python(python))
    if name == "hiprtc":
        folder = checked(headers, site) if headers else None
        found = hiprtc.probe(site, target, folder=folder) if target else hiprtc_here(site, folder)
    elif name == "thrust":
        found = thrust.probe(site, os.fspath(compiler or ""))
    else:
        found = cmake.probe(site, str(package or "").strip())
    return ProbeReport(**vars(replace(found, machine=str(site), python=site.python)))
