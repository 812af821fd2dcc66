"""A call that a program really made: how an operator reads it as a case, and which part of it is judged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Callable, NamedTuple

from rocmlab.model.call import strides_of
from rocmlab.model.result import Check
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.tensors import layout_of

MOST_UNCUT = 1 << 24  # elements of a call that cannot be cut; a larger one is not judged
TOO_LARGE = "it is too large to repeat in float64, and cannot be cut"
Named = dict[str, Any]  # arguments, tensors or results, by name


def peak(tensor: torch.Tensor) -> float:
    """Return a tensor's largest magnitude, or NaN if it holds one. It makes no copy."""
    if tensor.is_cuda:
        return float(torch.linalg.vector_norm(tensor, math.inf).item())
    ends = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    low, high = (float(end.item()) for end in ends)  # `float` alone warns of a tensor that requires grad
    return math.nan if math.isnan(high) else max(-low, high)


def place_of_peak(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the index of a NaN, or else of the largest magnitude."""
    place: list[int] = []
    while tensor.dim():
        rest = [*range(1, tensor.dim())]
        sizes = tensor.amax(rest).abs().maximum(tensor.amin(rest).abs()) if rest else tensor.abs()
        place.append(int(sizes.cpu().double().argmax()))  # it takes a NaN for the largest
        tensor = tensor[place[-1]]
    return tuple(place)


@dataclass(frozen=True)
class SliceChoice:
    """Which part of a large call to judge."""

    most: int  # elements of a piece's largest tensor
    turn: int = 0  # each turn takes other rows, and the first passes through the last element
    at_peak: bool = False  # pass through a NaN or the largest element instead
    thorough: bool = False  # also make the checks that read the whole output

    def through(self, result: torch.Tensor) -> tuple[int, ...]:
        """Return the index of the result's element that the slices must include."""
        if self.at_peak and result.is_floating_point() and result.element_size() > 1:
            return place_of_peak(result)
        return tuple((size - 1 - 7919 * self.turn) % size for size in result.shape)


def spaced_slices(sizes: Sequence[int], through: Sequence[int], fits: Callable[..., bool]) -> list[slice]:
    """Return a slice of evenly spaced places for each size, with as many places as `fits` accepts.

    The slices include the index `through`. Their steps are odd, so that they meet each edge of a tile.
    """
    kept = list(sizes)
    while max(kept, default=1) > 1 and not fits(*kept):
        kept[kept.index(max(kept))] //= 2
    steps = (-(-size // keep) | 1 for size, keep in zip(sizes, kept))
    return [slice(at % step, None, step) for at, step in zip(through, steps)]


def fits_within(elements: int, sizes: Sequence[int], most: int) -> Callable[..., bool]:
    """Return a `fits` for `spaced_slices`: a tensor of `elements`, cut along all `sizes`, keeps `most`."""
    return lambda *kept: elements * math.prod(kept) <= most * math.prod(sizes)


class Piece(NamedTuple):
    """A part of a call that is a problem by itself."""

    axes: Mapping[str, Any]  # those that differ from the whole call's
    tensors: Named
    got: Named
    whole: bool  # it holds every element of these results
    further: Mapping[str, Any] = MappingProxyType({})  # tensors for the judge that no case has
    checks: Sequence[Check] = ()  # that were made in cutting it


@dataclass(frozen=True)
class Reading:
    """A real ATen call as one of a named operator. Its tensors and results have the operator's names.

    The main input comes first among the tensors, and a backward kernel's have `grad`.
    """

    axes: Mapping[str, Any]
    tensors: Named
    outputs: Sequence[str] = ()  # the names of the call's first outputs
    # It cuts the call and its results for the operator's judge. Without it, the general ATen judge is used.
    pieces: Callable[[Reading, Named, SliceChoice], Iterable[Piece]] | None = None
    backend: str = "native"
    by_channel: bool = False  # the hardest channel speaks for the input's values
    written: Named = field(default_factory=dict)  # results that are inputs, as the schema names them
    returned: Any = None  # all that the call has returned, once it is being judged
    problem: str = ""  # why no case can stand for the call, which capture then says

    @property
    def main_input(self) -> Any:
        """The tensor that the axes `values`, `scale` and `shift` describe."""
        return next(iter(self.tensors.values()))


# It takes the arguments by their names in the schema, and gives None if the call is not the operator's.
Reader = Callable[[Named], "Reading | None"]


@dataclass(frozen=True, eq=False)
class RankedReader:
    """A reader whose calls `capture` checks, times and ranks, each as a case by itself."""

    read: Reader
    title: str  # as a sentence names the calls
    # The axes that give a case a backward pass. With none, each call in a backward pass is a case of its own.
    trained: Mapping[str, Any] = field(default_factory=dict)
    drifting: Sequence[str] = ()  # axes that may change with every call, and so make no new case
    # It returns further axes, for choices of the program that the kernel's arguments do not show.
    chosen_axes: Callable[[Reading], Mapping[str, Any]] | None = None
    as_saved: Callable[[Named], Named] = dict  # it gives a reading's tensors the shapes that its case has
    gets_copies: bool = False  # on the way to the kernel, torch may copy its tensors into another layout
    is_frequent: bool = False  # a program makes too many of these calls to measure the input of each
    # Functions below `torch` that a start-up hook may replace, and where torch's own remains.
    builtins: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, arguments: Named) -> Reading | None:
        return self.read(arguments)


def present(**tensors: Any) -> Named:
    """Return the tensors that are neither None nor empty, by name."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and tensor.numel()}


def wanted_outputs(names: Sequence[str], mask: Sequence[bool] | None) -> list[str]:
    """Return the names, with a blank for each output that the mask does not ask for.

    A backward kernel may leave garbage in such an output.
    """
    if not mask:
        return list(names)
    return [name if is_asked else "" for name, is_asked in zip(names, mask)]


def allows_tf32(owner: Any, newer: str = "") -> bool:
    """Return whether a module of `torch.backends` allows TF32. `newer` is its part with the newer setting."""
    try:
        return bool(owner.allow_tf32)
    except RuntimeError:  # it refuses to answer once the script has used the newer setting
        return bool((getattr(owner, newer) if newer else owner).fp32_precision == "tf32")


def products_allow_tf32() -> bool:
    """Return whether the program lets a GPU's matrix products compute in TF32."""
    return allows_tf32(torch.backends.cuda.matmul)


def dtype_of(tensor: torch.Tensor) -> str:
    """Return the value of the `dtype` axis for a tensor."""
    return str(tensor.dtype).removeprefix("torch.")


def layout_name(tensor: torch.Tensor, either: str = "contiguous") -> str:
    """Return the value of the `layout` axis for a tensor, or `either` if nothing tells two layouts apart.

    Where size-1 dimensions make both layouts fit, torch goes by their strides, and so does this.
    """
    layout = layout_of(tensor)
    if layout != "either":
        return layout
    exact = [n for n in ("contiguous", "channels_last") if strides_of(tensor.shape, n) == tensor.stride()]
    return exact[0] if len(exact) == 1 else either


def gradient_layout(grad: torch.Tensor, input_layout: str) -> str:
    """Return the value of the `grad_layout` axis for a gradient."""
    layout = layout_name(grad, either=input_layout)
    return "same" if layout == input_layout else layout


def input_axes(x: torch.Tensor, layout: str) -> dict[str, Any]:
    """Return the axes that describe a main input, with its strides if its layout does not imply them."""
    axes = {"shape": tuple(x.shape), "dtype": dtype_of(x), "layout": layout}
    return axes if x.stride() == strides_of(x.shape, layout) else {**axes, "strides": x.stride()}
