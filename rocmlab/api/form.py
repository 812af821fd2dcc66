"""`rocmlab.investigation_form`: `investigate` with a form, live progress and Stop."""

from __future__ import annotations

import inspect
import threading
from types import SimpleNamespace
from typing import Any

from rocmlab.api.investigate import Investigation, inquire, investigate
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.inquiry.runs import Control
from rocmlab.model.errors import LabError, one_line, unknown
from rocmlab.views.answer.form import FormScreen


class Form:
    """`investigation` is the last one that it made, or None."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.investigation: Investigation | None = None
        self._given, self._control = given, Control()
        self._screen = FormScreen(given, self._start, lambda: self._control.press())
        self._thread = threading.Thread()

    def _start(self) -> None:
        if not self._thread.is_alive():
            self._control = Control(self._screen.say, self._screen.heard)
            self._screen.begin()
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def _work(self) -> None:
        screen = self._screen
        try:
            self.investigation = inquire(self._control, SimpleNamespace(**{**self._given, **screen.values}))
            screen.end(self.investigation.view())
        except Stopped:
            screen.end(None)
        except Exception as error:
            known = isinstance(error, (LabError, OSError))
            screen.end(None, str(error) if known else f"internal error, please report it: {one_line(error)}")

    def _ipython_display_(self) -> None:
        self._screen.display()


def investigation_form(script: str = "", **options: Any) -> Form:
    """A form that starts `rocmlab.investigate`. That function's arguments fill it in."""
    defaults = {name: one.default for name, one in inspect.signature(investigate).parameters.items()}
    for name in options.keys() - defaults.keys():
        raise unknown("argument", name, defaults)
    return Form({**defaults, **options, "script": script})
