"""The devices that a sweep's cases run on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rocmlab.engine.devices import notes_on, of_one_model, why_no_gpu
from rocmlab.engine.plan import common_env
from rocmlab.engine.pool import Options, Pool, parse_device
from rocmlab.engine.stop import Stop
from rocmlab.knowledge.variables import lookup
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result


class RunnerLost(Exception):
    """A runner's machine is gone. Its case goes to another runner."""


@dataclass(frozen=True)
class Runner:
    """A device that runs one case at a time."""

    machine: Machine
    run: Callable[[Case, Options], Result]
    notes: tuple[str, ...] = ()  # for the run, such as which devices were left out


def local_runner(pool: Pool, machine: Machine, notes: tuple[str, ...] = ()) -> Runner:
    return Runner(machine, lambda case, options: pool.run(case, machine, options), notes)


def local_runners(
    pool: Pool, cases: Sequence[Case], device: str | None, stop: Stop | None = None
) -> list[Runner]:
    """One runner for each GPU of one model among those that `device` selects, or one for the CPU."""
    shared = common_env(cases)
    envs = list({tuple(env.items()): env for env in (shared, *(case.env for case in cases))}.values())
    try:
        pool.warm(envs)
        machines = pool.machines(device, shared, stop)
    except LabError:
        for env in envs[1:4]:  # the variable under test may be the one that makes torch work
            with suppress(LabError):
                machines = pool.machines(device, env, stop)
                break
        else:
            raise
    toggled = {name for env in envs for name in env if name not in shared}
    if any((known := lookup(name)) and known.selects_device for name in toggled):
        machines = machines[:1]  # the other GPUs come and go with the variable
    used = of_one_model(machines)
    notes = (*notes_on(used, machines), *(() if parse_device(device) else why_no_gpu(used[0])))
    return [local_runner(pool, machine, notes) for machine in used]
