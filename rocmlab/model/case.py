"""One call of one operator, fully described."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Optional

UNSET = "unset"

# A value of None removes the variable; a variable that is not named is inherited.
Env = Mapping[str, Optional[str]]


def show(value: object) -> str:
    """An axis or variable value, spelt as the command line takes it."""
    if value is None:
        return UNSET
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, (tuple, list)):
        return "x".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    axes: Mapping[str, Any]
    env: Env = field(default_factory=dict)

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
        return {"op": self.op, **{name: show(v) for name, v in (*self.axes.items(), *self.env.items())}}

    def label(self, names: Iterable[str] | None = None) -> str:
        """A short name. By default it holds the main axes and the variables."""
        if names is None:
            what = "function" if "function" in self.axes else "op"
            names = (what, "test", "shape", "dtype", "layout", "mode", "values", "scale", "shift", *self.env)
        return " ".join(phrase(name, self.settings[name]) for name in names if name in self.settings)

    def to_json(self) -> dict[str, Any]:
        axes = {name: list(v) if isinstance(v, tuple) else v for name, v in self.axes.items()}
        return {"op": self.op, **axes, "env": dict(self.env)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Case:
        axes = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items() if k not in ("op", "env")}
        return cls(str(data["op"]), axes, dict(data.get("env") or {}))


def phrase(name: str, value: str) -> str:
    """`name=value`, or only the value where that explains itself."""
    return (
        value
        if name in ("op", "function", "test", "shape", "dtype", "layout", "mode", "values")
        else f"{name}={value}"
    )
