"""Putting widgets into a cell: their saved copy, and their end when the cell is run again or deleted.

A widget lives in the kernel, so a notebook's file holds nothing of it. The saved copy of its result is an
ordinary output, which views/templates/saved_copy.css hides while the widgets work.
"""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets
from IPython.display import display
from markupsafe import Markup

from rocmlab.lab.widgets.board import share_button
from rocmlab.lab.widgets.parts import JavaScriptWidget, box, close_all, lab_style, macros
from rocmlab.views.kernel import current_kernel
from rocmlab.views.page import plot_html
from rocmlab.views.progress import is_unattended
from rocmlab.views.view import WIDGET, View, boxed, style

_SAVED_COPY = Path(__file__).with_name("saved_copy.html.j2")
_display: Any = display
_closers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)  # by the id of their cell


def _request_metadata() -> dict[str, Any]:
    """Return what JupyterLab has sent along with the cell that is running."""
    return dict(current_kernel().get_parent().get("metadata", {}))


def _close_replaced_cells(info: Any) -> None:
    for cell in (info.cell_id, *_request_metadata().get("deletedCells", ())):
        for close in _closers.pop(cell, ()):
            close()


def _close_with_this_cell(close: Callable[[], None]) -> None:
    """Have `close` called when the running cell is run again or deleted, as its output goes then too."""
    kernel = current_kernel()
    if kernel and (cell := _request_metadata().get("cellId")):
        kernel.shell.events.register("pre_run_cell", _close_replaced_cells)  # IPython ignores a repeat
        _closers[cell].append(close)


def _display_widget(widget: Any) -> None:
    """Display a widget without its repr, which would be saved too, with all that its fields hold."""
    model = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    _display({"text/plain": "", WIDGET: model}, raw=True)


def offer_to_share(view: View) -> None:
    """Display a Share button for a view, if somebody is at this notebook."""
    if current_kernel() and not is_unattended():
        holder = box(widgets.HTML(lab_style()), share_button(lambda: view), kind="holder")
        _close_with_this_cell(lambda: close_all(holder))
        _display_widget(holder)


class _PageHelper(JavaScriptWidget):
    """It gives text fields the browser's own menu, and says so if the page has been reloaded."""

    script = Path(__file__).with_name("output.js")
    seen = traitlets.Bool(False).tag(sync=True)


class LiveOutput:
    """A cell's widgets, and the copy of their result that is saved with the notebook.

    `placeholder` is saved while there is no result. `on_close` ends the work behind the widgets, when the
    cell that made them is run again or deleted.
    """

    def __init__(self, *children: Any, placeholder: str, on_close: Callable[[], None] = lambda: None) -> None:
        self._placeholder, self._on_close = placeholder, on_close
        self._views: tuple[View, ...] = ()
        self._display_id = uuid.uuid4().hex
        self._is_displayed = False
        self.widget = box(widgets.HTML(style() + lab_style()), _PageHelper(), *children, kind="panel")
        for name in ("rl", "rl-live", "tex2jax_ignore", "mathjax_ignore"):
            self.widget.add_class(name)
        _close_with_this_cell(self.close)

    def display(self) -> None:
        """Display the widgets, unless they are closed or nobody is there, and then their saved copy."""
        if self.widget.comm and not is_unattended():
            _display_widget(self.widget)
        self._is_displayed = True
        self._publish_copy(update=False)

    def save_copy(self, *views: View) -> None:
        """Make these views what the notebook's file holds of the widgets."""
        self._views = views
        if self._is_displayed:
            self._publish_copy(update=True)

    def close(self) -> None:
        """End the work behind the widgets, and remove them from the kernel."""
        self._on_close()
        close_all(self.widget)

    def _publish_copy(self, update: bool) -> None:
        views = self._views
        parts = [part for view in views for part in view.parts]
        parts_html = [part if isinstance(part, Markup) else plot_html(part) for part in parts]
        html = macros(_SAVED_COPY).saved_copy(parts_html, self._placeholder)
        text = "\n".join(view.headline for view in views) or self._placeholder
        data = {"text/plain": text, "text/html": str(style() + boxed(html))}
        metadata = {"rocmlab": {"kept": [view.summary for view in views]}}  # share/ reads this key
        _display(data, raw=True, metadata=metadata, display_id=self._display_id, update=update)
