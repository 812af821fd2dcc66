"""The record of an operator. Only its name, title, axes and call are required."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Callable, NamedTuple

from rocmlab.model.axes import Axis, choice, whole
from rocmlab.model.call import Call
from rocmlab.model.case import Case
from rocmlab.model.errors import unknown
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Kernel, Result
from rocmlab.model.words import join_words
from rocmlab.ops.core import spread
from rocmlab.ops.core.dispatch import Dispatch
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.logs import Logs
from rocmlab.ops.core.real_calls import RankedReader, Reader
from rocmlab.ops.core.remedies import Remedy, usual_remedies
from rocmlab.ops.core.smaller import Smaller
from rocmlab.ops.core.suspects import Suspect
from rocmlab.ops.core.trial import Tensors, Trial

COMMON_AXES = (
    whole("seed", "Seed of the inputs.", 0, least=0),
    whole("calls", "Call and judge this many times, for faults that need a history.", None),
    choice(
        "timer",
        "median: single calls, each from a cold GPU cache. loop: the mean of 100 calls in a row.",
        *("median", "loop"),
        optional=True,
        advanced=True,
    ),
)


class Smoke(NamedTuple):
    """One of the doctor's checks."""

    id: str
    title: str
    axes: Mapping[str, Any]
    gpu_only: bool = False
    first: bool = False  # if this cannot run on a device, nothing can


def in_three_dtypes(id: str, title: str, **axes: Any) -> tuple[Smoke, ...]:
    """Return a check of the doctor in float32, and the same in float16 and in bfloat16."""
    narrow = (Smoke(f"{id}-{d}", f"{title}, {d}", {**axes, "dtype": d}) for d in ("float16", "bfloat16"))
    return (Smoke(id, title, axes), *narrow)


@dataclass(frozen=True)
class Operator:
    """All that rocmlab knows of one operator: its axes, its call, and how to judge, shrink and mend that."""

    name: str
    title: str
    axes: tuple[Axis, ...]
    call: Callable[[Case], Call]  # pure, and without torch; raises LabError if there is no such call

    # In a worker.
    judge: Callable[[Trial, Tensors], list[Check]] = spread.judge
    # The checks that are no comparison of elements: each gives an error from tensors and results by name.
    measures: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    backend: Callable[..., None] | None = None  # sets the trial's, from the arguments, before the call
    is_builtin: bool = False  # so `backend` can be shown the arguments that a pasted workaround passes on
    recognise: Callable[[Trial, Sequence[Kernel]], None] | None = None  # the backend, from GPU kernels
    excuse: Callable[[Trial, Exception], str] = lambda trial, error: ""  # why it means only `unsupported`
    trial: Callable[[Case, Call, torch.device, ExitStack], Trial] = Trial
    bytes_moved: Callable[[Trial], int] | None = None  # the least that a call must read and write

    # In the lab.
    remedies: Callable[[Result, Call, Machine], Iterable[Remedy]] = usual_remedies
    complaint: str = ""  # a pattern in a log that shows that a call passed only by luck
    refusal: str = ""  # a pattern in the exception with which a call may refuse a NaN
    smaller: Smaller = field(default_factory=Smaller)
    smoke: Sequence[Smoke] = ()
    memory: Callable[[Case], int] | None = None  # bytes that the operator needs; by default twice its inputs
    judged_at_once: Callable[[Case], int] | None = None  # elements of the judge's largest piece
    work: Callable[[Case], float] = lambda case: 0  # the judge's multiplications, where they outnumber these
    panel: Mapping[str, Any] = field(default_factory=dict)  # what the panel starts with
    variables: Sequence[str] = ()  # the ones that the panel offers first
    gpu_axes: Sequence[str] = ()  # those that make no difference on a CPU
    listed: bool = True  # False for one that only a study uses
    suspects: Sequence[Suspect] = ()  # its own, besides those that findings of any operator are grouped by
    backend_axes: Sequence[str] = ()  # those that ask for other kernels; a run says if one changed nothing
    # How a ranking words an axis, with {} for the value. An empty text leaves the axis out.
    wording: Mapping[str, str] = field(default_factory=dict)
    # By ATen operator: how a program's real call becomes a case, for this operator's judge and for capture.
    # A name stands for the overloads `default` and `out`; another is written as `name.overload`.
    reads: Mapping[str, Reader] = field(default_factory=dict)
    logs: Logs | None = None  # for replay, and for a case's commands
    dispatch: Dispatch | None = None  # for the rules of data/dispatch.toml

    def axis(self, name: str) -> Axis:
        """Return the axis of this name, or raise LabError."""
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise unknown(f"{self.name} setting", name, (axis.name for axis in self.axes))

    def case(self, axes: Mapping[str, Any]) -> Case:
        """Return a case with these axes, and defaults for the rest. None drops one. Nothing is checked."""
        chosen = ((axis.name, axes.get(axis.name, axis.default)) for axis in self.axes)
        return Case(self.name, {name: value for name, value in chosen if value is not None})

    def call_of(self, case: Case) -> Call:
        """Return a case's call, with its seed and its saved tensors."""
        return replace(self.call(case), seed=case.get("seed", 0), saved=case.get("data", ""))

    def validate(self, case: Case) -> None:
        """Raise LabError if the case describes no call."""
        self.call(case)

    def footprint(self, case: Case) -> int:
        """Return the bytes of device memory that a case needs."""
        if self.memory:
            return self.memory(case)
        return 2 * sum(t.nbytes for t in self.call(case).used.values())

    def elements(self, case: Case) -> int:
        """Return the size of a case, to tell a smaller one by."""
        if case.get("shape"):
            return int(math.prod(case["shape"]))
        return max(1, sum(spec.elements for spec in self.call(case).used.values()))


def ranked_titles(operators: Iterable[Operator], conjunction: str) -> str:
    """Return the kinds of calls that capture ranks, as a list in words."""
    readers = (reader for op in operators for reader in op.reads.values())
    titles = dict.fromkeys(reader.title for reader in readers if isinstance(reader, RankedReader))
    return join_words(titles, conjunction)
