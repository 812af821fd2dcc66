"""Convolution, 1-D to 3-D, plain or transposed, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import choice, sizes, switch, whole_number
from rocmlab.model.call import ITEM_BYTES, Call, Code, Setting, Values
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.conv import libraries, real_calls
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.conv.judge import judge
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import (
    AxisChanges,
    ShrinkableNumber,
    ShrinkRules,
    mixed_layouts,
    shrinkable_numbers,
    with_groups,
)
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, Operator, Smoke

AXES = (
    sizes("shape", "N x C, then one to three spatial sizes.", (8, 32, 28, 28)),
    tensors.DTYPE,
    tensors.LAYOUT,
    choice("weight_layout", "Layout of the weight.", "same", *tensors.LAYOUTS),
    tensors.MODE,
    tensors.VALUES,
    tensors.VENDOR,
    replace(
        whole_number("out_channels", "Channels out. Default: as many as in.", None, advanced=False),
        ranking_words="to {}",
    ),
    replace(
        sizes("kernel", "Kernel size: 3, or one for each dimension, as in 1x3x3.", (3,)),
        ranking_words="kernel={}",
    ),
    sizes("stride", "Stride.", (1,)),
    sizes("padding", "Zeros added on each side.", (0,), least=0),
    sizes("dilation", "Dilation.", (1,), advanced=True),
    whole_number("groups", "Groups of channels.", 1),
    switch("transposed", "A transposed convolution.", False),
    sizes("output_padding", "Added to a transposed convolution's output size.", (0,), least=0, advanced=True),
    replace(switch("bias", "Add a bias.", True, advanced=True), ranking_words=""),
    replace(
        switch("tf32", "Allow TF32 arithmetic, as torch does by default on GPUs that have it.", False),
        gpu_only=True,
        selects_kernels=True,
    ),
    tensors.GRAD_LAYOUT,
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_LEAST = {"out_channels": 1, "kernel": 1, "stride": 1, "dilation": 1, "padding": 0}
_PER_DIMENSION = ("kernel", "stride", "padding", "dilation", "output_padding")


def convolution(input: Any, weight: Any, bias: Any, output_padding: Any = None, **shape: Any) -> Any:
    transposed = output_padding is not None
    return torch.convolution(
        input, weight, bias, transposed=transposed, output_padding=output_padding or [0], **shape
    )


def call(case: Case) -> Call:
    """Return a case's call of one of the six convolution functions."""
    tensors.require_rank(case, 3, 5, "N x C and one to three spatial sizes")
    g, training = Geometry.of(case), case["mode"] == "train"
    layout = case["layout" if case["weight_layout"] == "same" else "weight_layout"]
    weight = tensors.tensor(case, g.weight, layout, Values(steps=(f"({{}} / {g.terms['output']} ** 0.5)",)))
    specs = {
        "input": tensors.main_input(case, requires_grad=training),
        "weight": replace(weight, requires_grad=training),
        "bias": replace(tensors.tensor(case, g.output[1:2]), requires_grad=training, used=case["bias"]),
        **({"grad": tensors.gradient(case, g.output)} if training else {}),
    }
    shape = {"stride": g.stride, "padding": g.padding, "dilation": g.dilation, "groups": g.groups}
    tf32 = Setting("torch.backends.cudnn.allow_tf32", case["tf32"], only_on="gpu")
    return Call(
        f"torch.nn.functional.conv{'_transpose' if g.transposed else ''}{len(g.kernel)}d",
        specs,
        (Code("input"), Code("weight"), Code("bias") if case["bias"] else None),
        {**shape, "output_padding": g.output_padding} if g.transposed else shape,
        (tf32, *(() if case["vendor"] else tensors.VENDOR_OFF)),
        convolution,
    )


def backend(
    prepared: PreparedCall, x: torch.Tensor, weight: torch.Tensor, bias: Any = None, **rest: Any
) -> None:
    """Record which library and which path torch will choose for these arguments."""
    g = Geometry.of(prepared.case)
    shape: Any = (g.stride, g.padding, g.dilation, g.transposed, g.output_padding, g.groups)
    prepared.backend, prepared.details["path"] = real_calls.chosen_backend(x, weight, bias, *shape)


