"""Plain widgets, laid out by panel.css."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets


def box(*children: Any, kind: str) -> Any:
    """ipywidgets' own layouts are inline styles, so panel.css lays these out by class."""
    return widgets.Box(children).add_class(f"rl-{kind}")


def button(name: str, press: Callable[[], object], about: str = "") -> Any:
    made = widgets.Button(description=name, tooltip=about or name)
    made.on_click(lambda _: press())
    return made


def show_if(shown: object, widget: Any) -> None:
    (widget.remove_class if shown else widget.add_class)("rl-hidden")
