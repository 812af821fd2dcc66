"""Workarounds for an operator, as snippets to paste. They are written once, for any function or kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Callable

from rocmlab.model.call import ITEM_BYTES, Call, Setting, TensorSpec, is_floating, strides_of
from rocmlab.model.case import Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.lines import assignment
from rocmlab.ops.core.source import indented, printed
from rocmlab.ops.core.tensors import VENDOR_OFF

AS_UNDER_AUTOCAST = "(x.new_empty(0, 0) @ x.new_empty(0, 0)).dtype"  # for what autocast runs in 16 bits
_TREE = "torch.utils._pytree.tree"
_TO_CHANNELS_LAST = "{0}.movedim(1, -1).contiguous().movedim(-1, 1)"
_TO_LAYOUT = {
    "contiguous": "t.contiguous()",
    "channels_last": f"{_TO_CHANNELS_LAST.format('t')} if t.dim() > 3 else t",
}
_TO_DTYPE = {
    "float32": "t = t.float() if t.is_floating_point() and t.element_size() < 4 else t",
    "float64": "t = t.cdouble() if t.is_complex() else t.double() if t.is_floating_point() else t",
}


@dataclass(frozen=True)
class Remedy:
    """A change to try on a call: what it is in words, and the snippet that makes it."""

    change: str
    snippet: str
    env: Env = field(default_factory=dict)  # the variables that the snippet sets
    last_resort: bool = False  # tried only while nothing else has worked
    without: tuple[str, ...] = ()  # choices of the case's own that its program must drop as well


@dataclass(frozen=True)
class RemedyTarget:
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
    """Return the name of the library that takes this machine's convolutions and norms."""
    return {"rocm": "MIOpen", "cuda": "cuDNN"}.get(machine.kind, "oneDNN")


def vendor_off(machine: Machine) -> tuple[Setting, ...]:
    """Return the settings that turn the vendor's library off. On a GPU oneDNN's switch plays no part."""
    return VENDOR_OFF if machine.kind == "cpu" else VENDOR_OFF[:1]


def vendor_on(machine: Machine) -> list[Setting]:
    """Return the settings that turn the vendor's library on, for a program that has turned it off."""
    return [replace(setting, value=True) for setting in vendor_off(machine)]


def intercept(op: Any, mend: Any, backward: bool = False) -> None:
    """Put `mend(kernel)` in the place of one ATen operator's kernel, in every thread.

    Snippets print this. With `backward` it also stands above autograd, so that gradients flow through what
    `mend` adds.
    """
    core: Any = torch._C
    key = core.DispatchKey
    op.mends = (*getattr(op, "mends", ()), mend)
    op.library = None  # an operator takes only one Python kernel, and this frees an earlier snippet's
    op.library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]

    def with_all(function: Any) -> Any:
        for wrap in op.mends:
            function = wrap(function)
        return function

    def kernel(*args: Any, **kwargs: Any) -> Any:
        keys = core.DispatchKeySet(key.Undefined)
        for t in filter(torch.is_tensor, torch.utils._pytree.tree_leaves((args, kwargs))):
            keys = keys | core._dispatch_keys(t)
        backend = (keys & core._dispatch_keyset_full_after(key.BackendSelect)).highestPriorityTypeId()
        return op._op_dk(torch._ops.resolve_key(op, backend), *args, **kwargs)

    op.library.impl(op, with_all(kernel), "BackendSelect")
    composite = op.has_kernel_for_dispatch_key(key.CompositeImplicitAutograd)  # autograd takes it apart
    above = key.CompositeImplicitAutograd if composite else key.Autograd
    for name in ("AutogradCPU", "AutogradCUDA") if composite or backward else ():
        op.library.impl(op, with_all(lambda *args, **kwargs: op._op_dk(above, *args, **kwargs)), name)


def with_private_names(blocks: Sequence[str], text: str) -> str:
    """Join `blocks` and `text` into a snippet, with an underscore before each name that a block defines.

    The user's own names must survive the paste.
    """
    text = "\n\n".join((*blocks, text)) + "\n"
    for name in re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(| = )", "\n".join(blocks), re.MULTILINE):
        text = re.sub(rf"(?<![\w.:'\"]){name}\b(?!=)", f"_{name}", text)
    return text


def wrapper_snippet(
    target: RemedyTarget,
    body: Sequence[str],
    before: Sequence[str] = (),
    uses: Sequence[Callable[..., Any]] = (),
) -> str:
    """Return a snippet that replaces the target with a function that has this `body`.

    The body sees `args`, `kwargs` and `original`. `before` runs once for each replaced function or kernel,
    and the functions in `uses` are printed first.
    """
    lines = [*before, "def wrapper(*args, **kwargs):", *indented(body)]
    if target.kernels:
        uses = (*uses, intercept)
        backward = ", backward=True" if target.backward else ""
        install = [f"intercept(torch.ops.{name}, _mended{backward})" for name in target.kernels]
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
    return with_private_names(printed(*uses), text)


def global_remedy(change: str, settings: Sequence[Setting]) -> Remedy:
    """Return the remedy that applies these settings to the whole program."""
    return Remedy(change, "".join(f"{assignment(setting)}\n" for setting in settings))


def scoped_remedy(
    change: str, target: RemedyTarget, settings: Sequence[Setting], backward: bool = False
) -> Remedy:
    """Return the remedy that applies these settings only while the target runs.

    `backward` applies them in its backward pass too, for a target that chooses its kernels anew there.
    """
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
    return Remedy(change, wrapper_snippet(target, [*body, "return y"], before))


