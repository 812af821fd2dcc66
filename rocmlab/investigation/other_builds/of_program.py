"""The builds that a sweep of a program runs under: its Pythons, and side environments of the first."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from rocmlab.engine.installation import read_installation
from rocmlab.engine.pool import Pool
from rocmlab.engine.side_installer import SideInstaller
from rocmlab.engine.stop import Stop
from rocmlab.investigation.other_builds.asked import each_build, parse_build, parse_index
from rocmlab.investigation.other_builds.candidates import BuildChooser
from rocmlab.investigation.other_builds.consent import DownloadConsent
from rocmlab.investigation.program.builds import (
    PythonBuild,
    describe_build,
    open_builds,
    pythons_for,
    side_by_side,
)
from rocmlab.investigation.program.permission import Ask
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import SweepRequest
from rocmlab.model.errors import LabError
from rocmlab.model.packages import Packages
from rocmlab.model.words import spell_option

OWN_BUILD = "yours"  # names the Python as it is


class ProgramBuilds:
    """Opens the builds that a request names, each once. Those that it cannot mean are refused at once."""

    def __init__(self, program: Program, request: SweepRequest) -> None:
        self._program, self._request = program, request
        self.index_url, self.has_one_python = parse_index(request.index_url), len(request.pythons) < 2
        self._consent = DownloadConsent(None, Stop(), request.yes, has_asked_for_builds=True)
        self._own: list[PythonBuild] = []
        self._others: dict[str, PythonBuild] = {}
        if request.builds and not self.has_one_python:
            raise LabError(f"{spell_option('builds')} are tried beside one Python, not several")
        for text in each_build(request.builds):
            self.checked(text)

    @property
    def _python(self) -> str:
        return pythons_for(self._program, self._request.pythons)[0]

    def _packages(self, text: str) -> Packages:
        return parse_build(text, self.index_url, self._python)

    def checked(self, typed: object) -> str:
        """Return a build's text, or raise LabError if it names none."""
        text = str(typed).strip()
        if text != OWN_BUILD:
            self._packages(text)
        return text

    def worth_trying(self) -> list[str]:
        """Return the names of the ROCm builds to try on this machine. It has none without an AMD GPU."""
        with suppress(LabError):  # the first run says what is wrong with that Python
            return [build.id for build in BuildChooser.of(read_installation(self._python)).other_builds()]
        return []

    def open_asked(self, ask: Ask | None) -> list[PythonBuild]:
        """Return the request's Pythons, and its builds."""
        return self.open([OWN_BUILD, *each_build(self._request.builds)], ask, Stop())

    def open(self, texts: Sequence[str], ask: Ask | None, stop: Stop) -> list[PythonBuild]:
        """Return these builds from old to new, after a question for each that must be downloaded."""
        self._own = self._own or open_builds(self._program, self._request.pythons, stop)
        own, self._consent.ask, self._consent.stop = self._own[0], ask, stop
        installer = SideInstaller(own.python, self._consent, stop)
        for text in texts:
            if text != OWN_BUILD and text not in self._others:
                side = installer.environment_for(self._packages(text))
                with Pool(own.python, side, self._program.env) as pool:
                    self._others[text] = describe_build(pool, own.machine.python, stop)
        others = {
            build.side.folder: build for text in texts if (build := self._others.get(text)) and build.side
        }
        return side_by_side([*(self._own if OWN_BUILD in texts else ()), *others.values()])
