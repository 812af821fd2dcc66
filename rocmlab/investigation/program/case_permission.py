"""Permission to run a case again in a worker, after one has hung the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from rocmlab.engine.case_hooks import CaseHooks
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Deadline, Stop
from rocmlab.investigation.program.permission import GPU, Permission, gpu_warning
from rocmlab.model.machine import Machine
from rocmlab.model.record import name_of
from rocmlab.model.result import IN_SEARCH, Result


def gpu_risk_of(result: Result, machine: Machine) -> str:
    """Return a warning if a case hung, reset or faulted the GPU. A long search of MIOpen's is no hang."""
    hung = result.verdict == "timeout" and machine.kind != "cpu" and not result.details.get(IN_SEARCH)
    return gpu_warning(name_of(result.case), result.log, hung) if result.is_serious else ""


class _PermissionHooks(CaseHooks):
    def __init__(self, pool: Pool, permission: Permission, stop: Stop) -> None:
        self._pool, self._permission, self._stop = pool, permission, stop

    @property
    def refusals(self) -> tuple[str, ...]:
        return (self._permission.halted,) if self._permission.halted else ()

    def before_run(self, stop: Stop) -> None:
        stop.check()
        with stop.paused() if isinstance(stop, Deadline) else nullcontext():  # the user may take a while
            self._permission.require_permission(self._pool.python, self._stop)

    def after_run(self, result: Result, machine: Machine, survivors: Sequence[int] = ()) -> None:
        permission = self._permission
        permission.side, permission.has_gpu = self._pool.side, machine.kind != "cpu"
        permission.add_survivors(survivors)
        if warning := gpu_risk_of(result, machine):
            permission.add_risk(GPU, warning)


def with_permission(pool: Pool, permission: Permission, stop: Stop) -> Pool:
    """Return the same workers as a pool that runs a case only with permission. A refusal requests `stop`."""
    return pool.with_hooks(_PermissionHooks(pool, permission, stop))
