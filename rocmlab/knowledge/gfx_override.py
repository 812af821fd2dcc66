"""HSA_OVERRIDE_GFX_VERSION across GPU generations can hang the machine, so it is never tried."""

from __future__ import annotations

import re

from rocmlab.knowledge.gpus import can_pose, gfx_of
from rocmlab.model.case import Env
from rocmlab.model.machine import Machine

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"  # or with _N for one node


def dangerous_overrides(env: Env, machine: Machine) -> list[str]:
    """Return the variables of `env` that would make this GPU pose as one of another generation."""
    if machine.kind != "rocm":
        return []
    # Under an override `arch` is the pose, and only the product's name tells the truth.
    real_gfx = gfx_of(machine.device_name) or machine.arch
    return [
        name
        for name, value in env.items()
        if re.fullmatch(rf"{OVERRIDE}(_\d+)?", name) and value and not can_pose(real_gfx, value)
    ]


def override_refusal(env: Env, machine: Machine) -> str:
    """Return why a case with these variables is not run on this machine, or nothing if it may be."""
    names = dangerous_overrides(env, machine)
    if not names:
        return ""
    return (
        f"{names[0]}={env[names[0]]} is not known to suit {machine.device_name}, "
        "and such a value can hang the machine"
    )
