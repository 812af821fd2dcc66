"""What an operator module provides: an `Operator` for the lab, and a `Trial` for the worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Callable

from rocmlab.model.axes import Axis, choice, whole
from rocmlab.model.case import Case
from rocmlab.model.errors import unknown
from rocmlab.model.result import Check, Kernel
from rocmlab.ops.core.dispatch import Dispatch
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.logs import Logs
from rocmlab.ops.core.watch import Watches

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


class Trial(ABC):
    """One case made real: its tensors, the call, and the judge of what the call returns."""

    bytes_moved: int | None = None  # the least that a call must read and write
    timed = True

    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        self.case, self.device, self.cleanup = case, device, cleanup
        self.backend = "native"  # set before the call, so that it is known when the call raises
        self.notes: list[str] = []
        self.details: dict[str, Any] = {}
        if case.get("vendor") is False:
            self.override(torch.backends.cudnn, "enabled", False)  # MIOpen too
            self.override(torch.backends.mkldnn, "enabled", False)

    def override(self, owner: object, name: str, value: object) -> None:
        """Change one of torch's settings until the case ends."""
        self.cleanup.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def reset(self) -> None:  # noqa: B027
        """Undo what an earlier call changed."""

    @abstractmethod
    def call(self) -> Any:
        """Call the operator as users do. This is what is timed."""

    @abstractmethod
    def judge(self, outputs: Any) -> list[Check]: ...

    def recognise(self, kernels: Sequence[Kernel]) -> None:  # noqa: B027
        """Learn the backend from the GPU kernels that a call ran, where nothing else tells."""

    def excuse(self, error: Exception) -> str | None:
        """The verdict, if this exception is not a fault: `pass` or `unsupported`."""
        return None


@dataclass(frozen=True)
class Operator:
    name: str
    title: str
    axes: tuple[Axis, ...]
    trial: Callable[[Case, torch.device, ExitStack], Trial]
    validate: Callable[[Case], None]  # raises LabError; runs in the lab, without torch
    footprint: Callable[[Case], int]  # bytes of the tensors that the operator itself needs
    judged_at_once: Callable[[Case], int] = lambda case: 0  # elements of the judge's largest piece
    panel: Mapping[str, Any] = field(default_factory=dict)  # what the panel starts with
    variables: Sequence[str] = ()  # the ones that the panel offers first
    gpu_axes: Sequence[str] = ()  # those that make no difference on a CPU
    listed: bool = True  # False for one that only a study uses
    watches: Watches | None = None  # capture records the operators that have these
    logs: Logs | None = None  # for replay, and for a case's commands
    dispatch: Dispatch | None = None  # for the rules of data/dispatch.toml

    def axis(self, name: str) -> Axis:
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise unknown(f"{self.name} axis", name, (axis.name for axis in self.axes))
