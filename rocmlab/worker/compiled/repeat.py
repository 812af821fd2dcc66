"""Calling the program's uncompiled function once more, so that the program cannot tell."""

from __future__ import annotations

import functools
import logging
import os
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, Callable

from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.kept_inputs import StandIns

_RAW_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")  # these give other code a tensor's memory
# Tensors pass these on their way into an autograd.Function, `vmap` and `grad`, which no function mode sees.
_UNSEEN_BY_MODES = (
    ("torch._functorch.utils", "unwrap_dead_wrappers"),
    ("torch._functorch.vmap", "_add_batch_dim"),
    ("torch._functorch.eager_transforms", "_wrap_for_grad"),
)
repeating_threads: set[int] = set()  # a compiled function that one of them calls runs uncompiled


class _MutedStream:
    """An output stream that drops what a repeat prints."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> Any:
        return len(text) if get_ident() in repeating_threads else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@functools.cache
def _mode_class() -> Any:
    """Return the class of the mode that gives every torch function stand-ins for the real tensors."""

    def substitute(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "register_hook" and self.stand_ins.of(args[0]) is not args[0]:
            return torch.utils.hooks.RemovableHandle(OrderedDict())  # an input's runs after the compiled pass
        args, kwargs = self.stand_ins.in_place_of((tuple(args), dict(kwargs or {})))
        if name in _RAW_MEMORY:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self.hand_over(args[0])
        return function(*args, **kwargs)

    return type("StandInMode", (torch.overrides.TorchFunctionMode,), {"__torch_function__": substitute})


def stand_in_mode(stand_ins: StandIns, hand_over: Callable[[Any], None]) -> Any:
    """Return a function mode under which the real tensors, their history and their hooks are out of reach.

    `hand_over` is told of each tensor whose memory is given to other code.
    """
    mode = _mode_class()()
    mode.stand_ins, mode.hand_over = stand_ins, hand_over
    return mode


@contextmanager
def repeating(stand_ins: StandIns) -> Iterator[None]:
    """Mute this thread in the block, and have it take the branches that Dynamo took."""
    thread, handle = get_ident(), logging.Logger.handle

    def with_stand_ins(function: Callable[..., Any], *args: Any) -> Any:
        return function(*stand_ins.in_place_of(args))

    def in_repeat(own: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: (own if get_ident() == thread else usual)(*args)

    with ExitStack() as stack:

        def replace(owner: Any, name: str, new: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, new)

        repeating_threads.add(thread)
        stack.callback(repeating_threads.discard, thread)
        replace(sys, "stdout", _MutedStream(sys.stdout))
        replace(sys, "stderr", _MutedStream(sys.stderr))
        replace(logging.Logger, "handle", in_repeat(lambda *args: None, handle))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        replace(torch.compiler, "_is_compiling_flag", True)
        for module, name in _UNSEEN_BY_MODES:
            if usual := getattr(sys.modules.get(module), name, None):
                replace(sys.modules[module], name, in_repeat(functools.partial(with_stand_ins, usual), usual))
        yield


_threads_without_files: set[int] = set()


@functools.cache
def _refuse_writes() -> None:
    """Add the audit hook for `without_writing_files`. It cannot be removed, so it is added late."""

    def refuse(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and get_ident() in _threads_without_files and args[2] & (os.O_WRONLY | os.O_RDWR):
            raise Unjudged("a custom operator in it writes a file")

    sys.addaudithook(refuse)


@contextmanager
def without_writing_files() -> Iterator[None]:
    """Raise Unjudged if this thread opens a file for writing in the block."""
    _refuse_writes()
    _threads_without_files.add(get_ident())
    try:
        yield
    finally:
        _threads_without_files.discard(get_ident())
