"""Scaled dot-product attention, forward and backward: its definition, its backends and its cases."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from rocmlab.model.axes import choice, real_number, sizes, switch, whole_number
from rocmlab.model.call import ITEM_BYTES, Call, Code, Setting, TensorSpec, Values
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.attention import judge
from rocmlab.ops.attention.real_calls import READS
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import (
    ShrinkableNumber,
    ShrinkRules,
    UnusualFeature,
    axis_feature,
    shrinkable_numbers,
    with_groups,
)
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, ExpectedErrors, Operator, in_three_dtypes


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """Compute attention in plain torch, with the arguments of torch's own function."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = scores.new_ones(scores.shape[-2:]).tril().bool() if is_causal else attn_mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)  # such a row gives zeros
    return torch.dropout(scores.masked_fill(empty, 0).softmax(-1) * ~empty, dropout_p, True) @ value


_BACKEND_SWITCHES = {"flash": "flash", "efficient": "mem_efficient", "math": "math", "cudnn": "cudnn"}
_BACKEND_NUMBERS = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}  # of torch.nn.attention.SDPBackend
_NO_REASON = re.compile(r"not used because|runtime disabled|TORCH_CUDNN_SDPA_ENABLED")
_NO_BACKEND_LEFT = re.compile(r"No available kernel|No viable backend|Invalid backend")


def _only_backends(backends: Collection[str]) -> tuple[Setting, ...]:
    """Return the settings that allow these backends and no other."""
    module = "torch.backends.cuda"  # they hold on the CPU too
    return tuple(
        Setting(f"{module}.{word}_sdp_enabled()", name in backends, f"{module}.enable_{word}_sdp({{}})")
        for name, word in _BACKEND_SWITCHES.items()
    )


def _chosen_backend(*args: Any, **kwargs: Any) -> str:
    """Return the backend that torch would take for these arguments. It is empty if none takes them."""
    try:
        return _BACKEND_NUMBERS.get(torch._fused_sdp_choice(*args, **kwargs), "another")
    except RuntimeError:
        return ""


