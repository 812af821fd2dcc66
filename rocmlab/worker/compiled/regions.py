"""A compiled function and its graphs, as the hooks know them."""

from __future__ import annotations

import inspect
import itertools
import random
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType, MethodType
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch

MOST_SHAPES = 8  # for one graph that are distinct work; any further ones count as one
_RESUMES = ("__resume_at", "torch_dynamo_resume_in")  # how Dynamo names the code after a graph break
# These frames of torch's may lie between a compiled function and its traced frame. They change nothing.
_PASSING_FRAMES = ("_wrapped_call_impl", "_call_impl", "decorate_context", "decorate_autocast")
_graphs_by_label: dict[str, Any] = defaultdict(itertools.count)


class Region:
    """A function or a module that was given to torch.compile."""

    def __init__(self, inner: Callable[..., Any], compiled: Callable[[], Any], context: Any) -> None:
        """`inner` is what the wrapper calls, `compiled` a weak reference to that, and `context` Dynamo's."""
        self.inner, self._compiled, self.context = inner, compiled, context
        given = inspect.unwrap(inner, stop=inspect.ismethod)
        owner: Any = getattr(given, "__self__", None)
        is_call = getattr(given, "__name__", "") in _PASSING_FRAMES and isinstance(owner, torch.nn.Module)
        self.function: Any = owner if is_call else given
        self.is_module = isinstance(self.function, torch.nn.Module)
        written: Any = (
            self.function.forward if self.is_module else getattr(self.function, "func", self.function)
        )
        self.code: CodeType | None = getattr(inspect.unwrap(written), "__code__", None)
        is_python_function = self.code is not None and not self.is_module
        name = getattr(written, "__qualname__" if is_python_function else "__name__", type(written).__name__)
        self.name = type(self.function).__name__ if self.is_module else str(name).rpartition("<locals>.")[2]

    @property
    def compiled(self) -> Any:
        """The callable that torch.compile has made of it."""
        return self._compiled()

    def has_hooks(self) -> bool:
        """Return whether hooks run around its module's `forward`. Dynamo traces each by itself."""
        tables = vars(self.function) if self.is_module else {}
        is_global = self.is_module and torch.nn.modules.module._has_any_global_hook()  # type: ignore[no-untyped-call]
        return bool(
            is_global or any(tables.get(f"_{kind}_hooks") for kind in ("forward", "forward_pre", "backward"))
        )


@dataclass(eq=False)
class RunningCall:
    """A call of a region that has not returned yet."""

    region: Region
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType | None  # that of the hook which has made it
    python_random: Any = field(default_factory=random.getstate)  # Dynamo draws these before its graph runs
    is_in_mode: bool = field(default_factory=lambda: bool(torch._C._len_torch_dispatch_stack()))
    graphs: int = 0  # that have run so far
    when_returned: Callable[[Any], None] | None = None  # takes the function's output


