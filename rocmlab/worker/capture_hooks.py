"""Where calls are intercepted: in torch's dispatcher, just above the kernels.

A `TorchFunctionMode` belongs to one thread, misses TorchScript and the backward pass, and turns off fast
paths elsewhere in the model. A dispatcher kernel is global, and costs other operators nothing.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections import defaultdict, deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.worker import capture_calls as calls
from rocmlab.worker.capture_calls import Call
from rocmlab.worker.capture_recorder import Recorder, Ticket

MOST_PENDING = 1024  # like calls whose backward pass has not come; it may never come
Function = Callable[..., Any]
_installed: list[Any] = []  # torch removes a library's kernels when it is collected


def _kernel_batchnorm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Call:
    return calls.batchnorm(x, mean, variance, weight, bias, *rest)


def _eigh(a: Any, triangle: str = "L", vectors: bool = True, **out: Any) -> Call:
    return calls.eig("eigh" if vectors else "eigvalsh", a, triangle)


_FORWARD: dict[str, Callable[..., Call]] = {
    **dict.fromkeys(("convolution", "_convolution"), calls.conv),
    **dict.fromkeys(
        ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"),
        _kernel_batchnorm,
    ),
    **dict.fromkeys(("linalg_eig", "linalg_eig.out"), lambda a, **out: calls.eig("eig", a)),
    **dict.fromkeys(("_linalg_eigvals", "linalg_eigvals.out"), lambda a, **out: calls.eig("eigvals", a)),
    **dict.fromkeys(("_linalg_eigh", "_linalg_eigh.eigenvalues"), _eigh),
}
# Where the gradient and the input are among the arguments.
_BACKWARD = {
    "convolution_backward": (0, 1),
    "native_batch_norm_backward": (0, 1),
    "cudnn_batch_norm_backward": (1, 0),
    "miopen_batch_norm_backward": (1, 0),
}


def _real(x: Any) -> bool:
    """Whether it holds numbers that can be read now, unlike the stand-ins of a compiler or a tracer."""
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.device.type in ("cpu", "cuda")
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized or torch._is_functional_tensor(x))
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _signature(x: torch.Tensor, weight: torch.Tensor | None) -> Hashable:
    return x.shape, x.dtype, x.device, weight.shape if weight is not None and weight.dim() > 1 else None


def _below(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the kernel that the dispatcher would have. torch 2.3 has no `redispatch`."""
    core: Any = torch._C
    keys = core._dispatch_tls_local_include_set()
    for argument in args:
        if isinstance(argument, torch.Tensor):
            keys = keys | core._dispatch_keys(argument)
    keys = keys & core._dispatch_keyset_full_after(core.DispatchKey.BackendSelect)
    if hasattr(op, "redispatch"):
        return op.redispatch(keys, *args, **kwargs)
    backend = keys.remove(core.DispatchKey.PythonDispatcher).highestPriorityTypeId()
    return op._op_dk(torch._ops.resolve_key(op, backend), *args, **kwargs)


class _Described(Exception):
    """Carries a call out of the dispatcher in place of running it."""


class _Thread(threading.local):
    describing = False
    upstream: tuple[Ticket, torch.Tensor] | None = None


class _Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.thread = recorder, _Thread()
        self.pending: defaultdict[Hashable, deque[Ticket]] = defaultdict(lambda: deque(maxlen=MOST_PENDING))
        # A compiled graph runs its forward pass without autograd, and has a backward pass all the same.
        self.unwatched: dict[Hashable, Ticket] = {}

    def record(self, call: Call, run: Callable[[], Any]) -> Any:
        with self.recorder.forward(call) as ticket:
            output = run()
        node = (
            output.grad_fn if call.op == "batchnorm" and call.backward and torch.is_tensor(output) else None
        )
        signature = _signature(call.tensors["input"], call.tensors.get("weight"))
        if node:  # the vendor libraries' kernels are handed a copy of the gradient, in the input's layout
            node.register_prehook(lambda grads: setattr(self.thread, "upstream", (ticket, grads[0])))
        elif call.backward:
            self.pending[signature].append(ticket)
        else:
            self.unwatched[signature] = ticket
        return output

    def forward(self, op: Any, describe: Callable[..., Call], *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(_below, op, *args, **kwargs)
        call = self.describe(describe, args, kwargs)
        if self.thread.describing:
            raise _Described(call)
        return self.record(call, run) if call else run()

    def backward(self, op: Any, grad_at: int, input_at: int, *args: Any) -> Any:
        ticket, grad = None, args[grad_at]
        if self.recorder.listening and _real(grad):
            upstream, self.thread.upstream = self.thread.upstream, None
            if upstream and "batch_norm" in op.name() and getattr(upstream[1], "shape", None) == grad.shape:
                ticket, grad = upstream
            else:
                signature = _signature(args[input_at], args[2])
                waiting = self.pending.get(signature)  # the backward pass meets them last first
                ticket = waiting.pop() if waiting else self.unwatched.get(signature)
        if ticket is None:
            return _below(op, *args)
        with self.recorder.backward(ticket, grad):
            return _below(op, *args)

    def describe(self, describe: Callable[..., Call], args: Any, kwargs: Any) -> Call | None:
        if self.recorder.listening and _real(args[0] if args else kwargs.get("input")):
            with suppress(TypeError, ValueError, AttributeError):  # bad arguments are torch's to refuse
                return describe(*args, **kwargs)
        return None

    def rehearsed(self, builtin: Function, *args: Any, **kwargs: Any) -> Call | None:
        """The call that `builtin` would send to the dispatcher."""
        self.thread.describing = True
        try:
            builtin(*args, **kwargs)
        except Exception as outcome:
            return outcome.args[0] if isinstance(outcome, _Described) else None
        finally:
            self.thread.describing = False
        return None

    def wrap(self, owner: types.ModuleType, name: str, describe: Callable[..., Any]) -> None:
        original, compiling = getattr(owner, name), torch.compiler.is_compiling

        @functools.wraps(original)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            call = None if compiling() else self.describe(describe, args, kwargs)
            return self.record(call, lambda: original(*args, **kwargs)) if call else original(*args, **kwargs)

        recorded.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        setattr(owner, name, recorded)


def install(recorder: Recorder) -> None:
    recorder.imported()
    hooks = _Hooks(recorder)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    _installed.append(library)
    for name in (*_FORWARD, *_BACKWARD):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is not None and name in _FORWARD:
            library.impl(name, functools.partial(hooks.forward, op, _FORWARD[name]), "BackendSelect")
        elif op is not None:
            library.impl(name, functools.partial(hooks.backward, op, *_BACKWARD[name]), "BackendSelect")

    # Batch norm may copy its input to another layout on the way to the dispatcher.
    functional, core = torch.nn.functional, torch._C
    hooks.wrap(functional, "batch_norm", calls.batchnorm)
    # A start-up hook may have put its own function in torch's place, and that one can fail first.
    convolutions = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
    builtins = [(functional, name, getattr(core._VariableFunctions, name)) for name in convolutions]
    solvers = ("eig", "eigvals", "eigh", "eigvalsh")
    builtins += [(torch.linalg, name, getattr(core._linalg, f"linalg_{name}")) for name in solvers]  # type: ignore[attr-defined]
    for owner, name, builtin in builtins:
        if not inspect.isbuiltin(getattr(owner, name)):
            hooks.wrap(owner, name, functools.partial(hooks.rehearsed, builtin))
