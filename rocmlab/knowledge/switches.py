"""Switches for the user's own program: variables, and lines that run right after its `import torch`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, Union

from pydantic import Field

from rocmlab.knowledge import files
from rocmlab.knowledge.variables import BuildKind, only_on, split_settings
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import DEFAULT, format_value
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA

SwitchGrid = Union[Mapping[str, Any], Iterable[str], str, None]  # what a user may pass as `switches`
SearchPurpose = Literal["failure", "speed"]
_ANY_NUMBER = "N"  # the name of a value that stands for any whole number
_TRUTH_WORDS = ("0", "1", "true", "false", "yes", "no", "on", "off")


class SwitchValue(files.DataEntry):
    """One position of a switch, and what it does to a program."""

    change: str  # in words
    cost: str
    env: dict[str, str] = Field(default_factory=dict)  # set before Python starts
    arguments: tuple[str, ...] = ()  # added to an application's command line
    removes: dict[str, int] = Field(default_factory=dict)  # flags taken off it, with their numbers of values
    code: str = ""  # runs right after the program's own `import torch`
    in_force: str = ""  # an expression that is true while torch heeds the value
    declines: str = ""  # a pattern in an exception which means only that the value does not suit the program
    used_by: tuple[BuildKind, ...] = ()  # if fewer than the switch's
    tried_for: tuple[SearchPurpose, ...] = ()
    clue: bool = False  # it only hides a race or a stray access, so it is never called a cure
    learns: bool = False  # the first run tunes kernels, so speed is judged from the second


class Switch(files.DataEntry):
    """One entry of `data/switches.toml`. Besides its `values` it has "default", which changes nothing."""

    about: str
    used_by: tuple[BuildKind, ...]  # the builds on which it can change anything
    systems: tuple[Literal["linux", "windows"], ...] = ()  # none means any
    ops: tuple[str, ...] = ()  # the operators that it bears on; none means any
    failures: tuple[str, ...] = ()  # the known failures that it is likely to mend
    signs: str = ""  # a pattern in a failed program's output that makes it likely
    holds: tuple[str, ...] = ()  # setters that do nothing afterwards, so that the program cannot undo it
    sources: tuple[str, ...] = Field(min_length=1)
    values: dict[str, SwitchValue]

    def words(self, numbers: int = 2) -> list[str]:
        """Return the names of its values, with the first few whole `numbers` in place of N."""
        names: list[str] = []
        for name in self.values:
            if name == _ANY_NUMBER:
                names += map(str, range(numbers))
            else:
                names.append(name)
        return names


class _SwitchesFile(files.DataEntry):
    switches: dict[str, Switch]


@cache
def switches() -> Mapping[str, Switch]:
    """Return every switch by its name, the mildest first."""
    return files.read(DATA / "switches.toml", _SwitchesFile).switches


def switch_value(name: str, word: str) -> SwitchValue:
    """Return what the setting `name=word` does, with its number filled in if it has one.

    `word` must come from `parse_switch_value`, and not be the default.
    """
    values = switches()[name].values
    if word in values:
        return values[word]
    template = values[_ANY_NUMBER]
    env = {variable: text.format(word) for variable, text in template.env.items()}
    return template.model_copy(update={"change": template.change.format(word), "env": env})


def active_switches(settings: Mapping[str, str]) -> dict[str, SwitchValue]:
    """Return the value of each switch that `settings` moves from its default, in the order of the data."""
    names = [name for name in switches() if settings.get(name, DEFAULT) != DEFAULT]
    return {name: switch_value(name, settings[name]) for name in names}


def parse_switch_value(name: str, value: object) -> str:
    """Return the name of the switch's value that a user means. Raise LabError if it has no such value."""
    values = switches()[name].values
    word = DEFAULT if value is None else format_value(value).strip().lower()
    if word == DEFAULT or word in values:
        return word
    if _ANY_NUMBER in values and re.fullmatch(r"[0-9]{1,3}", word):
        return word
    if word in _TRUTH_WORDS:
        on_or_off = format_value(parse_switch(name, word))
        if on_or_off in values:
            return on_or_off
        if set(values) in ({"on"}, {"off"}):
            return DEFAULT  # the other side of a switch that goes only one way
    raise unknown_name(f"value of the switch {name}:", value, (DEFAULT, *values))


def switch_grid(settings: SwitchGrid) -> dict[str, list[str]]:
    """Return the distinct values to try for each switch. Raise LabError for an unknown name or value.

    It reads `{"vendor": ["on", "off"]}`, or `vendor=on,off` in one string or in a list.
    """
    grid: dict[str, list[str]] = {}
    for name, values in split_settings(settings, "switch"):
        if name not in switches():
            raise unknown_name("switch", name, sorted(switches()))
        if isinstance(values, str):
            values = values.split(",")
        elif not isinstance(values, Iterable):
            values = [values]
        words = [parse_switch_value(name, value) for value in values]
        if not words:
            raise LabError(f"{name} needs at least one value")
        grid[name] = list(dict.fromkeys([*grid.get(name, ()), *words]))
    return grid


def why_switch_is_inapplicable(name: str, word: str, machine: Machine) -> str:
    """Return why the switch, or this value of it, can change nothing on this machine, or an empty string."""
    switch = switches()[name]
    used_by = switch.used_by
    if word != DEFAULT:
        used_by = switch_value(name, word).used_by or used_by
    if machine.kind not in used_by:
        return f"it applies {only_on(used_by)}"
    if switch.systems and not any(system in machine.os.lower() for system in switch.systems):
        return f"it applies only on {' and '.join(switch.systems).title()}"
    return ""
