"""Following NaNs and infinities from the call that made them, to learn which of them matter.

One matters while it is at large: until an operator takes it in and gives finite numbers for it, as softmax
does with a mask, or a loss scaler skips the step. And it must reach a result: be printed, saved, tested or
learnt from, or turn into numbers that can no longer be followed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Named, peak
from rocmlab.worker.recorder import journal as j

FLOODED = 0.9  # a tensor that is this much NaN is lost, whatever replaces the NaN
MOST_CARRIERS = 1 << 16
# A tensor's numbers leave torch through these, with no call that the recorder would see.
EXITS = ("numpy", "tolist", "__repr__", "__dlpack__", "data_ptr", "untyped_storage")


@dataclass(eq=False)
class Origin:
    """`kind` is wrong, overflow, mathematics, given (it came from outside) or unjudged."""

    step: int  # where its step's numbers begin in the journal
    kind: str
    backward: bool = False
    saturates: bool = False
    at_large: bool = False
    reached: bool = False  # a result
    spread: bool = False
    forgiven: bool = False


def has_numbers(tensor: Any) -> bool:
    """Floating ones, that can be read."""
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
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)


def _address(tensor: Any) -> int:
    return int(torch._C.TensorBase.untyped_storage(tensor).data_ptr())


def _is_asked_for(value: Any) -> bool:
    values = value if isinstance(value, (list, tuple)) else (value,)
    return any(isinstance(one, float) and not math.isfinite(one) for one in values)


class Tracker:
    """Follows each NaN and infinity from the call that made it through the tensors that carry it.

    Only in a `whole_program` does it watch numbers leave torch. A block of code may hand any tensor on.
    """

    def __init__(self, numbers: Any, whole_program: bool) -> None:
        self._numbers, self._must_watch_exits = numbers, whole_program
        # By the address of a tensor's memory. None is for what the program asked for, such as a mask.
        self.carriers: dict[int, Origin | None] = {}
        self._in_backward: list[Origin] = []
        self.on_their_way = 0  # origins that are at large, and have reached no result

    def _count(self, origin: Origin, sign: int) -> None:
        if origin.at_large:
            self._numbers[origin.step + j.AT_LARGE] += sign
            self._numbers[origin.step + j.REACHED] += sign * origin.reached
            self.on_their_way += sign * (not origin.reached)

    def _set(self, origin: Origin | None, at_large: bool) -> None:
        if origin:
            self._count(origin, -1)
            origin.at_large = at_large and not origin.forgiven
            self._count(origin, 1)

    def reach(self, origin: Origin) -> None:
        self._count(origin, -1)
        origin.reached = True
        self._count(origin, 1)

    def reach_all(self, tensors: Iterable[Any]) -> None:
        """Note that these tensors' numbers have become a result."""
        for tensor in filter(has_numbers, tensors) if self.on_their_way else ():
            origin = self.carriers.get(_address(tensor))
            if origin and not origin.reached and not math.isfinite(peak(tensor)):
                self.reach(origin)

    def swallowed(self, step: int) -> None:
        self._set(Origin(step, "swallowed", reached=True), True)

    def _watch_exits(self) -> None:
        """Begin with the first NaN, so that a healthy program's tensors keep their own methods."""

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
    ) -> list[tuple[float, int, Any]]:
        """For each floating one: its peak, its address, and the tensor as it was.

        `lost` has the `id` of those that were overwritten without a copy. They count only if they are marked.
        """
        pairs = ((old, new) for old, new in zip(traits.read(before), traits.read(after)) if has_numbers(old))
        known = (
            (old, _address(new))
            for old, new in pairs
            if id(new) not in lost or _address(new) in self.carriers
        )
        return [(peak(old), address, old) for old, address in known]

    def inherited(
        self, traits: Traits, given: Named, inputs: list[tuple[float, int, Any]], nan: bool
    ) -> tuple[str, Origin | None]:
        """How a non-finite output came about: `passed` on, `given` from outside, or `made`; and from what."""
        spoilt = [(size, address) for size, address, _ in inputs if not math.isfinite(size)]
        alike = [address for size, address in spoilt if math.isnan(size) or not nan]
        origins = (self.carriers.get(address) for address in alike or [address for _, address in spoilt])
        parent = next(filter(None, origins), None)
        if alike and nan and not traits.moves and not any(address in self.carriers for address in alike):
            return "given", None
        return ("passed" if alike or any(map(_is_asked_for, given.values())) else "made"), parent

    def carry(self, outputs: list[Any], origin: Origin | None, new: bool) -> None:
        if len(self.carriers) >= MOST_CARRIERS:
            self.carriers.clear()
        self.carriers.update(dict.fromkeys(map(_address, outputs), origin))
        if origin:
            if self._must_watch_exits:
                self._watch_exits()
            origin.spread = not new
            self._set(origin, True)
            if new and origin.backward and origin.kind in ("overflow", "unjudged"):
                self._in_backward = [*self._in_backward[-MOST_CARRIERS:], origin]

    def concerns(self, traits: Traits, given: Named) -> bool:
        return any(has_numbers(t) and self.carriers.get(_address(t)) for t in traits.read(given))

    def absorb(self, traits: Traits, inputs: list[tuple[float, int, Any]], floating: bool) -> None:
        """The call's outputs are finite."""
        for size, address, tensor in inputs:
            origin = self.carriers.get(address)
            if not origin or math.isfinite(size):
                continue
            self.reach(origin)  # which matters only if it stays at large
            if traits.tests:
                continue
            if not floating:  # it has become a token, a pixel or a printed number
                exact = math.isinf(size) and origin.kind == "mathematics"  # as log(0) is
                self._set(origin, traits.prints or not exact)
            elif math.isinf(size):
                self._set(origin, traits.divides and not origin.saturates)
            elif traits.cleans and origin.kind != "overflow":  # there, an ordinary number was lost
                self._set(
                    origin, tensor.numel() >= 16 and bool(tensor.isnan().sum() >= FLOODED * tensor.numel())
                )

    def rewritten(self, traits: Traits, outputs: list[Any]) -> None:
        """These hold finite numbers."""
        for tensor in outputs:
            if traits.writes and tensor.nbytes < tensor.untyped_storage().nbytes():
                continue
            origin = self.carriers.pop(_address(tensor), None)
            if origin and traits.overwrites and traits.writes and not origin.spread:
                self._set(origin, False)

    def step_skipped(self) -> None:
        """A loss scaler has looked at the gradients. It makes them overflow on purpose."""
        for origin in self._in_backward:
            origin.forgiven = True
            self._set(origin, False)
        self._in_backward = []
