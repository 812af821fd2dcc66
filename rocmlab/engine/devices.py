"""Which of the visible GPUs take a sweep's cases.

The others are left visible. torch picks its BLAS library by all the GPUs that it sees, so hiding one would
test another library than the user's programs get.
"""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.knowledge.variables import lookup
from rocmlab.model.machine import Machine
from rocmlab.model.words import listed, option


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


def why_no_gpu(machine: Machine) -> tuple[str, ...]:
    """For a run that was meant for a GPU if there is one, where a variable may have hidden it."""
    if machine.kind != "cpu" or machine.gpus or not machine.torch:
        return ()
    build = "rocm" if machine.hip else "cuda" if machine.cuda else None
    hiding = {
        name: value
        for name, value in machine.env.items()
        if (known := lookup(name))
        and known.selects_device
        # A build for the CPU reads none of them, but one that is empty would hide the GPU from the next too.
        and (build in known.used_by if build else value.strip() in ("", "-1"))
    }
    if not hiding:
        return ()
    state = listed(
        (f"{n} is {v}" if v.strip() else f"{n} is set and empty" for n, v in hiding.items()), "and"
    )
    if build:
        advice = f"Unset {listed(hiding, 'and')} to let it see every GPU."
        return (f"No GPU was tested: torch sees none, and {state}. {advice}",)
    return (f"No GPU was tested: {state}, which hides every GPU, and this torch is built for the CPU alone.",)


def notes_on(used: Sequence[Machine], visible: Sequence[Machine], advice: str = "") -> tuple[str, ...]:
    """What a run on the `used` ones does not show."""
    notes = []
    if left := [machine for machine in visible if machine not in used]:
        advice = advice or f"To test it, pass {option('device', left[0].device)}."
        notes.append(f"Not tested: {named(left)}. {advice}")
    if any(machine.kind != "cpu" and not machine.profiles for machine in used):
        notes.append("This torch has no GPU profiler, so no kernels or layout conversions are listed.")
    return tuple(notes)
