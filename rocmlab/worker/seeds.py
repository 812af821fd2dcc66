"""Giving a program that sets no seed the same random numbers in every run. One that it sets still wins.

The observer loads this file by its path as Python starts, so it imports nothing of rocmlab.
"""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any, Callable

# Ranks that set no seed draw different numbers, and go on doing so.
_RANK = os.environ.get("RANK", "")
_FIRST_SEED = 1_000_003 * (1 + int(_RANK) if _RANK.isdigit() else 1)


def _with_own_seed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that takes the next of our seeds where it would ask the system for one."""
    seeds = itertools.count(_FIRST_SEED)

    @functools.wraps(function)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        return function(next(seeds))

    return seeded


def seed_python(random: Any) -> None:
    random.seed = _with_own_seed(random.seed)
    random.seed()


def seed_numpy(random: Any) -> None:
    random.seed, random.default_rng = _with_own_seed(random.seed), _with_own_seed(random.default_rng)
    random.seed()


def seed_torch(torch: Any) -> None:
    seeds = itertools.count(_FIRST_SEED)

    def seed() -> int:
        return int(torch.manual_seed(next(seeds)).initial_seed())

    torch.seed = torch.random.seed = seed
    seed()
