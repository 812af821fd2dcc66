"""Running a function in its own dtypes and in float64 at once.

Each ATen call is made as usual, and once more on its tensors' shadows. So the function sees its own dtypes,
takes its own branches, and runs only once.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Callable
from weakref import WeakSet

from rocmlab.model.errors import OUT_OF_MEMORY
from rocmlab.ops.aten.random_rounding import RandomRounding, is_rounded
from rocmlab.ops.aten.traits import Traits, call_decomposed, tensors_in
from rocmlab.ops.aten.wider_calls import (
    ASSERT_A_RANGE,
    NEVER_WIDENED,
    WIDENED_WITH_FUNCTIONS,
    with_ties_reversed,
    written_by,
)
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.conditions import RandomState
from rocmlab.worker.compiled.draws import REDRAWN, CompiledDraws
from rocmlab.worker.compiled.kept_inputs import StandIns, is_plain, view_of
from rocmlab.worker.compiled.repeat import without_writing_files
from rocmlab.worker.compiled.shadows import Shadows, copy_into

_EMPTIES = re.compile(r"(new_)?empty\w*")

_traits_of = functools.cache(Traits)


def _mapped(change: Callable[[Any], Any], values: Any) -> Any:
    """Return arguments with `change` applied to each that is not a list, a tuple or a dictionary."""
    if type(values) is dict:
        return {key: _mapped(change, value) for key, value in values.items()}
    if isinstance(values, (list, tuple)):
        items = [_mapped(change, value) for value in values]
        return items if isinstance(values, list) else tuple(items)
    return change(values)


def _outputs(output: Any) -> list[Any]:
    """Return a call's outputs in one list, with None for each that is no tensor."""
    if isinstance(output, (tuple, list)):
        return [tensor for item in output for tensor in _outputs(item)]
    return [output if isinstance(output, torch.Tensor) else None]


def _within_range_of(real: Any, shadow: Any) -> Any:
    """Return a shadow that keeps to its tensor's range. An index beyond it could end the GPU's process."""
    return shadow.nan_to_num().clamp(real.min(), real.max()) if real.numel() else shadow


def _laid_out_like(real: Any, shadow: Any) -> Any:
    """Return a shadow in its real tensor's dtype and strides, on which a fused kernel may insist."""
    if shadow.dtype == real.dtype or not is_plain(real):
        return shadow
    return copy_into(real.new_empty_strided(real.shape, real.stride()), shadow)


