"""A real call of any operator, and the parts of it that are calls of the same operator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Callable

from rocmlab.ops.aten.real_call import RealCall, map_tensors
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Aim, Named, peak, shrunk, spaced

# Each works along its `dim`, and treats the other dimensions alike.
_ALONG_DIM = (
    r"_(log_|safe_)?softmax(_backward_data)?|sum|nansum|mean|prod|a?(max|min)|arg(max|min)|any|all|var|std"
    r"|(var|std)_mean|linalg_vector_norm|norm|logsumexp|cum(sum|prod)|sort|topk|cat|flip|roll|glu(_backward)?"
    r"|slice_backward|select_backward|index_select"
)
_SPATIAL = r"\w*(?:pool|upsample_\w+?|ion_pad)(\d)d\w*"
_SHAPE_ARGUMENTS = ("size", "input_size", "input_sizes")  # arguments that give the output's shape

# For an argument's name and tensor: which of its dimensions runs along each of the call's free axes.
Places = Callable[[str, Any], Sequence["int | None"]]


def pick_from_lists(real: RealCall, aim: Aim) -> RealCall:
    """An optimizer's call on lists of tensors, for one place in the lists."""
    count = len(next(iter(real.after.values()))) if real.traits.lists else 1
    if count < 2:
        return real
    at = aim.turn % count
    if aim.at_peak:
        sizes = torch.tensor([peak(t) if t.is_floating_point() and t.numel() else 0 for t in real.results])
        at = int(sizes.argmax()) % count

    def one(value: Any, name: str = "") -> Any:
        listed = isinstance(value, (list, tuple)) or name == "scalars"
        return value[at : at + 1] if listed and len(value) == count else value

    before, after = (
        {name: one(value, name) for name, value in of.items()} for of in (real.before, real.after)
    )
    return RealCall(real.traits, before, after, one(real.output), False)


def _broadcast_places(rank: int, axes: Sequence[int]) -> Places:
    return lambda name, t: [k - rank + t.dim() if k >= rank - t.dim() else None for k in axes]


def _axes_beside_dim(real: RealCall, tensors: list[Any]) -> tuple[Any, Places] | None:
    given = {**real.traits.defaults, **real.before}
    dims, x = given.get("dim", given.get("dims")), max(tensors, key=lambda t: t.dim())
    if dims is None or dims == []:
        return None
    used = {dim % x.dim() for dim in ([dims] if isinstance(dims, int) else dims)}
    free = [k for k in range(x.dim()) if k not in used]

    def places(name: str, t: Any) -> Sequence[int | None]:
        if name == "index" or t.dim() not in (x.dim(), len(free)):
            return [None] * len(free)
        return free if t.dim() == x.dim() else range(len(free))

    return [x.shape[k] for k in free], places


def _free_axes(real: RealCall, result: Any) -> tuple[Any, Places] | None:
    """Their sizes, and their places."""
    stem, rank = real.traits.stem, result.dim()
    if real.traits.pointwise:
        return result.shape, _broadcast_places(rank, range(rank))
    if re.fullmatch(_ALONG_DIM, stem):
        return _axes_beside_dim(real, tensors_in([*real.before.values(), result]))
    if re.fullmatch("addmm|baddbmm|b?mm", stem):
        *_, left, right = (
            n for n, t in real.before.items() if torch.is_tensor(t) and n not in real.traits.outs
        )
        batch, others = [*range(rank - 2)], _broadcast_places(rank, range(rank))
        own = {left: [*batch, rank - 2, None], right: [*batch, None, rank - 1]}
        return result.shape, lambda name, t: own.get(name) or others(name, t)
    if stem in ("embedding", "embedding_dense_backward"):
        return result.shape[-1:], lambda name, t: [None if name == "indices" else t.dim() - 1]
    if stem == "nll_loss_backward" and rank == 2:
        return result.shape[:1], lambda name, t: [0 if t.dim() and name != "weight" else None]
    spatial = re.fullmatch(_SPATIAL, stem)
    last = int(spatial[1]) if spatial else 2 if stem in ("tril", "triu") else None
    last = len(real.before["pad"]) // 2 if stem == "constant_pad_nd" else last
    return None if last is None else (result.shape[: rank - last], lambda name, t: range(rank - last))


def slice_call(real: RealCall, aim: Aim) -> RealCall:
    """Evenly spaced rows of a large call, where its rows do not depend on each other."""
    real = pick_from_lists(real, aim)
    result = next((one for one in real.results if torch.is_tensor(one)), None)
    if result is None or real.elements <= aim.most or not (free := _free_axes(real, result)):
        return real
    sizes, places = free
    at = aim.through(result)
    through = [0 if dim is None else at[dim] for dim in places("", result)]
    cuts = spaced(sizes, through, shrunk(real.elements, sizes, aim.most))

    def cut(name: str, t: Any) -> Any:
        index = [slice(None)] * t.dim()
        for dim, size, part in zip(places(name, t), sizes, cuts):
            if dim is not None and t.shape[dim] == size:
                index[dim] = part
        return t[tuple(index)]

    def each(given: Named) -> Named:
        shape = {name: [*cut("", result).shape] for name in _SHAPE_ARGUMENTS if name in given}
        return {**{n: map_tensors(value, lambda t, n=n: cut(n, t)) for n, value in given.items()}, **shape}  # type: ignore[misc]

    output = map_tensors(real.output, lambda t: cut("", t))
    whole = real.whole and all(part.step == 1 for part in cuts)
    return RealCall(real.traits, each(real.before), each(real.after), output, whole)


Real = RealCall  # FORWARD
narrowed = slice_call  # FORWARD
picked = pick_from_lists  # FORWARD
