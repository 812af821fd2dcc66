"""Switches for the user's program: variables, flags, and lines that run right after its `import torch`.

An application's own switch has the application in its name, as in `comfyui.vae`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Union

from rocmlab.knowledge import files
from rocmlab.knowledge.applications import applications
from rocmlab.knowledge.switch_entries import ANY_NUMBER, Switch, SwitchValue
from rocmlab.knowledge.variables import only_on, split_settings
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import DEFAULT, format_value
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA

SwitchGrid = Union[Mapping[str, Any], Iterable[str], str, None]  # what a user may pass as `switches`
_TRUTH_WORDS = ("0", "1", "true", "false", "yes", "no", "on", "off")


class _SwitchesFile(files.DataEntry):
    switches: dict[str, Switch]


@cache
def general_switches() -> Mapping[str, Switch]:
    """Return the switches that any program takes by their names, the mildest first."""
    return files.read(DATA / "switches.toml", _SwitchesFile).switches


def switches_of(application: str) -> dict[str, Switch]:
    """Return the switches of the application with this name, by their full names."""
    own = applications()[application].switches
    return {f"{application}.{name}": switch for name, switch in own.items()}


@cache
def switches() -> Mapping[str, Switch]:
    """Return every switch by its name: those for any program, and then each application's."""
    own = {name: switch for owner in applications() for name, switch in switches_of(owner).items()}
    return {**general_switches(), **own}


def owner_of(switch: str) -> str:
    """Return the name of the application that a switch belongs to, or nothing if any program takes it."""
    return switch.rpartition(".")[0]


def inherited_gpus() -> list[str] | None:
    """Return the GPUs to which the lab's own environment keeps a program, or None if it names none.

    ROCR_VISIBLE_DEVICES plays no part: it acts first, and these variables count within what it leaves.
    """
    listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in listed.split(",")] if listed else None


def _inherited_gpu(number: str) -> str:
    """Return how a list of visible GPUs names the one that torch gives this number. Past its end is none."""
    gpus = inherited_gpus()
    if gpus is None:
        return number
    return gpus[int(number)] if int(number) < len(gpus) else "-1"


def switch_value(name: str, word: str) -> SwitchValue:
    """Return what the setting `name=word` does, with its GPU's number filled in if it has one.

    `word` must come from `parse_switch_value`, and not be the default.
    """
    switch = switches()[name]
    if value := switch.values.get(word):
        return value.model_copy(update={"removes": {**switch.replaces, **value.removes}})
    template = switch.values[ANY_NUMBER]
    env = {variable: text.format(_inherited_gpu(word)) for variable, text in template.env.items()}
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
    if ANY_NUMBER in values and re.fullmatch(r"[0-9]{1,3}", word):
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
