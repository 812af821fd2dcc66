"""Work that a user starts from a notebook's widgets. It runs in a thread, so that Stop is heard."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from rocmlab.engine.stop import Stop, Stopped
from rocmlab.lab.background import Background
from rocmlab.lab.task_screen import TaskScreen
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.model.errors import told
from rocmlab.views.view import Displayed, View

Outcome = TypeVar("Outcome", bound=Displayed)
_KIND = "task"


class Task(Generic[Outcome]):
    """Newer work replaces older. `changed` hears of each start and end; without it, a task stands alone."""

    screen: TaskScreen
    absent: str  # what stands in its place where there is no running notebook

    def __init__(self, changed: Callable[[], None] | None = None) -> None:
        self.outcome: Outcome | None = None
        self.shown: View | None = None
        self._wanted: object = None  # the work whose result is waited for
        self._background, self._lock = Background(lambda: None), threading.RLock()
        self._changed = changed or self._keep
        if not changed:
            self._output = LiveOutput(self.screen.widget, absent=self.absent, on_close=self.close)

    @property
    def running(self) -> bool:
        return self._wanted is not None

    def _keep(self) -> None:
        self._output.keep(*filter(None, [self.shown]))

    def _ipython_display_(self) -> None:
        self._output.display()

    def _begin(self, doing: str, work: Callable[[Stop], Outcome]) -> None:
        def job(stop: Stop) -> None:
            outcome, view, said, problem = None, None, "", ""
            try:
                outcome = work(stop)
                view, said = outcome.view(), "Stopped" if stop.requested else "Done"
            except Stopped:
                said = "Stopped"
            except Exception as error:
                problem = told(error)
            with self._lock:
                if self._wanted is job:
                    self._end(outcome, view, said, problem)

        with self._lock:
            self.outcome, self.shown, self._wanted = None, None, job
            self.screen.begin(doing)
            self._changed()
            self._background.submit(_KIND, job)

    def _say(self, doing: str, detail: str, done: int = 0, total: int = 0) -> None:
        with self._lock:
            if self.running:
                self.screen.say(doing, detail, done, total)

    def _end(self, outcome: Outcome | None, view: View | None, said: str, problem: str) -> None:
        self.outcome, self.shown, self._wanted = outcome, view, None
        self._changed()
        self.screen.end(view, said, problem)

    def clear(self, said: str = "", problem: str = "") -> None:
        """End the work, and drop its result."""
        with self._lock:
            self._background.cancel(_KIND)
            self._end(None, None, said, problem)

    def stop(self) -> None:
        self.clear("Stopped")

    def close(self) -> None:
        self._wanted = None
        self._background.close()