@dataclass(eq=False)
class Graph:
    """One graph that Dynamo has traced and had compiled. Little is known of one from before the watching."""

    compiled: Callable[..., Any]
    module: Any = None  # the GraphModule
    source: Any = None  # its Python code, from before a backend's passes changed the module
    backend: Any = None
    ends_at_break: bool | None = None
    written: frozenset[int] = frozenset()  # the positions of the inputs that it overwrites
    also_changes: tuple[Any, ...] = ()  # the global objects that its frame may change
    takes_arrays: bool = False  # numpy's, which a repeat of the function could overwrite
    label: str = ""
    number: int = 0  # among the graphs with its label
    code: CodeType | None = None  # of the frame that runs it
    is_judged_whole: bool = False  # against the user's function
    shapes: set[Any] = field(default_factory=set)
    judged_s: float = 0.0  # that its latest judgement took

    def is_whole(self, call: RunningCall, frame: FrameType) -> bool:
        """Return whether the frame that runs this graph is all of a call, and was traced to its end."""
        code = frame.f_code
        if (
            call.graphs
            or self.ends_at_break
            or any(n.startswith(_RESUMES) for n in (code.co_name, *code.co_names))
        ):
            return False
        if self.ends_at_break is None:
            reasons = sys.modules["torch._dynamo.utils"].graph_break_reasons
            stacks = (reason.user_stack[0] for reason in reasons if reason.user_stack)
            if any((at.filename, at.name) == (code.co_filename, code.co_name) for at in stacks):
                return False
        outer = frame.f_back
        if outer is not call.frame and call.region.has_hooks():
            return False
        while outer is not None and outer is not call.frame and outer.f_code.co_name in _PASSING_FRAMES:
            outer = outer.f_back
        return outer is call.frame

    def name_after(self, region: Region, code: CodeType, is_whole: bool) -> None:
        """Give it its label, when it first runs."""
        self.code, self.is_judged_whole = (region.code or code) if is_whole else code, is_whole
        part = code.co_name.removeprefix(f"{_RESUMES[1]}_").replace("_at_", " from line ")
        is_own = part.partition(" ")[0] == getattr(region.code, "co_name", "")
        self.label = (
            region.name
            if is_whole
            else region.name + (part[len(part.partition(" ")[0]) :] if is_own else f" in {part}")
        )
        self.number = next(_graphs_by_label[self.label])

    def uncompiled(self) -> Callable[..., Any]:
        """Return the graph as Dynamo traced it, as a plain function."""
        names = {**self.source.globals, "__name__": "torch.fx"}
        exec(compile(self.source.src, "<eval_with_key> of rocmlab", "exec"), names)
        return MethodType(names["forward"], self.module)

    def signature(self, tensors: list[Any]) -> tuple[Any, ...]:
        """Return what makes a run of it distinct. A graph with dynamic shapes may run at a great many."""
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if len(self.shapes) < MOST_SHAPES:
            self.shapes.add(shapes)
        return self.number, shapes if shapes in self.shapes else ()

    def settings(self, region: Region) -> dict[str, Any]:
        """Return the keywords of torch.compile that are in force for it. A mode shows as its options."""
        backend = self.backend
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        return {
            "backend": str(getattr(backend, "compiler_name", "inductor")),
            "options": dict(getattr(backend, "config", {})),
            "dynamic": getattr(region.context, "_dynamic", None),
            "fullgraph": bool(getattr(region.context, "fullgraph", False)),
        }


def _changed_globals(output_graph: Any) -> tuple[Any, ...]:
    """Return the older objects that a traced frame changes, as far as it reaches them by global names."""
    effects = output_graph.side_effects
    objects = {id(value): value for value in effects.keepalive}
    return tuple(
        objects[key]
        for key, variable in effects.id_to_variable.items()
        if key in objects and "GlobalSource" in repr(variable.source) and effects.is_modified(variable)
    )


def _custom_operators(targets: list[Any]) -> list[Any]:
    """Return the definitions of a graph's custom operators. Dynamo does not see what they change."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    names = {
        getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "") for target in targets
    }
    return [definitions[name] for name in names if name in definitions]


def describe_graph(output_graph: Any, module: Any) -> dict[str, Any]:
    """Return the fields of a `Graph` that Dynamo knows, before a backend has changed its module."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    values = [node.meta.get("example_value") for node in inputs]
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
    targets = [node.target for graph in graphs for node in graph.nodes]
    fields = {"module": module, "backend": output_graph.compiler_fn, "ends_at_break": True}
    with suppress(Exception):  # then the graph is judged by itself, with what is known
        fields["source"] = module.graph.python_code("self")
        # Dynamo does not know which tensors a Triton kernel writes, nor counts an inference tensor's writes.
        has_triton = any("triton_kernel" in str(target) for target in targets)
        tensors = ((at, value) for at, value in enumerate(values) if isinstance(value, torch.Tensor))
        fields["written"] = frozenset(at for at, t in tensors if has_triton or t.is_inference() or t._version)
        fields["takes_arrays"] = any(
            "NumpyTensorSource" in repr(arg.source) for arg in output_graph.graphargs
        )
        fields["also_changes"] = (*_changed_globals(output_graph), *_custom_operators(targets))
        fields["ends_at_break"] = output_graph.compile_subgraph_reason.graph_break
    return fields
