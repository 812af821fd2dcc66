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
from rocmlab.ops.core.live import WHOLE, Aim, Named, Piece, Reading, present, shrunk, spaced, wanted
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.simplify import ShrinkRules, without_a_dimension
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Smoke, in_three_dtypes
from rocmlab.ops.core.watch import dtype_of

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
    var, mean = torch.var_mean(input, [*range(-len(normalized_shape), 0)], correction=0, keepdim=True)
    y = (input - mean) * (var + eps).rsqrt() * (1 if weight is None else weight)
    return y if bias is None else y + bias


def normalised_shape(case: Case) -> tuple[int, ...]:
    shape: tuple[int, ...] = case["shape"]
    if len(shape) <= case["dims"]:
        raise LabError(
            f"shape {format_value(shape)} needs a batch size before the {case['dims']} to normalise over"
        )
    return shape[-case["dims"] :]


def tensor_specs(case: Case, shape: tuple[int, ...], *parameters: str) -> dict[str, TensorSpec]:
    """The input, the parameters of this shape, and in training the upstream gradient."""
    training = case["mode"] == "train"
    learnt = replace(tensors.tensor(case, shape), requires_grad=training)
    each = {"weight": replace(learnt, values=Values("uniform", shift=0.5)), "bias": learnt}
    return {
        "input": tensors.main_input(case, requires_grad=training),
        **{name: each[name] for name in parameters if case["affine"]},
        **({"grad": tensors.gradient(case, case["shape"])} if training else {}),
    }


def call(case: Case) -> Call:
    shape = normalised_shape(case)
    parameters = (Code("weight"), Code("bias")) if case["affine"] else (None, None)
    arguments = (Code("input"), shape, *parameters, case["eps"])
    return Call(
        TARGET.functions[0], tensor_specs(case, shape, "weight", "bias"), arguments, definition=layer_norm
    )


def _budgets(prepared: PreparedCall, centred: bool, piece: Tensors) -> norms.Budgets:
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
    batch = prepared.case["shape"][: -prepared.case["dims"]]
    along = dict.fromkeys(("input", "grad", "output", "grad_input"), batch.index(max(batch)))
    return norms.judge_in_pieces(prepared, got, along, partial(_budgets, prepared, centred))


def _pieces(invstd: Any, centred: bool, reading: Reading, got: Named, aim: Aim) -> Iterator[Piece]:
    x = reading.tensors["input"]
    batch = x.shape[: -reading.axes["dims"]]
    summed = {name: got[name] for name in ("grad_weight", "grad_bias") if name in got}  # over every row
    most = WHOLE if summed and aim.thorough and x.numel() <= WHOLE else norms.LIVE_PIECE_FACTOR * aim.most
    first: Any = got.get("output", got.get("grad_input", x))
    rows = tuple(spaced(batch, aim.through(first), shrunk(x.numel(), batch, most)))
    whole = all(cut.step == 1 for cut in rows)
    tensors = {n: t[rows] if t.shape == x.shape else t for n, t in reading.tensors.items()}
    axes: dict[str, Any] = {"shape": tuple(tensors["input"].shape)}
    if invstd is not None:
        axes["eps"] = norms.infer_eps(tensors["input"], invstd.view(batch)[rows], centred)
    if got := (got if whole else {name: t[rows] for name, t in got.items() if name not in summed}):
        yield Piece(axes, tensors, got, whole)


def parameters_of(given: Named, shape: Sequence[int], names: Sequence[str]) -> Named:
    """A case has all of them or none, so one that is absent is filled in."""
    found = present(**{name: given.get(name) for name in names})
    like = next(iter(found.values()), None)
    return found and {n: found[n] if n in found else like.new_full(shape, n == "weight") for n in names}  # type: ignore[union-attr]


def read_real_call(centred: bool, given: Named) -> Reading | None:
    """A program's call of the kernel, forward or backward."""
    x, grad, shape = given["input"], given.get("grad_out"), given["normalized_shape"]
    names = ("weight", "bias") if centred else ("weight",)
    parameters = parameters_of(given, shape, names)
    # RMS norm's default is that of its arithmetic.
    eps = given.get("eps", 1e-5) or torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps * (
        not centred
    )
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
    gradients = wanted([f"grad_{name}" for name in ("input", *parameters)], given.get("output_mask"))
    tensors, pieces = present(input=x, **parameters, grad=grad), partial(_pieces, given.get("rstd"), centred)
    return Reading(axes, tensors, ["output"] if grad is None else gradients, pieces)


OPERATOR = Operator(
    "layernorm",
    "Layer norm",
    AXES,
    call,
    judge=judge,
    bytes_moved=norms.bytes_moved,
    remedies=partial(remedies.usual_remedies, target=TARGET),
    smaller=ShrinkRules(
        simpler=partial(without_a_dimension, last=1),
        plainest={"mode": "eval", "affine": False},
        last=("affine",),
    ),
    smoke=(
        # Enough rows for a GPU's tiled kernel for the parameters' gradients. A CPU would sum them in 16 bits.
        Smoke("layernorm", "Layer norm", {"shape": (4, 160, 96)}),
        *in_three_dtypes("layernorm", "Layer norm", shape=(2, 1536))[1:],
    ),
    judged_at_once=lambda case: math.prod(case["shape"]) // max(case["shape"][: -case["dims"]]),
    panel={"dtype": ["float32", "float16", "bfloat16"], "values": ["normal", "uniform"]},
    reads=dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), partial(read_real_call, True)),
)
OPERATORS = (OPERATOR,)
