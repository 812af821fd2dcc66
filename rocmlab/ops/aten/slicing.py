"""Cutting a large real call down to a slice that is a call of the same operator, and cheap to judge.

A *free axis* is one along which the elements do not depend on each other, so that any of them can be left
out.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Callable

from rocmlab.ops.aten.product_parts import product_parts
from rocmlab.ops.aten.product_references import PRODUCT_REFERENCES
from rocmlab.ops.aten.real_call import RealCall, map_tensors
from rocmlab.ops.aten.rnn_parts import rnn_parts
from rocmlab.ops.aten.rnn_references import LAYER_REFERENCES
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core.budget import wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, SliceChoice, fits_within, peak, spaced_slices

# Each of these operators works along its `dim`, and treats the other dimensions alike.
_ALONG_DIM = (
    r"_(log_|safe_)?softmax(_backward_data)?|sum|nansum|mean|prod|a?(max|min)|arg(max|min)|any|all|var|std"
    r"|(var|std)_mean|linalg_vector_norm|norm|logsumexp|cum(sum|prod)|sort|topk|cat|flip|roll|glu(_backward)?"
    r"|slice_backward|select_backward|index_select"
)
# Each of these works on as many of the last dimensions as the digit in its name says.
_SPATIAL = r"\w*(?:pool|upsample_\w+?|ion_pad)(\d)d\w*"
# Each of these losses has a term for each element, which its `reduction` may add up or average.
ELEMENT_LOSSES = r"(mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy(_with_logits)?"
MEAN = 1  # of those reductions
_SHAPE_ARGUMENTS = ("size", "input_size", "input_sizes")  # arguments that give the output's shape

# For an argument's name and tensor: which of its dimensions runs along each of the call's free axes.
Places = Callable[[str, Any], Sequence["int | None"]]
FreeAxes = tuple[Sequence[int], Places]  # their sizes, and their places


def pick_from_lists(real: RealCall, aim: SliceChoice) -> RealCall:
    """Cut an optimizer's call on lists of tensors down to one place in the lists. Others stay whole."""
    lists = (value for value in real.after.values() if isinstance(value, (list, tuple)))
    count = len(next(lists)) if real.traits.lists else 1
    if count < 2:
        return real
    place = aim.turn % count
    if aim.at_peak:
        sizes = torch.tensor([peak(t) if t.is_floating_point() and t.numel() else 0 for t in real.results])
        place = int(sizes.argmax()) % count

    def pick(value: Any, name: str = "") -> Any:
        is_list = isinstance(value, (list, tuple)) or name == "scalars"
        return value[place : place + 1] if is_list and len(value) == count else value

    before = {name: pick(value, name) for name, value in real.before.items()}
    after = {name: pick(value, name) for name, value in real.after.items()}
    return RealCall(real.traits, before, after, pick(real.output), whole=False)


def _broadcast_places(rank: int) -> Places:
    """Return the places for tensors that are broadcast to this rank, and so line up from the right."""

    def places(name: str, tensor: Any) -> Sequence[int | None]:
        missing = rank - tensor.dim()
        return [axis - missing if axis >= missing else None for axis in range(rank)]

    return places


def _axes_beside_dim(real: RealCall, tensors: list[Any]) -> FreeAxes | None:
    """Return the free axes of an operator that works along its `dim`: all the others."""
    arguments = {**real.traits.defaults, **real.before}
    dims, x = arguments.get("dim", arguments.get("dims")), max(tensors, key=lambda t: t.dim())
    if dims is None or dims == []:
        return None
    used = {dim % x.dim() for dim in ([dims] if isinstance(dims, int) else dims)}
    free = [k for k in range(x.dim()) if k not in used]

    def places(name: str, t: Any) -> Sequence[int | None]:
        if name == "index" or t.dim() not in (x.dim(), len(free)):
            return [None] * len(free)
        return free if t.dim() == x.dim() else range(len(free))

    return [x.shape[k] for k in free], places


def _product_axes(real: RealCall, result: Any) -> FreeAxes:
    """Return the free axes of a matrix product: its batch, the left's rows and the right's columns."""
    rank = result.dim()
    *_, left, right = (
        name for name, value in real.before.items() if torch.is_tensor(value) and name not in real.traits.outs
    )
    batch = [*range(rank - 2)]
    of_operands = {left: [*batch, rank - 2, None], right: [*batch, None, rank - 1]}
    of_others = _broadcast_places(rank)
    return result.shape, lambda name, tensor: of_operands.get(name) or of_others(name, tensor)


