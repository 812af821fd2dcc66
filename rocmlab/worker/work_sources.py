"""Hooking up every source of work that goes round the dispatch mode, and noticing what cannot be hooked.

The sources are compiled code, Triton, extensions and GPU graphs. Custom operators come through the mode.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from rocmlab.ops.core.work import Work
from rocmlab.worker.compiled.hooks import watch_compiled_code
from rocmlab.worker.launch import after_import
from rocmlab.worker.recorder.extensions import watch_compiled_modules, watch_ctypes_libraries
from rocmlab.worker.recorder.graphs import GraphListener, watch_graphs
from rocmlab.worker.triton_kernels.launches import TritonWatcher

UNCOMPILED, THREAD = "eager", "threads"
# These packages' threads make no torch calls. A pool's threads are watched, however old they are.
_IDLE_THREADS = {"IPython", "ipykernel", "zmq", "tornado", "tqdm", "debugpy", "pydevd", "_pydevd_bundle"}
_IDLE_THREADS |= {
    "concurrent",
    "logging",
    "rich",
    "wandb",
    "sentry_sdk",
    "execnet",
    "pytest_timeout",
    "rocmlab",
    "torch",  # such as those that wait for inductor's compile workers
}


class WorkListener(GraphListener, Protocol):
    """The recorder, which runs each piece of work and hears of what cannot be watched."""

    def note(self, kind: str, name: str = "") -> None: ...

    def run_work(self, work: Work) -> Any: ...


def older_threads() -> list[str]:
    """Return the names of the other threads that may call torch. A mode cannot be put into them."""

    def package(thread: threading.Thread) -> str:
        work = getattr(thread, "_target", None) or type(thread)
        return str(getattr(work, "__module__", "")).partition(".")[0]

    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    started = (thread for thread in others if not isinstance(thread, threading._DummyThread))
    return [thread.name for thread in started if package(thread) not in _IDLE_THREADS]


class _LibraryPatches(ExitStack):
    """Wraps the functions that start work, so that `listener` hears of it. Closing it undoes that."""

    def __init__(self, listener: WorkListener, can_compile: bool) -> None:
        super().__init__()
        self.listener, self.can_compile = listener, can_compile

    def replace(self, owner: Any, name: str, new: Any) -> None:
        """Put a wrapper in the place of a function, until this is closed."""
        old = getattr(owner, name)
        self.callback(setattr, owner, name, old)
        setattr(owner, name, functools.wraps(old)(new))

    def patch_torch(self, module: Any) -> None:
        """Report each call of torch.compile, if this torch cannot compile while it is watched."""
        compile = module.compile

        def noted(*args: Any, **kwargs: Any) -> Any:
            self.listener.note(UNCOMPILED)
            return compile(*args, **kwargs)

        if not self.can_compile:
            self.replace(module, "compile", noted)

    def patch_dynamo(self, module: Any) -> None:
        """Have each run of a compiled graph go through the listener."""
        if self.can_compile:
            watch_compiled_code(module, self, self.replace, self.listener.run_work)


@contextmanager
def hooked(listener: WorkListener, can_compile: bool) -> Iterator[None]:
    """Hand every source's work to `listener` during the block.

    `can_compile` says whether torch.compile works meanwhile.
    """
    with _LibraryPatches(listener, can_compile) as hooks:
        watch_compiled_modules(hooks.replace, listener.run_work)
        watch_ctypes_libraries(hooks, hooks.replace, listener.run_work)
        watch_graphs(hooks.replace, listener)
        before = list(sys.meta_path)
        launchers = TritonWatcher(hooks, hooks.replace, listener.run_work).patches
        after_import({"torch": hooks.patch_torch, "torch._dynamo": hooks.patch_dynamo, **launchers})
        added = [finder for finder in sys.meta_path if finder not in before]
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in added]
