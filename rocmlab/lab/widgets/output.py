"""Widgets in a cell, with a copy of their result that is saved with the notebook.

A widget lives in the kernel, so a notebook's file holds nothing of it. The copy is an ordinary output, which
panel.css hides while the widgets work.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets
from IPython.display import display
from markupsafe import Markup

from rocmlab.lab.widgets.boxes import box
from rocmlab.lab.widgets.files import share_button
from rocmlab.lab.widgets.lifetime import close_all, with_this_cell
from rocmlab.lab.widgets.scripted import Scripted
from rocmlab.views.kernel import current_kernel
from rocmlab.views.page import plot_html
from rocmlab.views.progress import unattended
from rocmlab.views.view import WIDGET, View, boxed, render, style

_display: Any = display


class _PageScript(Scripted):
    script = Path(__file__).with_name("output.js")
    seen = traitlets.Bool(False).tag(sync=True)


def _widget_output(widget: Any) -> dict[str, Any]:
    """Without the widget's repr, which would be saved too, with all that its fields hold."""
    model = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"text/plain": "", WIDGET: model}


def offer_to_share(view: View) -> None:
    if current_kernel() and not unattended():
        button = share_button(lambda: view)
        with_this_cell(lambda: close_all(button))
        _display(_widget_output(button), raw=True)


class LiveOutput:
    """`on_close` ends the work behind the widgets, when the cell that made them is run again or deleted."""

    def __init__(self, *children: Any, absent: str, on_close: Callable[[], None] = lambda: None) -> None:
        self._absent, self._on_close = absent, on_close
        self._views: tuple[View, ...] = ()
        self._id, self._displayed = uuid.uuid4().hex, False
        self.widget = box(widgets.HTML(style()), _PageScript(), *children, kind="panel")
        for name in ("rl", "rl-live", "tex2jax_ignore", "mathjax_ignore"):
            self.widget.add_class(name)
        with_this_cell(self.close)

    def display(self) -> None:
        if self.widget.comm and not unattended():
            _display(_widget_output(self.widget), raw=True)
        self._displayed = True
        self._publish(update=False)

    def keep(self, *views: View) -> None:
        self._views = views
        if self._displayed:
            self._publish(update=True)

    def close(self) -> None:
        self._on_close()
        close_all(self.widget)

    def _publish(self, update: bool) -> None:
        views = self._views
        parts = [p if isinstance(p, Markup) else plot_html(p) for view in views for p in view.parts]
        html = render("kept.html.j2", parts=parts, absent=self._absent)
        text = "\n".join(view.headline for view in views) or self._absent
        data = {"text/plain": text, "text/html": str(style() + boxed(html))}
        metadata = {"rocmlab": {"kept": [view.summary for view in views]}}
        _display(data, raw=True, metadata=metadata, display_id=self._id, update=update)
