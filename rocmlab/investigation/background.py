"""The panel's one working thread. The newest job replaces whatever was waiting or running."""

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
        self._waiting: Job | None = None
        self._stop: Stop | None = None  # of the running job
        self._working = self._closing = False

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting, self._closing = job, False
            if self._stop:
                self._stop.request(GRACE_S)
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, daemon=True).start()
            self._changed.notify_all()

    def cancel(self, final: bool = True) -> None:
        with self._changed:
            self._waiting = None
            if self._stop:
                self._stop.request(final=final)

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._waiting or self._stop), timeout)

    def close(self) -> None:
        with self._changed:
            self.cancel()
            self._closing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._working)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._stop = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._closing, IDLE_S)
                if self._waiting is None:
                    self._on_idle()
                    self._working = False
                    self._changed.notify_all()
                    return
                job, self._waiting = self._waiting, None
                self._stop = stop = Stop()
            with suppress(Stopped):
                job(stop)
