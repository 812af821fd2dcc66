"""A real call of any operator, and the parts of it that are calls of the same operator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Aim, Named, peak, shrunk, spaced

# Each works along its `dim`, and treats the other dimensions alike.
_ALONG_DIM = (
    r"_(log_|safe_)?softmax(_backward_data)?|sum|nansum|mean|prod|a?(max|min)|arg(max|min)|any|all|var|std"
    r"|(var|std)_mean|linalg_vector_norm|norm|logsumexp|cum(sum|prod)|sort|topk|cat|flip|roll|glu(_backward)?"
    r"|slice_backward|select_backward|index_select"
)
_SPATIAL = r"\w*(?:pool|upsample_\w+?|ion_pad)(\d)d\w*"
_SIZES = ("size", "input_size", "input_sizes")  # arguments that give the output's shape

# For an argument's name and tensor: which of its dimensions runs along each of the call's free axes.
Places = Callable[[str, Any], Sequence["int | None"]]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(one, change) for one in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Real:
    traits: Traits
    before: Named  # the arguments, with copies of those that the call overwrites
    after: Named
    output: Any = None
    whole: bool = True

    @property
    def results(self) -> list[Any]:
        return self.traits.results(self.after, self.output)

    @property
    def elements(self) -> int:
        """Of its largest tensor."""
        tensors = tensors_in([*self.before.values(), *self.results])
        return max((tensor.numel() for tensor in tensors), default=0)

    @property
    def overwritten(self) -> dict[int, Any]:
        """The inputs that it loses, by `id`: those in the memory that it writes."""
        written = tensors_in([self.after.get(name) for name in self.traits.writes])
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}
        lost = self.traits.read(self.after)
        return {id(t): t for t in lost if t.untyped_storage().data_ptr() in storages}

    def returning(self, output: Any) -> Real:
        """A part that was cut before the call writes its results into its own arguments."""
        if self.whole:
            return replace(self, output=output)
        return replace(self, output=None if output is None else self.after[self.traits.writes[0]])

    def kept(self) -> Real:
        """Call this before the operator."""
        copies = {key: tensor.clone() for key, tensor in self.overwritten.items()}
        before = {n: _mapped(value, lambda t: copies.get(id(t), t)) for n, value in self.after.items()}
        return replace(self, before=before)


def picked(real: Real, aim: Aim) -> Real:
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
    return Real(real.traits, before, after, one(real.output), False)


def _from_the_right(rank: int, axes: Sequence[int]) -> Places:
    return lambda name, t: [k - rank + t.dim() if k >= rank - t.dim() else None for k in axes]


def _along_dim(real: Real, tensors: list[Any]) -> tuple[Any, Places] | None:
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


def _free_axes(real: Real, result: Any) -> tuple[Any, Places] | None:
    """Their sizes, and their places."""
    stem, rank = real.traits.stem, result.dim()
    if real.traits.pointwise:
        return result.shape, _from_the_right(rank, range(rank))
    if re.fullmatch(_ALONG_DIM, stem):
        return _along_dim(real, tensors_in([*real.before.values(), result]))
    if re.fullmatch("addmm|baddbmm|b?mm", stem):
        *_, left, right = (
            n for n, t in real.before.items() if torch.is_tensor(t) and n not in real.traits.outs
        )
        batch, others = [*range(rank - 2)], _from_the_right(rank, range(rank))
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


def narrowed(real: Real, aim: Aim) -> Real:
    """Evenly spaced rows of a large call, where its rows do not depend on each other."""
    real = picked(real, aim)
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
        shape = {name: [*cut("", result).shape] for name in _SIZES if name in given}
        return {**{n: _mapped(value, lambda t, n=n: cut(n, t)) for n, value in given.items()}, **shape}  # type: ignore[misc]

    output = _mapped(real.output, lambda t: cut("", t))
    whole = real.whole and all(part.step == 1 for part in cuts)
    return Real(real.traits, each(real.before), each(real.after), output, whole)
