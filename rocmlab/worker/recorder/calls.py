"""The two ways in which the recorder groups a program's calls: by their arguments, and by their place."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rocmlab.model.call import Site
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.recorder import journal


class CasePart(NamedTuple):
    """Which case of a capture a call counts for, and which pass of it."""

    case: int
    grad_layout: str = ""  # the gradient's, in the case's backward pass; empty in its forward pass
    waits: bool = False  # this very call is to be waited for


@dataclass(eq=False)
class DistinctCall:
    """Calls of one operator with the same sizes, strides, dtypes and choices.

    In a capture they also count for the same part of the same case.
    """

    number: int
    name: str  # the same in every process
    traits: Traits
    device: torch.device
    is_odd: bool  # its tensors are not plain ones
    part: CasePart | None = None
    due: float = 1  # the next repeat to judge
    turn: int = 0  # how often it was judged
    worst: int = -1  # the highest severity among its reported verdicts
    has_strayed: bool = False  # it has changed a tensor that it was not given
    error: str = ""  # the last one that was reported
    complaint: str = ""  # the last one about its input that was reported

    def __post_init__(self) -> None:
        self.at = journal.DISTINCT + journal.ONE_CALL * self.number  # where its numbers begin in the journal
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.is_readable = not (self.is_odd or self.traits.is_collective)


@dataclass(eq=False)
class OperatorStep:
    """A step of the program: one operator at one site."""

    number: int
    site: Site
    backward: bool
    recent: deque[float]  # the largest values of its last outputs
    was_judged: bool = False
    error: str = ""  # the last one that was reported without a distinct call
    last: Any = None  # its latest distinct call
    next: Any = None  # the step that came after it
    habit: float = 0  # how often that step did, if no other ever has
    # True is for NaN and False for infinity: how often it gave one, and the kind of origin of its own ones.
    nonfinite_counts: dict[bool, int] = field(default_factory=dict)
    origin_kinds: dict[bool, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.at = journal.STEPS + journal.ONE_STEP * self.number  # where its numbers begin in the journal
