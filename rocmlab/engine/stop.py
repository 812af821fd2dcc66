"""Stopping work from another thread."""

from __future__ import annotations

import math
import time


class Stopped(Exception):
    pass


class Stop:
    def __init__(self) -> None:
        self._deadline = math.inf
        self._outer: Stop | None = None

    def within(self, seconds: float) -> Stop:
        """Another, which kills what is in flight when this one does, or else after `seconds`."""
        inner = Stop()
        inner.request(seconds)
        inner._outer = self
        return inner

    def request(self, grace: float = 0.0) -> None:
        """Start no more cases, and kill the one in flight if it lasts `grace` more seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)

    @property
    def requested(self) -> bool:
        return self._deadline < math.inf

    def check(self) -> None:
        if self._outer:
            self._outer.check()
        if time.monotonic() >= self._deadline:
            raise Stopped
