"""`rocmlab.start`: the front door. It asks what the user has, and does it in place."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from markupsafe import Markup

from rocmlab.api.answer_files import Investigation
from rocmlab.api.doctor import checkup, doctor
from rocmlab.api.sweeps import PathLike
from rocmlab.engine import remembered
from rocmlab.engine.installations import Installation, described, installations
from rocmlab.engine.interpreter import VARIABLE, find_python, unquoted
from rocmlab.engine.pool import TIMEOUT_S, parse_device
from rocmlab.lab.investigation_form import Form
from rocmlab.lab.paste_box import PasteBox
from rocmlab.lab.start_page_screen import DoorScreen, GpuReport, lead_after, note_on
from rocmlab.lab.task import Task
from rocmlab.lab.task_screen import TaskScreen
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.lab.workspace import remember_python
from rocmlab.model.errors import LabError
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.doctor import DoctorReport
from rocmlab.views.progress import unattended
from rocmlab.views.view import View


class _Check(Task[DoctorReport]):
    def __init__(self, device: str | None, changed: Callable[[], None]) -> None:
        self.python, self._device = "", device
        self.screen = TaskScreen(stop=self.stop, start=("Check again", self.start))
        super().__init__(changed)

    def start(self) -> None:
        if not self.running:
            check = partial(checkup, self.python, self._device, TIMEOUT_S, self._say)
            self._begin("Starting", lambda stop: GpuReport(**vars(check(stop))))


def _python_at(typed: str) -> str:
    try:
        python = find_python(typed)
    except LabError:
        name = unquoted(typed)
        raise LabError(f"There is no Python at {name}, and no venv, .venv or python_embeded in it.") from None
    if not re.match(r"(python|pypy)", Path(python).name, re.IGNORECASE):
        raise LabError(f"{python} is not a Python. Name python.exe, python, or the folder that holds it.")
    return python


class Door:
    """`checkup`, `diagnosis` and `investigation` are the last answers of its three tasks, or None."""

    def __init__(self, python: PathLike | None, device: str | None) -> None:
        self._check = _Check(device, partial(self._changed, "check"))
        self._box = PasteBox(changed=partial(self._changed, "explain"))
        self._form = Form({"device": device}, partial(self._changed, "investigate"))
        self._tasks: dict[str, Task[Any]] = {
            "check": self._check,
            "explain": self._box,
            "investigate": self._form,
        }
        self._opened, self._lock = "", threading.RLock()
        self._answers: dict[str, View] = {}  # the newest first
        self._found = [described(sys.executable, "rocmlab's own")]
        self._chosen: Installation | None = None
        self._remembered = False
        panes = {name: task.screen.widget for name, task in self._tasks.items()}
        self._screen = DoorScreen(panes, self._choose, self._open)
        absent = "The front door appears here in JupyterLab."
        self._output = LiveOutput(self._screen.widget, absent=absent, on_close=self.close)
        try:
            self._use(find_python(python), "the lab's choice")
        except LabError as error:
            self._check.python = self._form.given["python"] = str(python or "")
            self._screen.refuse(str(error))
        self._draw()
        threading.Thread(target=self._look, daemon=True).start()

    @property
    def checkup(self) -> DoctorReport | None:
        return self._check.outcome

    @property
    def diagnosis(self) -> LogDiagnosis | None:
        return self._box.outcome

    @property
    def investigation(self) -> Investigation | None:
        return self._form.outcome

    def _look(self) -> None:
        for found in installations():
            with self._lock:
                known = {one.python: one for one in self._found}
                self._found = list({**known, found.python: found}.values())
                if self._chosen and self._chosen.python == found.python:
                    self._chosen = found
                self._draw()

    def _use(self, python: str, origin: str) -> None:
        with self._lock:
            known = {one.python: one for one in self._found}
            self._chosen = described(python, known[python].origin if python in known else origin)
            self._found = list({**known, python: self._chosen}.values())
        self._form.given["python"] = python
        self._form.suggest(self._chosen.script)
        if python != self._check.python:  # its answer was about the other one
            self._check.python = python
            self._check.clear()
            if self._opened == "check":
                self._check.start()

    def _choose(self, typed: str) -> None:
        try:
            python = _python_at(typed)
            self._screen.accept()
            self._use(python, "typed")
            self._remembered = False
            remember_python(remembered.lab_folder() or Path.cwd(), python)
            os.environ.pop(VARIABLE, None)  # it would outrank the choice in this kernel
            self._remembered = True
        except LabError as error:
            self._screen.refuse(str(error))
        self._draw()

    def _open(self, name: str) -> None:
        self._opened = name
        if name == "check" and not self.checkup:
            self._check.start()
        self._draw()

    def _changed(self, name: str) -> None:
        with self._lock:
            view = self._tasks[name].shown
            if view or name in self._answers:
                others = {task: answer for task, answer in self._answers.items() if task != name}
                self._answers = {name: view, **others} if view else others
                self._output.keep(*self._answers.values())
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            task = self._tasks.get(self._opened)
            running = [name for name, one in self._tasks.items() if one.running]
            lead = lead_after(task.outcome) if task and task.outcome else None
            note = note_on(self._chosen, self._found, self._remembered)
            self._screen.draw_pythons(self._found, self._chosen, note)
            self._screen.draw_tasks(self._opened, running, list(self._answers), lead)

    def view(self) -> View:
        """The worst of its answers, for `rocmlab.gate`."""
        nothing = "Nothing has been checked yet."
        empty = View(nothing, (Markup("<p>{}</p>").format(nothing),), gaps=("nothing has been checked",))
        views = self._answers.values()
        return max(views, key=lambda v: (v.finding and not v.minor, v.finding, bool(v.gaps)), default=empty)

    def close(self) -> None:
        for task in self._tasks.values():
            task.close()

    def _ipython_display_(self) -> None:
        self._output.display()


def start(*, python: PathLike | None = None, device: str | None = None) -> Door | DoctorReport:
    """The front door: choose a Python; then check the GPU, explain an error or investigate a program.

    A Python that is chosen there is remembered for the other notebooks of the folder. Under papermill nobody
    can choose, so this checks the GPU, as `rocmlab.doctor` does.
    """
    parse_device(device)
    return GpuReport(**vars(doctor(python=python, device=device))) if unattended() else Door(python, device)