def _convert_definition(layout: str, dtype: str, cpu: bool) -> list[str]:
    """Return the lines that define `convert(t)`, which makes the copy of one input."""
    body = []
    if cpu:
        body.append("t = t.cpu()")
    if dtype:
        body.append(_TO_DTYPE[dtype])
    body.append(f"return {_TO_LAYOUT.get(layout, 't')}")
    return ["def convert(t):", *indented(body)]


def _restoring_lines(target: RemedyTarget, layout: str, dtype: str) -> list[str]:
    """Return the lines that turn one output `y` into what the caller would have got."""
    lines = []
    if target.written and target.kernels:
        lines += ["for t, copy in zip(given, copies):", "    if copy is y:", "        return t"]
    if layout and (target.functions or target.backward):
        lines += ["if y.requires_grad:", "    y.register_hook(convert)  # the backward pass gets it too"]
    if dtype:
        lines.append(f"y = y.to({target.dtype}) if y.is_floating_point() or y.is_complex() else y")
    if target.images:
        lines += [
            "last = any(t.dim() == y.dim() > 3 and t.stride(1) == 1 and not t.is_contiguous()"
            " for t in tensors)",
            f"y = {_TO_CHANNELS_LAST.format('y')} if last else y.contiguous()",
        ]
    return lines


def conversion_snippet(
    target: RemedyTarget,
    *,
    layout: str = "",
    dtype: str = "",
    cpu: bool = False,
    instead: Callable[..., Any] | None = None,
) -> str:
    """Return a snippet that calls the target on converted copies, and converts its results back.

    With `instead`, it calls that function in the target's place.
    """
    passes_through = f"x.is_meta or not ({target.only})" if target.only else "x.is_meta"
    body = [
        f"given, tree = {_TREE}_flatten((args, kwargs))",
        "x, *_ = tensors = [t for t in given if torch.is_tensor(t)]",
        f"if {passes_through}:",
        "    return original(*args, **kwargs)",
        "copies = [convert(t) if torch.is_tensor(t) else t for t in given]",
        f"args, kwargs = {_TREE}_unflatten(copies, tree)",
    ]
    call = f"output = {instead.__name__ if instead else 'original'}(*args, **kwargs)"
    if dtype and target.functions:  # autocast would narrow the copies again
        body += ["with torch.autocast(x.device.type, enabled=False):", f"    {call}"]
    else:
        body.append(call)
    if target.written:
        body += [
            f"written = [(t, copy) for t, copy in zip(given, copies) if copy is not t and {target.written}]",
            "for t, copy in reversed(written):",
            "    t.data.copy_(copy.detach())",
        ]
    restore = _restoring_lines(target, layout, dtype)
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
    uses = [instead] if instead else []
    return wrapper_snippet(target, body, _convert_definition(layout, dtype, cpu), uses)


def _wider_dtypes(call: Call) -> list[str]:
    """Return those of float32 and float64 that are wider than the call's narrowest floating tensor."""
    narrowest = ITEM_BYTES["float64"]
    for spec in call.used.values():
        if is_floating(spec.dtype):
            parts = 2 if "complex" in spec.dtype else 1
            narrowest = min(narrowest, ITEM_BYTES[spec.dtype] // parts)
    return [dtype for dtype in ("float32", "float64") if ITEM_BYTES[dtype] > narrowest]


def _could_be_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) > 3 and spec.full_strides != strides_of(spec.shape, "channels_last")


def conversion_remedies(target: RemedyTarget, call: Call) -> Iterator[Remedy]:
    """Yield the remedies that run the target in another layout, or in a wider dtype."""
    specs, what = call.used.values(), target.what
    irregular = not all(spec.contiguous for spec in specs)
    if irregular:
        yield Remedy(f"Run {what} on contiguous tensors", conversion_snippet(target, layout="contiguous"))
    if target.images and any(map(_could_be_channels_last, specs)):
        yield Remedy(
            f"Run {what} on channels_last tensors", conversion_snippet(target, layout="channels_last")
        )
    for at, dtype in enumerate(_wider_dtypes(call)):
        yield Remedy(f"Run {what} in {dtype}", conversion_snippet(target, dtype=dtype), last_resort=at > 0)
        if irregular:
            snippet = conversion_snippet(target, layout="contiguous", dtype=dtype)
            yield Remedy(f"Run {what} on contiguous {dtype} tensors", snippet, last_resort=True)


def definition_remedies(target: RemedyTarget, definition: Callable[..., Any]) -> Iterator[Remedy]:
    """Yield the remedies that compute the target by its definition, in float32 and in float64."""
    change = f"Compute {target.what} from plain tensor operations"
    yield Remedy(change, conversion_snippet(target, dtype="float32", instead=definition))
    snippet = conversion_snippet(target, dtype="float64", instead=definition)
    yield Remedy(f"{change} in float64", snippet, last_resort=True)


def cpu_remedies(target: RemedyTarget, machine: Machine, last_resort: bool = True) -> Iterator[Remedy]:
    """Yield the remedy that runs the target on the CPU, unless it runs there already."""
    if machine.kind != "cpu":
        snippet = conversion_snippet(target, layout="contiguous", dtype="float32", cpu=True)
        yield Remedy(f"Run {target.what} on the CPU", snippet, last_resort=last_resort)


def general_remedies(target: RemedyTarget, call: Call, machine: Machine) -> Iterator[Remedy]:
    """Yield the remedies that suit any target: conversions, its definition, and the CPU."""
    yield from conversion_remedies(target, call)
    if call.definition and target.functions:
        yield from definition_remedies(target, call.definition)
    yield from cpu_remedies(target, machine)


def usual_remedies(
    result: Result, call: Call, machine: Machine, target: RemedyTarget | None = None
) -> Iterator[Remedy]:
    """Return the remedies of an operator that has none of its own. The default target is its function."""
    return general_remedies(
        target or RemedyTarget(call.function.rpartition(".")[2], (call.function,)), call, machine
    )
