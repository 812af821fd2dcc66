"""Finding the calls that are capture's cases, and the forward call of each backward one."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.watch import CaseOf, LiveCall, Watches
from rocmlab.worker.recorder.mode import Handler
from rocmlab.worker.recorder.named import Cases, Recorded

MOST_PENDING = 1024  # like calls whose backward pass has not come; it may never come
Function = Callable[..., Any]


def _real(x: Any) -> bool:
    """Whether it holds numbers that can be read now, unlike the stand-ins of a compiler or a tracer."""
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.device.type in ("cpu", "cuda")
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized or torch._is_functional_tensor(x))
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 1)
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _signature(x: torch.Tensor, weight: torch.Tensor | None) -> Hashable:
    return x.shape, x.dtype, x.device, weight.shape if weight is not None and weight.dim() > 1 else None


class _Described(Exception):
    """Carries a call out of the dispatcher in place of running it."""


class _Thread(threading.local):
    describing = False
    upstream: tuple[Recorded, torch.Tensor] | None = None


class Hooks:
    """A handler for the mode. `watches` are by the operator's name, and `below` makes each call."""

    def __init__(self, recorder: Cases, watches: Mapping[str, Watches], below: Handler) -> None:
        self.recorder, self.watches, self.below, self.thread = recorder, watches, below, _Thread()
        self.pending: defaultdict[Hashable, deque[Recorded]] = defaultdict(lambda: deque(maxlen=MOST_PENDING))
        # A compiled graph runs its forward pass without autograd, and has a backward pass all the same.
        self.unwatched: dict[Hashable, Recorded] = {}
        self.hooks: dict[str, Function] = {}
        for watched in dict.fromkeys(watches.values()):
            for name, case_of in watched.forward.items():
                self.hooks[name] = functools.partial(self.forward, case_of)
            for name, places in watched.backward.items():
                self.hooks[name] = functools.partial(self.backward, watched.copies_gradient, places)
            for path, case_of in watched.functions.items():
                self.wrap(path, case_of)
            for path, builtin in watched.builtins.items():
                if not inspect.isbuiltin(attrgetter(path)(torch)):  # what took its place can fail first
                    self.wrap(path, functools.partial(self.rehearsed, attrgetter(builtin)(torch)))

    def __call__(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        hook = self.hooks.get(traits.label.removeprefix("aten.").removesuffix(".default"), self.below)
        return hook(traits, args, kwargs)

    def record(self, call: LiveCall, run: Callable[[], Any]) -> Any:
        with self.recorder.forward(call) as recorded:
            output = run()
        copied = self.watches[call.op].copies_gradient
        node = output.grad_fn if copied and call.backward and torch.is_tensor(output) else None
        signature = _signature(call.tensors["input"], call.tensors.get("weight"))
        if node:  # it sees the gradient before it is copied
            node.register_prehook(lambda grads: setattr(self.thread, "upstream", (recorded, grads[0])))
        elif call.backward:
            self.pending[signature].append(recorded)
        else:
            self.unwatched[signature] = recorded
        return output

    def forward(self, describe: CaseOf, traits: Traits, args: Any, kwargs: Any) -> Any:
        run = functools.partial(self.below, traits, args, kwargs)
        call = self.describe(describe, args, kwargs)
        if self.thread.describing:
            raise _Described(call)
        return self.record(call, run) if call else run()

    def backward(
        self, copied: bool, places: tuple[int, int, int], traits: Traits, args: Any, kwargs: Any
    ) -> Any:
        grad_at, input_at, weight_at = places
        recorded, grad = None, args[grad_at]
        if self.recorder.listening and _real(grad):
            upstream, self.thread.upstream = self.thread.upstream, None
            if upstream and copied and getattr(upstream[1], "shape", None) == grad.shape:
                recorded, grad = upstream
            else:
                signature = _signature(args[input_at], args[weight_at])
                waiting = self.pending.get(signature)  # the backward pass meets them last first
                recorded = waiting.pop() if waiting else self.unwatched.get(signature)
        if recorded is None:
            return self.below(traits, args, kwargs)
        with self.recorder.backward(recorded, grad):
            return self.below(traits, args, kwargs)

    def describe(self, describe: CaseOf, args: Any, kwargs: Any) -> LiveCall | None:
        if self.recorder.listening and _real(args[0] if args else kwargs.get("input")):
            with suppress(TypeError, ValueError, AttributeError):  # bad arguments are torch's to refuse
                return describe(*args, **kwargs)
        return None

    def rehearsed(self, builtin: Function, *args: Any, **kwargs: Any) -> LiveCall | None:
        """The call that `builtin` would send to the dispatcher."""
        self.thread.describing = True
        try:
            builtin(*args, **kwargs)
        except Exception as outcome:
            return outcome.args[0] if isinstance(outcome, _Described) else None
        finally:
            self.thread.describing = False
        return None

    def wrap(self, path: str, describe: Callable[..., Any]) -> None:
        """`path` names a function below `torch`."""
        module, _, name = path.rpartition(".")
        owner = attrgetter(module)(torch) if module else sys.modules["torch"]
        original, compiling = getattr(owner, name), torch.compiler.is_compiling

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            call = None if compiling() else self.describe(describe, args, kwargs)
            return self.record(call, lambda: original(*args, **kwargs)) if call else original(*args, **kwargs)

        watched.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        setattr(owner, name, watched)
