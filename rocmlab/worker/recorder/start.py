"""Starting the recorder in a process, and anew in each that it forks."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable

from rocmlab.ops import operators
from rocmlab.ops.aten.traits import Traits
from rocmlab.worker.recorder import unseen
from rocmlab.worker.recorder.journal import Journal
from rocmlab.worker.recorder.mode import Handler, intercepted
from rocmlab.worker.recorder.named import Cases
from rocmlab.worker.recorder.named_hooks import Hooks
from rocmlab.worker.recorder.sites import Sites
from rocmlab.worker.recorder.watcher import Orders, Watcher

_kept = ExitStack()  # for the life of the process


def _unwatched(traits: Traits, args: Any, kwargs: Any) -> Any:
    return traits.run(*args, **kwargs)


class _Recorder:
    """A process that never makes a call, such as torchrun's own, gets no journal."""

    def __init__(self, orders: Orders) -> None:
        self.orders, self.handlers = orders, [self.first_call]
        self.journal: Journal | None = None
        self.watcher: Watcher | None = None
        self.cases: Cases | None = None
        self.lock = threading.Lock()

    def opened(self) -> Handler:
        with self.lock:
            if self.journal is None:
                script = "".join(sys.argv[:1]) if self.orders.launcher and not self.orders.named else ""
                self.journal, self.sites = Journal(self.orders.folder), Sites(self.orders.launcher, script)
                self.watcher = Watcher(self.orders, self.journal, self.sites)
                if self.handlers:
                    self.handlers[0] = self.watcher.handle
        return self.watcher.handle if self.watcher else _unwatched

    def first_call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        return self.opened()(traits, args, kwargs)

    def add_cases(self) -> None:
        below = self.opened()
        assert self.watcher
        self.cases = Cases(self.watcher)
        watches = {name: op.watches for name, op in operators().items() if op.watches}
        self.handlers[0] = Hooks(self.cases, watches, below)

    def note(self, kind: str, name: str = "") -> None:
        self.opened()
        if self.watcher:
            self.watcher.findings.note(kind, name)

    def outside(self, kind: str, name: str, call: Callable[[], Any]) -> Any:
        self.note(kind, name)
        return self.watcher.outside(kind, name, call) if self.watcher else call()

    def forked(self) -> None:
        self.journal, self.watcher, self.lock = None, None, threading.Lock()
        if self.cases:
            self.cases.close()
        if self.handlers:
            self.handlers[0] = self.first_call if self.orders.every_call else _unwatched

    def flush(self) -> None:
        with suppress(RuntimeError):  # the GPU has failed, and the program has been told
            if self.watcher:
                self.watcher.flush()


@contextmanager
def recording(orders: Orders) -> Iterator[_Recorder]:
    recorder = _Recorder(orders)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=recorder.forked)
    with intercepted(recorder.handlers) as compiles, unseen.noticed(recorder, compiles):  # type: ignore[arg-type]
        try:
            for name in unseen.older_threads():
                recorder.note(unseen.THREAD, name)
            yield recorder
        finally:
            recorder.handlers.clear()
            recorder.flush()
            if recorder.watcher:
                recorder.watcher.findings.aside.close()
            recorder.forked()  # which lets go of the journal


def main(orders: dict[str, Any], first: bool) -> None:
    """`first` is for the program's own process."""
    if not (first or orders["every_call"]) or not os.path.isdir(orders["folder"]):  # noqa: PTH112
        return
    recorder = _kept.enter_context(recording(Orders(**orders)))
    if first and recorder.orders.named:
        recorder.add_cases()
    # The mode is left by the thread that entered it.
    own = threading.current_thread() is threading.main_thread()
    atexit.register(_kept.close if own else recorder.flush)
