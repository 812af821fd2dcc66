"""The lines that get round a fault of the compiler, and leave the rest of the program compiled.

The functions that `printed` is given are copied into `fixed.py`. They run right after `import torch`, before
the program has defined anything, so they go by names.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, Callable

from rocmlab.model import narrowing as record
from rocmlab.model.narrowing import CompilerFix
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.source import literal, printed
from rocmlab.worker.narrowing.bisector import CompilerBlame
from rocmlab.worker.narrowing.pieces import executed

MOST_OPERATORS = 3  # that are tried after the one that the bisector has named
_EVERYWHERE = "Everything stays compiled, and may be a little slower."
# Settings of inductor that the bisector does not try, with the kind of device that they bear on.
_SETTINGS = (
    ("inplace_buffers", False, ""),
    ("allow_buffer_reuse", False, ""),
    ("constant_and_index_propagation", False, ""),
    ("split_reductions", False, "cuda"),
    ("triton.persistent_reductions", False, "cuda"),
    ("max_fusion_size", 1, ""),
    ("cpp.simdlen", 1, "cpu"),
)


def use_eager_kernel(operator: str) -> None:
    """Make inductor call an operator's eager kernel, and generate no code for it."""
    from importlib import import_module

    inductor: Any = import_module("torch._inductor.graph")
    usual = inductor.fallback_node_due_to_unsupported_type
    inductor.fallback_node_due_to_unsupported_type = lambda node: str(node.target) == operator or usual(node)
    torch.compiler.config.cache_key_tag += f" eager {operator}"  # or code from the cache would be used


def do_not_decompose(operator: str) -> None:
    """Keep an operator whole, where the compiler would write it as simpler ones."""
    from importlib import import_module

    tracer: Any = import_module("torch.fx.experimental.proxy_tensor")
    usual = tracer.maybe_handle_decomp

    def decompose_others(mode: Any, op: Any, *args: Any) -> Any:
        if str(op) != operator:
            return usual(mode, op, *args)
        lowering = import_module("torch._inductor.lowering")
        if op not in lowering.lowerings:  # inductor then calls its eager kernel
            lowering.make_fallback(op, lowering.constrain_to_fx_strides, warn=False, override_decomp=True)
        return NotImplemented

    tracer.maybe_handle_decomp = decompose_others
    torch.compiler.config.cache_key_tag += f" whole {operator}"  # or code from the cache would be used


def skip_pass(name: str) -> None:
    """Make inductor skip a pass, in a torch that has no setting for that."""
    from importlib import import_module

    observer = import_module("torch.fx.passes.graph_transform_observer").GraphTransformObserver
    usual = observer._check_disable_pass
    observer._check_disable_pass = lambda self: self.passname == name or usual(self)
    torch.compiler.config.cache_key_tag += f" without {name}"  # or code from the cache would be used


def do_not_trace(name: str) -> None:
    """Make Dynamo break its graph at the function with this qualified name, and run that eagerly."""
    from importlib import import_module

    rules: Any = import_module("torch._dynamo.trace_rules")
    usual = rules.check_verbose

    def check(function: Any, *args: Any, **kwargs: Any) -> Any:
        code = function.get_code() if hasattr(function, "get_code") else function
        if getattr(code, "co_qualname", getattr(code, "co_name", "")) == name:
            return rules.SkipResult(True, "it is compiled wrongly")
        return usual(function, *args, **kwargs)

    rules.check_verbose = check


def region_name(function: Any) -> str:
    """Return the name of what torch.compile is given: a function's own, or that of a module's class."""
    if getattr(function, "__name__", "") == "_call_impl":  # from Module.compile()
        function = function.__self__
    function = getattr(function, "func", function) if not isinstance(function, torch.nn.Module) else function
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]


def do_not_compile(name: str) -> None:
    """Make torch.compile leave the function, or the class of module, with this name as it is."""
    usual = torch.compile

    def compile_others(model: Any = None, **options: Any) -> Any:
        if model is None:
            return lambda model: compile_others(model, **options)
        if region_name(model) == name:
            return torch.compiler.disable(model)  # type: ignore[no-untyped-call]
        return usual(model, **options)

    torch.compile = compile_others


