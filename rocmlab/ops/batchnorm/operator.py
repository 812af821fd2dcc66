"""Batch norm, 1-D to 3-D, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import choice, real_number, sizes, switch
from rocmlab.model.call import Call, Code, TensorSpec, Values, strides_of
from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Result
from rocmlab.ops.batchnorm import formula, libraries, real_calls
from rocmlab.ops.batchnorm.real_calls import STATISTICS
from rocmlab.ops.core import norms, remedies, tensors
from rocmlab.ops.core.budget import narrow_eps, sum_error
from rocmlab.ops.core.hardware import ONE_PASS_VARIANCE, explain_failures
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import CHANNELS_LAST_OR_FLAT, ShrinkRules, axis_feature, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Backends, Costs, Operator, Smoke

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (20, 100, 35, 45)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.MODE,
    tensors.VALUES,
    replace(tensors.VENDOR, gpu_only=True),  # on a CPU, oneDNN takes only its own tensors here
    choice(
        "param_dtype", "mixed: float32 parameters beside 16-bit input, as under autocast.", "mixed", "same"
    ),
    tensors.GRAD_LAYOUT,
    switch("affine", "Learn a weight and a bias.", True),
    switch("backward", "Run the backward pass too.", True, advanced=True),
    switch("running_stats", "Keep a running mean and variance.", True, advanced=True),
    choice("buffers", "Layout of the parameters and statistics.", "contiguous", "strided", advanced=True),
    tensors.EPS,
    replace(
        real_number("momentum", "Weight of this batch in the running statistics.", 0.1, least=0),
        ranking_words="",
    ),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
_BACKENDS = {"CudnnBatchNorm": "cudnn", "MiopenBatchNorm": "miopen", "NativeBatchNorm": "native"}
_TARGET = RemedyTarget(
    "batch norm",
    ("torch.nn.functional.batch_norm",),
    written="t.dim() == 1 and not t.requires_grad",
    images=True,
)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    x, mean, var = input.movedim(1, -1), running_mean, running_var
    if training:
        var, mean = torch.var_mean(x, [*range(x.dim() - 1)], correction=0)
    if training and running_mean is not None:
        running_mean.data.lerp_(mean.data, momentum)
        running_var.data.lerp_(var.data / (1 - len(var) / x.numel()), momentum)
    y = (x - mean) * ((var + eps).rsqrt() * (1 if weight is None else weight))
    return (y if bias is None else y + bias).movedim(-1, 1)


def call(case: Case) -> Call:
    """Return a case's call of `batch_norm`, with its parameters and statistics."""
    tensors.require_rank(case, 2, 5, "N x C and up to three spatial sizes")
    shape, backward, training = case["shape"], case["backward"], case["mode"] == "train"
    if training and math.prod(shape) == shape[1]:
        raise LabError(
            f"shape {format_value(shape)} has one value per channel, and training needs at least two"
        )
    if not training and not case["running_stats"]:
        raise LabError("mode eval needs running_stats on; a layer without them always runs as in train")
    mixed = case["param_dtype"] == "mixed" and case["dtype"] != "float64"
    vector = TensorSpec(
        shape[1:2], "float32" if mixed else case["dtype"], strides_of(shape[1:2], case["buffers"])
    )
    learnt = replace(vector, requires_grad=backward, used=case["affine"])
    running, positive = replace(vector, used=case["running_stats"]), Values("uniform", shift=0.5)
    specs = {
        "input": tensors.main_input(case, requires_grad=backward),
        "weight": replace(learnt, values=positive),
        "bias": learnt,
        "running_mean": running,
        "running_var": replace(running, values=positive),
        **({"grad": tensors.gradient(case, shape)} if backward else {}),
    }
    given = (Code(name) if specs[name].used else None for name in ("input", *STATISTICS, "weight", "bias"))
    return Call(
        "torch.nn.functional.batch_norm",
        specs,
        (*given, training, case["momentum"], case["eps"]),
        settings=() if case["vendor"] else tensors.VENDOR_OFF,
        definition=batch_norm,
        written=STATISTICS if case["running_stats"] else (),
    )


def backend(
    prepared: PreparedCall, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *rest: Any
) -> None:
    """Record which library torch will choose for these arguments, if it can say."""
    if x.is_cuda and weight is not None:  # the vendor libraries need a weight and a bias
        select = getattr(torch._C, "_select_batch_norm_backend", None)
        statistics = (mean, variance) if mean is not None else (weight.detach(), weight.detach())
        prepared.backend = (
            select(x, weight, bias, *statistics, rest[0], rest[2]).name.lower() if select else ""
        )


def backend_that_ran(output: torch.Tensor) -> str | None:
    """Return the library that made an output, from the autograd graph, which names the kernel's family."""
    nodes: list[Any] = [output.grad_fn]
    for node in nodes:
        if node is not None:
            family = node.name().partition("Backward")[0]
            if family in _BACKENDS:
                return _BACKENDS[family]
            nodes.extend(after for after, _ in node.next_functions if after not in nodes)
    return "tensor operations" if output.grad_fn else None


