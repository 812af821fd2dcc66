"""The toggles of environment variables, and the field that adds one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets

from rocmlab.knowledge.variables import EnvGrid, env_grid, ignored, lookup, variables
from rocmlab.lab.panel.rows import Chips
from rocmlab.lab.widgets.boxes import box, button
from rocmlab.lab.widgets.lifetime import close_all
from rocmlab.lab.widgets.status import problem_html
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine


def read_setting(text: str) -> dict[str, list[str | None]]:
    """A name alone, `NAME=0,1`, or the line that sets it in bash, cmd or PowerShell, as threads give it."""
    bare = re.sub(r"(?i)^(export\s+|set\s+|\$env:)", "", text.strip())
    name, equals, values = (part.strip().strip("\"'") for part in bare.partition("="))
    name = name.upper() if lookup(name.upper()) else name
    return env_grid({name: values if equals else [os.environ.get(name)]})


class Variables:
    def __init__(self, op: str, offered: Sequence[str], env: EnvGrid, changed: Callable[[], None]) -> None:
        self._op, self._changed = op, changed
        self._machine: Machine | None = None
        self.rows: dict[str, Chips] = {}
        self.adder = widgets.Combobox(
            placeholder="Add a variable: NAME, or NAME=0,1",
            options=sorted(variables()),
            continuous_update=False,
        )
        self.adder.observe(partial(self._typed, ""), "value")
        self.problem, self._rows = widgets.HTML(), box(kind="stack")
        self.widget = box(self._rows, self.adder, self.problem, kind="variables")
        for name, values in ({name: [os.environ.get(name)] for name in offered} | env_grid(env)).items():
            self._offer(name, values)

    def _offer(self, name: str, chosen: Sequence[str | None]) -> None:
        known, old = lookup(name), self.rows.get(name)
        usual = known.choices if known else ("0", "1") if chosen == [None] else ()
        beside = [button("×", partial(self._remove, name), f"Remove {name}").add_class("rl-remove")]
        if not (known and known.kind.endswith("flag")):
            field = widgets.Text(placeholder="another value", continuous_update=False).add_class("rl-short")
            field.observe(partial(self._typed, name), "value")
            beside.insert(0, field)
        choices = (None, *usual, *(old.chips if old else ()))
        self.rows[name] = Chips(name, known.about if known else "", choices, chosen, self._changed, *beside)
        self._lay_out(old)

    def _lay_out(self, gone: Chips | None) -> None:
        self._rows.children = [row.widget for row in self.rows.values()]
        if gone:
            close_all(gone.widget)
        if self._machine:
            self.mark(self._machine)

    def _remove(self, name: str) -> None:
        self._lay_out(self.rows.pop(name))
        self._changed()

    def _typed(self, row: str, change: Any) -> None:
        """A value typed into a `row` joins those that are on there."""
        self.problem.value = ""
        if not change.new.strip():
            return
        try:
            ((name, values),) = read_setting(f"{row}={change.new}" if row else change.new).items()
        except LabError as error:
            self.problem.value = problem_html(str(error))
            return
        change.owner.value = ""
        joins = name in self.rows and (row or "=" not in change.new)
        self._offer(name, [*self.rows[name].value, *values] if joins else values)
        self._changed()

    def mark(self, machine: Machine) -> None:
        self._machine = machine
        for name, row in list(self.rows.items()):
            row.mark(ignored(name, machine, self._op) if machine.torch else "")

    def env(self) -> dict[str, list[str | None]]:
        """A variable that is only as it was inherited is left out."""
        return {name: row.value for name, row in self.rows.items() if row.value != [os.environ.get(name)]}
