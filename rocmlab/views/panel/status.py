"""One job's progress, its Cancel button and its error, together, beside the button that starts it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.views.panel.boxes import box, button, show_if
from rocmlab.views.view import render


def problem_html(reason: str) -> Markup:
    return render("banner.html.j2", tone="warn", headline=reason, remarks=(), machines=())


class Status:
    """`beside` are more widgets for the end of its line."""

    def __init__(self, cancel: Callable[[], object], *beside: Any, word: str = "Cancel") -> None:
        self.line, self.problem = widgets.HTML(), widgets.HTML()
        self.cancel = button(word, cancel)
        self.widget = box(box(self.line, self.cancel, *beside, kind="bar"), self.problem, kind="stack")
        self.end("")

    def begin(self, doing: str) -> None:
        self.refuse("")
        self.report(doing)
        show_if(True, self.cancel)

    def report(self, doing: str, done: int = 0, total: int = 0) -> None:
        """Without a `total` the bar only shows that the work goes on."""
        amount = Markup(' value="{}" max="{}"').format(done, total) if total else ""
        self.line.value = Markup('<span class="rl-status"><progress{}></progress> {}</span>').format(
            amount, doing
        )

    def end(self, said: str) -> None:
        self.line.value = Markup('<span class="rl-status rl-dim">{}</span>').format(said)
        show_if(False, self.cancel)

    def refuse(self, reason: str) -> None:
        self.problem.value = reason and problem_html(reason)
