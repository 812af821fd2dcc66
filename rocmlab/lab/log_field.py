"""A field to paste a log into, or drop its file on. ipywidgets' own upload fails above 10 MiB."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import traitlets

from rocmlab.lab.widgets.scripted import Scripted
from rocmlab.views.view import TEMPLATES, render


class Slice(NamedTuple):
    data: bytes
    start: int
    size: int  # of the whole log
    name: str  # of its file; empty for pasted text
    shell: str


class LogField(Scripted):
    """`receive` gets each slice of the newest log, and says whether it wants the next."""

    script = TEMPLATES / "paste_box.js"
    form = traitlets.Unicode().tag(sync=True)
    shell = traitlets.Unicode().tag(sync=True)

    def __init__(self, shell: str, receive: Callable[[Slice], bool]) -> None:
        super().__init__(form=str(render("paste_box.html")), shell=shell)
        self._receive, self._log = receive, None
        self.on_msg(self._heard)

    def _heard(self, _: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if message["start"] == 0:
            self._log = message["id"]
        part = Slice(b"".join(buffers), *(message[name] for name in Slice._fields[1:]))
        if message["id"] == self._log and self._receive(part):
            self.send({"id": self._log, "next": part.start + len(part.data)})
