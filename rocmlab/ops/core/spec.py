"""The record of an operator. Only its name, title, axes and call are required."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Callable, NamedTuple

from rocmlab.model.axes import Axis, choice, whole_number
from rocmlab.model.call import Call
from rocmlab.model.case import Case
from rocmlab.model.errors import unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Kernel, Result
from rocmlab.model.words import join_words
from rocmlab.ops.core import general_judge
from rocmlab.ops.core.dispatch import Dispatch
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.logs import LibraryLogs
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.real_calls import RankedReader, Reader
from rocmlab.ops.core.remedies import Remedy, usual_remedies
from rocmlab.ops.core.simplify import ShrinkRules, UnusualFeature

COMMON_AXES = (
    whole_number("seed", "Seed of the inputs.", 0, least=0),
    whole_number("calls", "Call and judge this many times, for faults that need a history.", None),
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
class Backends:
    """How to tell which library serves a call: in a worker, and beforehand from torch's rules."""

    # Called with the prepared call and its arguments, before the call. It sets the prepared call's backend.
    from_arguments: Callable[..., None] | None = None
    # torch's function is native, so `from_arguments` can be shown what a pasted workaround passes on to it.
    is_builtin: bool = False
    # Called after the call. It sets the backend from the GPU kernels that ran.
    from_kernels: Callable[[PreparedCall, Sequence[Kernel]], None] | None = None
    dispatch: Dispatch | None = None  # the facts that the rules of data/dispatch.toml test


@dataclass(frozen=True)
class Costs:
    """What a case takes to run and to judge."""

    bytes_moved: Callable[[PreparedCall], int] | None = None  # the least that a call must read and write
    memory: Callable[[Case], int] | None = None  # bytes that the operator needs; by default twice its inputs
    judged_at_once: Callable[[Case], int] | None = None  # elements of the judge's largest piece
    multiplications: Callable[[Case], float] = lambda case: 0  # the judge's, if they outnumber the elements


@dataclass(frozen=True)
class ExpectedErrors:
    """The errors and messages of an operator that mean something other than they seem to."""

    # Returns why an exception only means that this build does not support the call, or an empty text.
    unsupported_reason: Callable[[PreparedCall, Exception], str] = lambda prepared, error: ""
    nan_refusal: str = ""  # a pattern in the exception with which a call may rightly refuse a NaN
    lucky_pass: str = ""  # a pattern in the log that shows that a call passed only by luck


@dataclass(frozen=True)
class Operator:
    """All that rocmlab knows of one operator: its axes, its call, and how to judge, shrink and mend that."""

    name: str
    title: str
    axes: tuple[Axis, ...]
    call: Callable[[Case], Call]  # pure, and without torch; raises LabError if there is no such call

    # Running and judging a case.
    prepare: Callable[[Case, Call, torch.device, ExitStack], PreparedCall] = PreparedCall
    judge: Callable[[PreparedCall, Tensors], list[Check]] = general_judge.judge
    # The checks that are no comparison of elements: each gives an error from tensors and results by name.
    measures: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    backends: Backends = field(default_factory=Backends)
    costs: Costs = field(default_factory=Costs)
    errors: ExpectedErrors = field(default_factory=ExpectedErrors)

    # Going on from a finding.
    remedies: Callable[[Result, Call, Machine], Iterable[Remedy]] = usual_remedies
    shrink_rules: ShrinkRules = field(default_factory=ShrinkRules)
    unusual_features: Sequence[UnusualFeature] = ()  # its findings are grouped by these and the common ones

    # Where its cases come from.
    panel: Mapping[str, Any] = field(default_factory=dict)  # what the panel starts with
    variables: Sequence[str] = ()  # the ones that the panel offers first
    smoke: Sequence[Smoke] = ()  # the doctor's checks
    listed: bool = True  # False for one that only a study uses
    # By ATen operator: how a program's real call becomes a case, for this operator's judge and for capture.
    # A name stands for the overloads `default` and `out`; another is written as `name.overload`.
    reads: Mapping[str, Reader] = field(default_factory=dict)
    logs: LibraryLogs | None = None  # for replay, and for a case's commands

    def axis(self, name: str) -> Axis:
        """Return the axis of this name, or raise LabError."""
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise unknown_name(f"{self.name} setting", name, (axis.name for axis in self.axes))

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
        if self.costs.memory:
            return self.costs.memory(case)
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
