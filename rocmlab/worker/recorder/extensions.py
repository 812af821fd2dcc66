"""Native code as a source of work: a compiled module's functions, and those that ctypes calls.

Nothing can judge it. But it is waited for, so that its fault is not laid on the next ATen call.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import re
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import PureWindowsPath
from typing import Any, Callable

from rocmlab.model.work_kinds import EXTENSION
from rocmlab.ops.core.work import Work
from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.recorder.mode import keep_compiler_out
from rocmlab.worker.recorder.stray_writes import LOWEST_ADDRESS, points_into_a_tensor, raw_addresses

Replace = Callable[[Any, str, Any], None]  # puts a wrapper in the place of an attribute
RunWork = Callable[[Work], Any]
# These manage memory, and compute nothing.
_SYSTEM_LIBRARY = re.compile(
    r"(lib)?(none|c|cuda(rt)?\w*|nvcuda|amdhip\w*|nvidia-ml|nvml|hsa-\S+|kernel32|ntdll|psapi|msvcrt|ucrtbase)",
    re.IGNORECASE,
)


def watch_compiled_modules(replace: Replace, run_work: RunWork) -> None:
    """Wrap the functions that take tensors, as pybind11's docstrings show, in modules loaded now or later."""

    def as_work(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return run_work(Work(EXTENSION, name, function, args, kwargs, owner=name.partition(".")[0]))

        keep_compiler_out(call)
        return call

    def wrap(module: Any) -> None:
        if str(getattr(module, "__name__", "torch")).partition(".")[0] in ("torch", "functorch", "triton"):
            return
        for name, function in list(vars(module).items()):
            signature = (function.__doc__ or "").partition("\n")[0] if inspect.isbuiltin(function) else ""
            if "torch.Tensor" in signature or "at::Tensor" in signature:
                replace(module, name, as_work(f"{module.__name__}.{name}", function))

    load = ExtensionFileLoader.exec_module

    def load_and_wrap(loader: Any, module: Any) -> None:
        load(loader, module)
        wrap(module)

    replace(ExtensionFileLoader, "exec_module", load_and_wrap)
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and isinstance(vars(module).get("__loader__"), ExtensionFileLoader):
            wrap(module)


def _ctypes_caller(library: str, run_work: RunWork) -> Callable[..., Any]:
    """Return what calls a library's functions. One becomes work once it has been given a tensor's address."""
    calls: Counter[str] = Counter()
    takes_tensors: set[str] = set()
    call_natively: Any = ctypes._CFuncPtr.__call__  # type: ignore[attr-defined]

    def call(function: Any, *args: Any) -> Any:
        name = getattr(function, "__name__", "function")
        if name not in takes_tensors and any(type(arg) is not int or arg >= LOWEST_ADDRESS for arg in args):
            calls[name] += 1
            if not calls[name] & (calls[name] - 1):  # the search is slow, so at the 1st, 2nd, 4th and so on
                with suppress(RuntimeError), own_work():
                    if points_into_a_tensor(raw_addresses(args)):
                        takes_tensors.add(name)
        if name not in takes_tensors:
            return call_natively(function, *args)
        native = call_natively.__get__(function)
        return run_work(Work(EXTENSION, f"{library}.{name}", native, args, owner=library))

    keep_compiler_out(call)
    return call


def watch_ctypes_libraries(undo: ExitStack, replace: Replace, run_work: RunWork) -> None:
    """Wrap the functions of the libraries that ctypes has loaded, and of those that it will."""

    def wrap(library: Any) -> None:
        name = PureWindowsPath(str(library._name)).name.partition(".")[0]
        if not (isinstance(library, ctypes.PyDLL) or _SYSTEM_LIBRARY.fullmatch(name)):
            library._FuncPtr.__call__ = _ctypes_caller(name, run_work)  # each library has a class of its own
            undo.callback(delattr, library._FuncPtr, "__call__")

    load = ctypes.CDLL.__init__

    def load_and_wrap(library: Any, *args: Any, **kwargs: Any) -> None:
        load(library, *args, **kwargs)
        wrap(library)

    replace(ctypes.CDLL, "__init__", load_and_wrap)
    for found in gc.get_referrers(ctypes.CDLL):
        if type(found) is ctypes.CDLL and "_FuncPtr" in vars(found):
            wrap(found)
