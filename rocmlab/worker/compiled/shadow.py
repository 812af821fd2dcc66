"""Running a function in its own dtypes and in float64 at once.

Each ATen call is made as usual, and once more on the *shadows* of its tensors: wider copies that are kept
beside their storages. So the function sees its own dtypes, takes its own branches, and runs once. A tensor
that is exact as it is, such as a weight, has no shadow, and is widened for one call at a time.

With a `jitter`, the shadows are rounded at random instead. They then show what other roundings could give.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Callable
from weakref import WeakKeyDictionary, WeakSet, finalize

from rocmlab.model.errors import OUT_OF_MEMORY
from rocmlab.ops.aten.traits import Traits, call_decomposed, tensors_in
from rocmlab.ops.core.budget import Unjudged, unit_roundoff
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.conditions import RandomState
from rocmlab.worker.compiled.draws import REDRAWN, CompiledDraws
from rocmlab.worker.compiled.kept_inputs import NO_MEMORY, StandIns, is_plain, spare_bytes, view_of

FUNCTION_ROUNDINGS = 4  # by which a library's float32 function may be off
TF32_ROUNDOFF = 2.0**-11
# Each pattern matches whole stems. These pick among their inputs' numbers, and do no arithmetic.
_SELECTS = re.compile(
    r"a?(min|max|minmax)|arg(min|max|sort)|sort|topk|(nan)?median|mode|kthvalue|cum(min|max)|\w*max_pool\w+"
    r"|gather|scatter|take|embedding|_?unique\w*|searchsorted|bucketize|tri[lu]|nonzero\w*|masked_\w+|any|all"
    r"|(select|slice|diagonal|as_strided)_\w+|isin|histc|bincount|count_nonzero|repeat_interleave|\w+_copy"
)
_PRODUCTS = re.compile(r"\w*mm|\w*attention\w*")
_CONVOLUTIONS = re.compile(r"\w*convolution\w*|\w*rnn\w*")
_EMPTIES = re.compile(r"(new_)?empty\w*")

traits_of = functools.cache(Traits)


def _is_floating(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _mapped(change: Callable[[Any], Any], values: Any) -> Any:
    """Return arguments with `change` applied to each that is not a list, a tuple or a dictionary."""
    if type(values) is dict:
        return {key: _mapped(change, value) for key, value in values.items()}
    if isinstance(values, (list, tuple)):
        items = [_mapped(change, value) for value in values]
        return items if isinstance(values, list) else tuple(items)
    return change(values)


def _uses_tf32(traits: Traits) -> bool:
    """Return whether the program lets a GPU compute this operator on 10 bits of each float32."""
    try:
        if _PRODUCTS.fullmatch(traits.stem):
            return bool(torch.backends.cuda.matmul.allow_tf32)
        return bool(_CONVOLUTIONS.fullmatch(traits.stem) and torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # it was set through `fp32_precision`, and then torch refuses the question
        return True


class Shadows:
    """The shadows of one repeat, and the handling of its ATen calls."""

    def __init__(
        self,
        stand_ins: StandIns,
        draws: CompiledDraws,
        wide: Any,
        jitter: float = 0,
        seed: int = 0,
        keeps_casts: bool = False,
    ) -> None:
        self.stand_ins, self.draws, self.wide, self.jitter, self.seed = stand_ins, draws, wide, jitter, seed
        self.written: WeakSet[Any] = WeakSet()  # storages
        self.random: WeakSet[Any] = WeakSet()  # the storages whose numbers depend on random ones
        self.narrowest_read = 0.0  # the spacing of the narrowest dtype of which a number went to Python
        self.keeps_casts, self.widens_a_cast = keeps_casts, False
        self._casts: WeakSet[Any] = (
            WeakSet()
        )  # the storages that hold a tensor which was cast to fewer digits
        self._shadows: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()  # with the real dtype
        self._spare: dict[Any, int] = {}
        self._generators: dict[Any, Any] = {}
        self._last_stem = ""
        draws.start_repeat()

    # The shadows.

    def _wider(self, dtype: Any) -> Any:
        if dtype.is_complex:
            return torch.promote_types(dtype, self.wide)
        return self.wide if dtype.is_floating_point and 1 < dtype.itemsize < self.wide.itemsize else dtype

    def _view(self, tensor: Any) -> Any:
        """Return a tensor's part of its storage's shadow, or None if there is none of its dtype."""
        if not is_plain(tensor) or not (found := self._shadows.get(storage := tensor.untyped_storage())):
            return None
        (dtype, shadow), wider = found, self._wider(tensor.dtype)
        size = storage.nbytes() // tensor.dtype.itemsize * wider.itemsize
        if dtype.to_real() != tensor.dtype.to_real() or shadow.nbytes() != size:
            return None
        view = view_of(shadow, wider, tensor.storage_offset(), tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        return view._neg_view() if tensor.is_neg() else view

    def of(self, tensor: Any) -> Any:
        """Return a tensor's wide numbers. They may be the tensor itself."""
        view = self._view(tensor)
        return tensor.detach().to(self._wider(tensor.dtype)) if view is None else view

    def _take_memory(self, device: Any, size: int) -> None:
        if device not in self._spare:
            self._spare[device] = spare_bytes(device)
        self._spare[device] -= size
        if self._spare[device] < 0 < size:
            raise Unjudged(NO_MEMORY)

    def _store(self, tensor: Any, values: Any, is_new: bool) -> None:
        """Make `values` a tensor's shadow. Their memory is taken over, if the tensor `is_new` and alike."""
        if (view := self._view(tensor)) is None:
            storage, wider = tensor.untyped_storage(), self._wider(tensor.dtype)
            size = storage.nbytes() // tensor.dtype.itemsize * wider.itemsize
            layouts = [(t.stride(), t.storage_offset(), t.is_conj()) for t in (tensor, values)]
            is_alike = is_new and layouts[0] == layouts[1] and values.dtype == wider
            is_alike = is_alike and values.untyped_storage().nbytes() == size
            self._take_memory(tensor.device, size)
            shadow = values if is_alike else view_of(storage, tensor.dtype).to(wider, copy=True)
            self._shadows[storage] = tensor.dtype, shadow.untyped_storage()
            finalize(storage, _give_back, self._spare, tensor.device, size)
            if is_alike:
                return
            view = self._view(tensor)
        once = tuple(slice(None) if stride else slice(1) for stride in view.stride())  # of an expanded one
        view[once].copy_(values[once])

    def hand_over(self, tensor: Any) -> None:
        """Give up a tensor's shadow, since code that is no ATen call is about to use its memory."""
        storage = tensor.untyped_storage()
        if not self.stand_ins.may_write.get(storage):
            return
        self.written.add(storage)
        if found := self._shadows.pop(storage, None):
            view_of(storage, found[0]).copy_(view_of(found[1], self._wider(found[0])))

    # Rounding at random.

    def _moved(self, values: Any, by: float) -> Any:
        """Return numbers that are each off by a random share of themselves, of at most `by`."""
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self.seed)
        factors = torch.empty_like(values, dtype=values.dtype.to_real())
        return values * factors.uniform_(1 - by, 1 + by, generator=self._generators[values.device])

    def _moved_unless_whole(self, values: Any, by: float) -> Any:
        if values.is_complex():
            return self._moved(values, by)
        return values.where(values == values.round(), self._moved(values, by))

    def _rounded_at_random(self, values: Any, dtype: Any, computes: bool, summing: float = 0) -> Any:
        """Return a result as a kernel might have stored it. What the dtype holds exactly stays as it is."""
        if not _is_floating(values) or dtype.itemsize == 1:
            return values
        by = summing + self.jitter * max(
            torch.finfo(dtype).eps / 2, FUNCTION_ROUNDINGS * unit_roundoff(dtype)
        )
        if values.dtype != self.wide or dtype == self.wide:  # its exact value is not known
            values = values.to(self._wider(dtype))
            moved = self._moved_unless_whole(values, by) if computes else values
        else:
            moved = values.where(values == values.to(dtype), self._moved(values, by))
        return moved.to(dtype).to(values.dtype)

    def _summing_errors(self, traits: Traits, read: list[Any], results: list[Any]) -> tuple[float, float]:
        """Return by what share a call's sums may in effect move its inputs, and its results."""
        floating = [tensor for tensor in read if _is_floating(tensor)]
        if traits.pointwise or traits.moves or _SELECTS.fullmatch(traits.stem) or not (floating and results):
            return 0, 0
        most = max(tensor.numel() for tensor in floating) / max(1, min(t.numel() for t in results))
        terms = max(most, *(size for tensor in floating for size in (1, *tensor.shape)))
        error = self.jitter * math.sqrt(terms) * unit_roundoff(floating[0].dtype)
        is_cut = floating[0].is_cuda and floating[0].dtype == torch.float32 and _uses_tf32(traits)
        return error + (self.jitter * 2 * TF32_ROUNDOFF if is_cut else 0), error

    # The calls.

    def _wide_arguments(self, traits: Traits, arguments: dict[str, Any], dtype: Any) -> dict[str, Any]:
        """Return a call's arguments with their shadows. `dtype` is that of its first result."""

        def widened(value: Any) -> Any:
            return self._wider(value) if isinstance(value, torch.dtype) else value

        wide = {name: _mapped(widened, value) for name, value in arguments.items()}
        if "half_to_float" in wide:
            wide["half_to_float"] = False
        if "dtype" in traits.keywords and dtype.is_floating_point and not tensors_in(arguments.values()):
            wide["dtype"] = self._wider(dtype)
        return wide

    def _repeat(
        self, traits: Traits, arguments: dict[str, Any], shadows: dict[int, Any], change: Callable[..., Any]
    ) -> list[Any]:
        """Make a call on the shadows, each after `change`. Return its outputs, and then what it wrote."""
        written = {id(tensor) for tensor in _written(traits, arguments)}

        def replaced(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            changed = change(value, shadows[id(value)])
            return changed.clone() if id(value) in written else changed

        arguments = _mapped(replaced, arguments)
        if self.jitter and self.seed % 2 and traits.stem in ("sort", "topk") and not arguments.get("stable"):
            output = _with_ties_reversed(traits, arguments)
        else:
            output = traits.function(*(split := traits.as_arguments(arguments))[0], **split[1])
        return [*_outputs(output), *_written(traits, arguments)]

    def _shadow_results(
        self, traits: Traits, arguments: dict[str, Any], shadows: dict[int, Any], dtype: Any, by: float
    ) -> list[Any] | None:
        """Return a call's results from its wide shadows, or None if it has no kernel for those."""

        def moved(real: Any, shadow: Any) -> Any:
            return (
                self._moved_unless_whole(shadow, by)
                if by and shadow.dtype.itemsize > 1 and _is_floating(shadow)
                else shadow
            )

        try:
            return self._repeat(traits, self._wide_arguments(traits, arguments, dtype), shadows, moved)
        except Exception as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            return None

    def _claim(self, tensors: list[Any], is_random: bool) -> None:
        """Note the storages that a call has made or written."""
        for tensor in tensors:
            if tensor is not None and is_plain(tensor):
                self.stand_ins.may_write.setdefault(storage := tensor.untyped_storage(), True)
                if is_random:
                    self.random.add(storage)

    def _allow_writing(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            if not (is_plain(tensor) and self.stand_ins.may_write.get(tensor.untyped_storage())):
                raise Unjudged("it overwrites a tensor of which there is no copy")
            self.written.add(tensor.untyped_storage())

    def _passive_call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make a call that computes nothing. Memory that it leaves unwritten may hold anything."""
        if traits.stem.lstrip("_").startswith(("resize", "set")):
            self._allow_writing([args[0]] if traits.stem != "set" else [])
        output, self._last_stem = traits.function(*args, **kwargs), traits.stem
        if _EMPTIES.fullmatch(traits.stem) and is_plain(output):
            view_of(output.untyped_storage(), torch.uint8).zero_()
            self._claim([output], False)
            if self.jitter:
                self._store(
                    output, torch.full_like(self.of(output), math.nan if _is_floating(output) else 1), False
                )
        elif traits.stem == "lift_fresh":  # it may have the memory of an array of the program's
            output = output.clone()
            self._claim([output], False)
        return output

    def _follow_casts(self, traits: Traits, tensors: list[Any], result: Any) -> bool:
        """Return whether a call casts to fewer digits, and note whether it widens what was cast so."""
        floating = [
            tensor for tensor in (*tensors, result) if tensor.is_floating_point() and is_plain(tensor)
        ]
        if not floating or floating[-1] is not result:
            return False
        narrower = (tensor for tensor in floating if tensor.dtype.itemsize < result.dtype.itemsize)
        self.widens_a_cast |= any(tensor.untyped_storage() in self._casts for tensor in narrower)
        if is_cast := traits.stem == "_to_copy" and floating[0].dtype.itemsize > result.dtype.itemsize:
            self._casts.add(result.untyped_storage())
        return is_cast

    def _draw_as_inductor(self, traits: Traits, arguments: dict[str, Any], follows_empty: bool) -> Any:
        """Make a random call with inductor's numbers. Return its output, or None if torch is to draw."""
        if traits.stem == "native_dropout":
            tensor, dropped = arguments["input"], arguments["p"]
            if arguments["train"] is False or dropped in (0, 1):
                return None
            self._claim([kept := self.draws.kept_by_dropout(tensor, dropped)], True)
            with self.intercepting():
                return tensor * kept * (1 / (1 - dropped)), kept
        if traits.label == "aten.bernoulli_.float" and follows_empty:  # how a CPU's dropout begins
            output = arguments["self"]
            numbers = self.draws.kept_by_dropout(output, 1 - arguments.get("p", 0.5))
        elif traits.stem in REDRAWN:
            positional, keywords = traits.as_arguments(arguments)
            with RandomState().wound_back():
                output = traits.function(*positional, **keywords)
            if (numbers := self.draws.redraw(traits, arguments, output)) is None:
                return None
        else:
            return None
        self._claim([output.copy_(numbers)], True)
        self._store(output, numbers.to(self._wider(output.dtype)), is_new=False)
        return output

    def call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make an ATen call as usual and on the shadows, and return its usual output."""
        if traits.is_collective:
            raise Unjudged("it talks to other processes")
        if traits.passive:
            return self._passive_call(traits, args, kwargs)
        arguments = traits.by_name(args, kwargs)
        tensors, written = tensors_in(arguments.values()), _written(traits, arguments)
        self._allow_writing(written)
        if not (traits.is_aten or written or traits.function._schema.returns):
            return None  # it is called only for a side effect
        if traits.returns_python_number and _is_floating(args[0]):
            self.narrowest_read = max(self.narrowest_read, torch.finfo(args[0].dtype).eps)
        follows_empty, self._last_stem = self._last_stem == "empty_like", traits.stem
        may_redraw = traits.random and self.draws.as_inductor and arguments.get("generator") is None
        if may_redraw and (drawn := self._draw_as_inductor(traits, arguments, follows_empty)) is not None:
            return drawn

        storages = [tensor.untyped_storage() for tensor in tensors if is_plain(tensor)]
        shadows = {id(tensor): self.of(tensor) for tensor in tensors}
        shadows.update({id(t): shadows[id(t)].clone() for t in written if shadows[id(t)].dtype == t.dtype})
        may_draw = traits.random or not traits.is_aten
        before = RandomState(arguments.get("generator")) if may_draw else None
        output = traits.function(*args, **kwargs)
        has_drawn = before is not None and before.has_moved_on()
        if has_drawn:
            self.draws.note_eager_draw(traits, output)
        results = [*_outputs(output), *written]
        self._claim(results, has_drawn or any(storage in self.random for storage in storages))

        made = [result for result in results if result is not None]
        is_exact = not any(map(_is_floating, (*tensors, *made))) and not any(
            s in self._shadows for s in storages
        )
        if is_exact or not made:
            return output
        errors = self._summing_errors(traits, traits.tensors_read(arguments), made) if self.jitter else (0, 0)
        wide = None
        if traits.is_aten and not has_drawn:
            wide = self._shadow_results(traits, arguments, shadows, made[0].dtype, errors[0])
        if wide is None:  # the same kernel, then, on the shadows in its own dtypes
            with before.wound_back() if before else nullcontext():
                wide = self._repeat(traits, arguments, shadows, _laid_out_like)
        if self._follow_casts(traits, tensors, made[0]) and self.keeps_casts:
            self._store(made[0], wide[0].to(made[0].dtype), is_new=False)
            return output
        computes = not (traits.moves or _SELECTS.fullmatch(traits.stem))
        overwritten, stored = set(map(id, written)), set()
        for result, values in zip(results, wide):
            if result is None or values is None or id(result) in stored or not is_plain(result):
                continue
            stored.add(id(result))
            if values.shape == result.shape and values.device == result.device and result.numel():
                values = (
                    self._rounded_at_random(values, result.dtype, computes, errors[1])
                    if self.jitter
                    else values
                )
                self._store(result, values, is_new=traits.is_aten and id(result) not in overwritten)
        return output

    def call_with_functions(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Make a call of an operator that takes functions, such as `cond` or flex attention."""
        if operator.name() == "cond":
            with self.intercepting():
                return (args[1] if args[0] else args[2])(*args[3])
        if not operator.name().startswith("flex_attention"):
            raise Unjudged(f"it calls {operator.name()}, which cannot be run in float64")
        output = operator(*args, **kwargs)
        self._claim(_outputs(output), False)
        wide = operator(*_mapped(lambda v: self.of(v) if torch.is_tensor(v) else v, args), **kwargs)
        for result, values in zip(_outputs(output), _outputs(wide)):
            if result is not None:
                values = self._rounded_at_random(values, result.dtype, True) if self.jitter else values
                self._store(result, values, is_new=False)
        return output

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Shadow this thread's ATen calls in the block."""
        mode = _mode_class()()
        mode.shadows = self
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _give_back(spare: dict[Any, int], device: Any, size: int) -> None:
    spare[device] += size


def _laid_out_like(real: Any, shadow: Any) -> Any:
    """Return a shadow in its real tensor's dtype and strides, on which a fused kernel may insist."""
    if shadow.dtype == real.dtype or not is_plain(real):
        return shadow
    once = tuple(slice(None) if stride else slice(1) for stride in real.stride())
    narrowed = real.new_empty_strided(real.shape, real.stride())
    narrowed[once].copy_(shadow[once])
    return narrowed


def _outputs(output: Any) -> list[Any]:
    """Return a call's outputs in one list, with None for each that is no tensor."""
    if isinstance(output, (tuple, list)):
        return [tensor for item in output for tensor in _outputs(item)]
    return [output if isinstance(output, torch.Tensor) else None]


def _written(traits: Traits, arguments: dict[str, Any]) -> list[Any]:
    """Return the tensors that a call overwrites. A batch norm that does not train leaves its statistics."""
    if arguments.get("training") is False and traits.stem.endswith("batch_norm"):
        return tensors_in([arguments.get(name) for name in traits.outs])
    return tensors_in([arguments.get(name) for name in traits.writes])


def _with_ties_reversed(traits: Traits, arguments: dict[str, Any]) -> Any:
    """Sort the other way round among equal numbers, as a sort that is not stable may."""
    tensor, dim = arguments["self"], arguments.get("dim", -1)
    positional, keywords = traits.as_arguments({**arguments, "self": tensor.flip(dim)})
    values, indices = traits.function(*positional, **keywords)
    return values, (tensor.shape[dim] - 1 if tensor.dim() else 0) - indices


@functools.cache
def _mode_class() -> Any:
    """Return the class of the dispatch mode that hands each call to its `shadows`."""

    def dispatch(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shadows, kwargs = self.shadows, kwargs or {}
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if not isinstance(function, torch._ops.OpOverload):
                return shadows.call_with_functions(function, args, kwargs)
            traits = traits_of(function)
            if not traits.composite or any(t.device.type in traits.own_kernels for t in tensors_in(args)):
                return shadows.call(traits, args, kwargs)
            with shadows.intercepting():
                return call_decomposed(function, *args, **kwargs)

    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "_should_skip_dynamo": classmethod(lambda kind: False),
    }
    return type("ShadowMode", (import_module("torch.utils._python_dispatch").TorchDispatchMode,), members)
