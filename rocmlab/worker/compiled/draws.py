"""The random numbers that a compiled graph drew, for a repeat of its call.

Inductor takes a seed from torch's generator for each random operator, in the program's order. It makes each
element's number from that seed and the element's position with Philox 4x32. So a repeat can draw the same.

That is a guess, which agreement with the compiled results bears out. Disagreement shows a fault only if each
draw is *confirmed*: the graph has saved the same mask, or the same generator offset, for its backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.conditions import RandomState

MOST_SEEDS, COMPARED = 4096, 512  # and the elements of a mask by which it is recognised
REDRAWN = (
    "rand",
    "rand_like",
    "uniform",
    "randn",
    "randn_like",
    "normal",
    "randint",
    "randint_like",
    "bernoulli",
)
_WORD, _LARGEST_SEED = 0xFFFFFFFF, 2**63 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)  # Philox's
_TO_UNIFORM = 4.6566127342e-10  # from 31 bits to just under 1
_GENERATOR_OUTPUTS = ("rng_state", "philox_offset")  # of a fused attention


def _philox_words(seed: int, counters: Any) -> list[Any]:
    """Return four random 32-bit words for each counter, as inductor's kernels on that device make them."""
    keys = [seed & _WORD, (seed >> 32) & _WORD if counters.is_cuda else 0]
    words = [counters, *[torch.zeros_like(counters)] * 3]
    for _ in range(10):
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]  # they wrap round, rightly
        high_first, high_second = (first >> 32) & _WORD, (second >> 32) & _WORD
        words = [
            high_second ^ words[1] ^ keys[0],
            second & _WORD,
            high_first ^ words[3] ^ keys[1],
            first & _WORD,
        ]
        keys = [(key + step) & _WORD for key, step in zip(keys, _KEY_STEPS)]
    return words


def _philox(seed: int, counters: Any) -> list[Any]:
    """Return four uniform numbers for each counter."""
    words = _philox_words(seed, counters)
    bits = (word.minimum(_WORD - word) if counters.is_cuda else word & (_WORD >> 1) for word in words)
    return [number.float() * _TO_UNIFORM for number in bits]


def _uniform(seed: int, count: int, device: Any) -> Any:
    return _philox(seed, torch.arange(count, device=device))[0]


def _normal(seed: int, count: int, device: Any) -> Any:
    radius, angle = _philox(seed, torch.arange(count, device=device))[:2]
    radius, angle = (radius.clamp(1e-7), angle) if radius.is_cuda else (1 - radius, 1 - angle)
    return ((-2 * radius.double().log()).sqrt() * (2 * math.pi * angle.double()).cos()).float()


def _whole_numbers(seed: int, count: int, device: Any, width: int) -> Any:
    """Return the remainders of random 64-bit numbers, for a `width` below 2**31."""
    low, high = _philox_words(seed, torch.arange(count, device=device))[:2]
    return (high % width * (2**32 % width) + low) % width


def _in_memory_order(tensor: Any, like: Any) -> Any:
    """Return a view whose dimensions are in the order in which those of `like` lie in memory."""
    return tensor.permute(sorted(range(like.dim()), key=lambda dim: -like.stride(dim)))


def _filled(like: Any, dtype: Any, numbers: Any) -> Any:
    """Return a tensor that is laid out as `like` is, with these numbers in the order of its memory."""
    filled = torch.empty_like(like, dtype=dtype)
    ordered = _in_memory_order(filled, filled)
    ordered.copy_(numbers.view(ordered.shape))
    return filled


