"""Workarounds for a program in which a value does not fit its dtype.

Snippets print the first three functions, so each imports what it needs.
"""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.remedies import Remedy, with_private_names
from rocmlab.ops.core.source import literal, printed


def widen(model: str, path: str, narrow: Any, wide: Any) -> None:
    """Run the layer at `path` in the `wide` dtype, in each model whose class is named `model`.

    The layer's output is narrowed again, unless the path is empty and so means the whole model.
    """
    import weakref

    with_state: Any = torch.nn.utils.stateless._reparametrize_module

    def cast(values: Any, old: Any, new: Any) -> Any:
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: t.to(new) if t.dtype == old else t, values
        )

    def wrap(layer: Any) -> None:
        forward = layer.forward

        def widened(*args: Any, **kwargs: Any) -> Any:
            state = cast({**dict(layer.named_parameters()), **dict(layer.named_buffers())}, narrow, wide)
            device = next((t.device.type for t in (*args, *state.values()) if torch.is_tensor(t)), "cpu")
            with (
                torch.autocast(device.replace("meta", "cpu"), enabled=False),
                with_state(layer, state, tie_weights=True),
            ):
                output = forward(*cast(args, narrow, wide), **cast(kwargs, narrow, wide))
            for name, buffer in layer.named_buffers():  # running statistics
                if buffer.dtype == narrow and layer.training:
                    buffer.data.copy_(state[name])
            return cast(output, wide, narrow) if path else output

        layer.forward = widened

    call = torch.nn.Module.__call__
    searched: Any = weakref.WeakValueDictionary()

    def called(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self).__name__ == model and id(self) not in searched:
            searched[id(self)] = self
            if (layer := dict(self.named_modules()).get(path)) is not None:
                wrap(layer)
        return call(self, *args, **kwargs)

    torch.nn.Module.__call__ = called  # type: ignore[method-assign]


def never_float16() -> None:
    """Give the program float32 wherever it asks for float16, in every thread."""
    import threading

    tree = torch.utils._pytree
    # These read bytes as a dtype, or only ask about a tensor.
    as_it_is = (
        "view",
        "frombuffer",
        "from_file",
        "set_",
        "untyped_storage",
        "data_ptr",
        "__get__",
        "__set__",
    )

    def widened(value: Any) -> Any:
        if torch.is_tensor(value) and value.dtype is torch.float16:  # it was loaded, or came from numpy
            with torch.inference_mode(value.is_inference()):
                value.data = value.data.float()
        return torch.float32 if value is torch.float16 else value

    class Wider(torch.overrides.TorchFunctionMode):
        """Gives every call float32 in place of float16."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(function, "__name__", "") not in as_it_is:
                args, kwargs = tree.tree_map(widened, (args, kwargs))
            if function is torch.Tensor.half:
                function = torch.Tensor.float
            return function(*args, **(kwargs or {}))

    start, rebuild = torch.autocast.__init__, torch._utils._rebuild_tensor
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        self._enabled = self._enabled and self.fast_dtype != torch.float16

    def load(*args: Any) -> Any:  # torch.load lays a tensor over the file's bytes
        with torch._C.DisableTorchFunction():
            return rebuild(*args)  # type: ignore[no-untyped-call]

    def in_thread(self: Any) -> None:  # a mode belongs to one thread
        with Wider():
            bootstrap(self)

    torch.autocast.__init__ = init  # type: ignore[method-assign]
    torch._utils._rebuild_tensor, thread._bootstrap_inner = load, in_thread
    Wider().__enter__()  # type: ignore[no-untyped-call]


def optimize_in_float32() -> None:
    """Make every optimizer step on float32 copies of its float16 weights, and keep its state so too."""
    import importlib

    hooks, weak = map(importlib.import_module, ("torch.optim.optimizer", "torch.utils.weak"))
    masters = weak.WeakIdKeyDictionary()  # float32 weights, in which small steps add up
    narrow: list[Any] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if weight.dtype is torch.float16 and (grad := weight.grad) is not None:
                master = masters.get(weight, weight.data).to(weight.device, torch.float32)
                narrow.append((weight, weight.data, grad))
                weight.grad = None
                # Where the program has set the weight since the last step, its value wins.
                weight.data = master.where(master.half() == weight.data, weight.data)
                weight.grad = grad.float()
                state = optimizer.state[weight]  # loading a checkpoint narrows it
                for name, value in state.items():
                    if torch.is_tensor(value) and value.dtype is torch.float16:
                        state[name] = value.float()

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        while narrow:
            weight, data, grad = narrow.pop()
            weight.grad, masters[weight] = None, weight.data
            weight.data = data.copy_(weight.data)
            weight.grad = grad

    hooks.register_optimizer_step_pre_hook(before)
    hooks.register_optimizer_step_post_hook(after)


def _never_float16_remedy() -> Remedy:
    return Remedy(
        "Use float32 wherever the program asks for float16",
        with_private_names(printed(never_float16), "never_float16()"),
    )


def wider_optimizer_remedies() -> list[Remedy]:
    """Return the changes for an optimizer whose state is too small for float16."""
    snippet = with_private_names(printed(optimize_in_float32), "optimize_in_float32()")
    return [Remedy("Keep the optimizer's state in float32", snippet), _never_float16_remedy()]


def wider_layer_remedies(model: str, layers: tuple[str, ...], dtype: str) -> list[Remedy]:
    """Return the changes for a layer whose values do not fit `dtype`, the smallest first.

    `layers` has its path, and then that of each layer that holds it: its output may not fit either.
    """
    if dtype == "float64":
        return []
    wide = "float32" if dtype == "float16" else "float64"
    remedies = []
    for path in dict.fromkeys(layers):
        what = f"the layer {path}" if path else f"all of {model}"
        call = f"widen({literal(model)}, {literal(path)}, torch.{dtype}, torch.{wide})"
        remedies.append(Remedy(f"Run {what} in {wide}", with_private_names(printed(widen), call)))
    if dtype == "float16":
        remedies.append(_never_float16_remedy())
    return remedies
