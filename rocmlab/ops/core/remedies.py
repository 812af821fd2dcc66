"""Workarounds as lines to paste. They are written once, for any function or kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from rocmlab.model.call import ITEM_BYTES, Call, Setting, is_floating, strides_of
from rocmlab.model.case import Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core.intercept import intercept
from rocmlab.ops.core.lines import assignment
from rocmlab.ops.core.source import indented, printed
from rocmlab.ops.core.tensors import VENDOR_OFF

AS_UNDER_AUTOCAST = "(x.new_empty(0, 0) @ x.new_empty(0, 0)).dtype"  # for what autocast runs in 16 bits
_TREE = "torch.utils._pytree.tree"
_LAST = "{0}.movedim(1, -1).contiguous().movedim(-1, 1)"
_LAID_OUT = {"contiguous": "t.contiguous()", "channels_last": f"{_LAST.format('t')} if t.dim() > 3 else t"}
_WIDENED = {
    "float32": "t = t.float() if t.is_floating_point() and t.element_size() < 4 else t",
    "float64": "t = t.cdouble() if t.is_complex() else t.double() if t.is_floating_point() else t",
}


@dataclass(frozen=True)
class Remedy:
    change: str
    snippet: str
    env: Env = field(default_factory=dict)  # the variables that the snippet sets
    last_resort: bool = False  # tried only while nothing else has worked
    without: tuple[str, ...] = ()  # choices of the case's own that its program must drop as well


@dataclass(frozen=True)
class Target:
    """What a snippet replaces. In the expressions, `x` is the first tensor of a call and `y` an output."""

    what: str  # in words
    functions: tuple[str, ...] = ()  # Python's names for one function
    kernels: tuple[str, ...] = ()  # or ATen operators, which every way of calling them reaches
    backward: bool = False  # the kernels' own backward passes are to be changed too
    dtype: str = "x.dtype"  # of a floating output
    only: str = ""  # a condition on `tensors`; other calls pass through unchanged
    written: str = ""  # a condition for copying an input `t` back from its `copy`
    images: bool = False  # channels_last in means channels_last out


def vendor_library(machine: Machine) -> str:
    return {"rocm": "MIOpen", "cuda": "cuDNN"}.get(machine.kind, "oneDNN")


def vendor_off(machine: Machine) -> tuple[Setting, ...]:
    """On a GPU oneDNN's switch plays no part."""
    return VENDOR_OFF if machine.kind == "cpu" else VENDOR_OFF[:1]


def private(blocks: Sequence[str], text: str) -> str:
    """The user's own names must survive the paste."""
    text = "\n\n".join((*blocks, text)) + "\n"
    for name in re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(| = )", "\n".join(blocks), re.MULTILINE):
        text = re.sub(rf"(?<![\w.:'\"]){name}\b(?!=)", f"_{name}", text)
    return text


def wrapper(
    target: Target, body: Sequence[str], before: Sequence[str] = (), uses: Sequence[Callable[..., Any]] = ()
) -> str:
    """A snippet that puts a function of `args` and `kwargs` with this body in the place of `original`."""
    lines = [*before, "def wrapper(*args, **kwargs):", *indented(body)]
    if target.kernels:
        uses = (*uses, intercept)
        more = ", backward=True" if target.backward else ""
        install = [f"intercept(torch.ops.{name}, _mended{more})" for name in target.kernels]
    else:
        lines += [
            "# pickle finds it under the original's name, and TorchScript keeps the original.",
            f"wrapper.__module__, wrapper.__qualname__ = {tuple(target.functions[0].rsplit('.', 1))!r}",
            "wrapper.__name__ = wrapper.__qualname__",
            'wrapper.__prepare_scriptable__ = getattr(original, "__prepare_scriptable__", lambda: original)',
            "torch.jit._builtins._register_builtin(wrapper, torch.jit._builtins._find_builtin(original))",
        ]
        install = [f"{' = '.join(target.functions)} = _mended({target.functions[0]})"]
    text = "\n".join(("def _mended(original):", *indented([*lines, "return wrapper"]), "", *install))
    return private(printed(*uses), text)


def everywhere(change: str, settings: Sequence[Setting]) -> Remedy:
    return Remedy(change, "".join(f"{assignment(setting)}\n" for setting in settings))


def switched(change: str, target: Target, settings: Sequence[Setting], backward: bool = False) -> Remedy:
    """These settings while the target runs. With `backward`, for one whose backward pass chooses anew."""
    before = [
        "saved = []",
        "def switch(*_):",
        f"    saved.append([{', '.join(setting.read for setting in settings)}])",
        *indented([assignment(setting) for setting in settings]),
        "def switch_back(*_):",
        "    values = saved.pop()",
        *indented([assignment(setting, f"values[{at}]") for at, setting in enumerate(settings)]),
    ]
    body = ["try:", "    switch()", "    y = original(*args, **kwargs)", "finally:", "    switch_back()"]
    if backward:
        body += [
            "if node := y.grad_fn:  # the backward pass chooses its kernels anew",
            '    node = node.next_functions[0][0] if "Squeeze" in node.name() else node',
            "    node.register_prehook(switch)",
            "    node.register_hook(switch_back)",
        ]
    return Remedy(change, wrapper(target, [*body, "return y"], before))


