"""`rocmlab.doctor` and `rocmlab.probe`: check an installation, and one of its build tools."""

from __future__ import annotations

from rocmlab.checkup.examine import examine, search_failed_checks
from rocmlab.checkup.toolchain_checks import run_probe
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.request import PathLike
from rocmlab.model import defaults
from rocmlab.views.doctor import DoctorReport
from rocmlab.views.probe import ProbeReport
from rocmlab.views.progress import working


def doctor(
    *, python: PathLike | None = None, device: str | None = None, timeout: float = defaults.TIMEOUT_S
) -> DoctorReport:
    """Check an installation, from its files to small real operator runs. Nothing in it is changed.

    An operator that fails is diagnosed, and workarounds are tried for it. `timeout` is the seconds
    that the import of torch, or one run, may take.
    """
    return check_installation(python, device, timeout, Stop())


@working("Checking the installation")
def check_installation(
    python: PathLike | None, device: str | None, timeout: float, stop: Stop
) -> DoctorReport:
    """Do what `doctor` does, for a caller that may stop it. A stop raises Stopped."""
    timeout = CaseOptions(timeout=timeout).timeout
    with Pool(python) as pool:
        checks = examine(pool, device, timeout, stop)
        return DoctorReport(**vars(checks), searches=search_failed_checks(pool, checks, timeout, stop))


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
    result = run_probe(name, python, gfx=gfx, compiler=compiler, package=package, headers=headers)
    return ProbeReport(**vars(result))
