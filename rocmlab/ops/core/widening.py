"""Workarounds for a value that does not fit its dtype. Snippets print these."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.remedies import Remedy, private
from rocmlab.ops.core.source import literal, printed


def widen(model: str, path: str, narrow: Any, wide: Any) -> None:
    import weakref

    holding: Any = torch.nn.utils.stateless._reparametrize_module

    def cast(values: Any, old: Any, new: Any) -> Any:
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t: t.to(new) if t.dtype == old else t, values
        )

    def wrap(layer: Any) -> None:
        forward = layer.forward

        def widened(*args: Any, **kwargs: Any) -> Any:
            state = cast({**dict(layer.named_parameters()), **dict(layer.named_buffers())}, narrow, wide)
            device = next((t.device.type for t in (*args, *state.values()) if torch.is_tensor(t)), "cpu")
            with torch.autocast(device, enabled=False), holding(layer, state, tie_weights=True):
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
    tree_map = torch.utils._pytree.tree_map

    class Wider(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is not torch.Tensor.view:  # which reads bytes as a dtype
                args, kwargs = tree_map(lambda a: torch.float32 if a is torch.float16 else a, (args, kwargs))
            return (torch.Tensor.float if function is torch.Tensor.half else function)(
                *args, **(kwargs or {})
            )

    start = torch.autocast.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        self._enabled = self._enabled and self.fast_dtype != torch.float16

    torch.autocast.__init__ = init  # type: ignore[method-assign]
    Wider().__enter__()  # type: ignore[no-untyped-call]


def wider(model: str, layers: tuple[str, ...], dtype: str) -> list[Remedy]:
    """The layer itself, then each that holds it: its output may not fit either."""
    wide = "float32" if dtype == "float16" else "float64"
    found = [
        Remedy(
            f"Run {f'the layer {path}' if path else f'all of {model}'} in {wide}",
            private(printed(widen), f"widen({literal(model)}, {literal(path)}, torch.{dtype}, torch.{wide})"),
        )
        for path in dict.fromkeys(layers)
        if dtype != "float64"
    ]
    if dtype == "float16":
        snippet = private(printed(never_float16), "never_float16()")
        found.append(Remedy("Use float32 wherever the program asks for float16", snippet))
    return found
