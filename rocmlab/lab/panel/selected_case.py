"""The selected case: its buttons, their progress and output, and its checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.lab.panel.selection import Selection
from rocmlab.lab.widgets.board import Board, Canvas
from rocmlab.lab.widgets.boxes import box, button, show_if
from rocmlab.lab.widgets.files import save_button
from rocmlab.lab.widgets.status import Status
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views.result import result_html
from rocmlab.views.view import code


class Steps:
    """`code_of` gives the Python that runs a case. `resized` is told whether the shrunk case is wanted."""

    def __init__(
        self,
        selection: Selection,
        code_of: Callable[[Result], str],
        resized: Callable[[bool], None],
        cancel: Callable[[], None],
    ) -> None:
        self._selection, self._code_of = selection, code_of
        self._need_finding: set[str] = set()
        self._shown: Result | None = None
        self.busy = False
        self.buttons: dict[str, Any] = {}
        self.fields: dict[str, Any] = {}
        self.status, self.output, self.detail = Status(cancel), Board(), Canvas()
        self._heading, self._code = widgets.HTML(), widgets.HTML()
        self._row, self._asking = box(kind="steps"), box(kind="steps")
        self.sizes = {
            small: button(name, lambda small=small: resized(small))  # type: ignore[misc]
            for small, name in ((False, "As in the grid"), (True, "Shrunk"))
        }
        self._save = save_button("small.jsonl", "Save the small case", self._small_run)
        self._sizes = box(*self.sizes.values(), self._save, kind="bar")
        below = (self._row, self._asking, self.status.widget, self.output, self.detail)
        self.widget = box(self._heading, self._sizes, self._code, *below, kind="selected-case")

    def _small_run(self) -> RunRecord:
        return self._selection.small or self._selection.run

    def add(
        self, name: str, about: str, start: Callable[[str], None], needs_finding: bool, asks: str
    ) -> None:
        """With `asks`, the button has a field beside it, whose text goes to `start`."""
        if asks:
            self.fields[name] = field = widgets.Text(placeholder=asks)
            self.buttons[name] = button(name, lambda: start(field.value.strip()), about)
        else:
            self.buttons[name] = button(name, lambda: start(""), about)
        row = self._asking if asks else self._row
        row.children += (box(field, self.buttons[name], kind="pair") if asks else self.buttons[name],)
        if needs_finding:
            self._need_finding.add(name)

    def refresh(self) -> None:
        selection = self._selection
        result, small = selection.result, selection.is_small
        show_if(result or self.busy, self.widget)
        show_if(selection.small, self._sizes)
        for name, one in self.buttons.items():
            one.disabled = self.busy or not result or (name in self._need_finding and not result.is_finding)
        for size, one in self.sizes.items():
            (one.add_class if size == small else one.remove_class)("mod-active")
        self._heading.value = Markup("<h4>Selected case</h4><b>{}</b>").format(selection.name or "None")
        self.output.show(selection.made)
        if result == self._shown:
            return
        if not (self.busy or (result and self._shown and result.case == self._shown.case)):
            self.status.refuse("")
            self.status.end("")
        self._shown = result
        self._save.renew(small)
        self._code.value = code(self._code_of(result)) if result and small else ""
        card = result_html(result, selection.run.machine_of(result)) if result else ""
        self.detail.draw([Markup('<div class="rl-card">{}</div>').format(card)] if card else [])
