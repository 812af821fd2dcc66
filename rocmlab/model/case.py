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
DEFAULT = "default"  # of a switch
SCRIPT = "script"  # the `op` of a program
# They say what was run, to a reader: nothing is ever started from them. Any other axis is a name of a cell.
PROGRAM_AXES = ("script", "args", "fail_pattern", "check", "repeat")
_LONG_LIST = re.compile(r"(?<=values=)\[[^\[\]]{24,}\]")
# The axes whose values explain themselves.
_MAIN_AXES = ("op", "script", "test", "function", "arguments", "shape", "dtype", "layout", "mode", "values")

# A value of None removes the variable; a variable that is not named is inherited.
Env = Mapping[str, Optional[str]]


def format_value(value: object) -> str:
    """An axis or variable value, spelt as the command line takes it."""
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
    """A long list of numbers gives way to a digest, which still tells two cases apart."""
    return _LONG_LIST.sub(lambda found: f"[...{zlib.crc32(found[0].encode(errors='replace')):08x}]", text)


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    axes: Mapping[str, Any]
    env: Env = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)  # only a program has any

    @property
    def is_script(self) -> bool:
        return self.op == SCRIPT

    def __getitem__(self, axis: str) -> Any:
        return self.axes[axis]

    def get(self, axis: str, default: Any = None) -> Any:
        return self.axes.get(axis, default)

    @cached_property
    def key(self) -> str:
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
        """A short name. By default it holds the main axes and the variables."""
        if names is None and self.is_script:
            names = (name for name in self.settings if name not in ("op", *PROGRAM_AXES[1:]))
        names = [*_MAIN_AXES, "scale", "shift", *self.env] if names is None else list(names)
        if "function" in self.axes and "op" in names:  # it says more
            names = list(dict.fromkeys("function" if name == "op" else name for name in names))
        return " ".join(format_setting(name, self.settings[name]) for name in names if name in self.settings)

    def to_json(self) -> dict[str, Any]:
        axes = {name: list(v) if isinstance(v, tuple) else v for name, v in self.axes.items()}
        switches = {"switches": dict(self.switches)} if self.is_script else {}
        return {"op": self.op, **axes, "env": dict(self.env), **switches}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Case:
        apart = ("op", "env", "switches")
        axes = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items() if k not in apart}
        return cls(str(data["op"]), axes, dict(data.get("env") or {}), dict(data.get("switches") or {}))


def format_setting(name: str, value: str) -> str:
    """`name=value`, or only the value where that explains itself."""
    if name == "arguments":
        return f"({value})"
    return value if name in _MAIN_AXES else f"{name}={value}"


phrase = format_setting  # FORWARD
show = format_value  # FORWARD
