"""Trying other builds and packages on a failing program: on its faulty call first, and then on all of it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from rocmlab.engine import activity
from rocmlab.engine.download import Declined
from rocmlab.engine.pool import Pool
from rocmlab.engine.search_runner import Rate, run_alone
from rocmlab.engine.side_installer import SideInstaller
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.other_builds.candidates import BuildChooser
from rocmlab.investigation.other_builds.permanent import PermanentChange, permanent_change
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.repro.reproduce import same_failure
from rocmlab.investigation.search.proof import (
    FAILS,
    STOPPED_FAILING,
    Proof,
    chance_of_luck,
    proof_so_far,
    prove,
)
from rocmlab.investigation.search.trials import TrialLog
from rocmlab.model.case import Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.packages import Packages
from rocmlab.model.result import Result
from rocmlab.model.side_environment import SideEnvironment


@dataclass(frozen=True)
class BuildSearch:
    """The builds and packages that were tried, and the one with which the program has passed, if any."""

    in_vain: tuple[tuple[str, str], ...] = ()  # each with why it is no fix
    change: Change | None = None
    proof: Proof | None = None
    permanent: PermanentChange | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class FailingCall:
    """A call that has failed by itself, with the user's own packages."""

    python: str
    machine: Machine
    failure: Result
    options: CaseOptions
    inherited: Env  # the variables of the program's start script

    def run(self, *sides: SideEnvironment | None) -> list[Result]:
        """Run the call once with each one's packages, in new interpreters: forks would share their luck."""
        case, results = self.failure.case, []
        with ExitStack() as stack:
            pools = [stack.enter_context(Pool(self.python, side, self.inherited)) for side in sides]
            for pool in pools:  # importing torch takes most of the time, so they do that side by side
                pool.warm([case.env])
            for pool in pools:
                machine = pool.machines(self.machine.device, case.env, self.options.stop)[0]
                results.append(run_alone(pool, machine, case, self.options))
                pool.close()
        return results

    def fails_in(self, result: Result) -> bool:
        """Return whether a result shows the same failure."""
        return same_failure(self.failure, result, self.machine)

    def why_no_luck(self, side: SideEnvironment, luck_allowed: float) -> str:
        """Return what shows that the call, which has passed once in `side`, always does, and only there.

        That is quicker than the same number of the program's runs. It returns nothing if it is not so.
        """
        runs = 1
        while chance_of_luck(Rate(runs, runs), runs) > luck_allowed:
            activity.step("Proving it on the call by itself")
            own, other = self.run(None, side)
            if not self.fails_in(own) or not _is_sound(other):
                return ""
            runs += 1
        return f"By itself the call failed all {runs} runs with your packages, and passed {runs} with these."


def _is_sound(result: Result) -> bool:
    return result.verdict == "pass" or result.is_minor


class BuildTrier:
    """Installs packages in turn, until the program is proven to work with one. `found` keeps up."""

    def __init__(
        self, installer: SideInstaller, chooser: BuildChooser, log: TrialLog, call: FailingCall | None
    ) -> None:
        self._installer, self._chooser, self._log, self._call = installer, chooser, log, call
        self.found = BuildSearch()

    def try_each(self, candidates: Sequence[Packages], only_if_different: bool) -> None:
        """Try these in order. With `only_if_different`, the user's own versions are not installed anew."""
        for packages in candidates:
            try:
                side = self._installer.environment_for(packages, only_if_different)
            except LabError as error:
                self._note_in_vain(packages.label, str(error))
                if isinstance(error, Declined):
                    return
                continue
            if why := self._why_no_fix(side):
                self._note_in_vain(side.title, why)
            else:
                return

    def _note_in_vain(self, name: str, why: str) -> None:
        in_vain = (*self.found.in_vain, (name, why.rstrip(".")))
        self.found = BuildSearch(in_vain)

    def _why_no_fix(self, side: SideEnvironment) -> str:
        """Try a side environment, and return why it is no fix, or nothing if the search ends with it."""
        log, change = self._log, Change.of_packages(side)
        # Workers import only torch, so another package's fault needs the program.
        call, call_passes = self._call if "torch" in side.versions else None, False
        if call:
            activity.step(f"Trying the call by itself with {side.title}")
            try:
                (result,) = call.run(side)
            except LabError as error:
                return str(error)
            if call.fails_in(result):
                return "the call by itself fails there too"
            call_passes = _is_sound(result)

        if (result := log.run("Trying", change)).verdict != "pass":
            return f"{log.trials.program.name} fails there too: {result.message}"
        permanent = permanent_change(side, self._chooser)
        self.found = replace(self.found, change=change, proof=proof_so_far(log, change), permanent=permanent)
        explained = call.why_no_luck(side, log.luck_allowed) if call and call_passes else ""
        proof = prove(log, change, explained)
        if proof.verdict == FAILS:
            return "it passed there at first, and then failed"
        self.found = replace(self.found, proof=proof)
        if proof.verdict == STOPPED_FAILING:
            self._note_in_vain(side.title, "nothing can be proven, since the program has stopped failing")
        return ""
