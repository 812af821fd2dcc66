"""A call as lines of Python. A worker runs these very lines, and a repro script prints them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from rocmlab.model.call import Call, Code, Setting, TensorSpec, Values, is_floating, strides_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.source import indented, literal, literals, wrap_line

# A larger tensor is drawn a piece at a time, so that one of 16 bits never exists in float32 too. torch draws
# normal samples 16 at a time, so the pieces join up to exactly what one `torch.randn` gives.
LARGE, PIECE = 1 << 24, 1 << 20
LEVELS = 1000.0  # the largest value of a channel, where each has one


def scaled_expression(text: str, scale: float, shift: float) -> str:
    """Return source for `text * scale + shift`, without the parts that change nothing."""
    terms = ""
    if scale != 1:
        terms += f" * {literal(scale)}"
    if shift:
        terms += f" + {literal(shift)}"
    return f"({text}{terms})" if terms else text


def _draw_expression(values: Values, shape: Sequence[object], dtype: str) -> str:
    """Return source that draws these values as a contiguous tensor on the CPU."""
    sizes = literals(shape) or "()"
    if values.kind == "given":
        text = f"torch.tensor({literal(list(values.numbers))}, dtype=torch.{dtype}).view({sizes})"
    elif values.kind == "whole":
        text = (
            f"torch.randint({int(values.shift)}, {int(values.shift + values.scale)}, {literal(tuple(shape))})"
        )
    elif values.kind == "levels":
        levels = scaled_expression(f"(torch.rand({shape[1]}) * {LEVELS})", values.scale, values.shift)
        text = f"{levels}.view(-1{', 1' * (len(shape) - 2)}).expand({sizes}).contiguous()"
    else:
        draw = {"normal": "randn", "uniform": "rand"}[values.kind]
        wide = f", dtype=torch.{values.draw_dtype}" if values.draw_dtype else ""
        text = scaled_expression(f"torch.{draw}({sizes}{wide})", values.scale, values.shift)
    for step in values.steps:
        text = step.replace("{}", text)
    return text


def _is_dense(spec: TensorSpec) -> bool:
    """Return whether the elements fill their buffer in some order, without gaps or overlaps."""
    ordered = sorted((step, size) for step, size in zip(spec.full_strides, spec.shape) if size > 1)
    return all(step == math.prod(size for _, size in ordered[:at]) for at, (step, _) in enumerate(ordered))


def _placement_lines(name: str, text: str, spec: TensorSpec) -> Iterator[str]:
    """Yield the lines that give the tensor `text` its name, dtype, layout and device.

    It is laid out on the CPU, so that the device under test has only to receive it.
    """
    shape, steps, dtype = spec.shape, spec.full_strides, f"torch.{spec.dtype}"
    device = "'cpu'" if spec.on_cpu else "device"
    end = ".requires_grad_()" if spec.requires_grad else ""
    if spec.contiguous or not spec.elements:
        yield f"{name} = {text}.to({device}, {dtype}){end}"
    elif steps == strides_of(shape, "channels_last") and len(shape) in (4, 5) and 1 not in shape:
        form = "torch.channels_last" if len(shape) == 4 else "torch.channels_last_3d"
        yield f"{name} = {text}.to({dtype}, memory_format={form}).to({device}){end}"
    elif _is_dense(spec):
        yield f"{name} = torch.empty_strided({shape}, {steps}, dtype={dtype}).copy_({text}).to({device}){end}"
    else:
        once = tuple(size if step else 1 for size, step in zip(shape, steps))  # stride 0 repeats one slice
        first = ""
        if once != shape:
            first = f"[{', '.join(':' if step else ':1' for step in steps)}]"
        yield f"buffer = torch.zeros({spec.span}, dtype={dtype})"
        yield f"buffer.as_strided({once}, {steps}).copy_({text}{first})"
        yield f"{name} = buffer.to({device}).as_strided({shape}, {steps}).detach(){end}"


def _tensor_lines(name: str, spec: TensorSpec, saved: bool) -> Iterator[str]:
    """Yield the lines that build one input. With `saved`, a saved tensor replaces the drawn one."""
    values = spec.values
    text = _draw_expression(values, spec.shape, spec.dtype)
    if not spec.used:
        yield f"{text}  # not used, but the later tensors are drawn after it"
        return
    if (
        spec.elements > LARGE
        and values.kind in ("normal", "uniform")
        and not (values.steps or values.draw_dtype)
    ):
        yield f"{name} = torch.empty({literals(spec.shape)}, dtype=torch.{spec.dtype})"
        yield f"for piece in {name}.view(-1).tensor_split([*range({PIECE}, {spec.elements - 16}, {PIECE})]):"
        yield f"    piece.copy_({_draw_expression(values, [Code('len(piece)')], spec.dtype)})"
        text = name
    if values.nan and spec.elements:
        if text != name:
            yield f"{name} = {text}"
        yield f"{name}.view(-1)[0] = torch.nan"
        text = name
    if saved:
        text = f"saved.get({name!r}, {text}).contiguous()"
    yield from _placement_lines(name, text, spec)


def inputs(call: Call) -> list[str]:
    """Return the lines that build every input.

    They need `device`, the call's helpers, and `saved` if it has saved tensors.
    """
    specs = list(call.tensors.items())
    while specs and not specs[-1][1].used:
        specs.pop()
    drawn = (line for name, spec in specs for line in _tensor_lines(name, spec, bool(call.saved)))
    return [f"torch.manual_seed({call.seed})", *map(wrap_line, drawn)]


def settings_for(call: Call, gpu: bool) -> list[Setting]:
    """Return those of a call's settings that apply on this kind of device."""
    return [setting for setting in call.settings if setting.only_on in ("", "gpu" if gpu else "cpu")]


