"""What a cell made ends when that cell is run again or deleted, as its output does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from rocmlab.views.kernel import current_kernel

_closers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)  # by the id of their cell


def _request() -> dict[str, Any]:
    return dict(current_kernel().get_parent().get("metadata", {}))


def _before_cell(info: Any) -> None:
    for cell in (info.cell_id, *_request().get("deletedCells", ())):
        for close in _closers.pop(cell, ()):
            close()


def with_this_cell(close: Callable[[], None]) -> None:
    if (kernel := current_kernel()) and (cell := _request().get("cellId")):
        kernel.shell.events.register("pre_run_cell", _before_cell)  # once, however often it is asked
        _closers[cell].append(close)


def close_all(widget: Any) -> None:
    """A widget's own `close` leaves its parts in the kernel, and every reload of the page fetches them."""
    parts = (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    )
    for part in parts:
        if isinstance(part, widgets.Widget):
            close_all(part)
    widget.close()
