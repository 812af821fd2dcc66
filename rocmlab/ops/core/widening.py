"""Workarounds for a program in which a value does not fit its dtype, or whose dtype is too coarse.

Snippets print the functions that take effect in the program, so each imports what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rocmlab.model.words import join_words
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


def in_every_thread(mode: Any) -> None:
    """Enter a class of torch function mode for good: in this thread, and in each that starts later."""
    import threading

    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def in_thread(self: Any) -> None:  # a mode belongs to one thread
        with mode():
            bootstrap(self)

    thread._bootstrap_inner = in_thread
    mode().__enter__()


def line_mark() -> int:
    """Return a checksum of the text of the program's line that is running. Edits elsewhere leave it alone."""
    import linecache
    import sys
    import zlib

    frame: Any = sys._getframe(1)
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "rocmlab", "contextlib")
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()
    return zlib.crc32((text or f"{frame.f_code.co_name}:{frame.f_lineno}").encode(errors="replace"))


def widen_lines(marks: Any, narrow: Any) -> None:
    """Compute in float32 on the lines that have these marks, wherever they use one of the `narrow` dtypes.

    What they compute stays in float32 until it meets a narrow tensor, or is cast.
    """
    import importlib
    import re
    import weakref

    tree, weak = torch.utils._pytree, importlib.import_module("torch.utils.weak")
    widened = weak.WeakIdKeyDictionary()  # the tensors that would have been narrow
    unrounded: Any = weakref.WeakKeyDictionary()  # by storage: a small tensor as it was before its cast
    casts = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16}

    def is_narrow(value: Any) -> bool:
        return any((value.dtype if torch.is_tensor(value) else value) is dtype for dtype in narrow)

    def kept_of(tensor: Any) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        return unrounded.get(tensor.untyped_storage()) if is_plain else None

    def wide(value: Any) -> Any:
        if not torch.is_tensor(value):
            return torch.float32 if is_narrow(value) else value
        if (kept := kept_of(value)) is not None:
            kept = kept.to(value.device).as_strided(value.shape, value.stride(), value.storage_offset())
            is_unchanged = sum(kept.to(dtype) == value for dtype in narrow) > 0
            lost = (kept - value.detach()).where(is_unchanged, 0)
            return value.float() + lost.nan_to_num(0, 0, 0)
        return value.float() if is_narrow(value) else value

    def keep_unrounded(source: Any, copy: Any) -> None:
        is_small = copy.layout == torch.strided and copy.numel() <= 4096 and copy.is_contiguous()
        is_rounded = is_narrow(copy) or (copy.dtype is torch.float32 and kept_of(source) is not None)
        if is_small and is_rounded and not (copy.is_meta or source.is_complex()):
            unrounded[copy.untyped_storage()] = wide(source.detach()).float().flatten().clone()

    def mark(output: Any, given: list[Any]) -> Any:
        for value in tree.tree_leaves(output):
            if torch.is_tensor(value) and value.dtype is torch.float32 and all(value is not t for t in given):
                widened[value] = True
        return output

    class WiderLines(torch.overrides.TorchFunctionMode):
        """Gives the calls on some lines float32, and narrows their results where those are used."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            asks = name in ("__set__", "size", "dim", "stride", "data_ptr", "untyped_storage")
            reads_bytes = name == "view" and isinstance(args[-1], torch.dtype)
            if asks or reads_bytes or torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if name == "__get__":  # an attribute, such as T or dtype
                output = function(*args, **kwargs)
                if args[0] not in widened:
                    return output
                return narrow[-1] if output is torch.float32 else mark(output, [args[0]])
            # A tensor that is written in place must stay the one that it is.
            fixed = 1 if re.fullmatch(r"\w*[^_]_|__(i(add|sub|mul|(true)?div)|setitem)__", name) else 0
            values = tree.tree_leaves((args, kwargs))
            met = next((value.dtype for value in values if torch.is_tensor(value) and is_narrow(value)), None)
            carries = any(torch.is_tensor(value) and value in widened for value in values)
            if line_mark() in marks and "out" not in kwargs:
                carries = carries or any(map(is_narrow, values)) or casts.get(function) in narrow
                function = torch.Tensor.float if casts.get(function) in narrow else function
                rest, kwargs = tree.tree_map(wide, (args[fixed:], kwargs))
                with torch._C._DisableAutocast():
                    output = function(*args[:fixed], *rest, **kwargs)
                if carries and name in ("to", "type", "type_as", "half", "bfloat16") and output is args[0]:
                    output = output.view_as(output)  # a cast that is left out still gives a new tensor
            elif carries and met:
                rest, kwargs = tree.tree_map_only(
                    torch.Tensor, lambda t: t.to(met) if t in widened else t, (args[fixed:], kwargs)
                )
                return function(*args[:fixed], *rest, **kwargs)
            else:
                output = function(*args, **kwargs)
                if name in ("to", "half", "bfloat16", "float", "cuda") and output is not args[0]:
                    keep_unrounded(args[0], output)
                if name == "float" or any(value is torch.float32 for value in values):  # meant to be wide
                    return output.view_as(output) if carries and torch.is_tensor(output) else output
            return mark(output, values) if carries else output

    in_every_thread(WiderLines)


def use_float32(*narrow: Any) -> None:
    """Give the program float32 wherever it asks for one of the `narrow` dtypes, in every thread."""
    casts = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16}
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
        if torch.is_tensor(value) and value.dtype in narrow:  # it was loaded, or came from numpy
            with torch.inference_mode(value.is_inference()):
                value.data = value.data.float()
        return torch.float32 if isinstance(value, torch.dtype) and value in narrow else value

    class Wider(torch.overrides.TorchFunctionMode):
        """Gives every call float32 in place of the narrow dtypes."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(function, "__name__", "") not in as_it_is:
                args, kwargs = tree.tree_map(widened, (args, kwargs))
            if casts.get(function) in narrow:
                function = torch.Tensor.float
            return function(*args, **(kwargs or {}))

    start, rebuild = torch.autocast.__init__, torch._utils._rebuild_tensor
    set_default = torch._C._set_default_dtype

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        self._enabled = self._enabled and self.fast_dtype not in narrow

    def load(*args: Any) -> Any:  # torch.load lays a tensor over the file's bytes
        with torch._C.DisableTorchFunction():
            return rebuild(*args)  # type: ignore[no-untyped-call]

    torch.autocast.__init__ = init  # type: ignore[method-assign]
    torch._utils._rebuild_tensor = load
    torch._C._set_default_dtype = lambda dtype: set_default(widened(dtype))  # type: ignore[assignment]
    in_every_thread(Wider)


