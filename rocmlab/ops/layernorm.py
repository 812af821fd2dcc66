"""Layer norm, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import choice, sizes, switch, whole_number
from rocmlab.model.call import Call, Code, TensorSpec, Values
from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops.core import norms, remedies, tensors
from rocmlab.ops.core.budget import narrow_eps, sum_error
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.real_calls import (
    MOST_UNCUT,
    Named,
    Piece,
    Reading,
    SliceChoice,
    dtype_of,
    fits_within,
    present,
    spaced_slices,
    wanted_outputs,
)
from rocmlab.ops.core.simplify import ShrinkRules, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Costs, Operator, Smoke, in_three_dtypes

AXES = (
    sizes("shape", "Any batch sizes, then the sizes to normalise over.", (8, 128, 768)),
    tensors.DTYPE,
    choice(
        "layout",
        "Memory layout of the input. column_major: its last two sizes swapped.",
        *tensors.MATRIX_LAYOUTS,
    ),
    tensors.MODE,
    tensors.VALUES,
    switch("affine", "Learn a weight, and in layer norm a bias.", True),
    choice(
        "grad_layout",
        "Layout of the gradient that the backward pass is given.",
        "same",
        *tensors.MATRIX_LAYOUTS,
        advanced=True,
    ),
    whole_number("dims", "Normalise over this many of the last dimensions.", 1),
    tensors.EPS,
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)
# Under autocast a GPU runs it in float32, and the CPU in the input's dtype.
TARGET = remedies.RemedyTarget(
    "layer norm",
    ("torch.nn.functional.layer_norm",),
    dtype="torch.float32 if x.is_cuda and torch.is_autocast_enabled() else x.dtype",
)


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Compute layer norm in plain torch, with the arguments of torch's own function."""
    var, mean = torch.var_mean(input, [*range(-len(normalized_shape), 0)], correction=0, keepdim=True)
    y = (input - mean) * (var + eps).rsqrt() * (1 if weight is None else weight)
    return y if bias is None else y + bias


def normalised_shape(case: Case) -> tuple[int, ...]:
    """Return the last sizes, which a case normalises over. Raise LabError if no batch size is left."""
    shape: tuple[int, ...] = case["shape"]
    if len(shape) <= case["dims"]:
        raise LabError(
            f"shape {format_value(shape)} needs a batch size before the {case['dims']} to normalise over"
        )
    return shape[-case["dims"] :]


def tensor_specs(case: Case, shape: tuple[int, ...], *parameters: str) -> dict[str, TensorSpec]:
    """Describe the input, these parameters if the case is affine, and in training the upstream gradient."""
    training = case["mode"] == "train"
    specs = {"input": tensors.main_input(case, requires_grad=training)}
    if case["affine"]:
        for name in parameters:
            values = Values("uniform", shift=0.5) if name == "weight" else Values()
            specs[name] = replace(tensors.tensor(case, shape, values=values), requires_grad=training)
    if training:
        specs["grad"] = tensors.gradient(case, case["shape"])
    return specs


def call(case: Case) -> Call:
    """Describe the call that a case stands for. Raise LabError if there is none."""
    shape = normalised_shape(case)
    parameters = (Code("weight"), Code("bias")) if case["affine"] else (None, None)
    arguments = (Code("input"), shape, *parameters, case["eps"])
    return Call(
        TARGET.functions[0], tensor_specs(case, shape, "weight", "bias"), arguments, definition=layer_norm
    )


def _budgets(prepared: PreparedCall, centred: bool, piece: Tensors) -> norms.Budgets:
    """Yield the budget of each result, for the float64 copies of one piece of the inputs."""
    x, dtype, dims = piece["input"], prepared.tensors["input"].dtype, tuple(range(-prepared.case["dims"], 0))
    weight = piece.get("weight", x.new_ones(normalised_shape(prepared.case)))
    moments = norms.Moments(x, dims, prepared.case["eps"], dtype, centred, norms.BLOCK)
    # Several releases round RMS norm's output before the weight is applied.
    normal = norms.Normalised.of(moments, dims, dtype, 0 if centred else narrow_eps(dtype) / 4)
    yield from norms.output_budget(normal, weight, piece.get("bias", 0 * weight), sum_error(0, dtype))
    if "grad" in piece:
        if prepared.device.type == "cpu" or not centred:  # the backward pass gets its statistics in 16 bits
            normal = norms.Normalised.of(moments, dims, dtype, narrow_eps(dtype))
        rows = prepared.tensors["input"].numel() // weight.numel()
        yield from norms.gradient_budgets(normal, weight, piece["grad"], dtype, rows)


