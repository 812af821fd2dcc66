"""One job's progress, its Cancel button and its error, together, beside the button that starts it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.api.questions import wait_for_answer
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.session import Ask
from rocmlab.lab.widgets.boxes import box, button, show_if
from rocmlab.model.words import ALWAYS, NO, YES
from rocmlab.views.view import render

_CHOICES = {YES: "Run it again", ALWAYS: "Yes, and do not ask again", NO: "No, stop here"}


def problem_html(reason: str) -> Markup:
    return render("banner.html.j2", tone="warn", headline=reason, remarks=(), machines=())


class Status:
    """`beside` are more widgets for the end of its line."""

    def __init__(self, cancel: Callable[[], object], *beside: Any, word: str = "Cancel") -> None:
        self.line, self.problem = widgets.HTML(), widgets.HTML()
        self.cancel = button(word, cancel)
        self._answer: Callable[[str], object] = lambda word: None
        self.question = widgets.HTML()
        self.choices = {word: button(name, partial(self._answered, word)) for word, name in _CHOICES.items()}
        self._asking = box(self.question, box(*self.choices.values(), kind="steps"), kind="stack")
        bar = box(self.line, self.cancel, *beside, kind="bar")
        self.widget = box(bar, self._asking, self.problem, kind="stack")
        self.ask("", self._answer)
        self.end("")

    def ask(self, question: str, answer: Callable[[str], object]) -> None:
        """Show a question with its buttons, or with no question take them away. `answer` gets the choice."""
        self._answer, self.question.value = answer, question and problem_html(question)
        show_if(question, self._asking)

    def _answered(self, word: str) -> None:
        self._answer(word)

    def begin(self, doing: str) -> None:
        self.refuse("")
        self.report(doing)
        show_if(True, self.cancel)

    def report(self, doing: str, done: int = 0, total: int = 0) -> None:
        """Without a `total` the bar only shows that the work goes on."""
        amount = Markup(' value="{}" max="{}"').format(done, total) if total else ""
        self.line.value = Markup('<span class="rl-status"><progress{}></progress> {}</span>').format(
            amount, doing
        )

    def end(self, said: str) -> None:
        self.line.value = Markup('<span class="rl-status rl-dim">{}</span>').format(said)
        show_if(False, self.cancel)

    def refuse(self, reason: str) -> None:
        self.problem.value = reason and problem_html(reason)


def asker_with_buttons(status: Status) -> Ask:
    """Return how a widget's thread asks, below this progress line."""

    def ask(question: str, stop: Stop) -> str:
        answers: SimpleQueue[str] = SimpleQueue()
        status.ask(question, answers.put)
        try:
            return wait_for_answer(answers, stop)
        finally:
            status.ask("", answers.put)

    return ask
