"""Times the functions that a program gives to torch.compile: their compiling, and a warm call beside eager's.

The program runs as it is written. When it has ended, the last call of each function is made again, many
times. Nothing is judged here: that is the recorder's work, in a run of its own.
"""

from __future__ import annotations

import atexit
import functools
import io
import sys
import threading
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Callable

from rocmlab.model.errors import one_line
from rocmlab.ops.core.lazy import real_torch, torch
from rocmlab.worker.compiled.conditions import Conditions
from rocmlab.worker.compiled.gradients import leaves_behind
from rocmlab.worker.timing import (
    keep_freed_memory,
    median_and_spread,
    recording_load,
    wall_samples,
    warm_samples,
)

MOST_FUNCTIONS = 8  # that are called again


def _tensors(value: Any) -> list[Any]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def _is_recording_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _counters() -> Any:
    return sys.modules["torch._dynamo.utils"].counters


def _without_history(tensor: Any) -> Any:
    """Return a tensor with the same memory, at which a backward pass ends."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


class _LastCall:
    """A call's arguments and modes, with which it can be made again."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        pytree: Any = torch.utils._pytree
        self.args, self.kwargs = args, kwargs
        if any(tensor.grad_fn for tensor in _tensors((args, kwargs))):
            self.args, self.kwargs = pytree.tree_map_only(torch.Tensor, _without_history, (args, kwargs))
        self.conditions, self.caches_casts = Conditions(), torch.is_autocast_cache_enabled()
        self.has_backward = False  # the program has made a backward pass through its outputs
        self.versions = [(t, None if t.is_inference() else t._version) for t in _tensors((args, kwargs))]

    def latency(self, function: Callable[..., Any]) -> tuple[float, float]:
        """Return the median and the spread of this call's microseconds, by the wall clock, once it is warm.

        The arguments that may be overwritten are put back before each call, so that their values cannot grow.
        """
        changed = [t for t, version in self.versions if version is None or t._version != version]
        saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in changed]
        leaves: list[Any] = []

        def drop_gradients() -> None:
            for leaf in leaves:
                leaf.grad = None

        def call() -> None:
            output = function(*self.args, **self.kwargs)
            if self.has_backward:
                outputs = [tensor for tensor in _tensors(output) if tensor.requires_grad]
                if not leaves:
                    leaves.extend(leaves_behind(outputs))
                    drop_gradients()  # the program's own may lie in a GPU graph's memory, which is reused
                with torch.autocast(outputs[0].device.type, enabled=False):
                    torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])
            _wait_for_gpu()

        def prepare() -> None:
            for storage, copy in saved:
                storage.copy_(copy)
            drop_gradients()
            torch.clear_autocast_cache()
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            _wait_for_gpu()

        def sample() -> float:
            prepare()
            return wall_samples(call, 1)[0]

        with self.conditions.restored():
            torch.set_autocast_cache_enabled(self.caches_casts)  # or Dynamo would compile it again
            sample()  # a GPU graph is recorded in the second call
            latency = median_and_spread(warm_samples(lambda count: [sample() for _ in range(count)]))
            prepare()
        return latency


@dataclass
class _CompiledFunction:
    """A function, or all the modules of one class, that the program has compiled and called."""

    name: str
    eager: Callable[..., Any]
    compiled: Callable[..., Any]
    last: _LastCall
    compile_s: float = 0.0  # in the calls that compiled something, and in their backward passes
    problem: str = ""  # why it cannot be called again

    def follow_backward(self, output: Any, has_compiled: bool) -> None:
        """Learn whether a backward pass comes through a call's output. It compiles too, the first time."""
        call = self.last

        def backward_begins(gradient: Any) -> None:
            if has_compiled and not call.has_backward:
                start = perf_counter()
                engine: Any = torch.autograd.Variable._execution_engine
                engine.queue_callback(lambda: self.add_compiling(start))
            call.has_backward = True

        for tensor in _tensors(output):
            if tensor.grad_fn:
                tensor.register_hook(backward_begins)

    def add_compiling(self, start: float) -> None:
        _wait_for_gpu()
        self.compile_s += perf_counter() - start

    def warm_times(self) -> dict[str, float]:
        """Make its last call again, compiled and eager, and return the fields of `FunctionTimes` for that."""
        compiled_us, compiled_spread_us = self.last.latency(self.compiled)
        set_stance = getattr(torch.compiler, "set_stance", nullcontext)  # it may call other compiled code
        with set_stance("force_eager"):
            eager_us, eager_spread_us = self.last.latency(self.eager)
        return {
            "compiled_us": compiled_us,
            "compiled_spread_us": compiled_spread_us,
            "eager_us": eager_us,
            "eager_spread_us": eager_spread_us,
        }


