"""Which of the visible GPUs take a sweep's cases.

The others are left visible. torch picks its BLAS library by all the GPUs that it sees, so hiding one would
test another library than the user's programs get.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from pydantic import ConfigDict

from rocmlab.engine import knowledge
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA


class _Gpu(knowledge.Entry):
    model_config = ConfigDict(extra="ignore")
    gfx: str
    integrated: bool = False


class _Table(knowledge.Entry):
    model_config = ConfigDict(extra="ignore")
    gpus: tuple[_Gpu, ...]


@cache
def integrated_targets() -> frozenset[str]:
    """Older HIP runtimes call a GPU integrated only if it has HSA's full profile."""
    return frozenset(gpu.gfx for gpu in knowledge.read(DATA / "gpus.toml", _Table).gpus if gpu.integrated)


def cards(machines: Sequence[Machine]) -> list[Machine]:
    """Without the integrated GPUs, unless there is nothing else."""
    return [machine for machine in machines if not machine.integrated] or list(machines)


def of_one_model(machines: Sequence[Machine]) -> list[Machine]:
    """The first card and its likes. Among unlike GPUs, an axis would be blamed for what the GPU did."""
    first = cards(machines)[0]
    return [m for m in machines if (m.device_name, m.arch) == (first.device_name, first.arch)]


def named(machines: Sequence[Machine]) -> str:
    return ", ".join(
        f"{m.name} ({m.device_name}, {m.arch}{', integrated' if m.integrated else ''})" for m in machines
    )


def notes_on(used: Sequence[Machine], visible: Sequence[Machine], advice: str = "") -> tuple[str, ...]:
    """What a run on the `used` ones does not show."""
    notes = []
    if left := [machine for machine in visible if machine not in used]:
        notes.append(f"Not tested: {named(left)}. {advice or f'To test it, pass --device {left[0].device}.'}")
    if any(machine.kind != "cpu" and not machine.profiles for machine in used):
        notes.append("This torch has no GPU profiler, so no kernels or layout conversions are listed.")
    return tuple(notes)
