"""Following NaNs and infinities from the call that made them, to learn which of them matter.

One matters while it is unabsorbed: until an operator takes it in and gives finite numbers for it, as softmax
does with a mask, or a loss scaler skips the step. And it must reach a result: be printed, saved, tested or
learnt from, or turn into numbers that can no longer be followed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, peak
from rocmlab.worker.recorder import journal

FLOODED = 0.9  # a tensor that is this much NaN is lost, whatever replaces the NaN
MOST_CARRIERS = 1 << 16
# A tensor's numbers leave torch through these, with no call that the recorder would see.
EXITS = ("numpy", "tolist", "__repr__", "__dlpack__", "data_ptr", "untyped_storage")


@dataclass(eq=False)
class Origin:
    """Where a NaN or an infinity began, and what has become of it.

    `kind` is wrong, overflow, mathematics, swallowed, given (it came from outside) or unjudged.
    """

    step: int  # where its step's numbers begin in the journal
    kind: str
    backward: bool = False
    saturates: bool = False  # dividing by its infinity gives the right answer
    is_unabsorbed: bool = False
    reached: bool = False  # it has reached a result
    has_spread: bool = False  # to other tensors
    forgiven: bool = False  # by a loss scaler


class ReadInput(NamedTuple):
    """A floating input of a call, as it was before the call."""

    peak: float
    address: int
    tensor: Any


def has_numbers(tensor: Any) -> bool:
    """Return whether this is a tensor with floating-point numbers that can be read."""
    return bool(
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        and tensor.layout == torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
        and tensor.numel()
        and not tensor._is_zerotensor()
    )


def largest(peaks: list[float]) -> float:
    """Return the largest of some peaks, or NaN if one is NaN."""
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)


def _address(tensor: Any) -> int:
    return int(torch._C.TensorBase.untyped_storage(tensor).data_ptr())


def _is_asked_for(value: Any) -> bool:
    """Return whether an argument is or lists a NaN or an infinity, as a mask's fill value does."""
    values = value if isinstance(value, (list, tuple)) else (value,)
    return any(isinstance(item, float) and not math.isfinite(item) for item in values)


