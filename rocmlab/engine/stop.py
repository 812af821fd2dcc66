"""Stopping work from another thread."""

from __future__ import annotations

import math
import time


class Stopped(Exception):
    pass


class Stop:
    def __init__(self) -> None:
        self._deadline, self._final = math.inf, False

    def request(self, grace: float = 0.0, final: bool = True) -> None:
        """Start no more cases, and kill the running one if it lasts `grace` more seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._final = self._final or final

    def carry_on(self) -> bool:
        """Take a request that is not final as met by ending one stage of the work. Whether it was one."""
        if self.requested and not self._final:
            self._deadline = math.inf
            return True
        return False

    @property
    def requested(self) -> bool:
        return self._deadline < math.inf

    def check(self) -> None:
        if time.monotonic() >= self._deadline:
            raise Stopped


class Deadline(Stop):
    """A stop that also comes by itself."""

    def __init__(self, outer: Stop, seconds: float) -> None:
        super().__init__()
        self.outer, self.end = outer, time.monotonic() + seconds

    def check(self) -> None:
        self.outer.check()
        if time.monotonic() >= self.end:
            raise Stopped
