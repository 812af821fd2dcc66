"""Scaled dot-product attention, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import choice, real, sizes, switch, whole
from rocmlab.model.call import ITEM_BYTES, Call, Code, TensorSpec, Values
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.attention import backends, judge, live
from rocmlab.ops.attention.definition import attention
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.remedies import Remedy, Target
from rocmlab.ops.core.smaller import Knob, Smaller, knobs_of, with_groups
from rocmlab.ops.core.spec import COMMON_AXES, Operator, in_three_dtypes
from rocmlab.ops.core.suspects import Suspect, on_axis

MASKS = ("boolean", "additive", "padding", "window", "bias")
AXES = (
    sizes("shape", "Batch x heads x length x head size.", (2, 4, 128, 64)),
    tensors.DTYPE,
    choice("backend", "The only kernel allowed. default: torch chooses.", "default", *backends.SWITCHES),
    switch("causal", "A query sees no later key.", False),
    choice(
        "mask",
        "boolean: random. additive: 0 and the dtype's least number. padding: a length for each sample. "
        "window: the nearest quarter of the keys. bias: a number for each score.",
        *("none", *MASKS),
    ),
    choice(
        "layout",
        "transposed: length before heads in memory, as a projection leaves it. strided: every other element.",
        *("contiguous", "transposed", "strided"),
    ),
    tensors.MODE,
    replace(tensors.VALUES, help=f"Of the queries and keys. {tensors.VALUES.help}"),
    whole("kv_length", "Length of the keys and values. Default: the queries'.", None, advanced=False),
    whole("kv_heads", "Heads of the keys and values, for grouped queries.", None, advanced=False),
    whole("value_size", "Head size of the values. Default: the queries'.", None),
    real("softmax_scale", "Multiplies the scores. Default: 1 / sqrt(head size).", None),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_TARGET = Target(
    "attention", ("torch.nn.functional.scaled_dot_product_attention",), dtype=remedies.AS_UNDER_AUTOCAST
)


def _mask(case: Case, keys: int) -> TensorSpec:
    """No row is masked whole: releases differ in what such a row gives."""
    (batch, heads, length, _), kind, dtype = case["shape"], case["mask"], case["dtype"]
    if kind == "bias":
        return tensors.tensor(case, (1, heads, length, keys))
    shape: tuple[int, ...] = (batch, 1, length, keys)
    step = "({} < 0.7).index_fill(-1, torch.tensor(0), True)"
    if kind == "additive":
        step = f"(~{step} * torch.finfo(torch.{'float32' if dtype == 'float64' else dtype}).min)"
    elif kind == "padding":
        shape, step = (batch, 1, 1, keys), f"(torch.arange({keys}) <= {{}}[..., :1] * {keys})"
    elif kind == "window":
        centres = f"torch.arange({length})[:, None] * {keys} // {length}"
        shape, step = (length, keys), f"(({centres} - torch.arange({keys})).abs() <= {keys // 8})"
    return TensorSpec(shape, dtype if kind == "additive" else "bool", values=Values("uniform", steps=(step,)))


def call(case: Case) -> Call:
    tensors.require_rank(case, 4, 4, "batch x heads x length x head size")
    (batch, heads, length, size), training = case["shape"], case["mode"] == "train"
    shared, keys, out = case.get("kv_heads", heads), _keys(case), case.get("value_size", size)
    if heads % shared:
        raise LabError(f"{heads} heads cannot share {shared} kv_heads equally")
    if case["causal"] and case["mask"] != "none":
        raise LabError("torch takes either causal or a mask, not both")
    query = tensors.main_input(case)
    specs = {
        "query": query,
        "key": tensors.tensor(
            case, (batch, shared, keys, size), case["layout"], replace(query.values, nan=False)
        ),
        "value": tensors.tensor(case, (batch, shared, keys, out), case["layout"]),
    }
    specs = {name: replace(spec, requires_grad=training) for name, spec in specs.items()}
    keywords: dict[str, Any] = {}
    if case["mask"] != "none":
        specs["mask"], keywords["attn_mask"] = _mask(case, keys), Code("mask")
    if case["causal"]:
        keywords["is_causal"] = True
    if "softmax_scale" in case.axes:
        keywords["scale"] = case["softmax_scale"]
    if shared != heads:
        keywords["enable_gqa"] = True
    if training:
        specs["grad"] = tensors.gradient(case, (batch, heads, length, out))
    settings = () if case["backend"] == "default" else backends.only([case["backend"]])
    arguments = (Code("query"), Code("key"), Code("value"))
    return Call(_TARGET.functions[0], specs, arguments, keywords, settings, attention)


def _keys(case: Case) -> int:
    return int(case.get("kv_length", case["shape"][2]))


def _scores(case: Case) -> int:
    return int(math.prod(case["shape"][:3]) * _keys(case))


def _memory(case: Case) -> int:
    held = 3 * _scores(case) * max(4, ITEM_BYTES[case["dtype"]]) if case["backend"] == "math" else 0
    return 2 * sum(spec.nbytes for spec in call(case).tensors.values()) + held


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    """Around each call, since programs choose backends themselves. Math stays on for what others decline."""
    fast = [] if machine.kind == "cpu" else ["flash", "efficient"]
    for name in fast:
        if name != result.backend:
            settings = backends.only([name, "math"])
            yield remedies.switched(f"Use the {name} attention backend, or else math", _TARGET, settings)
    if result.backend != "math":
        yield remedies.switched("Use the math attention backend", _TARGET, backends.only(["math"]))
    yield from remedies.all_for(_TARGET, call, machine)


def _knobs(case: Case) -> list[Knob]:
    shared = case.get("kv_heads")
    grouped = [Knob(shared, 1, partial(with_groups, case, "kv_heads", shared))] if shared else []
    return [
        *grouped,
        *(knob for name in ("shape", "kv_length", "value_size") for knob in knobs_of(case, name)),
    ]


OPERATORS = (
    Operator(
        "attention",
        "Scaled dot-product attention",
        AXES,
        call,
        judge=judge.judge,
        backend=backends.backend,
        is_builtin=True,
        excuse=backends.excuse,
        remedies=_remedies,
        smaller=Smaller(_knobs, lambda case: (), {"mode": "eval"}),
        smoke=in_three_dtypes("attention", "Attention", shape=(2, 4, 80, 64), causal=True),
        memory=_memory,
        judged_at_once=lambda case: 3 * max(judge.PIECE, _keys(case) * case["shape"][3]),
        work=lambda case: _scores(case) * (case["shape"][3] + 64) * (12 if case["mode"] == "train" else 4),
        panel={
            "backend": ["default", "flash", "efficient", "math"],
            "dtype": ["float32", "float16", "bfloat16"],
        },
        reads=live.READS,
        variables=("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "TORCH_ROCM_FA_PREFER_CK"),
        suspects=(
            on_axis("a mask", "mask", MASKS, "none"),
            Suspect("grouped queries", lambda case: "kv_heads" in case.axes, {"kv_heads": None}),
            Suspect("unequal lengths", lambda case: "kv_length" in case.axes, {"kv_length": None}),
        ),
    ),
)
