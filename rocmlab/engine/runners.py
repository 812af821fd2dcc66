"""The devices that a sweep's cases run on: which of the visible GPUs take them, and what is said of the rest.

The others are left visible. torch picks its BLAS library by all the GPUs that it sees, so hiding one would
test another library than the user's programs get.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rocmlab.engine.plan import common_env
from rocmlab.engine.pool import CaseOptions, Pool, parse_device
from rocmlab.engine.stop import Stop
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.words import join_words, spell_option


class RunnerLost(Exception):
    """A runner's machine is gone. Its case goes to another runner."""


@dataclass(frozen=True)
class Runner:
    """A device that runs one case at a time."""

    machine: Machine
    run: Callable[[Case, CaseOptions], Result]
    notes: tuple[str, ...] = ()  # for the run, such as which devices were left out


def local_runner(pool: Pool, machine: Machine, notes: tuple[str, ...] = ()) -> Runner:
    """Return the runner for one device of this machine."""
    return Runner(machine, lambda case, options: pool.run(case, machine, options), notes)


def local_runners(
    pool: Pool, cases: Sequence[Case], device: str | None, stop: Stop | None = None
) -> list[Runner]:
    """Return one runner for each GPU of one model among those that `device` selects, or one for the CPU."""
    shared = common_env(cases)
    envs = list({tuple(env.items()): env for env in (shared, *(case.env for case in cases))}.values())
    machines = _machines_under_any(pool, envs, device, stop)
    toggled = {name for env in envs for name in env if name not in shared}
    if any((known := find_variable(name)) and known.selects_device for name in toggled):
        machines = machines[:1]  # the other GPUs come and go with the variable
    used = of_one_model(machines)
    notes = notes_on_devices(used, machines)
    if not parse_device(device):
        notes += why_no_gpu(used[0])
    return [local_runner(pool, machine, notes) for machine in used]


def _machines_under_any(
    pool: Pool, envs: Sequence[Env], device: str | None, stop: Stop | None
) -> tuple[Machine, ...]:
    """Return the machines as the first of `envs` shows them, or as one of the next few if that one fails."""
    try:
        pool.warm(envs)
        return pool.machines(device, envs[0], stop)
    except LabError:
        for env in envs[1:4]:  # the variable under test may be the one that makes torch work
            with suppress(LabError):
                return pool.machines(device, env, stop)
        raise


def cards(machines: Sequence[Machine]) -> list[Machine]:
    """Return the machines without the integrated GPUs, unless there is nothing else."""
    return [machine for machine in machines if not machine.integrated] or list(machines)


def of_one_model(machines: Sequence[Machine]) -> list[Machine]:
    """Return the first card and its likes.

    Among unlike GPUs, an axis would be blamed for what the GPU did.
    """
    first = cards(machines)[0]
    return [other for other in machines if (other.device_name, other.arch) == (first.device_name, first.arch)]


def _description(machine: Machine) -> str:
    integrated = ", integrated" if machine.integrated else ""
    return f"{machine.name} ({machine.device_name}, {machine.arch}{integrated})"


def notes_on_devices(
    used: Sequence[Machine], visible: Sequence[Machine], advice: str = ""
) -> tuple[str, ...]:
    """Return notes on what a run on the `used` machines does not show."""
    notes = []
    if untested := [machine for machine in visible if machine not in used]:
        advice = advice or f"To test it, pass {spell_option('device', untested[0].device)}."
        notes.append(f"Not tested: {', '.join(map(_description, untested))}. {advice}")
    if any(machine.kind != "cpu" and not machine.profiles for machine in used):
        notes.append("This torch has no GPU profiler, so no kernels or layout conversions are listed.")
    return tuple(notes)


def _may_hide_gpu(name: str, value: str, machine: Machine) -> bool:
    known = find_variable(name)
    if not known or not known.selects_device:
        return False
    if machine.hip:
        return "rocm" in known.used_by
    if machine.cuda:
        return "cuda" in known.used_by
    # A build for the CPU reads none of them, but one that is empty would hide the GPU from the next too.
    return value.strip() in ("", "-1")


def why_no_gpu(machine: Machine) -> tuple[str, ...]:
    """Return a note on the variables that may have hidden the GPU from a run on the CPU, if there are any."""
    if machine.kind != "cpu" or machine.gpus or not machine.torch:
        return ()
    hiding = {name: value for name, value in machine.env.items() if _may_hide_gpu(name, value, machine)}
    if not hiding:
        return ()
    clauses = (f"{name} is {value if value.strip() else 'set and empty'}" for name, value in hiding.items())
    state = join_words(clauses, "and")
    if machine.hip or machine.cuda:
        advice = f"Unset {join_words(hiding, 'and')} to let it see every GPU."
        return (f"No GPU was tested: torch sees none, and {state}. {advice}",)
    return (f"No GPU was tested: {state}, which hides every GPU, and this torch is built for the CPU alone.",)
