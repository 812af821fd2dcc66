"""Notice the work that goes round the dispatch mode: compiled code, Triton, extensions and older threads.

It cannot be judged, so it leaves the answer incomplete. A Triton kernel or an extension's function is also
waited for, so that its fault is not laid on the next ATen call.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ExtensionFileLoader
from typing import Any, Protocol

from rocmlab.model.work_kinds import COMPILED, EXTENSION, TRITON
from rocmlab.ops.core.work import Work
from rocmlab.worker.launch import after_import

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
}


class UnseenWorkListener(Protocol):
    """What hears of unseen work, and runs the part of it that can be waited for."""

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
    """Wraps the functions that start unseen work, so that `listener` hears of it. Closing it undoes that."""

    def __init__(self, listener: UnseenWorkListener, can_compile: bool) -> None:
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
        """Report each graph that is compiled. Many libraries call torch.compile on code that never runs."""
        compile = module.OutputGraph.call_user_compiler
        if sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"]:  # from before the watching
            self.listener.note(COMPILED)

        def noted(*args: Any, **kwargs: Any) -> Any:
            self.listener.note(COMPILED)
            return compile(*args, **kwargs)

        self.replace(module.OutputGraph, "call_user_compiler", noted)

    def patch_triton(self, module: Any) -> None:
        """Have each launch of a Triton kernel run through the listener."""
        kind = getattr(module, "JITFunction" if module.__name__.endswith("jit") else "InterpretedFunction")
        run = kind.run

        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            name = f"{kernel.fn.__module__}.{kernel.fn.__name__}".removeprefix("__main__.")
            work = Work(TRITON, name, functools.partial(run, kernel), args, kwargs, owner=TRITON)
            return work.run() if kwargs.get("warmup") else self.listener.run_work(work)

        self.replace(kind, "run", launch)

    def patch_extension(self, module: Any) -> None:
        """Wrap a compiled module's functions that take tensors, as pybind11's docstrings show them to."""

        def wrapped(name: str, function: Any) -> Any:
            return lambda *args, **kwargs: self.listener.run_work(
                Work(EXTENSION, name, function, args, kwargs, owner=name.partition(".")[0])
            )

        if str(getattr(module, "__name__", "torch")).partition(".")[0] in ("torch", "functorch", "triton"):
            return
        for name, function in list(vars(module).items()):
            signature = (function.__doc__ or "").partition("\n")[0] if inspect.isbuiltin(function) else ""
            if "torch.Tensor" in signature or "at::Tensor" in signature:
                self.replace(module, name, wrapped(f"{module.__name__}.{name}", function))

    def patch_extensions(self) -> None:
        """Wrap the compiled modules that are loaded, and those that will be."""
        load = ExtensionFileLoader.exec_module

        def load_and_wrap(loader: Any, module: Any) -> None:
            load(loader, module)
            self.patch_extension(module)

        self.replace(ExtensionFileLoader, "exec_module", load_and_wrap)
        for module in list(sys.modules.values()):
            if type(module) is type(sys) and isinstance(vars(module).get("__loader__"), ExtensionFileLoader):
                self.patch_extension(module)


@contextmanager
def noticed(listener: UnseenWorkListener, can_compile: bool) -> Iterator[None]:
    """Tell `listener` of such work during the block.

    `can_compile` says whether torch.compile works meanwhile.
    """
    with _LibraryPatches(listener, can_compile) as hooks:
        hooks.patch_extensions()
        before = list(sys.meta_path)
        launchers = dict.fromkeys(("triton.runtime.jit", "triton.runtime.interpreter"), hooks.patch_triton)
        after_import(
            {"torch": hooks.patch_torch, "torch._dynamo.output_graph": hooks.patch_dynamo, **launchers}
        )
        added = [finder for finder in sys.meta_path if finder not in before]
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in added]
