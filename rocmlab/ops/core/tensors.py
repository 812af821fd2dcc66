"""Seeded inputs. They are drawn on the CPU, so that a case has the same numbers on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rocmlab.model.axes import Axis, choice, real, sizes, switch, text
from rocmlab.model.case import Case, show
from rocmlab.model.errors import LabError
from rocmlab.ops.core.lazy import torch

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8, "complex64": 8, "complex128": 16}
LAYOUTS = ("contiguous", "channels_last", "strided")
OFFSET = 1000.0
# Elements drawn at a time, so that a 16-bit tensor never exists in float32 too. torch draws normal
# samples 16 at a time, so the pieces join up to exactly what one `torch.randn` gives.
PIECE = 1 << 20

DTYPE = choice("dtype", "Type of the input.", "float32", "float16", "bfloat16", "float64")
LAYOUT = choice("layout", "Memory layout of the input. strided: every other element of a buffer.", *LAYOUTS)
GRAD_LAYOUT = choice("grad_layout", "Layout of the upstream gradient.", "same", *LAYOUTS)
MODE = choice("mode", "Training or inference.", "train", "eval")
VENDOR = switch("vendor", "The vendor library: MIOpen, cuDNN or oneDNN.", True)
VALUES = choice(
    "values",
    "offset: normal + 1000. constant: one value a channel. huge: normal * 1e30. nan: one NaN.",
    *("normal", "offset", "constant", "huge", "nan", "uniform"),
)
INPUT_DETAILS: tuple[Axis, ...] = (
    sizes("strides", "Exact strides of the input, in place of its layout.", None, least=0, advanced=True),
    real("scale", "Multiply the input by this.", None),
    real("shift", "Add this to the input.", None),
    text("data", "A file of real tensors, as saved by capture, in place of seeded ones."),
)


def validate_input(case: Case, least: int, most: int, form: str) -> None:
    shape, strides = case["shape"], case.get("strides")
    if not least <= len(shape) <= most:
        raise LabError(f"shape {show(shape)} has {len(shape)} dimension(s); {case.op} takes {form}")
    if strides and len(strides) != len(shape):
        raise LabError(f"strides {show(strides)} do not fit shape {show(shape)}: give one for each dimension")


def input_bytes(case: Case) -> int:
    shape = case["shape"]
    span = _span(shape, case.get("strides") or strides_of(shape, case["layout"]))
    return max(span, math.prod(shape)) * ITEM_BYTES[case["dtype"]]


def strides_of(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Spelt out, because `contiguous(memory_format=...)` keeps any strides that a size-1 dimension allows."""
    order = list(range(len(shape)))
    if layout == "channels_last":
        order = [0, *order[2:], *order[1:2]]
    elif layout == "column_major":
        order[-2:] = order[:-3:-1]
    strides, step = [0] * len(shape), 2 if layout == "strided" else 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= shape[dimension]
    return tuple(strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def layout_of(tensor: torch.Tensor) -> str:
    """contiguous, channels_last, either (size-1 dimensions make them the same), or strided."""
    last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
    if tensor.is_contiguous():
        return "either" if last else "contiguous"
    return "channels_last" if last else "strided"


class Inputs:
    """Draws a case's tensors, in the order asked for, from the stream of `torch.manual_seed(seed)`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.dtype: torch.dtype = getattr(torch, case["dtype"])
        self.generator = torch.Generator().manual_seed(case["seed"])
        self.saved: dict[str, torch.Tensor] = {}
        if case.get("data"):
            try:
                self.saved = dict(torch.load(case["data"], map_location="cpu", weights_only=True))
            except Exception as error:
                reason = getattr(error, "strerror", None) or "it is not a file of plain tensors"
                raise LabError(f"cannot load the saved tensors {case['data']}: {reason}") from None

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, dtype=dtype)

    def rand(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator)

    def sample(self, shape: Sequence[int], values: str, scale: float = 1, shift: float = 0) -> torch.Tensor:
        if values == "constant":
            levels = (self.rand(shape[1]) * OFFSET * scale + shift).to(self.dtype)
            return levels.view(-1, *[1] * (len(shape) - 2)).expand(*shape)
        if values == "huge":
            scale *= 1e4 if self.dtype == torch.float16 else 1e30
        shift += OFFSET * scale if values == "offset" else 0
        draw = self.rand if values == "uniform" else self.randn
        flat = torch.empty(math.prod(shape), dtype=self.dtype)
        for piece in flat.tensor_split(list(range(PIECE, len(flat) - 16, PIECE))):
            piece.copy_(draw(len(piece)).mul_(scale).add_(shift))
        if values == "huge":  # beyond 6.5 deviations float16 would hold an infinity
            flat.clamp_(-torch.finfo(self.dtype).max, torch.finfo(self.dtype).max)
        if values == "nan":
            flat[0] = math.nan
        return flat.view(*shape)

    def place(
        self, name: str, drawn: torch.Tensor, layout: str = "contiguous", strides: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Put `drawn`, or the saved tensor of this name, on the device with exactly this layout."""
        values = self.saved.get(name, drawn)
        if not isinstance(values, torch.Tensor) or values.shape != drawn.shape:
            raise LabError(
                f"the saved {name} does not have the shape {show(drawn.shape)} that this case needs"
            )
        strides = tuple(strides or strides_of(values.shape, layout))
        if values.stride() == strides and name not in self.saved:
            return values.to(self.device)
        buffer = torch.zeros(_span(values.shape, strides), dtype=drawn.dtype)
        first = tuple(slice(None) if stride else slice(1) for stride in strides)  # stride 0 repeats one slice
        buffer.as_strided(values.shape, strides)[first].copy_(values[first])
        return buffer.to(self.device).as_strided(values.shape, strides).detach()

    def input(self) -> torch.Tensor:
        case = self.case
        drawn = self.sample(case["shape"], case["values"], case.get("scale", 1), case.get("shift", 0))
        return self.place("input", drawn, case["layout"], case.get("strides"))

    def gradient(self, shape: Sequence[int]) -> torch.Tensor:
        """Uniform input gets a uniform gradient too: sums that do not cancel are what overflows 16 bits."""
        case = self.case
        drawn = self.sample(shape, "uniform" if case["values"] == "uniform" else "normal")
        return self.place("grad", drawn, case["layout" if case["grad_layout"] == "same" else "grad_layout"])