def calling(function: Callable[[str], None], name: str) -> str:
    """Return lines that define one of the functions above, and call it."""
    return "\n\n".join((*printed(function), f"{function.__name__}({literal(name)})"))


def _setting(module: str, name: str, value: Any, price: str = _EVERYWHERE) -> CompilerFix:
    line = f"{module}.config.{name} = {literal(value)}"
    return CompilerFix(f"Set {line}", price, f"import {module}.config\n{line}")


def _eager_kernel(operator: str) -> CompilerFix:
    return CompilerFix(
        f"Have inductor call the eager kernel of {operator}",
        f"Everything stays compiled, but {operator} is fused with nothing.",
        calling(use_eager_kernel, operator),
    )


def without_pass(name: str) -> CompilerFix:
    """Return the change that turns a pass of inductor off, wherever it runs."""
    code = f"import torch._inductor.config\ntorch._inductor.config.disabled_passes += {literal(f',{name}')}"
    has_setting = hasattr(import_module("torch._inductor.config"), "disabled_passes")
    words = f"Turn off inductor's pass {name}"
    return CompilerFix(words, _EVERYWHERE, code if has_setting else calling(skip_pass, name))


def fixes_for(blame: CompilerBlame, devices: set[str]) -> Iterator[CompilerFix]:
    """Yield the changes to the compiler that may get round a fault, the narrowest first."""
    if blame.kind == record.PASS:
        yield without_pass(blame.name)
    elif blame.kind == record.DECOMPOSITION:
        words = f"Do not decompose {blame.name}"
        yield CompilerFix(words, _EVERYWHERE, calling(do_not_decompose, blame.name))
    elif blame.name == record.GPU_GRAPHS:
        yield NO_GPU_GRAPHS
    elif blame.kind == record.SETTING:
        module = "torch._inductor" if blame.stage == record.INDUCTOR else "torch._functorch"
        yield _setting(module, blame.name, blame.value)
    elif blame.kind == record.LOWERING:
        yield from map(_eager_kernel, (blame.name, *blame.later[:MOST_OPERATORS]))
    if blame.stage == record.INDUCTOR:
        for name, value, device in _SETTINGS:
            if not device or device in devices:
                yield _setting(
                    "torch._inductor", name, value, "Everything stays compiled, but may be slower."
                )


STATIC_SHAPES = _setting(
    "torch._dynamo",
    "automatic_dynamic_shapes",
    False,
    "Each new shape is compiled anew, up to Dynamo's limit.",
)
NO_GPU_GRAPHS = CompilerFix(  # the setting would not do, since a mode of torch.compile overrules it
    "Have inductor record no GPU graphs",
    "Everything stays compiled, but each kernel is launched by itself.",
    "import torch._inductor.compile_fx\n"
    "torch._inductor.compile_fx.cudagraphify = lambda compiled, *args, **kwargs: compiled",
)
NO_CACHES = _setting("torch._inductor", "fx_graph_cache", False, "Each start compiles everything anew.")


@contextmanager
def applied(fix: CompilerFix) -> Iterator[None]:
    """Run a fix's own lines, and undo them after the block."""
    replaced = {
        "torch._inductor.graph": "fallback_node_due_to_unsupported_type",
        "torch.fx.experimental.proxy_tensor": "maybe_handle_decomp",
        "torch._inductor.compile_fx": "cudagraphify",
    }
    with ExitStack() as undo:
        for module, name in replaced.items():
            undo.callback(setattr, import_module(module), name, getattr(import_module(module), name))
        observer = import_module("torch.fx.passes.graph_transform_observer").GraphTransformObserver
        undo.callback(setattr, observer, "_check_disable_pass", observer._check_disable_pass)
        for module in ("torch._inductor", "torch._functorch", "torch.compiler"):
            config = import_module(f"{module}.config")
            undo.callback(_restore, config, config.get_config_copy())
        executed(f"import torch\n{fix.code}")
        yield


def _restore(config: Any, before: dict[str, Any]) -> None:
    for name, value in config.get_config_copy().items():
        if isinstance(value, (bool, int, str)) and value != before[name]:
            setattr(config, name, before[name])
