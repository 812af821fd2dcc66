"""Switches for the user's own program: variables, and lines that run right after its `import torch`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, Union

from pydantic import Field

from rocmlab.knowledge import files
from rocmlab.knowledge.variables import Kind, only_on, pairs
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import DEFAULT, format_value
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA

SwitchGrid = Union[Mapping[str, Any], Iterable[str], str, None]
Purpose = Literal["failure", "speed"]
NUMBER = "N"  # the value that stands for any whole number


class Value(files.Entry):
    change: str
    cost: str
    env: dict[str, str] = Field(default_factory=dict)
    code: str = ""
    in_force: str = ""
    declines: str = ""
    used_by: tuple[Kind, ...] = ()  # if fewer than the switch's
    tried_for: tuple[Purpose, ...] = ()
    clue: bool = False
    learns: bool = False


class Switch(files.Entry):
    about: str
    used_by: tuple[Kind, ...]
    systems: tuple[Literal["linux", "windows"], ...] = ()
    ops: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    signs: str = ""
    holds: tuple[str, ...] = ()
    sources: tuple[str, ...] = Field(min_length=1)
    values: dict[str, Value]

    def words(self, numbers: int = 2) -> list[str]:
        """Its values, with the first few `numbers` in place of N."""
        each = (map(str, range(numbers)) if word == NUMBER else [word] for word in self.values)
        return [word for words in each for word in words]


class _File(files.Entry):
    switches: dict[str, Switch]


@cache
def switches() -> Mapping[str, Switch]:
    return files.read(DATA / "switches.toml", _File).switches


def value_of(name: str, word: str) -> Value:
    """Of a setting that `switch_grid` has read, other than the default."""
    values = switches()[name].values
    if word in values:
        return values[word]
    any_number = values[NUMBER]
    env = {variable: text.format(word) for variable, text in any_number.env.items()}
    return any_number.model_copy(update={"change": any_number.change.format(word), "env": env})


def thrown(chosen: Mapping[str, str]) -> dict[str, Value]:
    """Those that are not at their default, in the order of the data."""
    return {name: value_of(name, chosen[name]) for name in switches() if chosen.get(name, DEFAULT) != DEFAULT}


def parse_value(name: str, given: object) -> str:
    values = switches()[name].values
    word = DEFAULT if given is None else format_value(given).strip().lower()
    if word == DEFAULT or word in values or (NUMBER in values and re.fullmatch(r"[0-9]{1,3}", word)):
        return word
    if word in ("0", "1", "true", "false", "yes", "no", "on", "off"):
        word = format_value(parse_switch(name, word))
        if word in values:
            return word
        if values.keys() == {"on"} or values.keys() == {"off"}:
            return DEFAULT  # the other side of a switch that goes only one way
    raise unknown_name(f"value of the switch {name}:", given, (DEFAULT, *values))


def switch_grid(given: SwitchGrid) -> dict[str, list[str]]:
    """Read `{"vendor": ["on", "off"]}`, or `vendor=on,off` once or in a list."""
    grid: dict[str, list[str]] = {}
    for name, values in pairs(given, "switch"):
        if name not in switches():
            raise unknown_name("switch", name, sorted(switches()))
        if isinstance(values, str):
            values = values.split(",")
        words = [parse_value(name, v) for v in (values if isinstance(values, Iterable) else [values])]
        if not words:
            raise LabError(f"{name} needs at least one value")
        grid[name] = list(dict.fromkeys([*grid.get(name, ()), *words]))
    return grid


def inapplicable(name: str, word: str, machine: Machine) -> str:
    """Why the switch, or this value of it, can change nothing on this build; or nothing."""
    switch = switches()[name]
    used_by = (word != DEFAULT and value_of(name, word).used_by) or switch.used_by
    if machine.kind not in used_by:
        return f"it applies {only_on(used_by)}"
    if switch.systems and not any(system in machine.os.lower() for system in switch.systems):
        return f"it applies only on {' and '.join(switch.systems).title()}"
    return ""
