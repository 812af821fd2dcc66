"""One call of a function, kept so that it can be repeated uncompiled: the source of its references."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from rocmlab.model.errors import OUT_OF_MEMORY, one_line
from rocmlab.ops.aten.random_rounding import RandomRounding
from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors
from rocmlab.worker.compiled.conditions import Conditions
from rocmlab.worker.compiled.draws import CompiledDraws
from rocmlab.worker.compiled.gradients import (
    gradients_of,
)
from rocmlab.worker.compiled.kept_inputs import KeptInputs, StandIns, giving_memory_back, is_plain
from rocmlab.worker.compiled.python_state import PythonState
from rocmlab.worker.compiled.repeat import repeating, stand_in_mode
from rocmlab.worker.compiled.shadowed_calls import ShadowedCalls
from rocmlab.worker.compiled.shadows import Shadows

OUTPUT = "output"
# The repeats with random roundings that are made before a result is called wrong, by their seeds.
HEALTHY_BATCHES, ROUGH_SEEDS = ((1, 2), (3, 4, 5, 6)), range(7, 13)
ROUGH = 4  # times the usual errors


class Effects(NamedTuple):
    """What one run of a call has returned and changed, by name."""

    values: dict[str, Any]  # tensors and plain values: the outputs, and what it has put into older objects
    inputs: Tensors  # as they are afterwards
    overwritten: set[str]  # the names of those inputs that have changed

    @property
    def tensors(self) -> Tensors:
        """The tensors that the run has computed."""
        values = {name: value for name, value in self.values.items() if isinstance(value, torch.Tensor)}
        return {**values, **{name: self.inputs[name] for name in sorted(self.overwritten)}}


@dataclass
class Repeat:
    """The results of one uncompiled run."""

    effects: Effects = field(default_factory=lambda: Effects({}, {}, set()))
    own: Tensors = field(default_factory=dict)  # in their own dtypes
    wide: Tensors = field(default_factory=dict)  # their shadows
    random: set[str] = field(default_factory=set)  # the names of those that depend on random numbers
    narrowest_read: float = 0.0  # the spacing of the narrowest dtype of which a number went to Python
    has_custom_operator: bool = False  # then what it has put into older objects is left out
    widens_a_cast: bool = False  # it has narrowed a tensor, and then computed with that in a wider dtype


def _drop(tensor: Any) -> None:
    return None


def _refuse(nothing: None) -> Any:
    raise RuntimeError("a tensor that was not saved is needed")


def _readable(name: str) -> str:
    """Return a parameter's name. Dynamo's `L_self_modules_norm_parameters_bias_` is `self.norm.bias`."""
    traced = re.fullmatch(r"[LG]_(\w+)_", name)
    return re.sub("_(modules|parameters|buffers)_", ".", traced[1]) if traced else name


def _named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return a call's arguments under the names that the function gives them."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        inner = inspect.unwrap(function)
        module = getattr(inner, "__self__", inner)
        is_called = isinstance(module, torch.nn.Module) and getattr(inner, "__name__", "") != "forward"
        parameters = inspect.signature(module.forward if is_called else inner).parameters
        names = [_readable(name) for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    numbered = (f"args[{at}]" for at in itertools.count(len(names)))
    return [*zip(itertools.chain(names, numbered), args), *kwargs.items()]


class KeptCall:
    """A call of `function`, with all that it can reach as it was just before."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        tensors: Sequence[Any] | None = None,
        written: Collection[int] | None = None,
        also_changes: Iterable[Any] = (),
    ) -> None:
        """Keep the call, which is yet to be made. Raise Unjudged if it could not be repeated.

        `tensors` are those that it reads, and `written` the ids of those that it overwrites. By default both
        are all within reach. `also_changes` has further objects that it changes, such as a library's module.
        """
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs or {})
        self.conditions = Conditions()
        inner = inspect.unwrap(function, stop=inspect.ismethod)
        roots = _named_arguments(function, self.args, self.kwargs)
        roots += [("self", getattr(inner, "__self__", inner)), ("self", function)]
        self.state = PythonState([*roots, *((type(root).__name__, root) for root in also_changes)])
        reached = self.state.tensors
        if tensors is None:
            tensors = [tensor for _, tensor in reached.values()]
        named: Tensors = {}
        for at, tensor in enumerate({id(tensor): tensor for tensor in tensors}.values()):
            name = reached[id(tensor)][0] if id(tensor) in reached else ""
            named[name if name and name not in named and name != OUTPUT else f"input {at}"] = tensor
        self.inputs = KeptInputs(named, set(map(id, tensors)) if written is None else written)
        self.draws = CompiledDraws()
        self.output_gradients: Tensors | None = None  # by the names of the results that they belong to
        self.observed: list[str] = []  # the results whose own gradients the program looks at
        self.notes: list[str] = []  # on how it was judged
        self._wide = torch.float64
        self._needs_saved = False  # the function itself takes gradients, and so needs what autograd saves
        self._repeats: dict[tuple[bool, int, bool], Repeat] = {}

    def _values(self, output: Any) -> dict[str, Any]:
        """Return the tensors and plain values that a run has just returned, or left in older objects."""
        values = self.state.leaves(OUTPUT, output)
        for name, value in self.state.changes().items():
            values.update(self.state.leaves(name if name not in self.inputs.forms else f"new {name}", value))
        return values

    def effects(self, output: Any) -> Effects:
        """Return what the real call has done, right after it."""
        inputs = {name: form.tensor for name, form in self.inputs.forms.items()}
        return Effects(self._values(output), inputs, self.inputs.overwritten(inputs))

    def _run_uncompiled(self, calls: ShadowedCalls, is_backward: bool) -> Repeat:
        stand_ins, shadows, forms = calls.stand_ins, calls.shadows, self.inputs.forms
        with ExitStack() as stack:
            stack.enter_context(self.state.wound_back())
            stack.enter_context(self.conditions.restored(stand_in_mode(stand_ins, calls.hand_over)))
            stack.enter_context(repeating(stand_ins))
            stack.enter_context(calls.intercepting())
            if not (is_backward or self._needs_saved):  # so that no activation, and no shadow of one, is kept
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _refuse))
            output = self.conditions.context.copy().run(self.function, *self.args, **self.kwargs)
            values = stand_ins.in_place_of(self._values(output))
            if calls.has_custom_operator:  # it runs twice here, and a compiler may merge or drop its calls
                values = {name: value for name, value in values.items() if name.startswith(OUTPUT)}
            inputs = {name: stand_ins.of(form.tensor) for name, form in forms.items()}
            written = {name for name, tensor in inputs.items() if tensor.untyped_storage() in calls.written}
            written |= {name for name, tensor in inputs.items() if tensor.shape != forms[name].layout[1]}
            repeat = Repeat(Effects(values, inputs, written))
            repeat.own = repeat.effects.tensors
            if is_backward:
                leaves = {name: stand_ins.leaves.get(id(form.tensor)) for name, form in forms.items()}
                leaves.update({name: values[name] for name in self.observed if name in values})
                given = stand_ins.in_place_of(self.output_gradients)
                repeat = Repeat(own=gradients_of({**inputs, **values}, given, leaves, stand_ins))
        if not all(map(is_plain, repeat.own.values())):
            raise Unjudged("it returns a tensor that is sparse, quantized or wrapped in another")
        if calls.rounding:  # its numbers fit their own dtypes, and nothing else of it is needed
            return Repeat(wide={name: shadows.of(t).to(t.dtype) for name, t in repeat.own.items()})
        repeat.wide = {name: shadows.of(tensor) for name, tensor in repeat.own.items()}
        repeat.random = {name for name, t in repeat.own.items() if t.untyped_storage() in calls.random}
        repeat.narrowest_read, repeat.widens_a_cast = calls.narrowest_read, calls.widens_a_cast
        repeat.has_custom_operator = calls.has_custom_operator
        return repeat

    def _repeat(self, is_backward: bool, seed: int = 0, size: float = 1, keeps_casts: bool = False) -> Repeat:
        """Return an uncompiled run. With a `seed` it rounds at random, with errors of this `size`."""
        while (key := (is_backward, seed, keeps_casts)) not in self._repeats:
            rounding = RandomRounding(seed, size) if seed else None
            calls = ShadowedCalls(
                StandIns(self.inputs), Shadows(self._wide), self.draws, rounding, keeps_casts
            )
            try:
                with giving_memory_back():
                    self._repeats[key] = self._run_uncompiled(calls, is_backward)
            except Exception as error:
                self._try_another_way(error, is_backward)
        return self._repeats[key]

    def _try_another_way(self, error: Exception, is_backward: bool) -> None:
        """Change how the call is repeated, after this error. Raise Unjudged if there is no way left."""
        if str(error) == NO_MEMORY or OUT_OF_MEMORY.search(str(error)):
            if self._wide == torch.float32 or not self._is_16_bit():
                raise Unjudged(NO_MEMORY) from None
            self._wide = torch.float32
            self.notes.append("There was no memory for float64, so float32 stands in for it.")
        elif isinstance(error, Unjudged):
            raise error
        elif is_backward or self._needs_saved:
            raise Unjudged(f"uncompiled, it raises {one_line(error)}") from error
        else:
            self._needs_saved = True

    def _is_16_bit(self) -> bool:
        dtypes = [form.dtype for form in self.inputs.forms.values() if form.dtype.is_floating_point]
        return any(dtype.itemsize == 2 for dtype in dtypes) or any(
            on for on, _ in self.conditions.autocast.values()
        )

    def reference(self, is_backward: bool = False, keeps_casts: bool = False) -> Reference:
        """Return the right results, or the right gradients for the `output_gradients`.

        If it `keeps_casts`, the float64 run rounds wherever the function casts to a narrower dtype.
        """

        def runs(seeds: Iterable[int], size: float) -> list[Tensors]:
            return [self._repeat(is_backward, seed, size, keeps_casts).wide for seed in seeds]

        repeat = self._repeat(is_backward, keeps_casts=keeps_casts)
        return Reference(
            repeat.wide,
            [repeat.own],
            further=lambda: (runs(seeds, 1) for seeds in HEALTHY_BATCHES),
            rough=lambda: runs(ROUGH_SEEDS, ROUGH),
        )

    def forget_references(self) -> None:
        """Free the memory of the uncompiled runs."""
        self._repeats.clear()
