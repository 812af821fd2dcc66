"""Judging a call that a program really made: how an operator reads it, and which part of it is judged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from rocmlab.ops.core.lazy import torch

WHOLE = 1 << 24  # elements of a call that cannot be cut; a larger one is not judged
TOO_LARGE = "it is too large to repeat in float64, and cannot be cut"
Named = dict[str, Any]


def peak(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN if it holds one. It makes no copy."""
    if tensor.is_cuda:
        return float(torch.linalg.vector_norm(tensor, math.inf).item())
    ends = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    low, high = (float(end.item()) for end in ends)  # `float` alone warns of a tensor that requires grad
    return math.nan if math.isnan(high) else max(-low, high)


def place_of_peak(tensor: torch.Tensor) -> tuple[int, ...]:
    """Of a NaN, else of the largest magnitude."""
    place: list[int] = []
    while tensor.dim():
        rest = [*range(1, tensor.dim())]
        sizes = tensor.amax(rest).abs().maximum(tensor.amin(rest).abs()) if rest else tensor.abs()
        place.append(int(sizes.cpu().double().argmax()))  # it takes a NaN for the largest
        tensor = tensor[place[-1]]
    return tuple(place)


@dataclass(frozen=True)
class Aim:
    """Which part of a large call to judge."""

    most: int  # elements of a piece's largest tensor
    turn: int = 0  # each takes other rows. The first passes through the last element
    at_peak: bool = False  # pass through a NaN or the largest element instead
    thorough: bool = False  # also make the checks that read the whole output

    def through(self, result: torch.Tensor) -> tuple[int, ...]:
        if self.at_peak and result.is_floating_point() and result.element_size() > 1:
            return place_of_peak(result)
        return tuple((size - 1 - 7919 * self.turn) % size for size in result.shape)


def spaced(sizes: Sequence[int], through: Sequence[int], fits: Callable[..., bool]) -> list[slice]:
    """Evenly spaced places along each size, as many as `fits` accepts. An odd step meets each tile's edge."""
    kept = list(sizes)
    while max(kept, default=1) > 1 and not fits(*kept):
        kept[kept.index(max(kept))] //= 2
    steps = (-(-size // keep) | 1 for size, keep in zip(sizes, kept))
    return [slice(at % step, None, step) for at, step in zip(through, steps)]


def shrunk(elements: int, sizes: Sequence[int], most: int) -> Callable[..., bool]:
    """For `spaced`, where a tensor of this many elements is cut along all of the sizes."""
    return lambda *kept: elements * math.prod(kept) <= most * math.prod(sizes)


class Piece(NamedTuple):
    """A part of a call that is a problem by itself."""

    axes: Mapping[str, Any]  # that differ from the whole call's
    tensors: Named
    got: Named
    whole: bool  # it holds every element of these results


@dataclass(frozen=True)
class Reading:
    """A real ATen call as one of a named operator. Its tensors and results have the operator's names."""

    axes: Mapping[str, Any]
    tensors: Named
    outputs: Sequence[str]  # the names of the call's first outputs
    pieces: Callable[[Reading, Named, Aim], Iterable[Piece]]  # from the results
    backend: str = "native"
    by_channel: bool = False  # the hardest channel speaks for the input's values
    written: Named = field(default_factory=dict)  # results that are inputs, as the schema names them


# It takes the arguments by their names in the schema, and gives None if the operator cannot stand for them.
Reader = Callable[[Named], "Reading | None"]


def present(**tensors: Any) -> Named:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and tensor.numel()}


def wanted(names: Sequence[str], mask: Sequence[bool] | None) -> list[str]:
    """A backward kernel may leave garbage in an output that was not asked for."""
    return [name if asked else "" for name, asked in zip(names, mask or [True] * len(names))]


def allows_tf32(owner: Any, newer: str = "") -> bool:
    try:
        return bool(owner.allow_tf32)
    except RuntimeError:  # it refuses to answer once the script has used the newer setting
        return bool((getattr(owner, newer) if newer else owner).fp32_precision == "tf32")
