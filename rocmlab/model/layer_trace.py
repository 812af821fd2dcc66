"""A layer trace: a fingerprint of each tensor that a run computed, and which tensors it was computed from.

A fingerprint is a few sums of the tensor's numbers, each number taken with a random sign. Two runs use the
same signs, so the distance between two fingerprints is about that between the two tensors.
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocmlab.model.call import Site

TRACE_FILE = "layers.json.gz"  # among the files of an answer
SUMS = 23  # in a fingerprint. It is a prime, so that one channel of a tensor is spread over all of them
NARROW = ("float16", "bfloat16")

# The role of a step says how a difference in its inputs may show in its output.
PLAIN = "plain"  # about as it came in
ADDS = "adds"  # an addition or a subtraction, which may cancel
STEEP = "steep"  # much larger, by design: a softmax, a rounding, or a pick of some numbers
FREE = "free"  # in any size: a sum that cancels, or a result that is not unique
DRAW = "draw"  # it draws random numbers
WORK = "work"  # it is no ATen call, and nothing is known of its arithmetic
# These are no calls, but tensors that a call has read.
GIVEN = "given"  # it came from outside: weights, data, or memory that nothing was seen to write
UPDATED = "updated"  # an optimizer has written it
PART = "part"  # it is a view of a part of its source
ROLES = (PLAIN, ADDS, STEEP, FREE, DRAW, WORK, GIVEN, UPDATED, PART)


class TraceStep(NamedTuple):
    """One output of one operator at one site."""

    name: str  # of the operator, in a form that every device and build share
    role: str
    site: Site
    backward: bool = False
    output: int = 0  # which of the operator's outputs
    function: str = ""  # the ATen name, or the kind of other work
    line_mark: int = 0  # a checksum of the line's text, by which a fix finds it


class TracedTensor(NamedTuple):
    """One tensor of a run. One with whole numbers has a `checksum` in place of a `fingerprint`."""

    step: TraceStep
    turn: int  # how often the step has been made, with this time
    dtype: str  # its own; of a floating one, the narrowest that its call has read or written
    size: int
    sources: tuple[int, ...]  # the places in the trace of the tensors that its call has read
    fingerprint: tuple[float, ...] = ()
    checksum: int | None = None
    constants: int = 0  # a checksum of the plain numbers that its call was given
    key: int = 0  # a checksum of the signs. Runs that have looked up other tokens have other signs


@dataclass(frozen=True)
class LayerTrace:
    """The tensors of one process of a run, in the order in which they were computed."""

    tensors: Sequence[TracedTensor] = ()
    results: frozenset[int] = (
        frozenset()
    )  # the places of those that the program has read, saved or learnt from
    machine: str = ""
    has_own_draws: bool = False  # it drew random numbers that another device or dtype would not draw
    is_thinned: bool = False  # later repeats of its steps were left out
    other_processes: int = 0  # that ran layers too
    error: str = ""  # the first that has kept a tensor out of it

    @property
    def narrow_dtypes(self) -> list[str]:
        """The 16-bit dtypes that it has computed in."""
        used = {tensor.dtype for tensor in self.tensors}
        return [dtype for dtype in NARROW if dtype in used]


def pack(fingerprint: Sequence[float]) -> str:
    """Return a fingerprint as text: its largest magnitude in float32, then each sum over that in 16 bits."""
    scale = min(max(map(abs, fingerprint)), 3e38)
    shares = (round(32767 * max(-1, min(1, value / scale))) if scale else 0 for value in fingerprint)
    return base64.b64encode(struct.pack(f"<f{SUMS}h", scale, *shares)).decode()


def unpack(text: str) -> tuple[float, ...]:
    """Return the fingerprint that `pack` has written, or raise ValueError."""
    try:
        scale, *shares = struct.unpack(f"<f{SUMS}h", base64.b64decode(text, validate=True))
    except struct.error as error:
        raise ValueError(str(error)) from None
    if not 0 <= scale <= 3.1e38:
        raise ValueError("its scale is no finite number")
    scale /= 32767
    return tuple([scale * share for share in shares])
