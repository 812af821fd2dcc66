"""One task's button, its progress and Stop, what its program prints, and its result."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.log import decoded, without_colour
from rocmlab.lab.widgets.board import Board
from rocmlab.lab.widgets.boxes import box, button
from rocmlab.lab.widgets.status import Status
from rocmlab.views.view import View

TAIL, LINES = 4000, 12  # bytes and lines of the program's output that are shown


class TaskScreen:
    """`inputs` stand above the rest. `start` is the name of the button and what it does, if there is one."""

    def __init__(
        self, *inputs: Any, stop: Callable[[], object], start: tuple[str, Callable[[], object]] | None = None
    ) -> None:
        self._buttons = [button(*start).add_class("rl-primary")] if start else []
        self.status, self._output, self._board = Status(stop, word="Stop"), widgets.HTML(), Board()
        self._tail = self._shown = b""
        bar = box(*self._buttons, self.status.widget, kind="go")
        self.widget = box(*inputs, bar, self._output, self._board, kind="stack").add_class("rl-task")

    def _enable(self, enabled: bool) -> None:
        for one in self._buttons:
            one.disabled = not enabled

    def begin(self, doing: str) -> None:
        self._enable(False)
        self._board.show(None)
        self._tail = b""
        self._draw_output()
        self.status.begin(doing)

    def heard(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-TAIL:]

    def say(self, doing: str, detail: str = "", done: int = 0, total: int = 0) -> None:
        self.status.report(f"{doing}: {detail}" if detail else doing, done, total)
        self._draw_output()

    def _draw_output(self) -> None:
        if self._tail != self._shown:
            self._shown = self._tail
            lines = re.sub(r"[^\n]*\r(?!\n)", "", without_colour(decoded(self._tail))).splitlines()[-LINES:]
            self._output.value = Markup("<pre>{}</pre>").format("\n".join(lines)) if lines else ""

    def end(self, view: View | None, said: str, problem: str = "") -> None:
        self._tail = b"" if view else self._tail
        self._draw_output()
        self._board.show(view)
        self.status.end(said)
        self.status.refuse(problem)
        self._enable(True)
