"""Input that a GPU's kernel checks by itself, such as an index. On ROCm a failed check aborts or hangs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named

# A lookup is a tensor of indices, how many places they choose from, and whether they may count from the end.
Lookup = tuple[Any, int, bool]


def _row_lookups(arguments: Named) -> Iterator[Lookup]:
    yield arguments["indices"], len(arguments["weight"]), False


def _dim_lookups(arguments: Named, from_end: bool = False) -> Iterator[Lookup]:
    tensor = arguments["self"]
    yield arguments["index"], tensor.shape[arguments["dim"]] if tensor.dim() else 1, from_end


def _flat_lookups(arguments: Named) -> Iterator[Lookup]:
    yield arguments["index"], arguments["self"].numel(), True


def _subscript_lookups(arguments: Named) -> Iterator[Lookup]:
    dim = 0
    for index in arguments["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield index, arguments["self"].shape[dim], True
        dim += index.dim() if is_mask else 1


def _label_lookups(arguments: Named) -> Iterator[Lookup]:
    scores, target = arguments["self"], arguments["target"]
    yield target.where(target != arguments["ignore_index"], 0), scores.shape[min(1, scores.dim() - 1)], False


# By the operator's name, without the underscore of an in-place form.
_LOOKUPS: dict[str, Callable[[Named], Iterator[Lookup]]] = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _row_lookups),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _dim_lookups),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _dim_lookups),
    "index_fill": lambda arguments: _dim_lookups(arguments, from_end=True),
    **dict.fromkeys(("take", "put"), _flat_lookups),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _subscript_lookups),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _label_lookups),
}
_LARGEST_PROBABILITY = {"multinomial": float("inf"), "binary_cross_entropy": 1.0}
CHECKED_OPERATORS = frozenset((*_LOOKUPS, *_LARGEST_PROBABILITY))


def _index_problem(index: Any, places: int, from_end: bool) -> str:
    """Name an index that is out of range. The text is empty if there is none."""
    if not index.numel() or index.is_floating_point():
        return ""
    least, most = torch.stack(index.aminmax()).tolist()
    lowest_valid = -places if from_end else 0
    if lowest_valid <= least and most < places:
        return ""
    return f"the index {most if most >= places else least:,} is out of range for a size of {places:,}"


def _probability_problem(values: Any, most: float) -> str:
    """Name a value that is not a finite number from 0 to `most`. The text is empty if there is none."""
    valid = values.isfinite() & (values >= 0) & (values <= most)
    return "" if valid.all() else f"one of its probabilities is {values[~valid][0].item():g}"


def input_problem(name: str, arguments: Named) -> str:
    """Return what is wrong with the input of one of CHECKED_OPERATORS. The text is empty if nothing is."""
    try:
        if name in _LARGEST_PROBABILITY:
            return _probability_problem(arguments["self"], _LARGEST_PROBABILITY[name])
        for lookup in _LOOKUPS[name](arguments):
            if problem := _index_problem(*lookup):
                return problem
    except (AttributeError, IndexError, KeyError, TypeError, RuntimeError):
        pass  # the call is malformed, and torch itself will refuse it
    return ""
