"""The threads that work behind a widget, so that the kernel stays free to answer clicks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from rocmlab.engine.stop import Stop, Stopped

BackgroundJob = Callable[[Stop], None]

GRACE_S = 1.0  # letting a short case finish keeps its worker warm for the next job
IDLE_S = 300.0  # then the workers are closed, so that a forgotten panel holds no GPU memory


class Background:
    """One thread for each kind of job. A new job replaces the last of its kind.

    A thread ends when it has long been idle, or on `close`. The last one to end calls `on_idle`.
    """

    def __init__(self, on_idle: Callable[[], None] = lambda: None) -> None:
        self._on_idle = on_idle
        self._changed = threading.Condition()
        self._waiting: dict[str, BackgroundJob] = {}
        self._running: dict[str, Stop] = {}
        self._kinds_with_thread: set[str] = set()
        self._closing = False

    def submit(self, kind: str, job: BackgroundJob) -> None:
        """Ask the running job of this kind to stop, and run `job` once it has."""
        with self._changed:
            self._waiting[kind] = job
            self._closing = False
            if kind in self._running:
                self._running[kind].request(GRACE_S)
            if kind not in self._kinds_with_thread:
                self._kinds_with_thread.add(kind)
                threading.Thread(target=self._work, args=[kind], name=f"rocmlab {kind}", daemon=True).start()
            self._changed.notify_all()

    def cancel(self, kind: str, final: bool = True) -> bool:
        """Stop the running job of this kind. Return whether a waiting one was dropped before it started.

        A stop that is not `final` ends only the present stage of a job that has several.
        """
        with self._changed:
            if kind in self._running:
                self._running[kind].request(final=final)
            self._changed.notify_all()
            return self._waiting.pop(kind, None) is not None

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until no job is left. Return False if the time runs out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._waiting or self._running), timeout)

    def close(self) -> None:
        """Stop every job, and wait until the threads have ended. A later `submit` starts them again."""
        with self._changed:
            self._closing = True
            for kind in self._kinds_with_thread:
                self.cancel(kind)
            self._changed.wait_for(lambda: not self._kinds_with_thread)

    def _work(self, kind: str) -> None:
        while True:
            with self._changed:
                self._running.pop(kind, None)
                self._changed.notify_all()
                self._changed.wait_for(lambda: kind in self._waiting or self._closing, IDLE_S)
                if kind not in self._waiting:
                    self._kinds_with_thread.remove(kind)
                    if not self._kinds_with_thread:
                        self._on_idle()
                    self._changed.notify_all()
                    return
                job = self._waiting.pop(kind)
                self._running[kind] = stop = Stop()
            with suppress(Stopped):
                job(stop)