def _label_axes(real: RealCall) -> FreeAxes:
    """Return the free axes of a loss that looks up a label's score: those of the labels."""
    rank = real.before["target"].dim()

    def places(name: str, tensor: Any) -> Sequence[int | None]:
        if name == "weight" or not tensor.dim():
            return [None] * rank
        return range(rank) if tensor.dim() == rank else [0, *range(2, rank + 1)]

    return real.before["target"].shape, places


def _trailing_dimensions(real: RealCall) -> int | None:
    """Return how many of the last dimensions the operator works on, if it leaves the others alone."""
    stem = real.traits.stem
    if spatial := re.fullmatch(_SPATIAL, stem):
        return int(spatial[1])
    if stem in ("tril", "triu"):
        return 2
    if stem == "constant_pad_nd":
        return len(real.before["pad"]) // 2
    return None


def _free_axes(real: RealCall, result: Any) -> FreeAxes | None:
    """Return the free axes of a call with this first result, or None if none are known."""
    stem, rank = real.traits.stem, result.dim()
    if real.traits.pointwise or (rank and re.fullmatch(f"({ELEMENT_LOSSES})(_backward)?", stem)):
        return result.shape, _broadcast_places(rank)
    if re.fullmatch(_ALONG_DIM, stem):
        return _axes_beside_dim(real, tensors_in([*real.before.values(), result]))
    if re.fullmatch("addmm|_addmm_activation|baddbmm|b?mm", stem):
        return _product_axes(real, result)
    if stem in ("embedding", "embedding_dense_backward"):
        return result.shape[-1:], lambda name, t: [None if name == "indices" else t.dim() - 1]
    if re.fullmatch("nll_loss(2d)?_(for|back)ward", stem) and rank and real.before["target"].dim():
        return _label_axes(real)
    if re.fullmatch("_thnn_fused_(lstm|gru)_cell", stem):
        return result.shape[:1], lambda name, t: [0 if t.dim() == 2 else None]
    trailing = _trailing_dimensions(real)
    if trailing is None:
        return None
    return result.shape[: rank - trailing], lambda name, t: range(rank - trailing)


def slice_call(real: RealCall, aim: SliceChoice) -> RealCall:
    """Cut a large call down to evenly spaced places along its free axes. One that has none stays whole."""
    real = pick_from_lists(real, aim)
    result = next(filter(torch.is_tensor, real.results), None)
    if result is None or real.elements <= aim.most or not (free := _free_axes(real, result)):
        return real
    sizes, places = free
    element = aim.through(result)
    through = [0 if dim is None else element[dim] for dim in places("", result)]
    cuts = spaced_slices(sizes, through, fits_within(real.elements, sizes, aim.most))

    is_mean_gradient = re.fullmatch(f"({ELEMENT_LOSSES})_backward", real.traits.stem) and (
        real.before.get("reduction", MEAN) == MEAN
    )

    def cut_tensor(name: str, tensor: Any) -> Any:
        index = [slice(None)] * tensor.dim()
        for dim, size, part in zip(places(name, tensor), sizes, cuts):
            if dim is not None and tensor.shape[dim] == size:
                index[dim] = part
        return tensor[tuple(index)]

    def cut_arguments(arguments: Named) -> Named:
        cut = {name: map_tensors(value, partial(cut_tensor, name)) for name, value in arguments.items()}
        for name in _SHAPE_ARGUMENTS:
            if name in cut:
                cut[name] = [*cut_tensor("", result).shape]
        if is_mean_gradient:  # the slice's own mean would divide by fewer elements
            cut["grad_output"] = wide(cut["grad_output"]) * (cut["self"].numel() / result.numel())
        return cut

    output = map_tensors(real.output, partial(cut_tensor, ""))
    whole = real.whole and all(part.step == 1 for part in cuts)
    return RealCall(real.traits, cut_arguments(real.before), cut_arguments(real.after), output, whole)


def parts_of(real: RealCall, aim: SliceChoice) -> Iterable[RealCall]:
    """Return the calls, each small enough to judge, that stand for a real one."""
    if real.traits.name in PRODUCT_REFERENCES:
        return product_parts(real, aim)
    if real.traits.name in LAYER_REFERENCES and not real.traits.outs:
        return rnn_parts(real, aim)
    return [slice_call(real, aim)]
