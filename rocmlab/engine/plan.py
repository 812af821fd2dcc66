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
    """Each way to take one value for every name. The last name varies fastest."""
    return (dict(zip(grid, values)) for values in itertools.product(*grid.values()))


def expand(
    op: str, axes: Mapping[str, Any], env: EnvGrid = None, *, skip_impossible: bool = False
) -> list[Case]:
    """The product of the axes and the variables. Cases with the same variables stay together."""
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
    return [Case(op, case.axes, one) for one in combinations(settings) for case in possible]


def make_case(op: str, axes: Mapping[str, Any], env: Mapping[str, str | None] | None = None) -> Case:
    """One validated case, with defaults for the axes left out. Use it on any case read from a file."""
    cases = expand(op, axes, {name: [value] for name, value in (env or {}).items()})
    if len(cases) != 1:
        raise LabError(f"a case has one value for each setting, and this {op} case has several")
    return cases[0]


def vary(case: Case, env: Mapping[str, str | None] | None = None, **axes: Any) -> Case:
    """`case` with some axes changed (None resets one), or with other variables."""
    return make_case(case.op, {**case.axes, **axes}, case.env if env is None else env)


def common_env(cases: Sequence[Case]) -> dict[str, str | None]:
    first = cases[0].env if cases else {}
    return {k: v for k, v in first.items() if all(k in case.env and case.env[k] == v for case in cases)}


def too_big(case: Case, machine: Machine) -> str:
    """Why the case cannot fit, or nothing. Linux would grant the memory, then kill something for it."""
    spec, host = operator(case.op), psutil.virtual_memory().available
    tensors, judge = spec.footprint(case), (spec.judged_at_once or spec.elements)(case) * JUDGE_BYTES
    needs = [(tensors + judge, host, "this machine has free")]
    if machine.kind != "cpu":
        # Each input is drawn on the CPU, and then moved.
        drawn = max((tensor.nbytes for tensor in spec.call(case).used.values()), default=0)
        needs = [
            (tensors, machine.memory_bytes, f"{machine.device_name} has"),
            (
                tensors + drawn + judge,
                host,
                f"this machine, whose memory {machine.device_name} shares, has free",
            )
            if machine.integrated
            else (drawn + judge, host, "the CPU has free"),
        ]
    for needed, room, holder in needs:
        if needed > room:
            name = case.label(("op", "shape", "dtype"))
            return f"{name} needs {needed / 1e9:,.1f} GB of memory, and {holder} {room / 1e9:,.1f} GB"
    return ""
