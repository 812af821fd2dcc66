"""`torch.batch_norm_stats`: the per-channel mean and inverse deviation that SyncBatchNorm gathers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import sizes
from rocmlab.model.call import Call, Code
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Result
from rocmlab.ops.batchnorm.operator import channel_size
from rocmlab.ops.core import norms, remedies, tensors
from rocmlab.ops.core.budget import Comparison, malformed_check, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import CHANNELS_LAST_OR_FLAT, ShrinkRules, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, Operator

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (20, 100, 35, 45)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.VALUES,
    tensors.EPS,
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)


def on_any_device(input: Any, eps: float) -> Any:
    if input.is_cuda:
        return torch.batch_norm_stats(input, eps)
    # That has no CPU kernel. float32 running statistics make this one return float32 for 16-bit input too.
    running = torch.zeros(2, input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
    mean, var = torch.batch_norm_update_stats(input, running[0], running[1], 0.0)
    return mean, (var + eps).rsqrt()


def batch_norm_stats(input: Any, eps: float) -> Any:
    var, mean = torch.var_mean(input, (0, *range(2, input.dim())), correction=0)
    return mean, (var + eps).rsqrt()


def update_stats(input: Any, running_mean: Any, running_var: Any, momentum: float) -> Any:
    var, mean = torch.var_mean(input, (0, *range(2, input.dim())), correction=0)
    if running_mean is not None:
        running_mean.data.lerp_(mean.data, momentum)
        running_var.data.lerp_(var.data * input.numel() / max(1, input.numel() - len(var)), momentum)
    return mean, var


def call(case: Case) -> Call:
    """Return a case's call of `torch.batch_norm_stats`, or of its counterpart on a CPU."""
    tensors.require_rank(case, 2, 5, "N x C and up to three spatial sizes")
    return Call(
        "torch.batch_norm_stats",
        {"input": tensors.main_input(case)},
        (Code("input"), case["eps"]),
        definition=batch_norm_stats,
        outputs=("mean", "invstd"),
        called_through="on_any_device",
        helpers=(on_any_device,),
    )


def backend(prepared: PreparedCall, *arguments: Any) -> None:
    """Note that a CPU runs another function than the one that the case names."""
    if prepared.device.type == "cpu":
        prepared.backend = "native (update_stats)"
        prepared.notes.append(
            "torch.batch_norm_stats has only a GPU kernel, so this is its CPU counterpart, "
            "torch.batch_norm_update_stats."
        )


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Compare the mean and the inverse deviation with float64, a few channels at a time."""
    x = prepared.tensors["input"]
    dtype = torch.promote_types(x.dtype, torch.float32)
    for name, tensor in got.items():
        if wrong := malformed_check(name, tensor, x.shape[1:2], dtype):
            return [wrong]
    mean, invstd = (Comparison(name, dtype, prepared.eps) for name in got)
    for cut in norms.piece_slices(x.shape[1], x.numel()):
        piece = wide(x[:, cut])
        true, eps = prepared.reference({"input": piece}), prepared.case["eps"]
        moments = norms.Moments(piece, (0, *range(2, x.dim())), eps, x.dtype)
        deviation = moments.variance.sqrt().flatten()
        mean.add(wide(got["mean"][cut]), true["mean"], moments.mean_error.flatten(), (cut,), deviation)
        invstd.add(
            wide(got["invstd"][cut]), true["invstd"], true["invstd"] * moments.invstd_error.flatten(), (cut,)
        )
    return [mean.check, invstd.check]


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    at_least_float32 = "torch.promote_types(x.dtype, torch.float32)"
    target = RemedyTarget("the statistics", ("torch.batch_norm_stats",), dtype=at_least_float32, images=True)
    definition: Any = batch_norm_stats
    if machine.kind == "cpu":
        names, definition = ("torch.batch_norm_update_stats",), update_stats
        target = replace(target, functions=names, dtype="tensors[-1].dtype", written="t.dim() == 1")
    yield from remedies.conversion_remedies(target, call)
    yield from remedies.definition_remedies(target, definition)


OPERATORS = (
    Operator(
        "batchnorm_stats",
        "Per-channel statistics, as in SyncBatchNorm",
        AXES,
        call,
        judge=judge,
        backends=Backends(from_arguments=backend),
        costs=Costs(
            bytes_moved=lambda prepared: prepared.tensors["input"].nbytes,
            memory=lambda case: tensors.main_input(case).nbytes,
            judged_at_once=channel_size,
        ),
        remedies=_remedies,
        shrink_rules=ShrinkRules(simpler=partial(without_a_dimension, first=2)),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "bfloat16"]},
        unusual_features=(CHANNELS_LAST_OR_FLAT,),
    ),
)
