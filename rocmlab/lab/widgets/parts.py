"""What every widget of the lab is made from: boxes, buttons, HTML, and widgets that a script draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets
from jinja2 import StrictUndefined, Template
from markupsafe import Markup

from rocmlab.views.as_html import to_html
from rocmlab.views.blocks import Banner

_HERE = Path(__file__).parent


def box(*children: Any, kind: str) -> Any:
    """Return a box with the class `rl-<kind>`, which a stylesheet lays out.

    ipywidgets' own layouts are inline styles, which no stylesheet could change.
    """
    return widgets.Box(children).add_class(f"rl-{kind}")


def button(name: str, on_press: Callable[[], object], about: str = "") -> Any:
    """Return a button, with `about` as its tooltip."""
    widget = widgets.Button(description=name, tooltip=about or name)
    widget.on_click(lambda _: on_press())
    return widget


def set_class(widget: Any, name: str, present: bool) -> None:
    """Add a CSS class to a widget, or remove it."""
    if present:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def show_if(condition: object, widget: Any) -> None:
    """Show a widget if the condition is true, and else hide it."""
    set_class(widget, "rl-hidden", not condition)


def close_all(widget: Any) -> None:
    """Close a widget and all that it holds.

    A widget's own `close` leaves its parts in the kernel, and every reload of the page fetches them.
    """
    children = getattr(widget, "children", ())
    for part in (*children, getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            close_all(part)
    widget.close()


def notice_html(
    tone: str, headline: str, remarks: Sequence[str] = (), machines: Sequence[str] = ()
) -> Markup:
    """Return a banner, as at the top of a result."""
    return to_html([Banner(headline, tone, remarks, machines)])


def problem_html(reason: str) -> str:
    """Return a warning banner, or with no reason nothing."""
    return notice_html("warn", reason) if reason else ""


@cache
def macros(template: Path) -> Any:
    """Return the macros of a Jinja file, as functions. They escape everything that is not `Markup`."""
    source = template.read_text(encoding="utf-8")
    return Template(
        source, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).module


@cache
def lab_style() -> Markup:
    """Return every stylesheet of lab/. The shared one is first, so that a feature's rules override it."""
    shared = _HERE / "widgets.css"
    features = sorted(path for path in _HERE.parent.rglob("*.css") if path != shared)
    sheets = "\n".join(path.read_text(encoding="utf-8") for path in (shared, *features))
    return Markup(f"<style>{sheets}</style>")


@cache
def _javascript_module(script: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in (script, _HERE / "javascript_widget.js"))


class _ScriptRunner(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    carrier = traitlets.Unicode().tag(sync=True)  # the id of the JavaScriptWidget around it


class JavaScriptWidget(widgets.Box):  # type: ignore[misc]
    """A widget that a script of ours draws.

    An anywidget whose script takes 2 s to load, as it may on a busy machine, never hears from the kernel
    again. So this plain box carries the state and the messages, and the anywidget in it only runs the script.
    """

    script: ClassVar[Path]  # it defines `render({ model, el })`, as for anywidget

    def __init__(self, **state: Any) -> None:
        super().__init__(_dom_classes=["rl-scripted"], **state)
        self.children = [_ScriptRunner(_esm=_javascript_module(self.script), carrier=self.model_id)]
