"""One call of a compiled region, kept so that it can be repeated uncompiled, or compiled in another way."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Callable, NamedTuple

from rocmlab.model.errors import OUT_OF_MEMORY, one_line
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors, check_results
from rocmlab.worker.compiled import structure
from rocmlab.worker.compiled.conditions import Conditions
from rocmlab.worker.compiled.draws import CompiledDraws
from rocmlab.worker.compiled.gradients import (
    compiled_node,
    gradient_name,
    gradients_of,
    saved_by,
    seeded_like,
)
from rocmlab.worker.compiled.kept_inputs import NO_MEMORY, KeptInputs, StandIns, is_plain
from rocmlab.worker.compiled.python_state import PythonState
from rocmlab.worker.compiled.repeat import repeating, stand_in_mode
from rocmlab.worker.compiled.shadow import Shadows

OUTPUT = "output"
# The repeats with random roundings that are made before a result is called wrong, by their seeds.
HEALTHY_BATCHES, ROUGH_SEEDS = ((1, 2), (3, 4, 5, 6)), range(7, 13)
ROUGH = 4  # times the usual errors
UNREPEATED_DRAWS = "it draws random numbers that could not be drawn again"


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
class _Repeat:
    """The results of one uncompiled run."""

    effects: Effects = field(default_factory=lambda: Effects({}, {}, set()))
    own: Tensors = field(default_factory=dict)  # in their own dtypes
    wide: Tensors = field(default_factory=dict)  # their shadows
    random: set[str] = field(default_factory=set)  # the names of those that depend on random numbers
    narrowest_read: float = 0.0


def _is_wrong(checks: Iterable[Check]) -> bool:
    return any(not (check.passed or check.minor) for check in checks)


def _named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return a call's arguments under the names that the function gives them."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        inner = inspect.unwrap(function)
        module = getattr(inner, "__self__", inner)
        parameters = inspect.signature(
            module.forward if isinstance(module, torch.nn.Module) else inner
        ).parameters
        names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    numbered = (f"args[{at}]" for at in itertools.count(len(names)))
    return [*zip(itertools.chain(names, numbered), args), *kwargs.items()]


class RegionCall:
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
        self.notes: list[str] = []  # on how it was judged
        self._wide = torch.float64
        self._repeats: dict[tuple[bool, int], _Repeat] = {}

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

    # Uncompiled runs.

    def _run_uncompiled(self, shadows: Shadows, is_backward: bool) -> _Repeat:
        stand_ins, forms = shadows.stand_ins, self.inputs.forms
        with self.state.wound_back(), self.conditions.restored(stand_in_mode(shadows)), repeating(shadows):
            output = self.conditions.context.copy().run(self.function, *self.args, **self.kwargs)
            values = stand_ins.in_place_of(self._values(output))
            inputs = {name: stand_ins.of(form.tensor) for name, form in forms.items()}
            written = {name for name, tensor in inputs.items() if tensor.untyped_storage() in shadows.written}
            written |= {name for name, tensor in inputs.items() if tensor.shape != forms[name].layout[1]}
            repeat = _Repeat(Effects(values, inputs, written))
            repeat.own = repeat.effects.tensors
            if is_backward:
                leaves = {name: stand_ins.leaves.get(id(form.tensor)) for name, form in forms.items()}
                given = stand_ins.in_place_of(self.output_gradients)
                repeat = _Repeat(own=gradients_of({**inputs, **values}, given, leaves, stand_ins))
        if not all(map(is_plain, repeat.own.values())):
            raise Unjudged("it returns a tensor that is sparse, quantized or wrapped in another")
        if shadows.jitter:  # its numbers fit their own dtypes, and nothing else of it is needed
            return _Repeat(wide={name: shadows.of(t).to(t.dtype) for name, t in repeat.own.items()})
        repeat.wide = {name: shadows.of(tensor) for name, tensor in repeat.own.items()}
        repeat.random = {name for name, t in repeat.own.items() if t.untyped_storage() in shadows.random}
        repeat.narrowest_read = shadows.narrowest_read
        return repeat

    def _repeat(self, is_backward: bool, number: int = 0, jitter: float = 0) -> _Repeat:
        """Return an uncompiled run. Where float64 does not fit, a call in 16 bits is shadowed in float32."""
        while (is_backward, number) not in self._repeats:
            shadows = Shadows(StandIns(self.inputs), self.draws, self._wide, jitter, number)
            try:
                self._repeats[is_backward, number] = self._run_uncompiled(shadows, is_backward)
            except Exception as error:
                is_memory = str(error) == NO_MEMORY or OUT_OF_MEMORY.search(str(error))
                if not is_memory and isinstance(error, Unjudged):
                    raise
                if not is_memory:
                    raise Unjudged(f"uncompiled, it raises {one_line(error)}") from error
                if self._wide == torch.float32 or not self._is_16_bit():
                    raise Unjudged(NO_MEMORY) from None
                self._wide = torch.float32
                self.notes.append("There was no memory for float64, so float32 stands in for it.")
        return self._repeats[is_backward, number]

    def _is_16_bit(self) -> bool:
        dtypes = [form.dtype for form in self.inputs.forms.values() if form.dtype.is_floating_point]
        return any(dtype.itemsize == 2 for dtype in dtypes) or any(
            on for on, _ in self.conditions.autocast.values()
        )

    def _rounded_at_random(self, is_backward: bool, seeds: Iterable[int], jitter: float) -> list[Tensors]:
        return [self._repeat(is_backward, seed, jitter).wide for seed in seeds]

    def _batches(self, is_backward: bool) -> Iterator[list[Tensors]]:
        return (self._rounded_at_random(is_backward, seeds, 1) for seeds in HEALTHY_BATCHES)

    def reference(self, is_backward: bool = False) -> Reference:
        """Return the right results, or the right gradients for the `output_gradients`."""
        repeat = self._repeat(is_backward)
        further = functools.partial(self._batches, is_backward)
        rough = functools.partial(self._rounded_at_random, is_backward, ROUGH_SEEDS, ROUGH)
        return Reference(repeat.wide, [repeat.own], further=further, rough=rough)

    def forget_references(self) -> None:
        """Free the memory of the uncompiled runs."""
        self._repeats.clear()

    # Comparing.

    def _check_numbers(self, results: Mapping[str, Any], names: list[str], is_backward: bool) -> list[Check]:
        """Check these results. Raise Unjudged if other random numbers could explain all that is wrong."""
        reference, repeat = self.reference(is_backward), self._repeat(is_backward)
        guessed = () if self.draws.are_confirmed else repeat.random
        certain = {name: reference.true[name] for name in names if name not in guessed}
        checks = check_results(dict(results), replace(reference, true=certain))
        # These can only pass, so they are worth no more than one batch of further runs.
        uncertain = {name: reference.true[name] for name in names if name in guessed}
        first_batch = functools.partial(itertools.islice, self._batches(is_backward), 1)
        others = check_results(dict(results), Reference(uncertain, reference.healthy, further=first_batch))
        checks += [check for check in others if check.passed or check.form]
        if not (_is_wrong(checks) or all(check.passed for check in others)):
            raise Unjudged(UNREPEATED_DRAWS)
        return checks

    def _check_effects(self, got: Effects) -> list[Check]:
        repeat = self._repeat(is_backward=False)
        right, earlier = repeat.effects, self.state.earlier_values()
        # What only one side has put into an older object is compared with what was there before.
        results = {
            **{name: earlier[name] for name in right.values if name in earlier},
            **got.inputs,
            **got.values,
        }
        expected = {**{name: earlier[name] for name in got.values if name in earlier}, **right.values}
        untouched = {name: right.inputs[name] for name in sorted(got.overwritten - right.overwritten)}
        names = [name for name in repeat.wide if name in results or name.startswith(OUTPUT)]
        checks = self._check_numbers(results, names, is_backward=False)
        checks += check_results(results, Reference(untouched, [untouched]))
        if self.draws.are_confirmed or not repeat.narrowest_read:
            checks += structure.check_values(results, expected, repeat.narrowest_read)
        if not _is_wrong(checks):
            checks += structure.check_tensors(results, {**right.inputs, **right.values}, right.inputs.keys())
        return checks

    def check_forward(self, got: Effects) -> list[Check]:
        """Compare what a compiled run has done with what the uncompiled function does.

        If they differ in what is random, the numbers are drawn in the other way too: inductor's, or torch's.
        """
        try:
            return self._check_effects(got)
        except Unjudged as reason:
            if str(reason) != UNREPEATED_DRAWS:
                raise
        self._repeats.clear()
        self.draws.change_way()
        return self._check_effects(got)

    def check_backward(self, gradients: Tensors) -> list[Check]:
        """Compare a compiled run's gradients, by their inputs' names, with the uncompiled function's."""
        own = self._repeat(is_backward=True).own
        like = {name: own[gradient_name(name)] for name in gradients}
        results = {
            gradient_name(name): torch.zeros_like(like[name])
            if gradient is None
            else gradient.to(like[name].dtype)
            for name, gradient in gradients.items()
        }
        return self._check_numbers(results, list(results), is_backward=True)

    # Other compiled versions.

    @contextmanager
    def _as_before(self, stand_ins: StandIns) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        with self.state.wound_back(), self.inputs.wound_back():
            args, kwargs = stand_ins.in_place_of((self.args, self.kwargs))
            with self.conditions.restored():
                yield args, kwargs

    def as_before(self) -> Any:
        """Return a context in which all is as it was before the call. It yields copies of the arguments."""
        return self._as_before(StandIns(self.inputs))

    def judge(self, compiled: Callable[..., Any], backward: bool = False) -> list[Check]:
        """Make the call with another compiled version, and check it. Nothing stays changed."""
        stand_ins, forms = StandIns(self.inputs), self.inputs.forms
        with self._as_before(stand_ins) as (args, kwargs):
            used = {name: stand_ins.made_for(form.tensor) for name, form in forms.items()}
            first_node = torch._C._autograd._get_sequence_nr()
            values = self._values(compiled(*args, **kwargs))
            got = Effects(values, used, self.inputs.overwritten(used))
            if self._repeat(is_backward=False).random:
                self._repeats.clear()
                self.draws.expect(True, saved_by(compiled_node(list(got.tensors.values()), first_node)))
            checks = self.check_forward(got)
            if not backward or _is_wrong(checks):
                return checks
            if self.output_gradients is None:
                self.output_gradients = seeded_like(self._repeat(is_backward=False).effects.values)
            leaves = {
                name: stand_ins.leaves.get(id(form.tensor), form.tensor)
                for name, form in forms.items()
                if form.requires_grad
            }
            found = gradients_of({**used, **values}, self.output_gradients, leaves)
            return checks + self.check_backward({name: found[gradient_name(name)] for name in leaves})
