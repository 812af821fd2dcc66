"""Carrying out a bisection: installing each version, running the work under it, and judging the run."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from rocmlab.engine import activity
from rocmlab.engine.pip import DoesNotInstall
from rocmlab.engine.side_environments import list_environments, remove_environment
from rocmlab.engine.side_installer import SideInstaller
from rocmlab.investigation.bisection.progress_file import read_progress, save_progress
from rocmlab.investigation.bisection.search import VersionRuns, boundary, next_version
from rocmlab.investigation.bisection.subjects import BisectedWork, fails_alike
from rocmlab.investigation.program.permission import GPU
from rocmlab.investigation.search.of_program import QUIET_RUNS
from rocmlab.investigation.search.proof import GAIN, ROUNDS
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError, UnusableTorch
from rocmlab.model.machine import Machine
from rocmlab.model.packages import Packages, package_name
from rocmlab.model.result import BAD_START, Result
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.model.words import spell_option

SLOW_RUNS = 3  # in a row, for a version to count as slow: a busy machine adds time, and never takes any away


@dataclass(frozen=True)
class BisectedPackage:
    """The package whose versions are tried, and where they come from."""

    named: str  # with its extras
    index_url: str
    installed: Version | None  # the user's own, which needs no download

    @property
    def name(self) -> str:
        return package_name(self.named)

    def at(self, version: str) -> Packages:
        """Return what installs exactly this version."""
        return Packages((f"{self.named}==={version}",), self.index_url)


def _seconds_of(result: Result) -> float | None:
    if result.case.is_script:
        return Ending.of(result).seconds
    return result.latency.median_us / 1e6 if result.latency else None


class Bisector:
    """Runs `work` under versions until the boundary between good and bad is known, and saves each run.

    `versions` go from the good end to the bad one. With `slow`, a version is bad if it is slow.
    """

    def __init__(
        self,
        work: BisectedWork,
        package: BisectedPackage,
        versions: Sequence[Version],
        installer: SideInstaller,
        slow: bool,
        progress_path: Path,
    ) -> None:
        self._work, self._package, self._installer, self._slow = work, package, installer, slow
        self._path, self._progress = progress_path, read_progress(progress_path)
        self.resumed = sum(runs.word != "untested" for runs in self._progress.runs.values())
        self.versions = [
            self._progress.runs.setdefault(text, VersionRuns(text)) for text in map(str, versions)
        ]
        self._sides: dict[str, SideEnvironment] = {}
        if self._progress.gpu_risk:
            work.permission.add_risk(GPU, self._progress.gpu_risk)

    @property
    def is_watched(self) -> bool:
        """Whether the program's runs are judged by the recorder, as it shows no failure by itself."""
        return self._progress.watched

    def side_of(self, runs: VersionRuns) -> SideEnvironment | None:
        """Return the side environment of a version, installed if need be. The user's own has none."""
        if Version(runs.version) == self._package.installed:
            return None
        if runs.version not in self._sides:
            side = self._sides[runs.version] = self._installer.environment_for(self._package.at(runs.version))
            if side in self._installer.made:
                self._progress.made.append(side.folder)
        return self._sides[runs.version]

    def run_to_end(self) -> None:
        """Bisect. Raise LabError if an end is not as the user has said."""
        if self._slow:
            self._time_both_ends()
        else:
            self._see_it_fail()
        while True:
            self._require_good_end()
            if (place := next_version(self.versions)) is None:
                break
            self._try(self.versions[place])
            self._remove_passed_over()
            self._save()
        self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        self._progress.gpu_risk = self._work.permission.gpu_risk
        save_progress(self._path, self._progress)

    def _refusal(self, text: str) -> LabError:
        """Return the error for a bisection that makes no sense, and which is not to be resumed."""
        self._path.unlink(missing_ok=True)
        return LabError(text)

    def _title(self, runs: VersionRuns) -> str:
        return f"{self._package.name} {runs.version}"

    def _run(self, runs: VersionRuns) -> tuple[Result, Machine] | None:
        """Run the work once under a version. Return None, with the version skipped, if that is impossible."""
        try:
            side = self.side_of(runs)
            good, bad = boundary(self.versions)
            left = sum(between.word == "untested" for between in self.versions[good + 1 : bad])
            done, total = len(self.versions) - left, len(self.versions)
            activity.step(
                f"Running {self._work.name} with {self._title(runs)}", f"{left} left between", done, total
            )
            return self._work.run(side, self.is_watched)
        except DoesNotInstall as error:
            runs.skipped = f"it does not install: {error}"
        except UnusableTorch as error:
            runs.skipped = error.cause
        return None

    def _run_end(self, runs: VersionRuns) -> tuple[Result, Machine]:
        """Run the work once under one of the two ends, which cannot be stepped over."""
        if ran := self._run(runs):
            return ran
        raise self._refusal(f"{self._title(runs)} cannot be an end of the bisection: {runs.skipped}")

    def _see_it_fail(self) -> None:
        """Run the bad end until it fails. A program that ends well is watched in every other run."""
        bad, known, quiet_runs = self.versions[-1], self._work.known_failure, 0
        while not bad.failures:
            self._progress.watched = not known and quiet_runs % 2 == 1
            result, machine = self._run_end(bad)
            if result.details.get(BAD_START) or result.verdict == "unsupported":
                raise self._refusal(
                    f"{self._work.name} cannot be judged with {self._title(bad)}: {result.message}"
                )
            if fails_alike(known, result, machine) if known else result.is_serious:
                only_when_watched = self.is_watched and result.verdict == "wrong"
                bad.failures, bad.passes = 1, quiet_runs // 2 if only_when_watched else quiet_runs
                self._keep(bad, result, machine)
            elif result.is_serious:
                raise self._refusal(f"with {self._title(bad)}, it fails in another way: {result.message}")
            elif (quiet_runs := quiet_runs + 1) >= QUIET_RUNS:
                ways = (
                    f"{spell_option('check')}, {spell_option('fail_pattern')} or {spell_option('slow', True)}"
                )
                advice = "" if known else f"; say what is wrong with {ways}"
                raise self._refusal(
                    f"{self._work.name} passed all {QUIET_RUNS} runs with {self._title(bad)}, "
                    f"the bad one{advice}"
                )
        self._save()

    def _time_both_ends(self) -> None:
        """Time the ends by turns, and require that the bad one is slower than noise explains."""
        good, bad = self.versions[0], self.versions[-1]
        while not bad.failures:
            for runs in (good, bad):
                result, machine = self._run_end(runs)
                if not result.latency or result.is_serious:
                    raise self._refusal(f"it cannot be timed with {self._title(runs)}: {result.message}")
                self._keep(runs, result, machine)
            if len(bad.seconds) < ROUNDS:
                continue
            if min(good.seconds) > GAIN * min(bad.seconds) or statistics.median(good.seconds) > min(
                bad.seconds
            ):
                raise self._refusal(
                    f"{self._work.name} is not clearly slower with {self._title(bad)} "
                    f"({min(bad.seconds):.3g} s) than with {good.version} ({min(good.seconds):.3g} s)"
                )
            good.passes, bad.failures = ROUNDS, ROUNDS
        self._save()

    def _require_good_end(self) -> None:
        good = self.versions[0]
        if good.failures:
            raise self._refusal(
                f"it also fails with {self._title(good)}, the good one; name an earlier or later one"
            )
        if good.skipped:
            raise self._refusal(f"{self._title(good)} cannot be an end of the bisection: {good.skipped}")

    def _keep(self, runs: VersionRuns, result: Result, machine: Machine) -> None:
        """Keep a run's time, and its result unless the version has failed before."""
        if seconds := _seconds_of(result):
            runs.seconds.append(seconds)
        if not (runs.result and runs.result.is_serious):
            runs.result, runs.machine = (
                replace(result, machine=runs.version),
                replace(machine, name=runs.version),
            )

    def _try(self, runs: VersionRuns) -> None:
        """Run a version, and count that as a pass or a failure, or skip the version."""
        repeats = SLOW_RUNS if self._slow else 1
        for _ in range(repeats):
            if not (ran := self._run(runs)):
                break
            result, machine = ran
            self._keep(runs, result, machine)
            if not (self._is_the_fault(result, machine) or (runs.failures and result.is_serious)):
                runs.skipped = self._why_it_tells_nothing(result, machine)
                runs.passes += not runs.skipped
                break
        else:
            runs.failures += repeats
        if runs.failures and runs.skipped:  # the search would ask for it again and again
            why, runs.skipped = runs.skipped, ""
            raise LabError(f"{self._title(runs)} could not be run again: {why}")

    def _is_the_fault(self, result: Result, machine: Machine) -> bool:
        good, bad = self.versions[0], self.versions[-1]
        if self._slow:
            halfway = math.sqrt(min(good.seconds[:ROUNDS]) * min(bad.seconds[:ROUNDS]))
            return not self._why_it_tells_nothing(result, machine) and (_seconds_of(result) or 0) > halfway
        assert bad.result
        return result.is_finding and fails_alike(bad.result, result, machine)

    def _why_it_tells_nothing(self, result: Result, machine: Machine) -> str:
        """Return why a run without the fault is no pass either, or nothing."""
        if result.is_serious:
            return f"it fails in another way: {result.message}"
        if result.verdict == "unsupported":
            return f"it was not judged: {result.message}"
        ends = [end.machine.kind for end in (self.versions[0], self.versions[-1]) if end.machine]
        return "its torch sees no GPU" if machine.kind == "cpu" and "cpu" not in ends else ""

    def _remove_passed_over(self) -> None:
        """Delete the side environments that this bisection has made, but for those at the boundary."""
        needed = {self.versions[place].version for place in boundary(self.versions)}
        for side in list_environments():
            version = side.versions.get(self._package.name, "")
            if side.folder in self._progress.made and version not in needed:
                with suppress(LabError):  # it is in use, and stays listed
                    remove_environment(side)
                self._sides.pop(version, None)