def judge(prepared: PreparedCall, got: Tensors, centred: bool = True) -> list[Check]:
    """Check the results against float64, in pieces along the largest batch size.

    RMS norm is not `centred`.
    """
    batch = prepared.case["shape"][: -prepared.case["dims"]]
    along = dict.fromkeys(("input", "grad", "output", "grad_input"), batch.index(max(batch)))
    return norms.judge_in_pieces(prepared, got, along, partial(_budgets, prepared, centred))


def _pieces(invstd: Any, centred: bool, reading: Reading, got: Named, aim: SliceChoice) -> Iterator[Piece]:
    """Yield the slice of a program's call that is judged: evenly spaced rows."""
    x = reading.tensors["input"]
    batch = x.shape[: -reading.axes["dims"]]
    summed = got.keys() & {"grad_weight", "grad_bias"}  # these are sums, which need every row
    most = (
        MOST_UNCUT
        if summed and aim.thorough and x.numel() <= MOST_UNCUT
        else norms.LIVE_PIECE_FACTOR * aim.most
    )
    first: Any = got.get("output", got.get("grad_input", x))
    rows = tuple(spaced_slices(batch, aim.through(first), fits_within(x.numel(), batch, most)))
    whole = all(cut.step == 1 for cut in rows)
    inputs = {name: t[rows] if t.shape == x.shape else t for name, t in reading.tensors.items()}
    axes: dict[str, Any] = {"shape": tuple(inputs["input"].shape)}
    if invstd is not None:
        axes["eps"] = norms.infer_eps(inputs["input"], invstd.view(batch)[rows], centred)
    if not whole:
        got = {name: t[rows] for name, t in got.items() if name not in summed}
    if got:
        yield Piece(axes, inputs, got, whole)


def parameters_of(arguments: Named, shape: Sequence[int], names: Sequence[str]) -> Named:
    """Return a real call's parameters. A case has all of them or none, so one that is absent is filled in."""
    passed = present(**{name: arguments.get(name) for name in names})
    if not passed:
        return {}
    like = next(iter(passed.values()))
    neutral = {"weight": 1, "bias": 0}
    return {name: passed[name] if name in passed else like.new_full(shape, neutral[name]) for name in names}


def read_real_call(centred: bool, arguments: Named) -> Reading | None:
    """Read a program's call of the kernel, forward or backward. It is None if no case stands for it."""
    x, grad, shape = arguments["input"], arguments.get("grad_out"), arguments["normalized_shape"]
    names = ("weight", "bias") if centred else ("weight",)
    parameters = parameters_of(arguments, shape, names)
    eps = arguments.get("eps", 1e-5) or 0.0
    if not eps and not centred:  # RMS norm's default is the eps of its arithmetic
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if eps < 0:
        return None
    axes = {
        "shape": tuple(x.shape),
        "dtype": dtype_of(x),
        "mode": "eval" if grad is None else "train",
        "affine": bool(parameters),
        "dims": len(shape),
        "eps": max(eps, 1e-30),
    }
    gradients = wanted_outputs(
        [f"grad_{name}" for name in ("input", *parameters)], arguments.get("output_mask")
    )
    inputs, pieces = (
        present(input=x, **parameters, grad=grad),
        partial(_pieces, arguments.get("rstd"), centred),
    )
    return Reading(axes, inputs, ["output"] if grad is None else gradients, pieces)


OPERATOR = Operator(
    "layernorm",
    "Layer norm",
    AXES,
    call,
    judge=judge,
    costs=Costs(
        bytes_moved=norms.bytes_moved,
        judged_at_once=lambda case: math.prod(case["shape"]) // max(case["shape"][: -case["dims"]]),
    ),
    remedies=partial(remedies.usual_remedies, target=TARGET),
    shrink_rules=ShrinkRules(
        simpler=partial(without_a_dimension, last=1),
        plainest={"mode": "eval", "affine": False},
        last=("affine",),
    ),
    smoke=(
        # Enough rows for a GPU's tiled kernel for the parameters' gradients. A CPU would sum them in 16 bits.
        Smoke("layernorm", "Layer norm", {"shape": (4, 160, 96)}),
        *in_three_dtypes("layernorm", "Layer norm", shape=(2, 1536))[1:],
    ),
    panel={"dtype": ["float32", "float16", "bfloat16"], "values": ["normal", "uniform"]},
    reads=dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), partial(read_real_call, True)),
)
OPERATORS = (OPERATOR,)
