"""The work of `rocmlab.bisect`: what to run, which versions, the bisection itself, and its evidence."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from rocmlab.engine import activity
from rocmlab.engine.download import Declined
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.pool import Pool
from rocmlab.engine.side_installer import SideInstaller
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.sweep import timestamp
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.bisection.bisector import BisectedPackage, Bisector
from rocmlab.investigation.bisection.progress_file import progress_path
from rocmlab.investigation.bisection.request import BisectRequest
from rocmlab.investigation.bisection.result import BisectionResult
from rocmlab.investigation.bisection.search import VersionRuns
from rocmlab.investigation.bisection.subjects import BisectedCase, BisectedProgram, BisectedWork
from rocmlab.investigation.bisection.versions import NEWEST, find_version, versions_from
from rocmlab.investigation.finding.choose import pick_finding, runnable
from rocmlab.investigation.finding.evidence import Evidence, evidence_without_running, gather_evidence
from rocmlab.investigation.other_builds.asked import parse_index
from rocmlab.investigation.other_builds.candidates import BuildChooser
from rocmlab.investigation.other_builds.consent import DownloadConsent
from rocmlab.investigation.other_builds.permanent import permanent_change
from rocmlab.investigation.program.builds import checked_python_version, pythons_for
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.permission import Ask, Permission
from rocmlab.investigation.program.request import refuse_options, warn_of_repeated_runs
from rocmlab.investigation.program.session import Session
from rocmlab.knowledge.versions import is_older
from rocmlab.model.errors import LabError
from rocmlab.model.packages import package_name, without_credentials
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.words import spell_option


@contextmanager
def open_work(
    request: BisectRequest, run: RunRecord | None, ask: Ask | None, stop: Stop
) -> Iterator[tuple[BisectedWork, str, Session | None]]:
    """Lend what is to be bisected, its Python, and for a program the session that guards the user's files."""
    options = CaseOptions(True, request.timeout, stop=stop)
    if run:
        of_programs = ("module", "args", "cwd", "fail_pattern", "check", "request", "env")
        refuse_options("a saved case", **{name: getattr(request, name) for name in of_programs})
        result = pick_finding(run, request.finding, or_slowest=request.slow)
        if result.case.is_script:
            raise LabError(
                f"a run file never chooses which script starts; name {name_of(result.case)} itself"
            )
        python, safe = find_python(request.python), runnable(result, request.allow_env)
        permission = Permission(name_of(safe.case), request.yes, ask)
        work = BisectedCase(python, safe, run.machine_of(result), request.device, options, permission)
        yield work, python, None
        return
    refuse_options("a script", finding=request.finding, allow_env=request.allow_env)
    program = request.program()
    case = request.only_case(program, "a bisection")
    (python,) = pythons_for(program, [request.python])
    with Session(program.under(python), request.yes, ask) as session:
        python_version = checked_python_version(python, program, stop)
        warn_of_repeated_runs(program)
        yield BisectedProgram(session, case, python_version, options), python, session


def _package_of(request: BisectRequest, chooser: BuildChooser) -> BisectedPackage:
    """Return the package, with the extra and the index that this machine's torch needs if it is torch."""
    refusal = LabError(
        f"{spell_option('package')} takes a name such as torch or transformers, with no version"
    )
    try:
        requirement = Requirement(request.package)
    except InvalidRequirement:
        raise refusal from None
    if requirement.specifier or requirement.url or requirement.marker:
        raise refusal
    named, name, index_url = str(requirement), package_name(requirement.name), parse_index(request.index_url)
    installation, installed = chooser.installation, None
    with suppress(InvalidVersion):
        installed = Version(installation.pips_versions.get(name, ""))
    if name == "torch":
        named = named if requirement.extras else chooser.torch_with_extra
        index_url = index_url or chooser.index_for_ends(request.good or "", request.bad or "")
    return BisectedPackage(named, index_url, installed)


