"""Stopping work from another thread."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(Exception):
    """The work was stopped, by its user or by a deadline."""

    pass


class Stop:
    """A request to stop, which any thread may make and the working ones check."""

    def __init__(self) -> None:
        self._deadline, self._final = math.inf, False

    def request(self, grace: float = 0.0, final: bool = True) -> None:
        """Start no more cases, and kill the running one if it lasts `grace` more seconds.

        Unless it is `final`, the request ends only the current stage of the work.
        """
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._final = self._final or final

    def clear_soft_request(self) -> bool:
        """Clear a request that was only to end one stage of the work, and return whether there was one."""
        if self.requested and not self._final:
            self._deadline = math.inf
            return True
        return False

    @property
    def requested(self) -> bool:
        return self._deadline < math.inf

    def check(self) -> None:
        """Raise Stopped if a stop was requested, and its grace is over."""
        if time.monotonic() >= self._deadline:
            raise Stopped


class Deadline(Stop):
    """A stop that comes with the `outer` one, or by itself after `seconds`."""

    def __init__(self, outer: Stop, seconds: float) -> None:
        super().__init__()
        self.outer, self.end = outer, time.monotonic() + seconds

    def request(self, grace: float = 0.0, final: bool = True) -> None:
        self.outer.request(grace, final)

    def clear_soft_request(self) -> bool:
        return self.outer.clear_soft_request()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the block take as long as it needs, and do not count that time."""
        left, self.end = self.end - time.monotonic(), math.inf
        try:
            yield
        finally:
            self.end = time.monotonic() + left

    def check(self) -> None:
        self.outer.check()
        if time.monotonic() >= self.end:
            raise Stopped
