"""The panel's working threads, one for each kind of job. A new job replaces the last of its kind."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from rocmlab.engine.stop import Stop, Stopped

Job = Callable[[Stop], None]

GRACE_S = 1.0  # letting a short case finish keeps its worker warm for the next job
IDLE_S = 300.0  # then the workers are closed, so that a forgotten panel holds no GPU memory


class Background:
    def __init__(self, on_idle: Callable[[], None]) -> None:
        self._on_idle = on_idle
        self._changed = threading.Condition()
        self._waiting: dict[str, Job] = {}
        self._running: dict[str, Stop] = {}
        self._threads: set[str] = set()
        self._closing = False

    def submit(self, kind: str, job: Job) -> None:
        with self._changed:
            self._waiting[kind], self._closing = job, False
            if kind in self._running:
                self._running[kind].request(GRACE_S)
            if kind not in self._threads:
                self._threads.add(kind)
                threading.Thread(target=self._work, args=[kind], daemon=True).start()
            self._changed.notify_all()

    def cancel(self, kind: str, final: bool = True) -> bool:
        """Whether that kept a job from starting."""
        with self._changed:
            if kind in self._running:
                self._running[kind].request(final=final)
            self._changed.notify_all()
            return self._waiting.pop(kind, None) is not None

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._waiting or self._running), timeout)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            for kind in self._threads:
                self.cancel(kind)
            self._changed.wait_for(lambda: not self._threads)

    def _work(self, kind: str) -> None:
        while True:
            with self._changed:
                self._running.pop(kind, None)
                self._changed.notify_all()
                self._changed.wait_for(lambda: kind in self._waiting or self._closing, IDLE_S)
                if kind not in self._waiting:
                    self._threads.remove(kind)
                    if not self._threads:
                        self._on_idle()
                    self._changed.notify_all()
                    return
                job = self._waiting.pop(kind)
                self._running[kind] = stop = Stop()
            with suppress(Stopped):
                job(stop)
