"""The widget that draws a result: HTML and plots in, the case that was clicked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets

from rocmlab.lab.widgets.files import share_button
from rocmlab.lab.widgets.scripted import Scripted
from rocmlab.views.view import Part, View

_NOTHING = View("", ())


class Canvas(Scripted):
    """`clicked` gets a case's index, and the number of the drawing that it was clicked in."""

    # plotly's FigureWidget validates every update in Python, which takes longer than running a case.
    script = Path(__file__).with_name("board.js")
    content = traitlets.Dict().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)

    def __init__(self, clicked: Callable[[int, int], None] = lambda index, drawing: None) -> None:
        super().__init__()
        self._clicked = clicked
        self.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if "index" in message:
            self._clicked(message["index"], message["drawing"])
            return
        from plotly.offline import get_plotlyjs

        # Not a part of the state: a reloaded page gives up on all widgets if their state takes 4 s to come.
        self.send({}, [get_plotlyjs().encode()])

    def draw(self, parts: Sequence[Part], drawing: int = 0) -> None:
        self.content = {"parts": [p if isinstance(p, dict) else str(p) for p in parts], "drawing": drawing}


class Board(widgets.Box):  # type: ignore[misc]
    """Any view, with its Share button."""

    def __init__(self) -> None:
        self._view = _NOTHING
        self.canvas, self._share = Canvas(), share_button(lambda: self._view)
        super().__init__([self._share, self.canvas])
        self.add_class("rl-stack")
        self._share.renew(False)

    def show(self, view: View | None) -> None:
        if (view := view or _NOTHING) is not self._view:
            self._view = view
            self._share.renew(self._view.headline)
            self.canvas.draw(self._view.parts)
