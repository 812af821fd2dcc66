"""From axes to cases. Everything that can be refused before a process starts is refused here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.ops import operator

MOST_CASES = 100_000
JUDGE_BYTES = 64  # for each element of its piece, the judge holds about eight float64 numbers


def combinations(grid: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Return each way to take one value for every name. The last name varies fastest."""
    return (dict(zip(grid, values)) for values in itertools.product(*grid.values()))


def expand(
    op: str, axes: Mapping[str, Any], env: EnvGrid = None, *, skip_impossible: bool = False
) -> list[Case]:
    """Return the cases in the product of the axes and the variables.

    Cases with the same variables stay together. An impossible one raises LabError, unless `skip_impossible`.
    """
    spec = operator(op)
    given = {name: spec.axis(name).values(value) for name, value in axes.items() if value is not None}
    grid = {
        axis.name: given.get(axis.name, [axis.default])
        for axis in spec.axes
        if axis.name in given or axis.default is not None
    }
    settings = env_grid(env)
    count = math.prod(map(len, (*grid.values(), *settings.values())))
    if count > MOST_CASES:
        raise LabError(f"these settings make {count:,} cases, and the limit is {MOST_CASES:,}")
    possible = []
    for chosen in combinations(grid):
        case = Case(op, chosen)
        try:
            spec.validate(case)
            possible.append(case)
        except LabError:
            if not skip_impossible:
                raise
    return [Case(op, case.axes, variables) for variables in combinations(settings) for case in possible]


def make_case(op: str, axes: Mapping[str, Any], env: Mapping[str, str | None] | None = None) -> Case:
    """Return one validated case, with defaults for the axes left out. Use it on any case read from a file."""
    cases = expand(op, axes, {name: [value] for name, value in (env or {}).items()})
    if len(cases) != 1:
        raise LabError(f"a case has one value for each setting, and this {op} case has several")
    return cases[0]


def vary(case: Case, env: Mapping[str, str | None] | None = None, **axes: Any) -> Case:
    """Return `case` with some axes changed (None resets one), or with other variables."""
    return make_case(case.op, {**case.axes, **axes}, case.env if env is None else env)


def common_env(cases: Sequence[Case]) -> dict[str, str | None]:
    """Return the variables that all the cases set alike."""
    first = cases[0].env if cases else {}
    return {
        name: value
        for name, value in first.items()
        if all(name in case.env and case.env[name] == value for case in cases)
    }


def why_too_big(case: Case, machine: Machine) -> str:
    """Return why the case cannot fit in memory, or an empty string.

    Linux would grant the memory, and then kill something for it.
    """
    for needed, room, holder in _memory_needs(case, machine):
        if needed > room:
            name = case.label(("op", "shape", "dtype"))
            return f"{name} needs {needed / 1e9:,.1f} GB of memory, and {holder} {room / 1e9:,.1f} GB"
    return ""


def _memory_needs(case: Case, machine: Machine) -> Iterator[tuple[int, int, str]]:
    """Yield for each memory the bytes that a case needs, the bytes that there are, and whose they are."""
    spec, host = operator(case.op), psutil.virtual_memory().available
    tensors, judge = spec.footprint(case), (spec.costs.judged_at_once or spec.elements)(case) * JUDGE_BYTES
    if machine.kind == "cpu":
        yield tensors + judge, host, "this machine has free"
        return
    yield tensors, machine.memory_bytes, f"{machine.device_name} has"
    # Each input is drawn on the CPU, and then moved.
    drawn = max((tensor.nbytes for tensor in spec.call(case).used.values()), default=0)
    if machine.integrated:
        yield (
            tensors + drawn + judge,
            host,
            f"this machine, whose memory {machine.device_name} shares, has free",
        )
    else:
        yield drawn + judge, host, "the CPU has free"