def _identity(model: Any) -> tuple[object, str]:
    """Return what tells a function or a module from others, and its name. Modules go by their class."""
    module = model if isinstance(model, torch.nn.Module) else getattr(model, "__self__", None)
    if isinstance(module, torch.nn.Module) and getattr(model, "__name__", "_call_impl") == "_call_impl":
        return type(module), type(module).__name__
    name = getattr(model, "__name__", type(model).__name__)
    return getattr(model, "__code__", name), name


def _at_the_end(action: Callable[[], None]) -> None:
    """Have `action` called when the program has ended.

    For the main thread that is before Python begins to shut down, since torch cannot compile afterwards.
    """
    threads: Any = threading
    shut_down = threads._shutdown

    def act_and_shut_down() -> None:
        threads._shutdown = shut_down
        try:
            action()
        finally:
            shut_down()

    if threading.current_thread() is threading.main_thread():
        threads._shutdown = act_and_shut_down
    else:
        atexit.register(action)


class _CompileTimer:
    """Follows the calls of all that torch.compile returns, and reports their times as Python exits."""

    def __init__(self, report: Callable[..., None]) -> None:
        self.report = report
        self.functions: dict[object, _CompiledFunction] = {}
        self.inside = threading.local()  # has `call` while this thread is in a compiled function

    def followed(self, model: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return `compiled`, with its outermost calls followed."""

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or vars(self.inside) or _is_recording_graph():
                return compiled(*args, **kwargs)
            self.inside.call = True
            try:
                return self.run(model, compiled, args, kwargs)
            finally:
                del self.inside.call

        return call

    def run(self, model: Any, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make one of the program's calls, and keep it as its function's last."""
        last, graphs, start = _LastCall(args, kwargs), _counters()["stats"]["unique_graphs"], perf_counter()
        output = compiled(*args, **kwargs)
        if not self.functions:
            _at_the_end(self.finish)
        key, name = _identity(model)
        if key not in self.functions:
            namesakes = sum(function.name.split(" ")[0] == name for function in self.functions.values())
            name += f" ({namesakes + 1})" if namesakes else ""
            self.functions[key] = _CompiledFunction(name, model, compiled, last)
        function = self.functions[key]
        function.eager, function.compiled, function.last = model, compiled, last
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            function.problem = "it may wait for other ranks"
        has_compiled = _counters()["stats"]["unique_graphs"] != graphs
        if has_compiled:
            function.add_compiling(start)
        function.follow_backward(output, has_compiled)
        return output

    def finish(self) -> None:
        """Report what the compiler has done, and then the times of each function."""
        if isinstance(getattr(sys, "last_value", None), Exception):
            return
        counters, self.inside.call = _counters(), True
        hits = counters["inductor"]["fxgraph_cache_hit"] + counters["aot_autograd"]["autograd_cache_hit"]
        self.report(
            compiler={"compile_cache": hits > 0, "graph_breaks": sum(counters["graph_break"].values())}
        )
        load: dict[str, Any] = {}
        keep_freed_memory()
        with recording_load(load):
            (micros,) = wall_samples(self.report_functions, 1)
        self.report(waited_for_cores=load.get("cpu_wait_us", 0) / micros)

    def report_functions(self) -> None:
        """Time each function's warm call, and report that with its compiling."""
        for number, function in enumerate(self.functions.values()):
            times = {"compile_us": function.compile_s * 1e6, "backward": int(function.last.has_backward)}
            problem = function.problem or ("too many functions came before it" * (number >= MOST_FUNCTIONS))
            try:
                with redirect_stdout(io.StringIO()):
                    times.update({} if problem else function.warm_times())
            except Exception as error:
                problem = f"calling it again raised {one_line(error)}"
            self.report(compiled_function=[function.name, times, problem])


def start(report: Callable[..., None]) -> None:
    """Time all that this Python compiles from now on. `report` sends the lab values under their names."""
    timer, usual = _CompileTimer(report), torch.compile

    @functools.wraps(usual)
    def compile(model: Any = None, **options: Any) -> Any:
        compiled = usual(model, **options)  # without a model, a decorator that calls torch.compile again
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_torchs_helper = caller.startswith("torch.") and caller != torch.nn.Module.__module__
        if model is None or compiled is model or isinstance(model, type) or is_torchs_helper:
            return compiled
        if not isinstance(compiled, torch.nn.Module):
            return timer.followed(model, compiled)
        compiled.forward = timer.followed(model, compiled.forward)
        return compiled

    real_torch().compile = compile
