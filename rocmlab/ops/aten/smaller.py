"""Shrinking an ATen call. Sizes that are equal usually must be, so they move together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.call import strides_of
from rocmlab.model.case import Case
from rocmlab.ops.aten.arguments import Arguments, Name, Tensor, parse
from rocmlab.ops.core.smaller import Changes, Knob, knobs_of, without_a_dimension

USUAL_SHAPE = (64, 64)


def shape_of_x(case: Case) -> tuple[int, ...]:
    """Empty if the arguments do not use it."""
    used = any(isinstance(leaf, Name) and leaf == "x" for leaf in parse(case["arguments"]).leaves())
    return tuple(case.get("shape", USUAL_SHAPE)) if used else ()


def _cut(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Its corner of this shape."""
    if shape == tensor.shape:
        return tensor
    values = tensor.values
    if values is not None:
        steps = strides_of(tensor.shape, "contiguous")
        places = itertools.product(*(range(0, size * step, step) for size, step in zip(shape, steps)))
        values = [values[sum(place)] for place in places]
    return replace(tensor, shape=shape, values=values)


def _resized(case: Case, old: int, numbers_too: bool, new: int) -> Changes:
    def sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if size == old else size for size in shape)

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return _cut(leaf, sizes(leaf.shape))
        return new if numbers_too and type(leaf) is int and leaf == old else leaf

    return {"arguments": str(parse(case["arguments"]).map(change)), "shape": sizes(shape_of_x(case)) or None}


def _with(given: Arguments, old: Tensor, new: Tensor) -> Changes:
    return {"arguments": str(given.map(lambda leaf: new if leaf is old else leaf))}


def _one_size(given: Arguments, tensor: Tensor, at: int, size: int) -> Changes:
    return _with(given, tensor, _cut(tensor, (*tensor.shape[:at], size, *tensor.shape[at + 1 :])))


def knobs(case: Case) -> list[Knob]:
    given = parse(case["arguments"])
    tensors = [leaf for leaf in given.leaves() if isinstance(leaf, Tensor)]
    numbers = {leaf for leaf in given.leaves() if type(leaf) is int}
    sizes = sorted({*shape_of_x(case), *(size for tensor in tensors for size in tensor.shape)}, reverse=True)
    shared = [(size, too) for size in sizes for too in (True, False) if size in numbers or not too]
    return [
        *(Knob(size, 1, partial(_resized, case, size, too), True) for size, too in shared),
        *knobs_of(case, "shape"),
        *(
            Knob(size, 1, partial(_one_size, given, t, at))
            for t in tensors
            for at, size in enumerate(t.shape)
        ),
    ]


def simpler(case: Case) -> Iterator[Changes]:
    given = parse(case["arguments"])
    yield from without_a_dimension(case)
    for tensor in (leaf for leaf in given.leaves() if isinstance(leaf, Tensor)):
        yield _with(given, tensor, replace(tensor, strides=None))
        if tensor.dtype is None:
            yield _with(given, tensor, replace(tensor, values=None, uniform=None, normal=None))
    for name in given.keywords:
        yield {
            "arguments": str(
                Arguments(given.positional, {k: v for k, v in given.keywords.items() if k != name})
            )
        }
