"""Input that a GPU's kernel checks by itself, such as an index. On ROCm a failed check aborts or hangs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Named

# Indices, how many places they choose from, and whether they may count from the end.
Lookup = tuple[Any, int, bool]


def _row_lookups(given: Named) -> Iterator[Lookup]:
    yield given["indices"], len(given["weight"]), False


def _dim_lookups(given: Named, from_end: bool = False) -> Iterator[Lookup]:
    tensor = given["self"]
    yield given["index"], tensor.shape[given["dim"]] if tensor.dim() else 1, from_end


def _flat_lookups(given: Named) -> Iterator[Lookup]:
    yield given["index"], given["self"].numel(), True


def _subscript_lookups(given: Named) -> Iterator[Lookup]:
    dim = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield index, given["self"].shape[dim], True
        dim += index.dim() if is_mask else 1


def _label_lookups(given: Named) -> Iterator[Lookup]:
    scores, target = given["self"], given["target"]
    yield target.where(target != given["ignore_index"], 0), scores.shape[min(1, scores.dim() - 1)], False


# By the operator's name, without the underscore of an in-place form.
_LOOKUPS: dict[str, Callable[[Named], Iterator[Lookup]]] = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _row_lookups),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _dim_lookups),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _dim_lookups),
    "index_fill": lambda given: _dim_lookups(given, from_end=True),
    **dict.fromkeys(("take", "put"), _flat_lookups),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _subscript_lookups),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _label_lookups),
}
_LARGEST_PROBABILITY = {"multinomial": float("inf"), "binary_cross_entropy": 1.0}
CHECKED_OPERATORS = frozenset((*_LOOKUPS, *_LARGEST_PROBABILITY))


def _index_problem(index: Any, places: int, from_end: bool) -> str:
    if not index.numel() or index.is_floating_point():
        return ""
    least, most = torch.stack(index.aminmax()).tolist()
    if -places * from_end <= least and most < places:
        return ""
    return f"the index {most if most >= places else least:,} is out of range for a size of {places:,}"


def _probability_problem(values: Any, most: float) -> str:
    valid = values.isfinite() & (values >= 0) & (values <= most)
    return "" if valid.all() else f"one of its probabilities is {values[~valid][0].item():g}"


def input_problem(name: str, given: Named) -> str:
    """Return what is wrong with the input of one of the CHECKED operators, or nothing."""
    try:
        if name in _LARGEST_PROBABILITY:
            return _probability_problem(given["self"], _LARGEST_PROBABILITY[name])
        return next(filter(None, (_index_problem(*lookup) for lookup in _LOOKUPS[name](given))), "")
    except (AttributeError, IndexError, KeyError, TypeError, RuntimeError):  # for torch to refuse
        return ""


CHECKED = CHECKED_OPERATORS  # FORWARD
complaint = input_problem  # FORWARD
