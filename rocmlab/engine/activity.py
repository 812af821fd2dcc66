"""The one channel for progress: any layer says here what it is doing, and whoever waits listens here.

    with activity.doing("Checking") as checking:   # a piece of work; the innermost is the one that is shown
        checking.count(3, 8, "case")
        activity.step("Shrinking the call")        # its next stage, which is heard at once however short

Each thread has its own activities and listeners. `views.progress` listens for a terminal, a log and a
notebook's cell. A widget puts `with activity.listening(show):` around the work in its own thread.
"""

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
class Activity:
    """A piece of work that is going on. Any thread may change it. With a `total`, it has a bar."""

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
        """What is being done and its detail, as one line."""
        return f"{self.doing}: {self.detail}" if self.detail else self.doing


class _ThreadActivities(threading.local):
    def __init__(self) -> None:
        self.activities: list[Activity] = []
        self.step_listeners: list[Callable[[Activity], None]] = []
        self.is_shown = False


_this_thread = _ThreadActivities()


@contextmanager
def doing(what: str, detail: str = "", done: int = 0, total: int = 0) -> Iterator[Activity]:
    """Make `what` this thread's current activity until the block ends."""
    activity = Activity(what, detail, done, total)
    _this_thread.activities.append(activity)
    try:
        yield activity
    finally:
        _this_thread.activities.pop()


def step(what: str, detail: str = "", done: int = 0, total: int = 0) -> None:
    """Move the current activity to its next stage, or renew that stage's detail, and tell the listeners."""
    activity = current()
    activity.doing, activity.detail, activity.done, activity.total = what, detail, done, total
    for listener in _this_thread.step_listeners:
        listener(activity)


def current() -> Activity:
    """Return this thread's innermost activity, or an empty one if it has none."""
    return _this_thread.activities[-1] if _this_thread.activities else Activity("")


def stack() -> Sequence[Activity]:
    """Return this thread's activities, the innermost last. It stays up to date, and others may read it."""
    return _this_thread.activities


def is_shown() -> bool:
    """Return whether something draws this thread's activity already."""
    return _this_thread.is_shown


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def on_each_step(listener: Callable[[Activity], None]) -> Iterator[None]:
    """Until the block ends, call `listener` at each `step` of this thread, before the work goes on."""
    _this_thread.step_listeners.append(listener)
    try:
        yield
    finally:
        _this_thread.step_listeners.pop()


@contextmanager
def on_each_tick(draw: Callable[[Activity, float], None], delay: float = DELAY_S) -> Iterator[None]:
    """Have another thread call `draw` with this one's activity and the seconds so far, until the block ends.

    The first call comes after `delay` seconds.
    """
    activities, began, ended = stack(), time.monotonic(), threading.Event()

    def tick() -> None:
        ended.wait(max(0.0, delay - TICK_S))
        while not ended.wait(TICK_S):
            for innermost in activities[-1:]:  # a slice, since the working thread may empty the list now
                draw(innermost, time.monotonic() - began)

    # A notebook's kernel finds the running cell in the context.
    ticker = threading.Thread(target=copy_context().run, args=(tick,), daemon=True)
    was_shown, _this_thread.is_shown = _this_thread.is_shown, True
    try:
        ticker.start()
        yield
    finally:
        _this_thread.is_shown = was_shown
        ended.set()
        if ticker.is_alive():
            ticker.join()


@contextmanager
def listening(show: Callable[[Activity], None], delay: float = DELAY_S) -> Iterator[None]:
    """Until the block ends, call `show` with this thread's activity: at each step, and at each tick.

    The ticks come from another thread, which the end of the block waits for. So do not end the block while
    holding a lock that `show` takes.
    """
    with on_each_step(show), on_each_tick(lambda activity, seconds: show(activity), delay):
        yield