def assignment(setting: Setting, value: str = "") -> str:
    """Return the statement that applies a setting: with its own value, or with the expression `value`."""
    return (setting.write or f"{setting.read} = {{}}").format(value or literal(setting.value))


def argument_list(call: Call) -> str:
    """Return the source that stands between the call's brackets."""
    keywords = (f"{name}={literal(value)}" for name, value in call.keywords.items())
    return ", ".join((*map(literal, call.arguments), *keywords))


def statements(call: Call, function: str) -> list[str]:
    """Return the lines that call `function`, and then its backward pass. Each result gets its own name."""
    lines = [f"{', '.join(call.outputs) or 'output'} = {function}({argument_list(call)})"]
    if call.leaves:
        first = call.outputs[0] if call.outputs else "torch.utils._pytree.tree_leaves(output)[0]"
        names, leaves = ", ".join(f"grad_{name}" for name in call.leaves), ", ".join(call.leaves)
        grad = call.upstream.replace("{}", first)
        lines.append(f"[{names}] = torch.autograd.grad({first}, [{leaves}], {grad}, allow_unused=True)")
    return [wrap_line(line) for line in lines]


def run_definition(call: Call) -> list[str]:
    """Return the lines that define `run(function, *tensors)`, which returns every tensor and result."""
    end = ["return locals()"]
    if not call.outputs:
        end = [
            f"leaves = torch.utils._pytree.tree_leaves({call.judged_form or 'output'})",
            "leaves = [torch.tensor(t) if isinstance(t, (int, float, complex)) else t for t in leaves]",
            'return {**locals(), **{f"output_{at}": leaf for at, leaf in enumerate(leaves)}}',
        ]
    head = wrap_line(f"def run({', '.join(('function', *call.used))}):")
    return [head, *indented([*statements(call, "function"), *end])]


def tested_function(call: Call) -> str:
    """Return the expression for the function under test."""
    return call.called_through.replace("{}", call.function) if call.called_through else call.function


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its dtype arguments become float64, and its device arguments the CPU."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return torch.complex128 if value.is_complex else torch.float64
        return torch.device("cpu") if isinstance(value, torch.device) else value

    return lambda *args, **kwargs: function(*map(widened, args), **{k: widened(v) for k, v in kwargs.items()})


def truth_function(call: Call) -> tuple[str, tuple[Callable[..., Any], ...]]:
    """Return the expression for the function that gives the true results, and the functions that it needs.

    That function takes float64 copies of the inputs on the CPU.
    """
    if call.definition:
        return call.definition.__name__, (call.definition,)
    names = (value for value in (*call.arguments, *call.keywords.values()) if isinstance(value, Code))
    if any(name.startswith("torch.") and (is_floating(name) or "device" in name) for name in names):
        return f"in_float64({call.function})", (in_float64,)
    return call.function, ()
