"""What a thread is busy with, for the person who waits. Any layer may say; `views.progress` draws it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass

DELAY_S = 1.0  # quicker work shows nothing
TICK_S = 0.2


@dataclass
class Task:
    """Any thread may change it. With a `total`, it has a bar."""

    doing: str
    detail: str = ""
    done: int = 0
    total: int = 0

    def count(self, done: int, total: int, unit: str) -> None:
        """Say how many of `total` are done, as in "3 of 8 cases done"."""
        self.detail = f"{done:,} of {total:,} {unit}{'' if total == 1 else 's'} done"
        self.done, self.total = done, total

    @property
    def text(self) -> str:
        return f"{self.doing}: {self.detail}" if self.detail else self.doing


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.shown = False


_here = _Thread()


@contextmanager
def doing(what: str, detail: str = "", done: int = 0, total: int = 0) -> Iterator[Task]:
    """The innermost task is the one that is shown."""
    _here.tasks.append(task := Task(what, detail, done, total))
    try:
        yield task
    finally:
        _here.tasks.pop()


def tasks() -> Sequence[Task]:
    """This thread's, the innermost last. It stays up to date, and another thread may read it."""
    return _here.tasks


def is_shown() -> bool:
    return _here.shown


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def shown(draw: Callable[[Task, float], None]) -> Iterator[None]:
    """Until the block ends, another thread calls `draw` with this one's task and the seconds so far."""
    own, began, ended = tasks(), time.monotonic(), threading.Event()

    def tick() -> None:
        ended.wait(DELAY_S - TICK_S)
        while not ended.wait(TICK_S):
            for task in own[-1:]:
                draw(task, time.monotonic() - began)

    # A notebook's kernel finds the running cell in the context.
    ticker = threading.Thread(target=copy_context().run, args=(tick,), daemon=True)
    before, _here.shown = _here.shown, True
    try:
        ticker.start()
        yield
    finally:
        _here.shown = before
        ended.set()
        if ticker.is_alive():
            ticker.join()
