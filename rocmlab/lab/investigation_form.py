"""`rocmlab.investigation_form`: `investigate` with a form, live progress and Stop."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rocmlab.api.answer_files import Investigation
from rocmlab.api.investigate import inquire, investigate
from rocmlab.engine.interpreter import unquoted
from rocmlab.engine.outputs import expanded
from rocmlab.engine.stop import Stop
from rocmlab.investigation.investigate.runs import Control
from rocmlab.lab.form_fields import FormFields
from rocmlab.lab.task import Task
from rocmlab.lab.task_screen import TaskScreen
from rocmlab.lab.widgets.status import asker_with_buttons
from rocmlab.model.errors import unknown

_PATHS = ("script", "python", "cwd", "out")


class Form(Task[Investigation]):
    """With `changed` it is a part of the front door. `given` are the arguments that have no field."""

    absent = "The form appears here in JupyterLab."

    def __init__(self, given: dict[str, Any], changed: Callable[[], None] | None = None) -> None:
        defaults = {name: one.default for name, one in inspect.signature(investigate).parameters.items()}
        for name in given.keys() - defaults.keys():
            raise unknown("argument", name, defaults)
        self.given, self._at_door = {**defaults, **given}, bool(changed)
        self._form, self._control, self._suggested = FormFields(self.given, self._at_door), Control(), ""
        self.screen = TaskScreen(self._form.widget, stop=self.stop, start=("Investigate", self.start))
        super().__init__(changed)

    @property
    def investigation(self) -> Investigation | None:
        """The last one that it made."""
        return self.outcome

    def suggest(self, script: str) -> None:
        """Never over what the user has typed."""
        field = self._form.fields["script"]
        if field.value in ("", self._suggested):
            field.value = self._suggested = script

    def start(self) -> None:
        if self.running:
            return
        typed = self._form.values
        typed.update({name: unquoted(typed[name]) for name in _PATHS if name in typed})
        asked = SimpleNamespace(**{**self.given, **typed})
        if not (asked.script or asked.module):
            self.clear(problem="Put the path of your script in the first field.")
            return
        self._control = control = Control(self._say, self.screen.heard)

        def work(stop: Stop) -> Investigation:
            pressed, control.stop = control.stop, stop
            pressed.check()
            if self._at_door and not asked.cwd and (script := expanded(asked.script)).is_file():
                asked.cwd = script.absolute().parent
            return inquire(control, asked, asker_with_buttons(self.screen.status))

        self._begin("Starting", work)

    def stop(self) -> None:
        """What is known by then is still shown."""
        self._control.press()


def investigation_form(script: str = "", **options: Any) -> Form:
    """A form that starts `rocmlab.investigate`. That function's arguments fill it in."""
    return Form({**options, "script": script})
