"""MIOpen times its kernels in the first call of each shape. That can take minutes, and is no hang."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rocmlab.ops import operators
from rocmlab.ops.core.lazy import torch
from rocmlab.worker import serve, wire

FIND_MODE, FAST = "MIOPEN_FIND_MODE", "2"  # that mode never searches
PATIENCE = 5  # a call that may search gets this many time limits


@cache
def may_search(name: str) -> bool:
    """`name` is an operator's, or an ATen function's, which holds that of its operator."""
    return any(op.name in name for op in operators().values() if FIND_MODE in op.variables)


def is_possible() -> bool:
    skipped = os.environ.get(FIND_MODE, "").upper() in (FAST, "FAST")
    return bool(torch.version.hip and not skipped)


@contextmanager
def announced(name: str, device: torch.device) -> Iterator[None]:
    """Around a first call, so that the lab can give it a limit of its own."""
    reaches = device.type == "cuda" and may_search(name) and is_possible() and torch.backends.cudnn.enabled
    if not (serve.channel and reaches):
        yield
        return
    wire.send(serve.channel[1], searching=True)
    try:
        yield
    finally:
        wire.send(serve.channel[1], searching=False)
