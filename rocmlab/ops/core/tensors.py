"""The axes that operators share, and the tensors that they describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmlab.model.axes import Axis, choice, file_path, real_number, sizes, switch
from rocmlab.model.call import Setting, TensorSpec, Values, strides_of
from rocmlab.model.case import Case, format_value
from rocmlab.model.errors import LabError
from rocmlab.ops.core.lazy import torch

LAYOUTS = ("contiguous", "channels_last", "strided")
MATRIX_LAYOUTS = ("contiguous", "column_major", "strided")
OFFSET = 1000.0

DTYPE = choice("dtype", "Type of the input.", "float32", "float16", "bfloat16", "float64")
LAYOUT = choice("layout", "Memory layout of the input. strided: every other element of a buffer.", *LAYOUTS)
GRAD_LAYOUT = choice(
    "grad_layout", "Layout of the gradient that the backward pass is given.", "same", *LAYOUTS
)
MODE = choice("mode", "Training or inference.", "train", "eval")
EPS = real_number("eps", "Added to the variance.", 1e-5, least=1e-30)
VENDOR = switch("vendor", "Use MIOpen (cuDNN on NVIDIA, oneDNN on a CPU). off: torch's own kernels.", True)
VALUES = choice(
    "values",
    "offset: normal + 1000. constant: one value a channel. huge: normal * 1e30. nan: one NaN.",
    *("normal", "offset", "constant", "huge", "nan", "uniform"),
)
INPUT_DETAILS: tuple[Axis, ...] = (
    sizes("strides", "Exact strides of the input, in place of its layout.", None, least=0, advanced=True),
    real_number("scale", "Multiply the input by this.", None),
    real_number("shift", "Add this to the input.", None),
    file_path("data", "A file of real tensors, as saved by capture, in place of seeded ones."),
)
VENDOR_OFF = (
    Setting("torch.backends.cudnn.enabled", False),  # MIOpen too
    Setting("torch.backends.mkldnn.enabled", False),
)


def layout_of(tensor: torch.Tensor) -> str:
    """Name a tensor's layout: contiguous, channels_last, strided, or `either`.

    It is `either` where dimensions of size 1 make the first two the same.
    """
    last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
    if tensor.is_contiguous():
        return "either" if last else "contiguous"
    return "channels_last" if last else "strided"


def require_rank(case: Case, least: int, most: int, form: str) -> None:
    """Raise LabError unless the shape has from `least` to `most` sizes. `form` says what they mean."""
    shape = case["shape"]
    if not least <= len(shape) <= most:
        raise LabError(f"shape {format_value(shape)} has {len(shape)} dimension(s); {case.op} takes {form}")


def values_of(kind: str, dtype: str, scale: float = 1, shift: float = 0) -> Values:
    """Return how to draw the numbers that a value of the `values` axis names."""
    if kind == "huge":
        scale *= 1e4 if dtype == "float16" else 1e30
        # Huge values must stay finite. In float16 a sample overflows beyond 6.5 deviations, or sooner.
        if dtype == "float16" or abs(scale) + abs(shift) > 1e37:
            most = f"torch.finfo(torch.{dtype}).max"
            return Values("normal", scale, shift, steps=(f"{{}}.to(torch.{dtype}).clamp(-{most}, {most})",))
        return Values("normal", scale, shift)
    if kind == "offset":
        shift += OFFSET * scale
    drawn = {"constant": "levels", "uniform": "uniform"}.get(kind, "normal")
    return Values(drawn, scale, shift, nan=kind == "nan")


def tensor(
    case: Case, shape: Sequence[int], layout: str = "contiguous", values: Values | None = None
) -> TensorSpec:
    """Describe a tensor of the case's dtype: by default, a normal sample."""
    return TensorSpec(tuple(shape), case["dtype"], strides_of(shape, layout), values or Values())


def main_input(case: Case, shape: Sequence[int] | None = None, requires_grad: bool = False) -> TensorSpec:
    """Describe the input tensor, from the case's axes.

    It reads `shape`, `dtype`, `layout`, `values`, `strides`, `scale` and `shift`.
    """
    shape, strides = tuple(shape or case["shape"]), case.get("strides")
    if strides and len(strides) != len(shape):
        raise LabError(
            f"strides {format_value(strides)} do not fit shape {format_value(shape)}: "
            "give one for each dimension"
        )
    kind = case.get("values", "normal")
    if kind == "constant" and len(shape) < 2:
        raise LabError(f"values constant needs channels, and shape {format_value(shape)} has one dimension")
    values = values_of(kind, case["dtype"], case.get("scale", 1), case.get("shift", 0))
    spec = tensor(case, shape, case.get("layout", "contiguous"), values)
    return replace(spec, strides=strides or spec.strides, requires_grad=requires_grad)


def gradient(case: Case, shape: Sequence[int], layout: str = "") -> TensorSpec:
    """Describe the upstream gradient. Its layout is by default the one that the case asks for.

    Uniform input gets a uniform gradient too: sums that do not cancel are what overflows 16 bits.
    """
    layout = layout or case.get("grad_layout", "same")
    if layout == "same":
        layout = case.get("layout", "contiguous")
    return tensor(case, shape, layout, Values("uniform" if case.get("values") == "uniform" else "normal"))