class ShadowedCalls:
    """Makes the ATen calls of one repeat, and notes what they write and what is random.

    With a `rounding` the shadows are rounded by it. If it `keeps_casts`, the function's casts round them.
    """

    def __init__(
        self,
        stand_ins: StandIns,
        shadows: Shadows,
        draws: CompiledDraws,
        rounding: RandomRounding | None = None,
        keeps_casts: bool = False,
    ) -> None:
        self.stand_ins, self.shadows, self.draws = stand_ins, shadows, draws
        self.rounding, self.keeps_casts = rounding, keeps_casts
        self.written: WeakSet[Any] = WeakSet()  # storages
        self.random: WeakSet[Any] = WeakSet()  # the storages whose numbers depend on random ones
        self.narrowest_read = 0.0  # the spacing of the narrowest dtype of which a number went to Python
        self.widens_a_cast = self.has_custom_operator = False
        self._casts: WeakSet[Any] = WeakSet()  # the storages of tensors that were cast to fewer digits
        self._last_stem = ""
        draws.start_repeat()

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

    def hand_over(self, tensor: Any) -> None:
        """Let code that is no ATen call use a tensor's memory. It may write there, unseen by the shadow."""
        self._allow_writing([tensor])
        self.shadows.give_up(tensor.untyped_storage())

    def _passive_call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make a call that computes nothing. Memory that it leaves unwritten may hold anything."""
        if "resize" in traits.stem:
            self._allow_writing([args[0]])
        output, self._last_stem = traits.function(*args, **kwargs), traits.stem
        if _EMPTIES.fullmatch(traits.stem) and is_plain(output):
            view_of(output.untyped_storage(), torch.uint8).zero_()
            self._claim([output], False)
            if self.rounding:
                anything = math.nan if is_rounded(output) else 1
                self.shadows.store(output, torch.full_like(self.shadows.of(output), anything), is_new=False)
        elif traits.stem == "lift_fresh":  # it may have the memory of an array of the program's
            self._claim([output := output.clone()], False)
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
        self.shadows.store(output, numbers.to(self.shadows.wider(output.dtype)), is_new=False)
        return output

    def _shadows_of(self, traits: Traits, tensors: list[Any], written: list[Any]) -> dict[int, Any]:
        """Return the shadows of a call's tensors by their ids, with copies of those that it overwrites."""
        shadows = {id(tensor): self.shadows.of(tensor) for tensor in tensors}
        for tensor in tensors:
            is_index = tensor.dtype in (torch.int64, torch.int32) and not traits.pointwise
            if (is_index or ASSERT_A_RANGE.fullmatch(traits.stem)) and self.shadows.has_one(tensor):
                shadows[id(tensor)] = _within_range_of(tensor, shadows[id(tensor)])
        return shadows | {id(t): shadows[id(t)].clone() for t in written if shadows[id(t)].dtype == t.dtype}

    def _repeat(
        self, traits: Traits, arguments: dict[str, Any], shadows: dict[int, Any], change: Callable[..., Any]
    ) -> list[Any]:
        """Make a call on the shadows, each after `change`. Return its outputs, and then what it wrote."""
        written = set(map(id, written_by(traits, arguments)))

        def replaced(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            changed = change(value, shadows[id(value)])
            return changed.clone() if id(value) in written else changed

        arguments = _mapped(replaced, arguments)
        if self.rounding and self.rounding.reverses_ties(traits, arguments):
            output = with_ties_reversed(traits, arguments)
        else:
            positional, keywords = traits.as_arguments(arguments)
            output = traits.function(*positional, **keywords)
        return [*_outputs(output), *written_by(traits, arguments)]

    def _repeat_wide(
        self, traits: Traits, arguments: dict[str, Any], shadows: dict[int, Any], dtype: Any, error: float
    ) -> list[Any] | None:
        """Make a call on its wide shadows, or return None if it cannot be. Its first result has `dtype`."""
        if not traits.is_aten or NEVER_WIDENED.fullmatch(traits.stem):
            return None
        wider = self.shadows.wider
        rounding = None if ASSERT_A_RANGE.fullmatch(traits.stem) else self.rounding
        wide = _mapped(lambda value: wider(value) if isinstance(value, torch.dtype) else value, arguments)
        if "half_to_float" in wide:
            wide["half_to_float"] = False
        if "dtype" in traits.keywords and not shadows:
            wide["dtype"] = wider(dtype)
        try:
            return self._repeat(
                traits,
                wide,
                shadows,
                lambda real, t: rounding.term(traits, real, t, error) if rounding else t,
            )
        except Exception as refusal:
            if OUT_OF_MEMORY.search(str(refusal)):
                raise
            return None

    def _store_results(
        self, traits: Traits, results: list[Any], wide: list[Any], old: list[Any], error: float
    ) -> None:
        """Make the results of a call's repeat their shadows. Those that it has overwritten are `old`."""
        overwritten = set(map(id, old))
        for result, values in {
            id(result): (result, values) for result, values in zip(results, wide)
        }.values():
            if result is None or values is None or not (is_plain(result) and result.numel()):
                continue
            if (values.shape, values.device) == (result.shape, result.device):
                if self.rounding:
                    values = self.rounding.stored(traits, values, result.dtype, error)
                self.shadows.store(result, values, is_new=traits.is_aten and id(result) not in overwritten)

    def _shadowed_call(self, traits: Traits, args: Any, kwargs: Any, written: list[Any]) -> Any:
        arguments = traits.by_name(args, kwargs)
        tensors = tensors_in(arguments.values())
        is_random = any(is_plain(tensor) and tensor.untyped_storage() in self.random for tensor in tensors)
        is_exact = not any(
            t.is_floating_point() or t.is_complex() or self.shadows.has_one(t) for t in tensors
        )
        shadows = self._shadows_of(traits, tensors, written)
        before = RandomState(arguments.get("generator")) if traits.random or not traits.is_aten else None
        output = traits.function(*args, **kwargs)
        if has_drawn := before is not None and before.has_moved_on():
            self.draws.note_eager_draw(traits, output)
        results = [*_outputs(output), *written]
        made = [result for result in results if result is not None]
        self._claim(made, is_random or has_drawn)
        if not made or (is_exact and not any(map(is_rounded, made))):
            return output
        error = (
            self.rounding.summing_error(traits, traits.tensors_read(arguments), made) if self.rounding else 0
        )
        wide = None if has_drawn else self._repeat_wide(traits, arguments, shadows, made[0].dtype, error)
        if wide is None:  # the same kernel, then, on the shadows in its own dtypes
            with before.wound_back() if before else nullcontext():
                wide = self._repeat(traits, arguments, shadows, _laid_out_like)
        if self._follow_casts(traits, tensors, made[0]) and self.keeps_casts:
            self.shadows.store(made[0], wide[0].to(made[0].dtype), is_new=False)
        else:
            self._store_results(traits, results, wide, written, error)
        return output

    def call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make an ATen call as usual and on the shadows, and return its usual output."""
        if traits.is_collective:
            raise Unjudged("it talks to other processes")
        if traits.passive and (traits.is_aten or traits.function._schema.returns):
            return self._passive_call(traits, args, kwargs)
        arguments = traits.by_name(args, kwargs)
        self._allow_writing(written := written_by(traits, arguments))
        if not traits.is_aten:
            self.has_custom_operator = True
            if not (written or traits.function._schema.returns):
                return None  # it is called only for a side effect
            with without_writing_files():
                return self._shadowed_call(traits, args, kwargs, written)
        if traits.returns_python_number and is_rounded(args[0]):
            self.narrowest_read = max(self.narrowest_read, torch.finfo(args[0].dtype).eps)
            return traits.function(self.shadows.of(args[0]) if self.rounding else args[0])
        follows_empty, self._last_stem = self._last_stem == "empty_like", traits.stem
        may_redraw = traits.random and self.draws.as_inductor and arguments.get("generator") is None
        if may_redraw and (drawn := self._draw_as_inductor(traits, arguments, follows_empty)) is not None:
            return drawn
        return self._shadowed_call(traits, args, kwargs, written)

    def call_with_functions(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Make a call of an operator that takes functions, such as `cond`, or launches a Triton kernel."""
        if operator.name() == "cond":
            with self.intercepting():
                return (args[1] if args[0] else args[2])(*args[3])
        if operator.name() == "triton_kernel_wrapper_mutation":
            for tensor in tensors_in(kwargs["kwargs"].values()):
                self.hand_over(tensor)
            return operator(*args, **kwargs)
        if operator.name() not in WIDENED_WITH_FUNCTIONS:
            raise Unjudged(f"it calls {operator.name()}, which cannot be run in float64")
        output = operator(*args, **kwargs)
        self._claim(_outputs(output), False)
        wide = operator(*_mapped(lambda v: self.shadows.of(v) if torch.is_tensor(v) else v, args), **kwargs)
        for result, values in zip(_outputs(output), _outputs(wide)):
            if result is not None:
                values = self.rounding.stored(None, values, result.dtype) if self.rounding else values
                self.shadows.store(result, values, is_new=False)
        return output

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Take this thread's ATen calls in the block."""
        mode = _mode_class()()
        mode.calls = self
        torch._C._push_on_torch_dispatch_stack(mode)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@functools.cache
def _mode_class() -> Any:
    """Return the class of the dispatch mode that hands each call to its `calls`."""

    def dispatch(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        calls, kwargs = self.calls, kwargs or {}
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if not isinstance(function, torch._ops.OpOverload):
                return calls.call_with_functions(function, args, kwargs)
            traits = _traits_of(function)
            if not traits.composite or any(t.device.type in traits.own_kernels for t in tensors_in(args)):
                return calls.call(traits, args, kwargs)
            with calls.intercepting():
                return call_decomposed(function, *args, **kwargs)

    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "_should_skip_dynamo": classmethod(lambda kind: False),
    }
    return type("ShadowMode", (import_module("torch.utils._python_dispatch").TorchDispatchMode,), members)
