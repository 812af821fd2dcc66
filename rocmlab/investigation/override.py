"""HSA_OVERRIDE_GFX_VERSION across GPU generations can hang the machine, so it is never tried."""

from __future__ import annotations

import re

from rocmlab.knowledge.gpus import can_pose, gfx_of
from rocmlab.model.case import Env
from rocmlab.model.machine import Machine

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"  # or with _N for one node


def dangerous(env: Env, machine: Machine) -> list[str]:
    """The variables of `env` that would make this GPU pose as one of another generation."""
    # Under an override `arch` is the pose, and only the product's name tells the truth.
    real = gfx_of(machine.device_name) or machine.arch
    return [
        name
        for name, value in env.items()
        if re.fullmatch(rf"{OVERRIDE}(_\d+)?", name)
        and value
        and machine.kind == "rocm"
        and not can_pose(real, value)
    ]


def refusal(env: Env, machine: Machine) -> str:
    """Why a case with these variables is not run here, or nothing."""
    for name in dangerous(env, machine):
        return (
            f"{name}={env[name]} is not known to suit {machine.device_name}, "
            "and such a value can hang the machine"
        )
    return ""
