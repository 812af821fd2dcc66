"""The buttons that take the selected case further."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from rocmlab.model.result import Result
from rocmlab.views.panel.controls import box
from rocmlab.views.view import View


class Steps:
    def __init__(self) -> None:
        self.buttons: dict[str, Any] = {}
        self._need_finding: set[str] = set()
        self._row, self._output = box(kind="steps"), widgets.Output()
        self.widget = box(self._row, self._output, kind="stack")

    def add(
        self, name: str, about: str, start: Callable[[str], None], needs_finding: bool, asks: str
    ) -> None:
        """With `asks`, the button has a field beside it, whose text goes to `start`."""
        field = widgets.Text(placeholder=asks)
        self.buttons[name] = button = widgets.Button(description=name, tooltip=about, disabled=True)
        button.on_click(lambda button: start(field.value.strip()))
        self._row.children += (box(field, button, kind="pair") if asks else button,)
        if needs_finding:
            self._need_finding.add(name)

    def offer(self, result: Result | None) -> None:
        for name, button in self.buttons.items():
            button.disabled = result is None or (name in self._need_finding and not result.is_finding)

    def show(self, view: View | None) -> None:
        """Sets the trait, because `with output:` would capture the wrong cell's output from a thread."""
        self._output.outputs = (
            tuple({"output_type": "display_data", **o} for o in view.outputs()) if view else ()
        )