class NonfiniteTracker:
    """Follows each NaN and infinity from the call that made it through the tensors that carry it.

    Only in a `whole_program` does it watch numbers leave torch. A block of code may hand any tensor on.
    """

    def __init__(self, numbers: Any, whole_program: bool) -> None:
        self._numbers, self._must_watch_exits = numbers, whole_program
        # By the address of a tensor's memory. None is for what the program asked for, such as a mask.
        self.carriers: dict[int, Origin | None] = {}
        self._in_backward: list[Origin] = []
        self.on_their_way = 0  # origins that are unabsorbed, and have reached no result

    def _count(self, origin: Origin, sign: int) -> None:
        """Add an origin to the counts of the journal, or with a `sign` of -1 take it out of them."""
        if origin.is_unabsorbed:
            self._numbers[origin.step + journal.UNABSORBED] += sign
            if origin.reached:
                self._numbers[origin.step + journal.REACHED] += sign
            else:
                self.on_their_way += sign

    def _set_unabsorbed(self, origin: Origin | None, is_unabsorbed: bool) -> None:
        if origin:
            self._count(origin, -1)
            origin.is_unabsorbed = is_unabsorbed and not origin.forgiven
            self._count(origin, 1)

    def reach(self, origin: Origin) -> None:
        """Note that an origin's NaN or infinity has reached a result."""
        self._count(origin, -1)
        origin.reached = True
        self._count(origin, 1)

    def reach_all(self, tensors: Iterable[Any]) -> None:
        """Note that these tensors' numbers have become a result."""
        if not self.on_their_way:
            return
        for tensor in filter(has_numbers, tensors):
            origin = self.carriers.get(_address(tensor))
            if origin and not origin.reached and not math.isfinite(peak(tensor)):
                self.reach(origin)

    def add_swallowed(self, step: int) -> None:
        """Count a NaN that a step has turned into ordinary numbers, which matters for good."""
        self._set_unabsorbed(Origin(step, "swallowed", reached=True), True)

    def _watch_exits(self) -> None:
        """Wrap the methods through which numbers leave torch.

        This begins with the first NaN, so that a healthy program's tensors keep their own methods.
        """

        def noting(method: Any) -> Any:
            @functools.wraps(method)
            def noted(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                # With no mode on the stack, it is the recorder's own call.
                if self.on_their_way and torch._C._len_torch_dispatch_stack():
                    with suppress(RuntimeError), torch._C._DisableTorchDispatch():
                        self.reach_all([tensor])
                return method(tensor, *args, **kwargs)

            return noted

        self._must_watch_exits = False
        for name in EXITS:
            setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))

    def inputs(
        self, traits: Traits, before: Named, after: Named, lost: Container[int] = ()
    ) -> list[ReadInput]:
        """Return a call's floating inputs, from its arguments `before` and `after` it ran.

        `lost` has the `id` of those that were overwritten without a copy. They count only if they are marked.
        """
        inputs = []
        for old, new in zip(traits.tensors_read(before), traits.tensors_read(after)):
            if has_numbers(old) and (id(new) not in lost or _address(new) in self.carriers):
                inputs.append(ReadInput(peak(old), _address(new), old))
        return inputs

    def source_of(
        self, traits: Traits, arguments: Named, inputs: list[ReadInput], is_nan: bool
    ) -> tuple[str, Origin | None]:
        """Return how a non-finite output came about, and the origin of the inputs that led to it.

        It was `passed` on from an input, `given` from outside, or `made` by this call.
        """
        nonfinite = [read for read in inputs if not math.isfinite(read.peak)]
        alike = [read for read in nonfinite if math.isnan(read.peak) or not is_nan]
        parent = next(filter(None, (self.carriers.get(read.address) for read in alike or nonfinite)), None)
        if alike and is_nan and not traits.moves and not any(read.address in self.carriers for read in alike):
            return "given", None
        if alike or any(map(_is_asked_for, arguments.values())):
            return "passed", parent
        return "made", parent

    def carry(self, outputs: list[Any], origin: Origin | None, is_new: bool) -> None:
        """Mark these outputs as holding the NaN or the infinity of an origin."""
        if len(self.carriers) >= MOST_CARRIERS:
            self.carriers.clear()
        self.carriers.update(dict.fromkeys(map(_address, outputs), origin))
        if origin:
            if self._must_watch_exits:
                self._watch_exits()
            origin.has_spread = not is_new
            self._set_unabsorbed(origin, True)
            if is_new and origin.backward and origin.kind in ("overflow", "unjudged"):
                self._in_backward = [*self._in_backward[-MOST_CARRIERS:], origin]

    def reads_a_carrier(self, traits: Traits, arguments: Named) -> bool:
        """Return whether a call reads a tensor that is marked with an origin."""
        return any(has_numbers(t) and self.carriers.get(_address(t)) for t in traits.tensors_read(arguments))

    def absorb(self, traits: Traits, inputs: list[ReadInput], has_floating_output: bool) -> None:
        """Decide, for a call whose outputs are finite, which of its non-finite inputs still matter."""
        for size, address, tensor in inputs:
            origin = self.carriers.get(address)
            if not origin or math.isfinite(size):
                continue
            self.reach(origin)  # which matters only if it stays unabsorbed
            if traits.tests:
                continue
            if not has_floating_output:  # it has become a token, a pixel or a printed number
                exact = math.isinf(size) and origin.kind == "mathematics"  # as log(0) is
                self._set_unabsorbed(origin, traits.returns_python_number or not exact)
            elif math.isinf(size):
                self._set_unabsorbed(origin, traits.divides and not origin.saturates)
            elif traits.cleans and origin.kind != "overflow":  # there, an ordinary number was lost
                is_flooded = tensor.numel() >= 16 and bool(tensor.isnan().sum() >= FLOODED * tensor.numel())
                self._set_unabsorbed(origin, is_flooded)

    def clear_rewritten(self, traits: Traits, outputs: list[Any]) -> None:
        """Take the marks off memory that now holds only these finite outputs."""
        for tensor in outputs:
            if traits.writes and tensor.nbytes < tensor.untyped_storage().nbytes():
                continue
            origin = self.carriers.pop(_address(tensor), None)
            if origin and traits.overwrites and traits.writes and not origin.has_spread:
                self._set_unabsorbed(origin, False)

    def forgive_gradients(self) -> None:
        """Let the backward pass's overflows go, since a loss scaler causes them on purpose."""
        for origin in self._in_backward:
            origin.forgiven = True
            self._set_unabsorbed(origin, False)
        self._in_backward = []
