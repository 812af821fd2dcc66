"""The toggles, made from the axes of an operator or the switches of a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets

from rocmlab.knowledge.variables import EnvGrid
from rocmlab.lab.panel.rows import Chips, Field
from rocmlab.lab.panel.variables import Variables
from rocmlab.lab.widgets.boxes import box
from rocmlab.model.axes import Axis
from rocmlab.model.machine import Machine


@dataclass(frozen=True)
class Toggles:
    """What a panel offers."""

    op: str
    title: str
    axes: Sequence[Axis]
    variables: Sequence[str]
    idle: Callable[[str, Machine], str]  # why an axis makes no difference on a machine, or nothing
    more: str = "More settings"  # the title of those that start folded
    warning: str = ""


class Controls:
    def __init__(
        self, op: Toggles, axes: Mapping[str, Any], env: EnvGrid, changed: Callable[[], None]
    ) -> None:
        self._op = op
        given = {a.name: a.values(axes[a.name]) for a in op.axes if axes.get(a.name) is not None}
        self.rows: dict[str, Chips | Field] = {}
        for axis in op.axes:
            chosen = given.get(axis.name, [] if axis.default is None else [axis.default])
            if axis.choices:
                self.rows[axis.name] = Chips(
                    axis.name, axis.help, axis.choices, chosen or axis.choices[:1], changed
                )
            else:
                self.rows[axis.name] = Field(axis, chosen, changed)
        folded = [axis.name for axis in op.axes if axis.advanced and axis.name not in given]
        more = widgets.Accordion(
            [box(*(self.rows[name].widget for name in folded), kind="rows")], titles=[op.more]
        )
        self.variables = Variables(op.op, op.variables, env, changed)
        main = box(*(row.widget for name, row in self.rows.items() if name not in folded), kind="rows")
        self.widget = box(main, more, self.variables.widget, kind="controls")

    def mark(self, machine: Machine) -> None:
        """Say which toggles this build pays no attention to."""
        self.variables.mark(machine)
        for name, row in self.rows.items():
            row.mark(self._op.idle(name, machine))

    def axes(self) -> dict[str, list[Any]]:
        """Those that differ from the default."""
        chosen = {name: row.value for name, row in self.rows.items()}
        default = {
            axis.name: [axis.choices[0] if axis.default is None and axis.choices else axis.default]
            for axis in self._op.axes
        }
        return {name: values for name, values in chosen.items() if values and values != default[name]}
