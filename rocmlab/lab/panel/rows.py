"""One line of toggles: a name, and its chips or its field."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.lab.widgets.boxes import box
from rocmlab.model.axes import Axis
from rocmlab.model.case import show

_NAMES = {"vendor": "MIOpen / cuDNN"}


class Row:
    def __init__(self, name: str, about: str, inputs: Sequence[Any]) -> None:
        self._label, self._mark = widgets.HTML(), widgets.HTML()
        self._label.value = Markup('<span title="{}">{}</span>').format(about, _NAMES.get(name, name))
        self.widget = box(self._label, box(*inputs, self._mark, kind="inputs"), kind="row")
        self.widget.add_class(f"rl-axis-{name}")

    def mark(self, reason: str) -> None:
        badge = Markup('<span class="rl-badge rl-plain rl-ignored">∅ ignored: {}</span>')
        self._mark.value = badge.format(reason) if reason else ""


class Chips(Row):
    """Any number of values can be on, but never none."""

    def __init__(
        self,
        name: str,
        about: str,
        choices: Sequence[Any],
        chosen: Sequence[Any],
        changed: Callable[[], None],
        *beside: Any,
    ) -> None:
        self._changed = changed
        self.chips = {
            value: widgets.ToggleButton(value in chosen, description=show(value), tooltip=about)
            for value in dict.fromkeys((*choices, *chosen))
        }
        for chip in self.chips.values():
            chip.observe(self._toggled, "value")
        super().__init__(name, about, [*self.chips.values(), *beside])

    def _toggled(self, change: Any) -> None:
        if self.value:
            self._changed()
        else:
            change.owner.value = True

    @property
    def value(self) -> list[Any]:
        return [value for value, chip in self.chips.items() if chip.value]


class Field(Row):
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
