"""The settings that a program is run with, as cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from rocmlab.engine.plan import MOST_CASES, combinations
from rocmlab.engine.pool import parse_device
from rocmlab.investigation.analysis.compare import without_repeats
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.switches import SwitchGrid, switch_grid, thrown
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.axes import whole
from rocmlab.model.case import PROGRAM_AXES, SCRIPT, Case
from rocmlab.model.errors import LabError, unknown

REPEAT = whole("repeat", "Run each setting this many times, to show how often it fails.", 1, advanced=False)
MOST_REPEATS = 10_000


def expand(
    program: Program,
    env: EnvGrid = None,
    switches: SwitchGrid = None,
    repeat: object = 1,
    device: str | None = None,
    names: Mapping[str, Any] | None = None,
) -> list[Case]:
    """The product of the variables, the switches and a cell's `names`. `device` sets the switch gpu."""
    variables, toggled, times = env_grid(env), switch_grid(switches), REPEAT.parse(repeat)
    variables = {
        name: [program.secrets.stand_in(name, v) for v in values] for name, values in variables.items()
    }
    if times > MOST_REPEATS:
        raise LabError(f"repeat is {times:,}, and the limit is {MOST_REPEATS:,}")
    if gpu := parse_device(device).replace("cpu", ":none").partition(":")[2]:
        if "gpu" in toggled:
            raise LabError("give either a device or the switch gpu, not both")
        toggled |= switch_grid({"gpu": gpu})
    axes = {axis.name: axis for axis in (program.cell.axes if program.cell else ())}
    for name in (names or {}).keys() - axes.keys():
        raise unknown("name of the cell", name, axes)
    grid = {name: axis.values((names or {}).get(name, [axis.default])) for name, axis in axes.items()}
    count = math.prod(len(values) for one in (variables, toggled, grid) for values in one.values())
    if count > MOST_CASES:
        raise LabError(f"these settings make {count:,} cases, and the limit is {MOST_CASES:,}")
    for name, words in toggled.items():
        values = (value for word in words for value in thrown({name: word}).values())
        for clash in (variable for value in values for variable in value.env if variable in variables):
            raise LabError(f"the switch {name} sets {clash}; toggle the one or the other")
    told = {**program.axes, **({"repeat": times} if times > 1 else {})}
    settings = itertools.product(combinations(variables), combinations(toggled), combinations(grid))
    return [Case(SCRIPT, {**told, **own}, one_env, chosen) for one_env, chosen, own in settings]


def setting_of(recorded: Case, program: Program, device: str | None = None) -> Case:
    """One run of `program`, with the variables and switches of a case that may come from a stranger."""
    names = {
        name: value for name, value in recorded.axes.items() if program.cell and name not in PROGRAM_AXES
    }
    env, switches = (
        {name: [value] for name, value in of.items()} for of in (recorded.env, recorded.switches)
    )
    return expand(
        program,
        env,
        switches,
        1,
        None if "gpu" in switches else device,
        {name: [value] for name, value in names.items()},
    )[0]


once = without_repeats  # FORWARD
