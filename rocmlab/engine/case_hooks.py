"""What a pool tells its user of each run of a case, so that the user can hold back the next one."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.engine.stop import Stop
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result


class CaseHooks:
    """Is called around every run of a case in a pool, a repeat of one included. This one lets all run."""

    @property
    def refusals(self) -> tuple[str, ...]:
        """A sentence on why the last run was held back, if it was."""
        return ()

    def before_run(self, stop: Stop) -> None:
        """Return once a case may run. Else raise Stopped."""

    def after_run(self, result: Result, machine: Machine, survivors: Sequence[int] = ()) -> None:
        """Take in how a run has ended. `survivors` are its processes that a kill did not end."""