def optimize_in_float32(dtype: Any) -> None:
    """Make every optimizer step on float32 copies of its weights in `dtype`, and keep its state so too."""
    import importlib

    hooks, weak = map(importlib.import_module, ("torch.optim.optimizer", "torch.utils.weak"))
    masters = weak.WeakIdKeyDictionary()  # float32 weights, in which small steps add up
    narrow: list[Any] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if weight.dtype is dtype and (grad := weight.grad) is not None:
                master = masters.get(weight, weight.data).to(weight.device, torch.float32)
                narrow.append((weight, weight.data, grad))
                weight.grad = None
                # Where the program has set the weight since the last step, its value wins.
                weight.data = master.where(master.to(dtype) == weight.data, weight.data)
                weight.grad = grad.float()
                state = optimizer.state[weight]  # loading a checkpoint narrows it
                for name, value in state.items():
                    if torch.is_tensor(value) and value.dtype is dtype:
                        state[name] = value.float()

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        while narrow:
            weight, data, grad = narrow.pop()
            weight.grad, masters[weight] = None, weight.data
            weight.data = data.copy_(weight.data)
            weight.grad = grad

    hooks.register_optimizer_step_pre_hook(torch.no_grad()(before))
    hooks.register_optimizer_step_post_hook(after)


def _spelt(dtypes: Sequence[str]) -> str:
    return ", ".join(f"torch.{dtype}" for dtype in dtypes)


def float32_remedy(dtypes: Sequence[str]) -> Remedy:
    """Return the change that runs a whole program in float32, in place of these dtypes."""
    return Remedy(
        f"Use float32 wherever the program asks for {' or '.join(dtypes)}",
        with_private_names(printed(use_float32), f"use_float32({_spelt(dtypes)})"),
    )


def _lines_in_words(lines: Iterable[str]) -> str:
    """Return lines such as `train.py:4` with each file named once."""
    by_file: dict[str, list[str]] = {}
    for line in lines:
        file, _, number = line.replace(", line ", ":").rpartition(":")
        by_file.setdefault(file, []).append(number)
    named = []
    for file, numbers in by_file.items():
        listed = join_words(sorted(numbers, key=lambda number: number.zfill(9)), "and")
        named.append(f"line{'s' if numbers[1:] else ''} {listed} of {file}")
    return ", and ".join(named)


def wider_lines_remedy(lines: Mapping[str, int], dtypes: Sequence[str]) -> Remedy:
    """Return the change that runs some lines in float32. Each is given by its name, with its `line_mark`."""
    call = (
        "# Each number is a checksum of one line's text. If you edit that line, write float32 into it.\n"
        f"widen_lines({literal(sorted(set(lines.values())))}, [{_spelt(dtypes)}])"
    )
    return Remedy(f"Run {_lines_in_words(lines)} in float32", with_private_names(printed(widen_lines), call))


def wider_optimizer_remedies(dtype: str = "float16") -> list[Remedy]:
    """Return the changes for an optimizer whose state, or whose steps, are too small for `dtype`."""
    snippet = with_private_names(printed(optimize_in_float32), f"optimize_in_float32(torch.{dtype})")
    return [Remedy("Keep the optimizer's state in float32", snippet), float32_remedy([dtype])]


def wider_layer_remedy(model: str, path: str, dtype: str, wide: str) -> Remedy:
    """Return the change that runs one layer of a model in a `wide` dtype. An empty path is all of it."""
    what = f"the layer {path}" if path else f"all of {model}"
    call = f"widen({literal(model)}, {literal(path)}, torch.{dtype}, torch.{wide})"
    return Remedy(f"Run {what} in {wide}", with_private_names(printed(widen), call))


def wider_layer_remedies(model: str, layers: tuple[str, ...], dtype: str) -> list[Remedy]:
    """Return the changes for a layer whose values do not fit `dtype`, the smallest first.

    `layers` has its path, and then that of each layer that holds it: its output may not fit either.
    """
    if dtype == "float64":
        return []
    wide = "float32" if dtype == "float16" else "float64"
    remedies = [wider_layer_remedy(model, path, dtype, wide) for path in dict.fromkeys(layers)]
    if dtype == "float16":
        remedies.append(float32_remedy([dtype]))
    return remedies