def converted(
    target: Target,
    *,
    layout: str = "",
    dtype: str = "",
    cpu: bool = False,
    instead: Callable[..., Any] | None = None,
) -> str:
    """A snippet that calls the target, or a function `instead`, on copies, and converts its results back."""
    convert = ["t = t.cpu()"] if cpu else []
    convert += [_WIDENED[dtype]] if dtype else []
    before = ["def convert(t):", *indented([*convert, f"return {_LAID_OUT.get(layout, 't')}"])]
    call = f"output = {instead.__name__ if instead else 'original'}(*args, **kwargs)"
    body = [
        f"given, tree = {_TREE}_flatten((args, kwargs))",
        "x, *_ = tensors = [t for t in given if torch.is_tensor(t)]",
        f"if x.is_meta{f' or not ({target.only})' if target.only else ''}:",
        "    return original(*args, **kwargs)",
        "copies = [convert(t) if torch.is_tensor(t) else t for t in given]",
        f"args, kwargs = {_TREE}_unflatten(copies, tree)",
    ]
    autocasts = dtype and target.functions
    body += ["with torch.autocast(x.device.type, enabled=False):", f"    {call}"] if autocasts else [call]
    restore = []
    if target.written:
        body += [
            f"written = [(t, copy) for t, copy in zip(given, copies) if copy is not t and {target.written}]",
            "for t, copy in reversed(written):",
            "    t.data.copy_(copy.detach())",
        ]
    if target.written and target.kernels:
        restore += ["for t, copy in zip(given, copies):", "    if copy is y:", "        return t"]
    if layout and (target.functions or target.backward):
        restore += ["if y.requires_grad:", "    y.register_hook(convert)  # the backward pass gets it too"]
    if dtype:
        restore.append(f"y = y.to({target.dtype}) if y.is_floating_point() or y.is_complex() else y")
    if target.images:
        restore += [
            "last = any(t.dim() == y.dim() > 3 and t.stride(1) == 1 and not t.is_contiguous()"
            " for t in tensors)",
            f"y = {_LAST.format('y')} if last else y.contiguous()",
        ]
    if restore or cpu:
        body += [
            "def restore(at, y):",
            *indented([*restore, "return y.to(x.device)" if cpu else "return y"]),
            f"outputs, tree = {_TREE}_flatten(output)",
            "outputs = [restore(at, y) if torch.is_tensor(y) else y for at, y in enumerate(outputs)]",
            f"return {_TREE}_unflatten(outputs, tree)",
        ]
    else:
        body.append("return output")
    return wrapper(target, body, before, [instead] if instead else [])


def wider_dtypes(call: Call) -> list[str]:
    sizes = [
        ITEM_BYTES[spec.dtype] // (2 if "complex" in spec.dtype else 1)
        for spec in call.used.values()
        if is_floating(spec.dtype)
    ]
    return [dtype for dtype in ("float32", "float64") if ITEM_BYTES[dtype] > min(sizes, default=8)]


def conversions(target: Target, call: Call) -> Iterator[Remedy]:
    """Another layout, and a wider dtype."""
    specs, what = call.used.values(), target.what
    irregular = not all(spec.contiguous for spec in specs)
    if irregular:
        yield Remedy(f"Run {what} on contiguous tensors", converted(target, layout="contiguous"))
    if target.images and any(
        len(s.shape) > 3 and s.steps != strides_of(s.shape, "channels_last") for s in specs
    ):
        yield Remedy(f"Run {what} on channels_last tensors", converted(target, layout="channels_last"))
    for at, dtype in enumerate(wider_dtypes(call)):
        yield Remedy(f"Run {what} in {dtype}", converted(target, dtype=dtype), last_resort=at > 0)
        if irregular:
            snippet = converted(target, layout="contiguous", dtype=dtype)
            yield Remedy(f"Run {what} on contiguous {dtype} tensors", snippet, last_resort=True)


def plain(target: Target, definition: Callable[..., Any]) -> Iterator[Remedy]:
    change = f"Compute {target.what} from plain tensor operations"
    yield Remedy(change, converted(target, dtype="float32", instead=definition))
    snippet = converted(target, dtype="float64", instead=definition)
    yield Remedy(f"{change} in float64", snippet, last_resort=True)


def on_the_cpu(target: Target, machine: Machine, last_resort: bool = True) -> Iterator[Remedy]:
    if machine.kind != "cpu":
        snippet = converted(target, layout="contiguous", dtype="float32", cpu=True)
        yield Remedy(f"Run {target.what} on the CPU", snippet, last_resort=last_resort)


def all_for(target: Target, call: Call, machine: Machine) -> Iterator[Remedy]:
    yield from conversions(target, call)
    if call.definition and target.functions:
        yield from plain(target, call.definition)
    yield from on_the_cpu(target, machine)


def usual_remedies(
    result: Result, call: Call, machine: Machine, target: Target | None = None
) -> Iterator[Remedy]:
    return all_for(target or Target(call.function.rpartition(".")[2], (call.function,)), call, machine)