def _bytes(case: Case) -> int:
    """Return the bytes of the input, the weight and the output."""
    g = Geometry.of(case)
    return (
        tensors.main_input(case).nbytes
        + (math.prod(g.output) + math.prod(g.weight)) * ITEM_BYTES[case["dtype"]]
    )


def _passes(case: Case) -> int:
    return 3 if case["mode"] == "train" else 1


def _work(case: Case) -> float:
    g = Geometry.of(case)
    return math.prod(g.output) * g.terms["output"] * _passes(case)


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    name, vendor = call.function.rpartition(".")[2], result.case["vendor"]
    target = RemedyTarget(
        name, (call.function, f"torch.{name}"), dtype=remedies.AS_UNDER_AUTOCAST, images=True
    )
    library, off = remedies.vendor_library(machine), remedies.vendor_off(machine)
    if vendor and machine.kind != "cpu":
        for flag, change in (
            ("benchmark", "time its kernels and pick one"),
            ("deterministic", "be deterministic"),
        ):
            yield remedies.global_remedy(
                f"Make {library} {change}", [Setting(f"torch.backends.cudnn.{flag}", True)]
            )
    if not vendor:  # for each call, since the program turns it off after any line at its top
        on = remedies.vendor_on(machine)
        yield remedies.scoped_remedy(f"Turn {library} on for {name} only", target, on, backward=True)
    yield from remedies.conversion_remedies(target, call)
    if vendor:
        yield remedies.scoped_remedy(f"Turn {library} off for {name} only", target, off, backward=True)
        yield remedies.global_remedy(f"Turn {library} off for every operator", off)
    yield from remedies.cpu_remedies(target, machine)


def _with_groups(case: Case, groups: int) -> AxisChanges:
    """Return the axes for another number of groups, each of which keeps its channels."""
    out = case.get("out_channels") and case["out_channels"] // case["groups"] * groups
    return {**with_groups(case, "groups", case["groups"], groups), "out_channels": out}


def _knobs(case: Case) -> list[ShrinkableNumber]:
    own = (knob for name, least in _LEAST.items() for knob in shrinkable_numbers(case, name, least))
    return [
        *shrinkable_numbers(case, "shape"),
        ShrinkableNumber(case["groups"], 1, partial(_with_groups, case)),
        *own,
    ]


def _flatter(case: Case) -> Iterator[AxisChanges]:
    """Yield the axes without one spatial dimension of size 1, for each such dimension."""
    shape, each = case["shape"], [name for name in _PER_DIMENSION if len(case[name]) > 1]
    for at in range(len(shape) - 2):
        if shape[at + 2] == 1:
            rest = {name: (*case[name][:at], *case[name][at + 1 :]) for name in each}
            yield {"shape": (*shape[: at + 2], *shape[at + 3 :]), **rest}


OPERATORS = (
    Operator(
        "conv",
        "Convolution, 1-D to 3-D",
        AXES,
        call,
        judge=judge,
        backends=Backends(from_arguments=backend, is_builtin=True, dispatch=libraries.DISPATCH),
        costs=Costs(
            bytes_moved=lambda prepared: _bytes(prepared.case) * _passes(prepared.case),
            memory=lambda case: _bytes(case) * (2 if case["mode"] == "train" else 1),
            judged_at_once=lambda case: max(
                math.prod(s[1:]) for s in (case["shape"], Geometry.of(case).output)
            ),
            multiplications=_work,
        ),
        remedies=_remedies,
        shrink_rules=ShrinkRules(_knobs, _flatter, {"mode": "eval", "bias": False}, last=("bias",)),
        smoke=(
            Smoke("conv", "Convolution", {"shape": (4, 16, 16, 16)}),
            Smoke(
                "conv-float16", "Convolution, float16", {"shape": (4, 16, 16, 16), "dtype": "float16"}, True
            ),
        ),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "bfloat16"]},
        variables=("PYTORCH_MIOPEN_SUGGEST_NHWC", "MIOPEN_FIND_MODE"),
        unusual_features=(mixed_layouts("grad_layout", "weight_layout"),),
        reads=real_calls.READS,
        logs=libraries.LOGS,
    ),
)
