"""The settings that a program is run with, as cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

from rocmlab.engine.plan import MOST_CASES, combinations
from rocmlab.engine.pool import parse_device
from rocmlab.investigation.program.application_switches import require_switches
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.switches import SwitchGrid, active_switches, inherited_gpus, switch_grid
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.axes import whole_number
from rocmlab.model.case import PROGRAM_AXES, SCRIPT, Case
from rocmlab.model.errors import LabError, unknown_name

REPEAT = whole_number(
    "repeat", "Run each setting this many times, to show how often it fails.", 1, advanced=False
)
MOST_REPEATS = 10_000


def _switches_with_device(switches: SwitchGrid, device: str | None) -> dict[str, list[str]]:
    """Return the values of each switch. A device is given to the program as the switch gpu."""
    grid = switch_grid(switches)
    if gpu := parse_device(device).replace("cpu", ":none").partition(":")[2]:
        if "gpu" in grid:
            raise LabError("give either a device or the switch gpu, not both")
        grid |= switch_grid({"gpu": gpu})
    visible = inherited_gpus()
    for word in filter(str.isdigit, grid.get("gpu", ())):
        if visible is not None and int(word) >= len(visible):
            raise LabError(
                f"there is no GPU {word}: the environment shows only {','.join(visible)}, numbered from 0"
            )
    return grid


def _cell_grid(program: Program, names: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of each toggle of a cell: those in `names`, or else its default."""
    axes = {axis.name: axis for axis in program.cell.axes} if program.cell else {}
    for name in names:
        if name not in axes:
            raise unknown_name("name of the cell", name, axes)
    return {name: axis.values(names.get(name, [axis.default])) for name, axis in axes.items()}


def _require_no_clash(switches: Mapping[str, list[str]], variables: Collection[str]) -> None:
    """Raise LabError if a switch sets one of the variables."""
    for name, words in switches.items():
        values = (value for word in words for value in active_switches({name: word}).values())
        for variable in (variable for value in values for variable in value.env):
            if variable in variables:
                raise LabError(f"the switch {name} sets {variable}; toggle the one or the other")


def expand(
    program: Program,
    env: EnvGrid = None,
    switches: SwitchGrid = None,
    repeat: object = 1,
    device: str | None = None,
    names: Mapping[str, Any] | None = None,
) -> list[Case]:
    """Return a case for each combination of the variables, the switches and a cell's `names`."""
    asked_variables = env_grid(env)
    switch_values = _switches_with_device(switches, device)
    require_switches(program, switch_values)
    times = REPEAT.parse(repeat)
    if times > MOST_REPEATS:
        raise LabError(f"repeat is {times:,}, and the limit is {MOST_REPEATS:,}")
    variables = {
        name: [program.secrets.stand_in(name, value) for value in values]
        for name, values in asked_variables.items()
    }
    cell_values = _cell_grid(program, names or {})
    grids = (variables, switch_values, cell_values)
    count = math.prod(len(values) for grid in grids for values in grid.values())
    if count > MOST_CASES:
        raise LabError(f"these settings make {count:,} cases, and the limit is {MOST_CASES:,}")
    _require_no_clash(switch_values, variables)
    axes = program.axes
    if times > 1:
        axes["repeat"] = times
    settings = itertools.product(
        combinations(variables), combinations(switch_values), combinations(cell_values)
    )
    return [
        Case(SCRIPT, {**axes, **toggles}, its_env, its_switches)
        for its_env, its_switches, toggles in settings
    ]


def setting_of(recorded: Case, program: Program, device: str | None = None) -> Case:
    """Return the case of one run of `program`, with the variables and switches of a recorded case.

    That case may come from a stranger, so its values are checked like those that the user types.
    """
    env = {name: [value] for name, value in recorded.env.items()}
    switches = {name: [value] for name, value in recorded.switches.items()}
    names = {}
    if program.cell:
        names = {name: [value] for name, value in recorded.axes.items() if name not in PROGRAM_AXES}
    return expand(program, env, switches, device=None if "gpu" in switches else device, names=names)[0]