def _decline_reason(name: str, query: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    """Return why this backend declines a call. torch says that only when no other is allowed."""
    if name != "flash" and not query.is_cuda:
        return "it needs a GPU"
    module, always = import_module("torch.nn.attention"), torch.is_warn_always_enabled()
    alone = module.sdpa_kernel(getattr(module.SDPBackend, f"{name.upper()}_ATTENTION"))
    with warnings.catch_warnings(record=True) as caught, alone:
        warnings.simplefilter("always")
        torch.set_warn_always(True)
        taken = _chosen_backend(query, *args, **kwargs)
        torch.set_warn_always(always)
    texts = (" ".join(str(warning.message).partition("(Triggered")[0].split()) for warning in caught)
    reasons = dict.fromkeys(text.rstrip(".") for text in texts if not _NO_REASON.search(text))
    if taken:
        return "it is switched off"
    return ". ".join(reasons) or "torch gives no reason"


def _find_backend(
    prepared: PreparedCall, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    """Record which backend takes the call, and why the faster ones decline it if it falls to math."""
    asked = prepared.case["backend"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the call itself will warn
        prepared.backend = _chosen_backend(query, key, *args, **kwargs)
    if not prepared.backend and asked not in ("default", "math"):
        prepared.details["declined"] = {asked: _decline_reason(asked, query, key, *args, **kwargs)}
    if prepared.backend != "math":
        return
    # Math widens 16-bit input, and holds the scores and their softmax at once.
    held = 2 * query.shape[:-1].numel() * key.shape[-2] * max(4, query.element_size())
    prepared.details["scores_bytes"] = held
    if asked == "math":
        return
    fast = ("flash", "efficient") if query.is_cuda else ("flash",)
    prepared.details["declined"] = declined = {
        name: _decline_reason(name, query, key, *args, **kwargs) for name in fast
    }
    prepared.notes.append(
        f"It fell to the math backend, which needs {_format_bytes(held)} more for the scores."
    )
    prepared.notes += [f"{name.capitalize()} declined it: {reason}." for name, reason in declined.items()]


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 999e6 else f"{count / 1e6:.3g} MB"


def _unsupported_reason(prepared: PreparedCall, error: Exception) -> str:
    """Return why an exception means only that the call is unsupported. It is empty for a finding."""
    if isinstance(error, TypeError) and "enable_gqa" in str(error):
        return f"torch {torch.__version__} has no grouped queries; they came with 2.5"
    asked = prepared.case["backend"]
    if asked != "default" and _NO_BACKEND_LEFT.search(str(error)):
        return (
            f"{asked} declines it: {prepared.details.get('declined', {}).get(asked, 'torch gives no reason')}"
        )
    return ""


MASKS = ("boolean", "additive", "padding", "window", "bias")
AXES = (
    sizes("shape", "Batch x heads x length x head size.", (2, 4, 128, 64)),
    tensors.DTYPE,
    choice("backend", "The only kernel allowed. default: torch chooses.", "default", *_BACKEND_SWITCHES),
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
    whole_number("kv_length", "Length of the keys and values. Default: the queries'.", None, advanced=False),
    whole_number("kv_heads", "Heads of the keys and values, for grouped queries.", None, advanced=False),
    whole_number("value_size", "Head size of the values. Default: the queries'.", None),
    real_number("softmax_scale", "Multiplies the scores. Default: 1 / sqrt(head size).", None),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_TARGET = RemedyTarget(
    "attention", ("torch.nn.functional.scaled_dot_product_attention",), dtype=remedies.AS_UNDER_AUTOCAST
)


def _mask_spec(case: Case, keys: int) -> TensorSpec:
    """Describe the case's mask. No row is masked whole: releases differ in what such a row gives."""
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
    """Describe the call that a case stands for. Raise LabError if there is none."""
    tensors.require_rank(case, 4, 4, "batch x heads x length x head size")
    batch, heads, length, size = case["shape"]
    training = case["mode"] == "train"
    kv_heads, keys, value_size = case.get("kv_heads", heads), _key_count(case), case.get("value_size", size)
    if heads % kv_heads:
        raise LabError(f"{heads} heads cannot share {kv_heads} kv_heads equally")
    if case["causal"] and case["mask"] != "none":
        raise LabError("torch takes either causal or a mask, not both")
    query = tensors.main_input(case)
    specs = {
        "query": query,
        "key": tensors.tensor(
            case, (batch, kv_heads, keys, size), case["layout"], replace(query.values, nan=False)
        ),
        "value": tensors.tensor(case, (batch, kv_heads, keys, value_size), case["layout"]),
    }
    specs = {name: replace(spec, requires_grad=training) for name, spec in specs.items()}
    keywords: dict[str, Any] = {}
    if case["mask"] != "none":
        specs["mask"], keywords["attn_mask"] = _mask_spec(case, keys), Code("mask")
    if case["causal"]:
        keywords["is_causal"] = True
    if "softmax_scale" in case.axes:
        keywords["scale"] = case["softmax_scale"]
    if kv_heads != heads:
        keywords["enable_gqa"] = True
    if training:
        specs["grad"] = tensors.gradient(case, (batch, heads, length, value_size))
    settings = () if case["backend"] == "default" else _only_backends([case["backend"]])
    arguments = (Code("query"), Code("key"), Code("value"))
    return Call(_TARGET.functions[0], specs, arguments, keywords, settings, attention)


def _key_count(case: Case) -> int:
    return int(case.get("kv_length", case["shape"][2]))


def _score_count(case: Case) -> int:
    return int(math.prod(case["shape"][:3]) * _key_count(case))


def _memory(case: Case) -> int:
    held = 3 * _score_count(case) * max(4, ITEM_BYTES[case["dtype"]]) if case["backend"] == "math" else 0
    return 2 * sum(spec.nbytes for spec in call(case).tensors.values()) + held


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    """Yield the other backends, and then the general remedies.

    A backend is set around each call, since programs choose backends themselves. Math stays on, for the calls
    that the others decline.
    """
    for name in ("flash", "efficient"):
        if machine.kind != "cpu" and name != result.backend:
            settings = _only_backends([name, "math"])
            yield remedies.scoped_remedy(f"Use the {name} attention backend, or else math", _TARGET, settings)
    if result.backend != "math":
        yield remedies.scoped_remedy("Use the math attention backend", _TARGET, _only_backends(["math"]))
    yield from remedies.general_remedies(_TARGET, call, machine)


def _shrinkable_numbers(case: Case) -> list[ShrinkableNumber]:
    numbers = []
    if kv_heads := case.get("kv_heads"):
        numbers.append(ShrinkableNumber(kv_heads, 1, partial(with_groups, case, "kv_heads", kv_heads)))
    for name in ("shape", "kv_length", "value_size"):
        numbers += shrinkable_numbers(case, name)
    return numbers


OPERATORS = (
    Operator(
        "attention",
        "Scaled dot-product attention",
        AXES,
        call,
        judge=judge.judge,
        backends=Backends(from_arguments=_find_backend, is_builtin=True),
        errors=ExpectedErrors(unsupported_reason=_unsupported_reason),
        remedies=_remedies,
        shrink_rules=ShrinkRules(_shrinkable_numbers, lambda case: (), {"mode": "eval"}),
        smoke=in_three_dtypes("attention", "Attention", shape=(2, 4, 80, 64), causal=True),
        costs=Costs(
            memory=_memory,
            judged_at_once=lambda case: 3 * max(judge.PIECE, _key_count(case) * case["shape"][3]),
            multiplications=lambda case: (
                _score_count(case) * (case["shape"][3] + 64) * (12 if case["mode"] == "train" else 4)
            ),
        ),
        panel={
            "backend": ["default", "flash", "efficient", "math"],
            "dtype": ["float32", "float16", "bfloat16"],
        },
        reads=READS,
        variables=("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "TORCH_ROCM_FA_PREFER_CK"),
        unusual_features=(
            axis_feature("a mask", "mask", MASKS, "none"),
            UnusualFeature("grouped queries", lambda case: "kv_heads" in case.axes, {"kv_heads": None}),
            UnusualFeature("unequal lengths", lambda case: "kv_length" in case.axes, {"kv_length": None}),
        ),
    ),
)
