"""One call of a compiled region, and the checks of what a compiled version of it does on that call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors, check_results
from rocmlab.worker.compiled import structure
from rocmlab.worker.compiled.gradients import (
    compiled_node,
    gradient_name,
    gradients_of,
    saved_by,
    seeded_like,
)
from rocmlab.worker.compiled.kept_call import OUTPUT, Effects, KeptCall
from rocmlab.worker.compiled.kept_inputs import StandIns

UNREPEATED_DRAWS = "it draws random numbers that could not be drawn again"
UNROUNDED = 0.01  # a result with less than this share of eager's error has not been rounded as eager's was


def _is_wrong(checks: Iterable[Check]) -> bool:
    return any(not (check.passed or check.minor) for check in checks)


class RegionCall(KeptCall):
    """A kept call that compiled runs are judged by: the program's own, or any other version's."""

    def _check_numbers(self, results: Mapping[str, Any], names: list[str], is_backward: bool) -> list[Check]:
        """Check these results. Raise Unjudged if other random numbers could explain all that is wrong."""
        reference, repeat = self.reference(is_backward), self._repeat(is_backward)
        guessed = () if self.draws.are_confirmed else repeat.random
        certain = {name: reference.true[name] for name in names if name not in guessed}
        checks = check_results(dict(results), replace(reference, true=certain))
        # These can only pass, so they are worth no more than one batch of further runs.
        uncertain = {name: reference.true[name] for name in names if name in guessed}
        first_batch = functools.partial(itertools.islice, reference.further() if reference.further else (), 1)
        others = check_results(dict(results), Reference(uncertain, reference.healthy, further=first_batch))
        checks += [check for check in others if check.passed or check.form]
        if not (_is_wrong(checks) or all(check.passed for check in others)):
            raise Unjudged(UNREPEATED_DRAWS)
        return checks

    def _check_casts(self, results: Tensors, names: list[str]) -> list[Check]:
        """Return a failed check for each wide result that lacks a rounding which the function asks for.

        A compiler may keep more digits than a 16-bit intermediate has. But where a cast is all the rounding
        that a float32 result gets, as in simulated quantization, the cast is what the function computes.
        """
        repeat = self._repeat(is_backward=False)

        def is_unrounded(name: str) -> bool:
            if repeat.own[name].dtype not in (torch.float32, torch.float64):
                return False
            got, own = (
                (t - repeat.wide[name]).nan_to_num(0).abs().sum() for t in (results[name], repeat.own[name])
            )
            return bool(got < own * UNROUNDED)

        if not (names := list(filter(is_unrounded, names))):
            return []
        reference = self.reference(keeps_casts=True)
        checks = check_results(
            results, replace(reference, true={name: reference.true[name] for name in names})
        )
        return [replace(c, note=f"{c.note}, since a cast was left out") for c in checks if not c.passed]

    def _check_effects(self, got: Effects) -> list[Check]:
        repeat = self._repeat(is_backward=False)
        # What only one side has put into an older object is compared with what was there before.
        right, earlier = repeat.effects, {} if repeat.has_custom_operator else self.state.earlier_values()
        results = {name: earlier[name] for name in right.values if name in earlier} | got.inputs | got.values
        expected = {name: earlier[name] for name in got.values if name in earlier} | right.values
        untouched = {name: right.inputs[name] for name in sorted(got.overwritten - right.overwritten)}
        names = [name for name in repeat.wide if name in results or name.startswith(OUTPUT)]
        checks = self._check_numbers(results, names, is_backward=False)
        checks += check_results(results, Reference(untouched, [untouched]))
        if self.draws.are_confirmed or not repeat.narrowest_read:
            checks += structure.check_values(results, expected, repeat.narrowest_read)
        if repeat.widens_a_cast and not _is_wrong(checks):
            checks += self._check_casts(results, [name for name in names if name not in repeat.random])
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
        self.forget_references()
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
                self.forget_references()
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
            leaves.update({name: values[name] for name in self.observed if name in values})
            found = gradients_of({**used, **values}, self.output_gradients, leaves)
            return checks + self.check_backward({name: found[gradient_name(name)] for name in leaves})
