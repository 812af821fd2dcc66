"""Hunts: for each operator, sweeps over the axes where reported bugs hid."""

from __future__ import annotations

import random
from functools import cache
from typing import Any

from rocmlab.engine.plan import expand
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.errors import unknown
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.ops import operator, operators

# A quick hunt samples this many cases from each probe, among those that take a fraction of a second.
QUICK_CASES, QUICK_BYTES = 6, 20 << 20


class Probe(files.Entry):
    ops: tuple[str, ...]
    about: str
    axes: dict[str, Any]
    gpu: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    each: tuple[dict[str, Any], ...] = ({},)
    always: bool = False
    reports: tuple[str, ...] = ()

    def cases(self, op: str, machine: Machine) -> list[Case]:
        shared = {**self.axes, **(self.gpu if machine.kind != "cpu" else {})}
        return [case for own in self.each for case in expand(op, {**shared, **own}, skip_impossible=True)]


class _File(files.Entry):
    probes: tuple[Probe, ...]


@cache
def probes(op: str) -> tuple[Probe, ...]:
    """An operator that has no preset yet gets the sweep that its panel starts with."""
    listed = [spec.name for spec in operators().values() if spec.listed]
    if op not in listed:
        raise unknown("operator", op, [*listed, "all"])
    preset = tuple(p for p in files.read(DATA / "studies" / "hunts.toml", _File).probes if op in p.ops)
    return preset or (Probe(ops=(op,), about="the main settings", axes=dict(operator(op).panel)),)


def plan(op: str, machine: Machine, quick: bool, sampled: int = QUICK_CASES) -> list[Case]:
    cases: list[Case] = []
    for probe in probes(op):
        own = probe.cases(op, machine)
        if quick and not probe.always:
            small = [case for case in own if operator(op).footprint(case) <= QUICK_BYTES]
            chosen = set(random.Random(0).sample(small, min(sampled, len(small))))
            own = [case for case in own if case in chosen]
        cases += own
    return list(dict.fromkeys(cases))
