"""MIOpen times its kernels in the first call of each shape. That can take minutes, and is no hang."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rocmlab.ops import operators
from rocmlab.ops.core.lazy import torch
from rocmlab.worker import wire

FIND_MODE, FAST = "MIOPEN_FIND_MODE", "2"  # that mode never searches
PATIENCE = 5  # a call that may search gets this many time limits


@cache
def may_search(name: str) -> bool:
    """Return whether MIOpen may search for this operator, or for an ATen function whose name holds one's."""
    return any(op.name in name for op in operators().values() if FIND_MODE in op.variables)


def is_possible() -> bool:
    """Return whether this process has a MIOpen that searches at all."""
    skipped = os.environ.get(FIND_MODE, "").upper() in (FAST, "FAST")
    return bool(torch.version.hip and not skipped)


@contextmanager
def announcing(name: str, device: torch.device) -> Iterator[None]:
    """Tell the lab while the block, a first call, may be searching, so that it gets a limit of its own."""
    reaches_miopen = (
        device.type == "cuda" and may_search(name) and is_possible() and torch.backends.cudnn.enabled
    )
    if not (wire.channel and reaches_miopen):
        yield
        return
    wire.send(wire.channel[1], searching=True)
    try:
        yield
    finally:
        wire.send(wire.channel[1], searching=False)