def _ends_and_versions(
    request: BisectRequest, package: BisectedPackage, installer: SideInstaller
) -> list[Version]:
    """Return the versions from the good end to the bad one."""
    good, bad = spell_option("good"), spell_option("bad")
    if not (request.good or request.bad):
        raise LabError(
            f"give {good} or {bad} a version, a nightly's day or {NEWEST}; the other end is your own"
        )
    if not package.installed and not (request.good and request.bad):
        raise LabError(f"{installer.python} has no {package.name}, so give both {good} and {bad}")
    available = installer.versions(package.name, package.index_url)
    if not available:
        index = without_credentials(package.index_url) or "your usual index"
        raise LabError(f"{index} has no wheel of {package.name} for Python {installer.installation.version}")
    ends = (str(end or package.installed) for end in (request.good, request.bad))
    first, last = (find_version(end, available, package.installed, package.name) for end in ends)
    return versions_from(first, last, available)


def bisect_versions(
    request: BisectRequest,
    work: BisectedWork,
    python: str,
    session: Session | None,
    ask: Ask | None,
    stop: Stop,
) -> BisectionResult:
    """Bisect the work. After a stop or a failed download, the result has what is known by then."""
    consent = DownloadConsent(ask, stop, request.yes)
    installer = SideInstaller(python, consent, stop)
    chooser = BuildChooser.of(installer.installation)
    package = _package_of(request, chooser)
    versions = _ends_and_versions(request, package, installer)
    ends = [versions[0], versions[-1]]
    consent.downloads = math.ceil(math.log2(len(versions) - 1)) + sum(
        end != package.installed for end in ends
    )
    index_url = without_credentials(package.index_url)
    identity = [work.identity, python, dict(installer.installation.packages), package.named, index_url]
    path = progress_path([*identity, list(map(str, ends)), request.slow, request.timeout])
    bisector, unfinished = Bisector(work, package, versions, installer, request.slow, path), ""
    try:
        bisector.run_to_end()
    except (Stopped, KeyboardInterrupt):
        unfinished = "it was stopped"
    except Declined:
        raise
    except LabError as error:
        if not path.exists():  # there is nothing to resume
            raise
        unfinished = str(error).rstrip(".")

    notes = list(session.file_notes if session else ())
    if work.permission.halted:
        notes.append(work.permission.halted)
    if bisector.resumed:
        notes.insert(0, f"An earlier bisection, which this one resumed, had tried {bisector.resumed}.")
    if bisector.is_watched:
        notes.append("Each run was watched, so a wrong kernel or a NaN counts as a failure too.")
    result = BisectionResult(
        work.name,
        package.name,
        index_url,
        tuple(bisector.versions),
        is_mended=is_older(versions[-1], versions[0]),
        slow=request.slow,
        installs=installer.installs,
        created=timestamp(),
        unfinished=unfinished,
        notes=tuple(notes),
        arguments=(tuple(session.program.args),) if session else (),
    )
    if unfinished:
        return result
    with suppress(Stopped, KeyboardInterrupt, LabError):  # the boundary stands without this
        if side := bisector.side_of(result.good):
            result = replace(result, good_side=side, permanent=permanent_change(side, chooser))
    return replace(result, evidence=_evidence(request, work, bisector, result.bad, python, stop))


def _evidence(
    request: BisectRequest, work: BisectedWork, bisector: Bisector, bad: VersionRuns, python: str, stop: Stop
) -> Evidence | None:
    """Write a script of the case as it fails with the `bad` version, and try it if that is safe."""
    result, machine, permission = bad.result, bad.machine, work.permission
    if not (result and machine):
        return None
    if result.case.is_script:
        return Evidence(not_run="a report never starts your program")
    if permission.gpu_risk and not permission.may_hang_freely:
        why = f"the case hangs or faults the GPU, and is repeated only with {spell_option('yes', True)}"
        return evidence_without_running(machine, result, why)
    try:
        permission.require_permission(python, stop)
        activity.step("Writing a script and an issue for the maintainers")
        with with_permission(Pool(python, bisector.side_of(bad)), permission, stop) as pool:
            return gather_evidence(pool, machine, machine, result, stop, timeout=request.timeout)
    except (Stopped, KeyboardInterrupt, LabError) as error:
        return evidence_without_running(machine, result, str(error) or "it was stopped before that")
