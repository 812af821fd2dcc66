"""Where compiled code is intercepted: inside each compiled function, around each graph, and in its backward.

Dynamo's own wrappers stay in place, since it knows them by their identity. The hooks go into their closures.
They are below torch.compile and above the compilers' caches, so they see a cached graph too.
"""

from __future__ import annotations

import functools
import gc
import operator
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType
from typing import Any, Callable

from rocmlab.model.work_kinds import COMPILED
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Tensors, Work
from rocmlab.worker.compiled.gradients import NodeOutputs, register_hook_table
from rocmlab.worker.compiled.regions import Graph, Region, RunningCall, describe_graph
from rocmlab.worker.compiled.repeat import repeating_threads
from rocmlab.worker.compiled.works import BackwardWork, ForwardWork

# A guard that is missing shows only on a later call. So every call is judged, until that has taken this
# many seconds; after that only those that the recorder picks.
EVERY_CALL_S = 2.0
MOST_WAITING = 4  # judged calls of one graph that are kept for their backward pass
_DYNAMO_WRAPPERS = ("torch._dynamo.eval_frame", "torch._dynamo.output_graph", "torch._dynamo.utils")
_GRAPH_WRAPPER = "do not trace Dynamo-compiled graph"  # Dynamo's remark on the wrapper of each graph


class _Listening:
    """The recorder that hears of compiled work, and the time that is left for judging every call."""

    def __init__(self, run_work: Callable[[Work], Any]) -> None:
        self.run_work, self.seconds_left = run_work, EVERY_CALL_S


_watching: list[_Listening] = []  # compiled functions outlive it, and their hooks then do nothing
_thread = threading.local()  # `calls` has this thread's running calls, the innermost last


def _cell(function: Any, name: str) -> Any:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name)


class _RegionHook:
    """Stands between Dynamo's wrapper and the function, and hands the function's output to its judge."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.region.inner], 0)

    def __call__(*given: Any, **kwargs: Any) -> Any:
        # Dynamo is on here, and would trace any Python function that this one calls.
        frames = torch._C._dynamo.eval_frame
        region, args, callback = given[0].region, given[1:], frames.set_eval_frame(None)
        if threading.get_ident() in repeating_threads:
            getattr(frames, "set_fullgraph_compiled_frame_count", bool)(-1)  # or `fullgraph` would complain
            return region.inner(*args, **kwargs)
        calls = vars(_thread).setdefault("calls", [])
        calls.append(running := RunningCall(region, args, kwargs, sys._getframe()))
        frames.set_eval_frame(callback)
        try:
            output = region.inner(*args, **kwargs)
        finally:
            frames.set_eval_frame(None)
            calls.pop()
            when_returned, running.when_returned, running.frame = running.when_returned, None, None
        if when_returned:
            when_returned(output)
        return output


class _GraphHook:
    """Stands in for a compiled graph, and hands its forward and backward runs to the recorder."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.waiting: dict[Any, tuple[Any, ...]] = {}  # by a weak reference to a node: how to judge it

    def __call__(self, *args: Any) -> Any:
        is_traced = torch._guards.TracingContext.try_get() is not None  # its tensors hold no numbers
        if not _watching or is_traced:
            return self.graph.compiled(*args)
        watching, frame = _watching[-1], sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _DYNAMO_WRAPPERS:
            frame = frame.f_back
        try:
            work = self._forward_work(watching, _thread.calls[-1], frame, args)
        except Exception:  # Dynamo was turned on in some other way, so there is no call to judge it by
            work = None
        if work is None:
            return watching.run_work(Work(COMPILED, frame.f_code.co_name, self.graph.compiled, args))
        output = watching.run_work(work)
        if work.interruption:
            raise work.interruption
        return output

    def _forward_work(self, watching: _Listening, running: RunningCall, frame: Any, args: Any) -> ForwardWork:
        """Return the work of a run of the graph. `frame` is Dynamo's version of the code that it is from."""
        graph = self.graph
        is_whole = graph.is_whole(running, frame)
        if not graph.label:
            graph.name_after(running.region, frame.f_code, is_whole)
        running.graphs += 1
        work = ForwardWork(graph, running, args, is_whole)
        if 0 < graph.judged_s <= watching.seconds_left:
            work.is_urgent = True
            watching.seconds_left -= graph.judged_s
        work.on_node = self._await_backward
        return work

    def _await_backward(self, work: ForwardWork, node: Any, results: Tensors) -> None:
        """Keep a judged call until its backward pass, and intercept that."""
        kind = node._forward_cls
        if "watched_backward" not in vars(kind):
            kind.watched_backward = functools.partial(self._backward, work.region, kind.backward)
            kind.backward = staticmethod(kind.watched_backward)
        for oldest in list(self.waiting)[: 1 - MOST_WAITING]:
            self.waiting.pop(oldest, None)
        reference = weakref.ref(node, lambda dead: self.waiting.pop(dead, None))
        self.waiting[reference] = work.call, NodeOutputs(node, results), work.notes[:1]

    def _backward(self, region: Region, backward: Callable[..., Any], *args: Any) -> Any:
        # Dynamo is on here if a compiled function has called `backward`, and must not trace the judge.
        frames = torch._C._dynamo.eval_frame
        callback = frames.set_eval_frame(None)
        try:
            if not _watching:
                return backward(*args)
            work = BackwardWork(self.graph, region, backward, args)
            if judged := self.waiting.pop(weakref.ref(args[0]), None):
                work.follow(*judged)
            return _watching[-1].run_work(work)
        finally:
            frames.set_eval_frame(callback)


