"""One call of one operator, or one setting of the user's program, fully described."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Optional

UNSET = "unset"
DEFAULT = "default"  # the value of a switch that is left alone
SCRIPT = "script"  # the `op` of a program
# These axes of a program tell a reader what was run. Nothing is ever started from them.
# Any other axis of a program is a variable of a notebook's cell.
PROGRAM_AXES = ("script", "args", "fail_pattern", "check", "repeat", "against_eager")
_LONG_LIST = re.compile(r"(?<=values=)\[[^\[\]]{24,}\]")
# The axes whose values explain themselves.
_MAIN_AXES = ("op", "script", "test", "function", "arguments", "shape", "dtype", "layout", "mode", "values")

# A value of None removes the variable; a variable that is not named is inherited.
Env = Mapping[str, Optional[str]]


def format_value(value: object) -> str:
    """Return an axis's or a variable's value, spelt as the command line takes it."""
    if value is None:
        return UNSET
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, (tuple, list)):
        return "x".join(map(str, value))
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return str(value)


def _shorten_lists(text: str) -> str:
    """Replace each long list of numbers with a digest, which still tells two cases apart."""
    return _LONG_LIST.sub(lambda match: f"[...{zlib.crc32(match[0].encode(errors='replace')):08x}]", text)


@dataclass(frozen=True, eq=False)
class Case:
    """One fully described call or setting. Two cases with the same content are equal."""

    op: str
    axes: Mapping[str, Any]
    env: Env = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)  # only a program has any

    @property
    def is_script(self) -> bool:
        """Whether this is a setting of the user's program, rather than a call of an operator."""
        return self.op == SCRIPT

    @property
    def is_against_eager(self) -> bool:
        """Whether this is a setting of a program whose compiled functions are compared with eager."""
        return self.is_script and bool(self.get("against_eager"))

    def __getitem__(self, axis: str) -> Any:
        return self.axes[axis]

    def get(self, axis: str, default: Any = None) -> Any:
        return self.axes.get(axis, default)

    @cached_property
    def key(self) -> str:
        """The whole case as one text, by which cases are compared and hashed."""
        return json.dumps(self.to_json(), sort_keys=True)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Case) and self.key == other.key

    @cached_property
    def settings(self) -> Mapping[str, str]:
        """The operator, every axis and every variable, as text."""
        chosen = (*self.axes.items(), *self.switches.items(), *self.env.items())
        return {"op": self.op, **{name: _shorten_lists(format_value(value)) for name, value in chosen}}

    def label(self, names: Iterable[str] | None = None) -> str:
        """Return a short name made of these settings: by default, the main axes and the variables."""
        if names is not None:
            names = list(names)
        elif self.is_script:
            names = [name for name in self.settings if name not in ("op", *PROGRAM_AXES[1:])]
        else:
            names = [*_MAIN_AXES, "scale", "shift", *self.env]
        if "function" in self.axes and "op" in names:  # the function's name says more than `aten`
            names = list(dict.fromkeys("function" if name == "op" else name for name in names))
        return " ".join(format_setting(name, self.settings[name]) for name in names if name in self.settings)

    def to_json(self) -> dict[str, Any]:
        """Return the form that run files and requests hold, with the axes as keys of their own."""
        data: dict[str, Any] = {"op": self.op}
        for name, value in self.axes.items():
            data[name] = list(value) if isinstance(value, tuple) else value
        data["env"] = dict(self.env)
        if self.is_script:
            data["switches"] = dict(self.switches)
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Case:
        """Read what `to_json` wrote."""
        axes = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in data.items()
            if name not in ("op", "env", "switches")
        }
        return cls(str(data["op"]), axes, dict(data.get("env") or {}), dict(data.get("switches") or {}))


def format_setting(name: str, value: str) -> str:
    """Return `name=value`, or only the value where that explains itself."""
    if name == "arguments":
        return f"({value})"
    return value if name in _MAIN_AXES else f"{name}={value}"