class CompiledDraws:
    """Draws the random numbers of a call's repeats."""

    def __init__(self) -> None:
        self.as_inductor = False  # else they are drawn as eager torch draws them
        self.are_confirmed = True
        self._saved: list[Any] = []
        self._masks: dict[int, Any] = {}  # by the number of the draw
        self._seeds: list[int] = []
        self._drawn = 0

    def expect(self, as_inductor: bool, saved: Sequence[Any]) -> None:
        """Start anew, for a compiled run that has `saved` these tensors for its backward pass."""
        self.as_inductor, self.are_confirmed, self._masks = as_inductor, True, {}
        whole = [tensor for tensor in saved if tensor is not None and not tensor.is_floating_point()]
        self._saved = [t.clone() for t in whole if t.dtype == torch.bool or t.numel() <= 2]

    def change_way(self) -> None:
        """Draw as torch does from now on if it was as inductor does, or the other way round."""
        self.as_inductor, self.are_confirmed = not self.as_inductor, True

    def start_repeat(self) -> None:
        """Go back to the first draw."""
        self._seeds, self._drawn = [], 0

    def _next_seed(self, device: Any) -> int:
        if not self._seeds:
            with RandomState().wound_back():  # how many the graph took is not known, but they begin alike
                self._seeds = torch.randint(
                    -_LARGEST_SEED - 1, _LARGEST_SEED, (MOST_SEEDS,), device=device
                ).tolist()
            torch.randint(-_LARGEST_SEED - 1, _LARGEST_SEED, (1,), device=device)
        self._drawn += 1
        return self._seeds[(self._drawn - 1) % MOST_SEEDS]

    def _saved_mask(self, seed: int, like: Any, dropped: float) -> Any:
        """Return the saved mask that begins as this seed's does, or None."""
        count = min(like.numel(), COMPARED)
        numbers = _philox(seed, torch.arange(count, device=like.device))
        # Newer kernels use all four numbers of a counter, for neighbouring elements.
        beginnings = numbers[0] > dropped, torch.stack(numbers, 1).flatten()[:count] > dropped
        for at, saved in enumerate(self._saved):
            if (saved.dtype, saved.device, saved.numel()) == (torch.bool, like.device, like.numel()):
                ordered = _in_memory_order(saved.reshape(like.shape), like).flatten()
                if any(torch.equal(ordered[:count], beginning) for beginning in beginnings):
                    del self._saved[at]
                    return _filled(like, torch.bool, ordered)
        return None

    def kept_by_dropout(self, like: Any, dropped: float) -> Any:
        """Return the mask of the elements that the next dropout keeps."""
        seed = self._next_seed(like.device)
        if self._drawn not in self._masks:
            if (mask := self._saved_mask(seed, like, dropped)) is None:
                self.are_confirmed = False
                return _filled(like, torch.bool, _uniform(seed, like.numel(), like.device) > dropped)
            self._masks[self._drawn] = mask
        return self._masks[self._drawn].clone()

    def redraw(self, traits: Traits, arguments: dict[str, Any], like: Any) -> Any:
        """Return the numbers that inductor has for a call whose output is `like`, or None if it has none."""
        values, stem = {**traits.defaults, **arguments}, traits.stem.removesuffix("_like")

        def drawn(draw: Callable[..., Any], *settings: Any) -> Any:
            self.are_confirmed = False
            numbers = draw(self._next_seed(like.device), like.numel(), like.device, *settings)
            return _filled(like, numbers.dtype, numbers)

        if stem in ("rand", "uniform"):
            return drawn(_uniform) * (values.get("to", 1) - values.get("from", 0)) + values.get("from", 0)
        if stem == "randn" or traits.name == "normal_":
            return drawn(_normal) * values.get("std", 1) + values.get("mean", 0)
        if stem == "randint" and (width := values["high"] - values.get("low", 0)) < 2**31:
            return drawn(_whole_numbers, width) + values.get("low", 0)
        if stem == "bernoulli" and (like.is_cuda or traits.name == stem):  # a CPU's `bernoulli_` is torch's
            return drawn(_uniform) < values.get("p", values["self"])
        return None

    def note_eager_draw(self, traits: Traits, output: Any) -> None:
        """Note that a kernel of torch's has drawn numbers. The graph may have saved where it began."""
        outputs = zip(traits.function._schema.returns, output if isinstance(output, tuple) else ())
        states = [
            state.cpu().flatten().view(torch.int64)
            for field, state in outputs
            if field.name in _GENERATOR_OUTPUTS
        ]
        saved = [t.cpu().flatten().view(torch.int64) for t in self._saved if t.dtype.itemsize == 8]
        if not any(torch.equal(state, other) for state in states for other in saved):
            self.are_confirmed = False
