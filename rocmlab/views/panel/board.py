"""The widget that draws a run: HTML and plots in, the selected case out."""

from __future__ import annotations

from pathlib import Path

import anywidget
import traitlets
from plotly.offline import get_plotlyjs


class Board(anywidget.AnyWidget):
    # plotly's FigureWidget validates every update in Python, which takes longer than running a case.
    _esm = Path(__file__).with_name("board.js").read_text(encoding="utf-8")
    # It travels with the widget, so that it draws with the network off. As a part of `_esm` it would have to
    # load within the 2 s after which anywidget gives up, and on a busy machine it does not.
    plotly = traitlets.Unicode(get_plotlyjs()).tag(sync=True)
    content = traitlets.Dict().tag(sync=True)  # html and figures, changed together
    selected = traitlets.Int(0).tag(sync=True)
    stale = traitlets.Bool(False).tag(sync=True)
