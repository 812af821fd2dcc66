"""Where calls are intercepted: a dispatch mode, in every thread. It sees them below autograd and autocast."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.aten.unbent import in_parts, unbent
from rocmlab.ops.core.lazy import torch

Handler = Callable[[Traits, Any, Any], Any]  # makes the call, from its arguments and keywords
_STAND_INS = ("FakeTensor", "FunctionalTensor")  # a compiler's; they hold no numbers


def _keep_compiler_out(function: Any) -> bool:
    """Whether torch.compile can go on compiling beside a mode. Its own guard for that imports it, for 2 s."""
    frames: Any = getattr(torch._C._dynamo, "eval_frame", None)
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


def _mode(handlers: list[Handler]) -> tuple[Any, bool]:
    """Its class, and whether compiled code stays compiled. It serves the first handler, if there is one."""
    base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    core: Any = torch._C
    known: dict[int, Traits] = {}
    plain, overload = core._disabled_torch_dispatch_impl, torch._ops.OpOverload

    def dispatch(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = known.get(id(function))
        if traits is None and isinstance(function, overload):
            traits = known[id(function)] = Traits(function)
        if traits is None or not handlers:
            return function(*args, **kwargs)
        for kind in types:
            if kind.__name__ in _STAND_INS:
                return function(*args, **kwargs)
            if kind.__torch_dispatch__ is not plain:
                return NotImplemented  # the subclass takes it apart, and its parts come back here
        if traits.composite:
            tensors = tensors_in(args)
            if not any(t.device.type in traits.own_kernels or t.is_nested or t.is_mkldnn for t in tensors):
                core._push_on_torch_dispatch_stack(self)
                try:
                    return in_parts(function, *args, **kwargs)
                finally:
                    core._pop_torch_dispatch_stack(None)
        return handlers[0](traits, args, kwargs)

    compiles = hasattr(base, "ignore_compile_internals") and _keep_compiler_out(dispatch)
    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "ignore_compile_internals": classmethod(lambda kind: compiles),
        "_should_skip_dynamo": classmethod(lambda kind: False),
    }
    return type("Recorder", (base,), members), compiles


@contextmanager
def intercepted(handlers: list[Handler], on_compile: Callable[[bool], None]) -> Iterator[None]:
    """This thread, and those that start meanwhile. `on_compile` is told whether the code will be compiled."""
    mode, compiles = _mode(handlers)
    thread: Any = threading.Thread
    module: Any = import_module("torch")
    bootstrap, compile = thread._bootstrap_inner, module.compile

    def in_mode(self: threading.Thread) -> None:
        own = mode()  # a mode belongs to one thread. torch 2.3 crashes if it pops the last reference to one
        torch._C._push_on_torch_dispatch_stack(own)
        try:
            bootstrap(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    @functools.wraps(compile)
    def noted(*args: Any, **kwargs: Any) -> Any:
        on_compile(compiles)
        return compile(*args, **kwargs)

    thread._bootstrap_inner, module.compile = in_mode, noted
    try:
        with unbent(), mode():
            yield
    finally:
        thread._bootstrap_inner, module.compile = bootstrap, compile
        handlers.clear()