def _budgets(prepared: PreparedCall, piece: Tensors) -> norms.Budgets:
    """Yield the error that each result may have, for some channels."""
    x, dtype = piece["input"], prepared.tensors["input"].dtype
    training, momentum, eps = prepared.call.arguments[-3:]
    dims, per_channel = (0, *range(2, x.dim())), (1, -1, *[1] * (x.dim() - 2))
    vectors = {name: tensor.view(per_channel) for name, tensor in piece.items() if tensor.dim() == 1}
    # 16-bit parameters mean 16-bit statistics, which the user chose. So does having no parameter at all.
    stored = narrow_eps(prepared.tensors[next(iter(vectors), "input")].dtype)
    step = sum_error(0, dtype) + stored
    weight = vectors.get("weight", x.new_ones(x.shape[1]).view(per_channel))
    if training:
        moments = norms.Moments(x, dims, vectors.get("eps", eps), dtype)
        if "eps" in vectors:  # from `formula.as_computed`
            moments.invstd_error += vectors["doubt"]
            moments.variance_error += vectors["lost"]
        normal, unbiased = (
            norms.Normalised.of(moments, dims, dtype, stored),
            moments.count / (moments.count - 1),
        )
        batch = (
            (moments.mean, moments.mean_error),
            (moments.variance * unbiased, moments.variance_error * unbiased),
        )
        for name, (value, error) in zip(STATISTICS, batch):
            if name in vectors:  # the momentum is rounded too, before it is taken from 1
                size = (abs(1 - momentum) + momentum) * vectors[name].abs() + momentum * value.abs()
                yield name, momentum * error + step * size, size + momentum * moments.variance.sqrt()
    else:
        mean, invstd = vectors["running_mean"], (vectors["running_var"] + eps).rsqrt()
        offset = mean.abs() * invstd
        shift = (sum_error(0, dtype) * offset).clamp_(max=norms.CAP) + stored * offset
        normal = norms.Normalised(
            (x - mean).mul_(invstd), invstd, shift, torch.full_like(mean, step + stored), ()
        )
        yield from ((name, 0.0, None) for name in STATISTICS)
    yield from norms.output_budget(normal, weight, vectors.get("bias", 0 * weight), step)
    if "grad" in piece:
        yield from norms.gradient_budgets(normal, weight, piece["grad"], dtype, x.numel() // x.shape[1])


def layout(input: torch.Tensor, output: torch.Tensor) -> bool:
    """Return whether the output has lost the input's layout."""
    return not (output if input.is_contiguous() else output.movedim(1, -1)).is_contiguous()


def layout_checks(prepared: PreparedCall, output: torch.Tensor) -> list[Check]:
    """Return the check that the output keeps the input's layout, where torch promises that."""
    x = prepared.tensors["input"]
    given, kept = tensors.layout_of(x), tensors.layout_of(output)
    prepared.details["output_layout"] = kept
    # torch has a channels_last format only in 4-D and 5-D, and knows it by the exact strides.
    known = x.dim() > 3 and x.stride() == strides_of(x.shape, "channels_last")
    if given == "strided" or (given == "channels_last" and not known):
        return []
    if layout(x, output):
        return [Check("layout", False, note=f"{given} in, {kept} out")]
    return [Check("layout", True)]


def _compared(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Compare each result with float64, a few channels at a time."""
    along = {name: int(tensor.dim() > 1) for name, tensor in prepared.tensors.items()}
    along.update({f"grad_{name}": dim for name, dim in along.items()}, output=1)
    results = {name: tensor for name, tensor in got.items() if name != "invstd"}
    return norms.judge_in_pieces(prepared, results, along, partial(_budgets, prepared))


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Return the checks of a call's results. A backward kernel's may hold the `invstd` that it was given."""
    checks = _compared(prepared, got)
    if "output" in got:
        prepared.backend = backend_that_ran(got["output"]) or prepared.backend
        if not checks[0].form:
            checks += layout_checks(prepared, got["output"])
    # An older torch does not say which library took a call without a backward pass.
    miopen = prepared.backend == "miopen" or (not prepared.backend and torch.version.hip)
    if not miopen or prepared.case["mode"] != "train":
        return checks
    return explain_failures(
        prepared, checks, ONE_PASS_VARIANCE, lambda: _compared(formula.as_computed(prepared, got), got)
    )


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    library, off = remedies.vendor_library(machine), remedies.vendor_off(machine)
    if result.case["vendor"]:
        yield remedies.scoped_remedy(f"Turn {library} off for batch norm only", _TARGET, off)
    else:
        yield remedies.scoped_remedy(
            f"Turn {library} on for batch norm only", _TARGET, remedies.vendor_on(machine)
        )
    yield from remedies.general_remedies(_TARGET, call, machine)
    if result.case["vendor"]:
        yield remedies.global_remedy(f"Turn {library} off for every operator", off)


def channel_size(case: Case) -> int:
    """Return the number of elements in one channel of a case's input."""
    return int(math.prod(case["shape"]) // case["shape"][1])


OPERATORS = (
    Operator(
        "batchnorm",
        "Batch norm, 1-D to 3-D",
        AXES,
        call,
        judge=judge,
        measures={"layout": layout},
        backends=Backends(from_arguments=backend, dispatch=libraries.DISPATCH),
        costs=Costs(bytes_moved=norms.bytes_moved, judged_at_once=channel_size),
        remedies=_remedies,
        shrink_rules=ShrinkRules(
            simpler=partial(without_a_dimension, first=2),
            plainest=dict.fromkeys(("backward", "affine", "running_stats"), False),
            last=("affine", "running_stats"),
        ),
        smoke=(
            # MIOpen picks a kernel by the shape, and this one's is known to fail to compile.
            Smoke("batchnorm", "Batch norm, training", {"shape": (20, 100, 35, 45)}),
            Smoke("batchnorm-eval", "Batch norm, inference", {"shape": (4, 16, 16, 16), "mode": "eval"}),
        ),
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "float16", "bfloat16"]},
        variables=("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "PYTORCH_MIOPEN_SUGGEST_NHWC"),
        unusual_features=(
            axis_feature("strided parameters", "buffers", ("strided",), "contiguous"),
            CHANNELS_LAST_OR_FLAT,
        ),
        reads=real_calls.READS,
        logs=libraries.LOGS,
    ),
)
