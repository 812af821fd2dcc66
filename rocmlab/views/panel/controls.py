"""The toggles, made from the axes of an operator or the switches of a program."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.variables import EnvGrid, env_grid, ignored, lookup, variables
from rocmlab.model.axes import Axis
from rocmlab.model.case import show
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.views.panel.boxes import box


@dataclass(frozen=True)
class Toggles:
    """What a panel offers."""

    op: str
    title: str
    axes: Sequence[Axis]
    variables: Sequence[str]
    idle: Callable[[str, Machine], str]  # why an axis makes no difference on a machine, or nothing
    more: str = "More axes"  # the title of those that start folded
    warning: str = ""


class _Row:
    def __init__(self, name: str, about: str, inputs: Sequence[Any]) -> None:
        self._label, self._mark = widgets.HTML(), widgets.HTML()
        self._label.value = Markup('<span title="{}">{}</span>').format(about, name)
        self.widget = box(self._label, box(*inputs, self._mark, kind="inputs"), kind="row")
        self.widget.add_class(f"rl-axis-{name}")

    def mark(self, reason: str) -> None:
        badge = Markup('<span class="rl-badge rl-plain rl-ignored">∅ ignored: {}</span>')
        self._mark.value = badge.format(reason) if reason else ""


class _Chips(_Row):
    """Any number of values can be on, but never none."""

    def __init__(
        self,
        name: str,
        about: str,
        choices: Sequence[Any],
        chosen: Sequence[Any],
        changed: Callable[[], None],
    ) -> None:
        self._changed = changed
        self.chips = {
            value: widgets.ToggleButton(value in chosen, description=show(value), tooltip=about)
            for value in dict.fromkeys((*choices, *chosen))
        }
        for chip in self.chips.values():
            chip.observe(self._toggled, "value")
        super().__init__(name, about, list(self.chips.values()))

    def _toggled(self, change: Any) -> None:
        if self.value:
            self._changed()
        else:
            change.owner.value = True

    @property
    def value(self) -> list[Any]:
        return [value for value, chip in self.chips.items() if chip.value]


class _Field(_Row):
    def __init__(self, axis: Axis, chosen: Sequence[Any], changed: Callable[[], None]) -> None:
        self._axis = axis
        text = f"{axis.separator} ".join(
            repr(value) if isinstance(value, float) else show(value) for value in chosen
        )
        self.field = widgets.Text(text, placeholder="default", tooltip=axis.help, continuous_update=False)
        self.field.observe(lambda change: changed(), "value")
        super().__init__(
            axis.name, f"{axis.help} Separate several values with '{axis.separator}'.", [self.field]
        )

    @property
    def value(self) -> list[Any]:
        return self._axis.values(self.field.value) if self.field.value.strip() else []


class Controls:
    def __init__(
        self,
        op: Toggles,
        axes: Mapping[str, Any],
        env: EnvGrid,
        changed: Callable[[], None],
        refuse: Callable[[str], None],
    ) -> None:
        self._op, self._changed, self._refuse = op, changed, refuse
        self._machine: Machine | None = None
        given = {a.name: a.values(axes[a.name]) for a in op.axes if axes.get(a.name) is not None}
        self.rows: dict[str, _Chips | _Field] = {}
        for axis in op.axes:
            chosen = given.get(axis.name, [] if axis.default is None else [axis.default])
            if axis.choices:
                self.rows[axis.name] = _Chips(
                    axis.name, axis.help, axis.choices, chosen or axis.choices[:1], changed
                )
            else:
                self.rows[axis.name] = _Field(axis, chosen, changed)
        folded = [axis.name for axis in op.axes if axis.advanced and axis.name not in given]
        more = widgets.Accordion(
            [box(*(self.rows[name].widget for name in folded), kind="rows")], titles=[op.more]
        )
        self.adder = widgets.Combobox(
            placeholder="Add a variable: NAME, or NAME=0,1",
            options=sorted(variables()),
            continuous_update=False,
        )
        self.adder.observe(self._add, "value")
        self.variables: dict[str, _Chips] = {}
        self._variable_rows = box(kind="variables")
        for name, values in ({name: [os.environ.get(name)] for name in op.variables} | env_grid(env)).items():
            self._offer(name, values)
        main = box(*(row.widget for name, row in self.rows.items() if name not in folded), kind="rows")
        self.widget = box(main, self._variable_rows, box(self.adder, more, kind="extras"), kind="controls")

    def _offer(self, name: str, chosen: Sequence[str | None]) -> None:
        known = lookup(name)
        choices = (None, *(known.choices if known else ("0", "1") if chosen == [None] else ()))
        self.variables[name] = _Chips(name, known.about if known else "", choices, chosen, self._changed)
        self._variable_rows.children = [row.widget for row in self.variables.values()]

    def _add(self, change: Any) -> None:
        text = change.new.strip()
        if not text:
            return
        try:
            known = lookup(text)
            for name, values in env_grid(f"{text}=unset" if known and known.choices else [text]).items():
                self._offer(name, values)
        except LabError as error:
            self._refuse(str(error))
            return
        self.adder.value = ""
        if self._machine:
            self.mark(self._machine)
        self._changed()

    def mark(self, machine: Machine) -> None:
        """Say which toggles this build pays no attention to."""
        self._machine = machine
        for name, variable in self.variables.items():
            variable.mark(ignored(name, machine, self._op.op) if machine.torch else "")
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

    def env(self, inherited: Mapping[str, str]) -> dict[str, list[str | None]]:
        """A variable that is only as it was inherited is left out."""
        return {name: row.value for name, row in self.variables.items() if row.value != [inherited.get(name)]}
