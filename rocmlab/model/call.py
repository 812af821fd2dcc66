"""A call as a record, and the place in a program where one is made.

A call's inputs, its repro script and its workarounds are all written from the record.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "complex32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}


def is_floating(dtype: str) -> bool:
    """Return whether this is the name of a floating or a complex dtype."""
    return "float" in dtype or "complex" in dtype


def strides_of(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Return the strides of a tensor of this shape in a named layout.

    They are spelt out, because `contiguous(memory_format=...)` keeps any strides that a size-1 dimension
    allows.
    """
    order = list(range(len(shape)))
    if layout == "channels_last":
        order = [*order[:1], *order[2:], *order[1:2]]
    elif layout == "column_major":
        order[-2:] = order[:-3:-1]
    elif layout == "transposed":  # dimensions 1 and 2, as a projection leaves attention's heads
        order[1:3] = order[2:0:-1]
    strides = [0] * len(shape)
    step = 2 if layout == "strided" else 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= max(1, shape[dimension])
    return tuple(strides)


class Code(str):
    """An argument that is source, such as a tensor's name. Text from a user or a file never becomes one."""


@dataclass(frozen=True)
class Values:
    """How a tensor's numbers are drawn. That is done on the CPU, so a seed gives the same on every device."""

    # normal, uniform, whole (`scale` different whole numbers, from `shift` up), levels (one value for each
    # channel) or given (by `numbers`)
    kind: str = "normal"
    scale: float = 1
    shift: float = 0
    numbers: tuple[Any, ...] = ()  # flat; only for the kind `given`
    draw_dtype: str = ""  # the dtype to draw in, if not float32
    # Expressions that are applied in order, before the rounding to the dtype. {} is the tensor so far.
    steps: tuple[str, ...] = ()
    nan: bool = False  # the first element is NaN


@dataclass(frozen=True)
class TensorSpec:
    """The description of one input tensor, from which it is built."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # None is contiguous
    values: Values = Values()
    requires_grad: bool = False
    used: bool = True  # an unused one is drawn only so that the later ones get their usual numbers
    on_cpu: bool = False  # it stays on the CPU, whatever the call's device

    @property
    def full_strides(self) -> tuple[int, ...]:
        """The strides, spelt out for a contiguous tensor too."""
        return strides_of(self.shape, "contiguous") if self.strides is None else self.strides

    @property
    def contiguous(self) -> bool:
        """Whether its strides are exactly those of row order, in dimensions of size 1 too."""
        return self.full_strides == strides_of(self.shape, "contiguous")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements in the buffer that holds it, gaps included."""
        if not self.elements:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.full_strides))

    @property
    def nbytes(self) -> int:
        """The size of its buffer or of a dense copy, whichever is larger."""
        return max(self.span, self.elements) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Setting:
    """One of torch's switches, and a value for it."""

    read: str  # an expression that gives the current value
    value: object
    write: str = ""  # a statement with {} for the value; by default, an assignment to `read`
    only_on: str = ""  # cpu or gpu, if it applies on only one of them


@dataclass(frozen=True)
class Call:
    """One call of a torch function: its tensors, its arguments, and how its results are judged."""

    function: str  # such as torch.nn.functional.batch_norm, or torch.ops.aten.addmm.default
    # In the order in which they are drawn. One named `grad` is the upstream gradient of a backward pass.
    tensors: Mapping[str, TensorSpec]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    settings: tuple[Setting, ...] = ()
    # The same computation in plain torch, with the function's own arguments. Run in float64, it gives the
    # true results. Without one, the function itself is run in float64.
    definition: Callable[..., Any] | None = None
    outputs: tuple[str, ...] = ("output",)  # empty for any number of them, as output_0 and so on
    written: tuple[str, ...] = ()  # the tensors that it may change
    called_through: str = ""  # an expression that is called in place of the function; {} is that function
    judged_form: str = ""  # an expression of `output` that is judged in its place, where that is not unique
    upstream: str = "grad"  # an expression for the upstream gradient; {} is the output
    helpers: tuple[Callable[..., Any], ...] = ()  # the functions that these expressions and the steps use
    seed: int = 0
    saved: str = ""  # a file of tensors that replace the drawn ones of the same names

    @property
    def used(self) -> dict[str, TensorSpec]:
        """The tensors that are passed to the function or to its backward pass."""
        return {name: spec for name, spec in self.tensors.items() if spec.used}

    @property
    def leaves(self) -> list[str]:
        """The names of the tensors whose gradients the call computes."""
        return [name for name, spec in self.used.items() if spec.requires_grad and "grad" in self.tensors]

    @property
    def results(self) -> tuple[str, ...]:
        """The names of all that is judged: the outputs, the gradients and the inputs that it may write."""
        return (*self.outputs, *(f"grad_{name}" for name in self.leaves), *self.written)


class Site(NamedTuple):
    """Where in a program a call is made."""

    line: str = ""  # file:number of the innermost frame that is outside torch
    own_line: str = ""  # file:number of the innermost frame that is outside every installed package
    module: str = ""  # the path in the model of the torch module that made the call
    kind: str = ""  # that module's class
    model: str = ""  # the class of the outermost module that was called
    layers: tuple[str, ...] = ()  # the paths, within that model, of the modules being called, innermost first
    node: str = ""  # in an application such as ComfyUI, the id of the node that is running
