"""A thread for the judge. In the program's own, autograd is off and autocast or inference mode may be on."""

from __future__ import annotations

import _thread
from queue import SimpleQueue
from typing import Any, Callable, TypeVar

T = TypeVar("T")


class Aside:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        _thread.start_new_thread(self._serve, ())  # `threading` would record it, and list it for the program

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, answers = job
            try:
                answers.put((work(), None))
            except BaseException as error:
                answers.put((None, error))
            del job, work  # they hold the program's tensors

    def __call__(self, work: Callable[[], T]) -> T:
        answers: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        self._jobs.put((work, answers))
        value, error = answers.get()
        if error:
            raise error
        return value

    def close(self) -> None:
        self._jobs.put(None)
