"""The base of the GPU check, the paste box and the investigation form: inputs, progress, Stop and a result.

The work runs in a thread, so that Stop is heard. It reports its progress through `engine.activity`.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine import activity
from rocmlab.engine.log import decoded, without_colour
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.lab.background import Background
from rocmlab.lab.widgets.board import Board
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.lab.widgets.parts import box, button, show_if
from rocmlab.lab.widgets.status import StatusLine
from rocmlab.model.errors import message_for_user
from rocmlab.views.view import Displayed, View

AnswerType = TypeVar("AnswerType", bound=Displayed)

TAIL_BYTES, TAIL_LINES = 4000, 12  # how much of a program's output is shown
_OVERWRITTEN = re.compile(r"[^\n]*\r(?!\n)")  # the earlier states of a progress bar
_JOB_KIND = "task"


class TaskScreen:
    """A task's `inputs`, its button, its progress and Stop, what its program prints, and its result.

    `start` is the name of the button and what it calls, if the task has one. `on_build` is what the button
    that offers another build calls.
    """

    def __init__(
        self,
        *inputs: Any,
        on_stop: Callable[[], object],
        start: tuple[str, Callable[[], object]] | None = None,
        on_build: Callable[[], object] = lambda: None,
    ) -> None:
        self._start_buttons = []
        if start:
            self._start_buttons.append(button(*start).add_class("rl-primary"))
        self.status = StatusLine(on_stop, cancel_label="Stop")
        self.notice, self._printed, self._board = widgets.HTML(), widgets.HTML(), Board()
        self._tail = self._drawn_tail = b""
        about = (
            "Download another build of torch beside yours, which stays as it is. You are told the size first."
        )
        self.build_button = button("Try another build", on_build, about)
        show_if(False, self.build_button)
        bar = box(*self._start_buttons, self.build_button, self.status.widget, kind="go")
        parts = (*inputs, bar, self.notice, self._printed, self._board)
        self.widget = box(*parts, kind="stack").add_class("rl-task")

    def begin(self, text: str) -> None:
        """Show that work has started, in place of the last result."""
        self._enable_start(False)
        show_if(False, self.build_button)
        self.show_answer(None)
        self._tail = b""
        self._draw_tail()
        self.status.begin(text)

    def show_notice(self, html: str) -> None:
        """Show what the user is to do now, until the work ends. An empty text takes it away."""
        self.notice.value = html

    def add_printed(self, data: bytes) -> None:
        """Take more of the program's output. It is drawn with the next progress."""
        self._tail = (self._tail + data)[-TAIL_BYTES:]

    def show_progress(self, current: activity.Activity) -> None:
        """Show what is being done, and what the program has printed last."""
        self.status.show_progress(current.text, current.done, current.total)
        self._draw_tail()

    def show_answer(self, view: View | None) -> None:
        """Show a result with its Share button, or with None take it away."""
        self._board.show(view)

    def end(self, view: View | None, ending: str, problem: str) -> None:
        """Show how the work has ended. The program's output stays only if there is no `view`."""
        if view:
            self._tail = b""
        self._draw_tail()
        self.show_notice("")
        self.show_answer(view)
        self.status.end(ending)
        self.status.show_problem(problem)
        self._enable_start(True)

    def _enable_start(self, enabled: bool) -> None:
        for start_button in self._start_buttons:
            start_button.disabled = not enabled

    def _draw_tail(self) -> None:
        tail = self._tail
        if tail == self._drawn_tail:
            return
        self._drawn_tail = tail
        lines = _OVERWRITTEN.sub("", without_colour(decoded(tail))).splitlines()[-TAIL_LINES:]
        self._printed.value = Markup("<pre>{}</pre>").format("\n".join(lines)) if lines else ""


class TaskPane(Generic[AnswerType]):
    """Work that a user starts from widgets, and its last answer. Newer work replaces older.

    The start page passes `on_change`, to hear of each start and end. Without that, the pane stands alone
    in a cell.
    """

    placeholder = ""  # what stands in its place where there is no running notebook

    def __init__(self, screen: TaskScreen, on_change: Callable[[], None] | None) -> None:
        self.screen = screen
        self.answer: AnswerType | None = None
        self.answer_view: View | None = None
        self._awaited_job: object = None  # what any other job reports is dropped
        self._background = Background()
        self._lock = threading.RLock()
        self._on_change = on_change or self._save_copy
        if not on_change:
            self._output = LiveOutput(screen.widget, placeholder=self.placeholder, on_close=self.close)

    @property
    def running(self) -> bool:
        """Whether an answer is being worked on."""
        return self._awaited_job is not None

    def _save_copy(self) -> None:
        if self.answer_view:
            self._output.save_copy(self.answer_view)
        else:
            self._output.save_copy()

    def _ipython_display_(self) -> None:
        self._output.display()

    def _begin(self, doing: str, work: Callable[[Stop], AnswerType]) -> None:
        """Drop the last answer, and run `work` in the background for a new one."""

        def show_progress(current: activity.Activity) -> None:
            with self._lock:
                if self._awaited_job is job:
                    self.screen.show_progress(current)

        def job(stop: Stop) -> None:
            answer, view, ending, problem = None, None, "", ""
            try:
                with activity.doing(doing), activity.listening(show_progress, delay=0):
                    answer = work(stop)
                view = answer.view()
                ending = "Stopped" if stop.requested else "Done"
            except Stopped:
                ending = "Stopped"
            except Exception as error:  # a thread has no cell to raise into
                problem = message_for_user(error)
            with self._lock:
                if self._awaited_job is job:
                    self._end(answer, view, ending, problem)

        with self._lock:
            self.answer, self.answer_view, self._awaited_job = None, None, job
            self.screen.begin(doing)
            self._on_change()
            self._background.submit(_JOB_KIND, job)

    def _end(self, answer: AnswerType | None, view: View | None, ending: str, problem: str) -> None:
        self.answer, self.answer_view, self._awaited_job = answer, view, None
        self._on_change()
        show_if(answer and self._offers_build(answer), self.screen.build_button)
        self.screen.end(view, ending, problem)

    def _amend_answer(self, amend: Callable[[AnswerType], AnswerType]) -> None:
        """Put what `amend` makes of the last answer in its place, if there is one."""
        with self._lock:
            if self.answer:
                self.answer = amend(self.answer)
                self.answer_view = self.answer.view()
                self._on_change()
                self.screen.show_answer(self.answer_view)

    def _offers_build(self, answer: AnswerType) -> bool:
        """Return whether the button for another build goes with this answer."""
        return False

    def clear(self, ending: str = "", problem: str = "") -> None:
        """End the work and drop its answer. `ending` and `problem` are shown in its place."""
        with self._lock:
            self._background.cancel(_JOB_KIND)
            self._end(None, None, ending, problem)

    def stop(self) -> None:
        """Do what the Stop button does."""
        self.clear("Stopped")

    def close(self) -> None:
        """End the work, and wait until its thread has ended."""
        self._awaited_job = None
        self._background.close()
