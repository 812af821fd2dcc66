"""Triton as a source of work: each launch of a kernel goes through the recorder."""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.work_kinds import PROGRAM, TRITON
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Work
from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.triton_kernels.launch_work import KnownKernel, LaunchWork
from rocmlab.worker.triton_kernels.process import InterpreterProcess

_SCRIPTS = ("__main__", "__mp_main__")
_ALWAYS_DEFINED = ("triton", "torch")  # these packages define kernels that most programs never launch


def _package_of(function: Any) -> str:
    return str(function.__module__).partition(".")[0]


def _owner_of(package: str, path: str) -> str:
    """Return whose kernel is in this file: a package's, the program's, or nothing for PyTorch's."""
    if package == "torch":
        return ""
    folder = next((parent.parent for parent in Path(path).parents if parent.name == package), None)
    is_installed = "-packages" in path or (folder and any(folder.glob(f"{package}-*.dist-info")))
    return package if is_installed else PROGRAM


@functools.cache
def _label_and_owner(function: Any) -> tuple[str, str]:
    if function.__module__ in _SCRIPTS:
        return function.__name__, PROGRAM
    owner = _owner_of(_package_of(function), function.__code__.co_filename)
    return f"{function.__module__}.{function.__name__}", owner


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function in which Dynamo is off. After a graph break it would compile rocmlab's own code."""

    def untraced(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo.eval_frame" not in sys.modules:
            return function(*args, **kwargs)
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    return untraced


class TritonWatcher:
    """Wraps Triton's functions that launch kernels and tune them."""

    def __init__(
        self, undo: ExitStack, replace: Callable[[Any, str, Any], None], run_work: Callable[[Work], Any]
    ) -> None:
        """`replace` puts a wrapper in the place of an attribute. `undo` ends the interpreter's process."""
        self.replace, self.run_work = replace, run_work
        self.interpreter, self.kernels = InterpreterProcess(), dict[int, KnownKernel]()
        self.tuning = threading.local()  # its `tuner` is the autotuner whose launch is being made
        undo.callback(self.interpreter.stop)

    @property
    def patches(self) -> dict[str, Callable[[Any], None]]:
        """What to do with each of these modules, once it has been imported."""
        return {
            "triton.runtime.jit": lambda module: self._watch_kernels(module.JITFunction),
            "triton.runtime.interpreter": lambda module: self._watch_kernels(module.InterpretedFunction),
            "triton.runtime.autotuner": lambda module: self._watch_tuners(module.Autotuner),
            "torch._dynamo.eval_frame": lambda module: module.skip_code(_untraced(print).__code__),
        }

    def _as_work(self, kernel: Any, run: Any, args: Any, kwargs: Any) -> Work:
        function = functools.partial(run, kernel)
        try:
            if id(kernel) not in self.kernels:
                self.kernels[id(kernel)] = KnownKernel(kernel, self.interpreter)
            label, owner = _label_and_owner(kernel.fn)
        except Exception:  # a kind of kernel that rocmlab does not know
            return Work(TRITON, type(kernel).__name__, function, args, kwargs, PROGRAM)
        known, tuner = self.kernels[id(kernel)], getattr(self.tuning, "tuner", None)
        return LaunchWork(TRITON, label, function, args, kwargs, owner, kernel=known, tuner=tuner)

    def _watch_kernels(self, kind: Any) -> None:
        define, with_grid = kind.__init__, kind.__getitem__
        has_run = hasattr(kind, "run")  # before Triton 3.6, each interpreted kernel has its own

        def run_by_grid(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
            return with_grid(kernel, grid)(*args, **kwargs)

        def define_and_prepare(kernel: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
            define(kernel, fn, *args, **kwargs)
            if not has_run:
                kernel.run = functools.partial(run, kernel)
            if _package_of(fn) not in _ALWAYS_DEFINED:
                with suppress(OSError, Unjudged):  # the first launch then says why
                    self.interpreter.start()  # so that it is ready by then

        run = self._watched(kind.run if has_run else run_by_grid)
        self.replace(kind, "__init__", define_and_prepare)
        if has_run:
            self.replace(kind, "run", run)
        else:
            self.replace(kind, "__getitem__", lambda kernel, grid: functools.partial(run, kernel, grid=grid))

    def _watched(self, run: Any) -> Any:
        def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup"):
                return run(kernel, *args, **kwargs)
            return self.run_work(self._as_work(kernel, run, args, kwargs))

        return _untraced(launch)

    def _watch_tuners(self, kind: Any) -> None:
        run, bench = kind.run, kind._bench

        def run_with_chosen_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.tuning.tuner = tuner
            try:
                return run(tuner, *args, **kwargs)
            finally:
                self.tuning.tuner = None

        def bench_unwatched(*args: Any, **kwargs: Any) -> Any:
            with own_work():  # watching would slow some configs more than others, and change the choice
                times = bench(*args, **kwargs)
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.current_stream().synchronize()  # a timer of the program's own may not have waited
            return times

        def try_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = tuner
            while hasattr(function, "fn"):
                function = function.fn
            label, owner = _label_and_owner(function)
            work = Work(TRITON, label, bench_unwatched, (tuner, *args), kwargs, owner)
            work.is_trial = True
            return self.run_work(work)

        self.replace(kind, "run", _untraced(run_with_chosen_config))
        self.replace(kind, "_bench", try_config)