def _hook_region(wrapper: Any) -> None:
    """Put a hook into the wrapper that torch.compile has made, unless it has one."""
    is_wrapper = type(wrapper) is FunctionType and wrapper.__code__.co_name == "compile_wrapper"
    if is_wrapper and (cell := _cell(wrapper, "fn")) and not isinstance(cell.cell_contents, _RegionHook):
        with suppress(Exception):  # its graphs are then watched, and said to be unjudged
            context = _cell(wrapper, "self").cell_contents
            cell.cell_contents = _RegionHook(Region(cell.cell_contents, weakref.ref(wrapper), context))


def _hook_earlier_code(frames: Any) -> None:
    """Put hooks into the functions and the graphs that were compiled before the watching."""
    methods = (frames._TorchDynamoContext.__call__, frames.DisableContext.__call__)
    codes = [code for method in methods for code in method.__code__.co_consts if isinstance(code, CodeType)]
    for function in gc.get_referrers(*codes):
        _hook_region(function)
        if getattr(function, "_torchdynamo_disable_msg", "") == _GRAPH_WRAPPER:
            cell = _cell(function, "fn")
            if not isinstance(cell.cell_contents, _GraphHook):
                cell.cell_contents = _GraphHook(Graph(cell.cell_contents))


def _expecting_a_mode(build_guards: Callable[..., None]) -> Callable[..., None]:
    """Return a builder of Dynamo's guards whose guards hold under the recorder's dispatch mode.

    torch 2.9 builds them with every mode off, and checks them with the mode on. So it would compile each call
    anew, and after eight give up.
    """
    members = {
        "__torch_dispatch__": lambda self, function, types, args=(), kwargs=None: function(
            *args, **kwargs or {}
        ),
        "_should_skip_dynamo": classmethod(lambda kind: False),
    }
    idle_mode = type("IdleMode", (torch.utils._python_dispatch.TorchDispatchMode,), members)()

    def build(*args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if (calls := getattr(_thread, "calls", ())) and calls[-1].is_in_mode:
                torch._C._push_on_torch_dispatch_stack(idle_mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, None)
            build_guards(*args, **kwargs)

    return build


def watch_compiled_code(
    dynamo: Any, undo: ExitStack, replace: Callable[[Any, str, Any], None], run_work: Callable[[Work], Any]
) -> None:
    """Hand each run of a compiled graph to `run_work`, until `undo` is closed. `replace` makes patches."""
    frames, graphs = dynamo.eval_frame, dynamo.output_graph.OutputGraph
    wrap, compile_graph = frames._TorchDynamoContext.__call__, graphs.call_user_compiler

    def wrap_and_hook(context: Any, function: Any) -> Any:
        _hook_region(wrapper := wrap(context, function))
        return wrapper

    def compile_and_hook(output_graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if output_graph.export:
            return compile_graph(output_graph, module, *args, **kwargs)
        known = describe_graph(output_graph, module)
        return _GraphHook(Graph(compile_graph(output_graph, module, *args, **kwargs), **known))

    for hook in (_RegionHook.__call__, _GraphHook._backward, register_hook_table):
        frames.skip_code(hook.__code__)
    _hook_earlier_code(frames)
    replace(frames._TorchDynamoContext, "__call__", wrap_and_hook)
    replace(graphs, "call_user_compiler", compile_and_hook)
    if not hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals"):
        checks = dynamo.guards.CheckFunctionManager
        replace(checks, "__init__", _expecting_a_mode(checks.__init__))
    _watching.append(watching := _Listening(run_work))
    undo.callback(_watching.remove, watching)
