"""Where calls are intercepted: a dispatch mode, in every thread. It sees them below autograd and autocast."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits, call_decomposed, tensors_in, usual_decomposition
from rocmlab.ops.core.lazy import torch

Handler = Callable[[Traits, Any, Any], Any]  # makes the call, from its arguments and keywords
_STAND_INS = ("FakeTensor", "FunctionalTensor")  # a compiler's; they hold no numbers


def keep_compiler_out(function: Any) -> bool:
    """Hide a function from torch.compile, and return whether this torch can do that.

    torch's own guard for that imports the compiler, which takes 2 s.
    """
    frames: Any = getattr(torch._C._dynamo, "eval_frame", None)
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


def _mode_class(handlers: list[Handler]) -> tuple[Any, bool]:
    """Return a dispatch mode's class, and whether compiled code stays compiled under it.

    The mode passes each call to the first of the `handlers`, if there is one.
    """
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
                    return call_decomposed(function, *args, **kwargs)
                finally:
                    core._pop_torch_dispatch_stack(None)
        return handlers[0](traits, args, kwargs)

    can_compile = hasattr(base, "ignore_compile_internals") and keep_compiler_out(dispatch)
    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "ignore_compile_internals": classmethod(lambda kind: can_compile),
        "_should_skip_dynamo": classmethod(lambda kind: False),
    }
    return type("RecorderMode", (base,), members), can_compile


@contextmanager
def passed_to(handler: Handler) -> Iterator[None]:
    """Have `handler` make this thread's calls in the block."""
    mode = _mode_class([handler])[0]()
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def intercepted(handlers: list[Handler]) -> Iterator[bool]:
    """Intercept this thread, those that start meanwhile, and pools' work.

    Yield whether code can be compiled.
    """
    mode, can_compile = _mode_class(handlers)
    thread: Any = threading.Thread
    job: Any = import_module("concurrent.futures.thread")._WorkItem
    bootstrap, run_job = thread._bootstrap_inner, job.run

    def in_mode(work: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            stack = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
            if mode in map(type, stack):  # a pool's thread that began meanwhile
                return work(*args)
            # A mode belongs to one thread. torch 2.3 crashes if it pops the last reference to one.
            thread_mode = mode()
            torch._C._push_on_torch_dispatch_stack(thread_mode)
            try:
                return work(*args)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        return run

    thread._bootstrap_inner, job.run = in_mode(bootstrap), in_mode(run_job)
    try:
        with usual_decomposition(), mode():
            yield can_compile
    finally:
        thread._bootstrap_inner, job.run = bootstrap, run_job
        handlers.clear()
