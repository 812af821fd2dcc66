"""The form that starts an investigation, with its progress, the program's output and the answer."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.log import decoded, without_colour
from rocmlab.views.panel.board import Board
from rocmlab.views.panel.controls import box
from rocmlab.views.progress import unattended
from rocmlab.views.view import View, render, style

TAIL = 4000  # bytes of the program's output that are shown
_FIELDS = {
    "script": ("Script", "train.py, or a command such as torchrun"),
    "args": ("Arguments", "as on a command line"),
    "python": ("Python", "the one that runs it; empty for the lab's"),
    "fail_pattern": ("Fails if it prints", "optional, such as: loss nan"),
    "out": ("Write to", "a folder; empty for a new one"),
}


class FormScreen:
    def __init__(
        self, values: Mapping[str, Any], start: Callable[[], None], stop: Callable[[], None]
    ) -> None:
        wide = {"layout": {"width": "min(680px, 98%)"}, "style": {"description_width": "120px"}}
        self._fields = {
            name: widgets.Text(str(values.get(name) or ""), description=label, placeholder=hint, **wide)
            for name, (label, hint) in _FIELDS.items()
        }
        self._fields["slow"] = widgets.Checkbox(
            bool(values.get("slow")), description="It works, but is slow", **wide
        )
        self._start = widgets.Button(
            description="Investigate", button_style="primary", layout={"flex": "none"}
        )
        self._stop = widgets.Button(description="Stop", disabled=True)
        self._start.on_click(lambda button: start())
        self._stop.on_click(lambda button: stop())
        self._status, self._output, self._rest = (widgets.HTML() for _ in range(3))
        self._board, self._tail, self._shown = Board(), b"", b""
        bar = box(self._start, self._stop, self._status, kind="bar")
        title = widgets.HTML(style() + Markup("<h3>Investigate a program</h3>"))
        self._widget = box(
            title, *self._fields.values(), bar, self._output, self._board, self._rest, kind="panel"
        )
        for name in ("rl", "tex2jax_ignore", "mathjax_ignore"):
            self._widget.add_class(name)

    @property
    def values(self) -> dict[str, Any]:
        """A path that Windows has copied comes in quotes."""
        given = {name: field.value for name, field in self._fields.items()}
        return {**given, **{name: given[name].strip().strip('"') for name in ("script", "python", "out")}}

    def display(self) -> None:
        from IPython.display import display

        note = Markup('<p class="rl-dim">The form appears here in JupyterLab.</p>')
        display(View("", (note,)) if unattended() else self._widget)  # type: ignore[no-untyped-call]

    def begin(self) -> None:
        self._start.disabled, self._stop.disabled, self._tail = True, False, b""
        self._draw(Markup(), [], Markup())
        self.say("Starting", "")

    def heard(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-TAIL:]

    def say(self, doing: str, detail: str) -> None:
        self._status.value = Markup(
            '<span class="rl-status">{} <span class="rl-dim">{}</span></span>'
        ).format(doing, detail)
        if self._tail != self._shown:
            self._shown = self._tail
            lines = re.sub(r"[^\n]*\r(?!\n)", "", without_colour(decoded(self._tail))).splitlines()[-12:]
            self._output.value = Markup("<pre>{}</pre>").format("\n".join(lines)) if lines else ""

    def _draw(self, top: Markup, figures: list[Any], rest: Markup) -> None:
        self._board.content, self._rest.value = {"html": str(top), "figures": figures}, rest

    def end(self, view: View | None, problem: str = "") -> None:
        if view:
            top, *figures, rest = view.parts
            self._tail = b""
            self._draw(Markup(top), figures, Markup(rest))
        elif problem:
            self._draw(
                render("banner.html.j2", tone="warn", headline=problem, remarks=(), machines=()), [], Markup()
            )
        self.say("Done" if view else "" if problem else "Stopped", "")
        self._start.disabled, self._stop.disabled = False, True
