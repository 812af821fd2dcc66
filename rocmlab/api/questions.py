"""Asking the user whether a program may run again: in a terminal, in a notebook's cell, or with buttons."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from rocmlab.engine.activity import in_main_thread
from rocmlab.engine.last_line import terminal_lent
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.session import Ask
from rocmlab.model.words import ALWAYS, NO, YES, in_notebook, printable
from rocmlab.views.progress import unattended

if TYPE_CHECKING:
    from rocmlab.lab.widgets.status import Status

_CHOICES = "[y]es, [a]lways or [N]o: "


def _meaning(typed: str) -> str:
    return {"y": YES, "a": ALWAYS}.get(typed.strip().lower()[:1], NO)


def _wait_for(answers: SimpleQueue[str], stop: Stop) -> str:
    while not stop.requested:
        with suppress(Empty):
            return answers.get(timeout=0.1)
    return NO


def _ask_in_terminal(question: str, stop: Stop) -> str:
    """Print a question, and return YES, ALWAYS or NO.

    The line is read in a thread of its own, so that Ctrl-C can end a sweep whose thread has asked.
    """
    answers: SimpleQueue[str] = SimpleQueue()
    with terminal_lent():
        print(f"\n{printable(question)} {_CHOICES}", end="", file=sys.stderr, flush=True)
        raw = sys.stdin.buffer.raw  # type: ignore[union-attr]  # its buffer's lock would stall Python's exit
        threading.Thread(
            target=lambda: answers.put(raw.read(256).decode(errors="replace")), daemon=True
        ).start()
        return _meaning(_wait_for(answers, stop))


def _ask_in_cell(question: str, stop: Stop) -> str:
    return _meaning(input(f"{question} {_CHOICES}"))


def usual_asker() -> Ask | None:
    """Return how to ask whoever has called a function or a command, or None if nobody is there."""
    if in_notebook():
        return _ask_in_cell if in_main_thread() and not unattended() else None
    at_a_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    return _ask_in_terminal if at_a_terminal else None


def asker_with_buttons(status: Status) -> Ask:
    """Return how a widget's thread asks, below this progress line."""

    def ask(question: str, stop: Stop) -> str:
        answers: SimpleQueue[str] = SimpleQueue()
        status.ask(question, answers.put)
        try:
            return _wait_for(answers, stop)
        finally:
            status.ask("", answers.put)

    return ask
