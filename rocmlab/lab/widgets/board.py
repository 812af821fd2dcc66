"""The widgets that show a result, and the buttons that write it to a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets

from rocmlab.engine.outputs import write_under_free_name
from rocmlab.engine.saving import save_under_free_name
from rocmlab.lab.widgets.parts import JavaScriptWidget, show_if
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.views.view import Part, View

_EMPTY_VIEW = View("", ())


class Canvas(JavaScriptWidget):
    """HTML and plots, which are redrawn in place.

    `on_click` gets a case's index, and the number of the drawing that it was clicked in. This does not use
    plotly's FigureWidget, which validates every update in Python: that takes longer than running a case.
    """

    script = Path(__file__).with_name("canvas.js")
    content = traitlets.Dict().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)

    def __init__(self, on_click: Callable[[int, int], None] = lambda index, drawing: None) -> None:
        super().__init__()
        self._on_click = on_click
        self.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        """Handle a click on a case, or else the page's request for plotly.js."""
        if "index" in message:
            self._on_click(message["index"], message["drawing"])
            return
        from plotly.offline import get_plotlyjs

        # Not a part of the state: a reloaded page gives up on all widgets if their state takes 4 s to come.
        self.send({}, [get_plotlyjs().encode()])

    def draw(self, parts: Sequence[Part], drawing: int = 0) -> None:
        """Show these parts. The number `drawing` comes back with each click on them."""
        plain = [part if isinstance(part, dict) else str(part) for part in parts]
        self.content = {"parts": plain, "drawing": drawing}


class FileButton(JavaScriptWidget):
    """A button that writes a file into the notebook's folder, and then offers it for download."""

    script = Path(__file__).with_name("file_button.js")
    words = traitlets.Dict().tag(sync=True)
    edition = traitlets.Int(0).tag(sync=True)  # when it changes, the link to the last file is withdrawn

    def __init__(self, name: str, about: str, write: Callable[[], Path], remark: str = "") -> None:
        super().__init__(words={"name": name, "about": about, "remark": remark})
        self._write = write
        self.on_msg(self._pressed)

    def reset(self, visible: bool) -> None:
        """Withdraw the link to the last file, because what the button would write has changed."""
        self.edition += 1
        show_if(visible, self)

    def _pressed(self, *message: Any) -> None:
        try:
            path = self._write()
            self.send({"name": path.name, "folder": str(path.absolute().parent)}, [path.read_bytes()])
        except (LabError, OSError) as error:
            self.send({"problem": str(error)})


def share_button(current_view: Callable[[], View]) -> FileButton:
    """Return a button that writes a view as a redacted page."""

    def write() -> Path:
        from rocmlab.views.page import view_page

        return write_under_free_name("report.html", view_page(current_view(), "Report", redact=True))

    about = "Write this result as one page that works offline. Nothing is uploaded."
    return FileButton("Share", about, write, "Names, home folders and tokens are removed.")


def save_button(file_name: str, name: str, current_run: Callable[[], RunRecord]) -> FileButton:
    """Return a button that writes a run file."""
    about = "Write a run file, for rocmlab.load, compare and report."
    return FileButton(name, about, lambda: save_under_free_name(file_name, current_run()))


class Board(widgets.Box):  # type: ignore[misc]
    """A place for any view, with its Share button."""

    def __init__(self) -> None:
        self._view = _EMPTY_VIEW
        self.canvas = Canvas()
        self._share = share_button(lambda: self._view)
        super().__init__([self._share, self.canvas])
        self.add_class("rl-stack")
        self._share.reset(visible=False)

    def show(self, view: View | None) -> None:
        """Draw a view, unless it is there already. None empties the board."""
        view = view or _EMPTY_VIEW
        if view is not self._view:
            self._view = view
            self._share.reset(visible=bool(view.headline))
            self.canvas.draw(view.parts)
