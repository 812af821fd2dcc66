"""Evidence of what ran on the GPU: kernel names and times, and layout conversions."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Kernel, Result
from rocmlab.ops import operator
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.execute import first_call, prepare_case
from rocmlab.worker.timing import synchronize

CALLS = 3
NAME_LIMIT = 200  # templates make names of thousands of characters
# cuDNN's and MIOpen's transposing kernels.
_CONVERTS = re.compile(
    r"n(c\w?hw|\w?hwc)_?(to|2)_?n|batched_transpose|transpose_(NCHW|CNHW)|tensorTransform|convertTensor",
    re.IGNORECASE,
)


def _copying_kernels(events: Iterable[Any]) -> set[str]:
    """Return the kernels that torch launched to make a tensor contiguous in some layout."""
    names: set[str] = set()
    inside = [event for event in events if event.name == "aten::contiguous"]
    for event in inside:
        names.update(kernel.name for kernel in event.kernels)
        inside.extend(event.cpu_children)
    return names


def _is_on_gpu(event: Any) -> bool:
    return bool(event.device_type == torch.autograd.DeviceType.CUDA)  # type: ignore[attr-defined]


def _require_events(device: torch.device) -> None:
    """Raise LabError if the profiler sees no kernel of any call, rather than this call having none."""
    with torch.profiler.profile() as profile:
        torch.ones(1, device=device).add_(1)
        synchronize(device)
    if not any(map(_is_on_gpu, profile.events() or ())):
        raise LabError("it records nothing on this GPU")


def run(case: Mapping[str, Any], device: str) -> Result:
    """Profile a case, and return a result that holds only the kernels, and what they tell of the backend."""
    with prepare_case(Case.from_json(case), device) as prepared, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        op = operator(prepared.case.op)
        first_call(prepared)
        with torch.profiler.profile() as profile:
            for _ in range(CALLS):
                prepared.run()
            synchronize(prepared.device)
        times = defaultdict(list)
        events = profile.events() or ()
        copying = _copying_kernels(events)
        for event in filter(_is_on_gpu, events):
            times[event.name].append(event.time_range.elapsed_us())
        if not times:
            _require_events(prepared.device)
        converts = op.costs.bytes_moved is not None  # a solver's copies are part of its algorithm
        kernels = tuple(
            Kernel(
                name[:NAME_LIMIT],
                max(1, round(len(durations) / CALLS)),
                round(sum(durations) / CALLS, 2),
                converts and (name in copying or bool(_CONVERTS.search(name))),
            )
            for name, durations in times.items()
        )
        if kernels and op.backends.from_kernels:
            op.backends.from_kernels(prepared, kernels)
    return Result(prepared.case, "pass", prepared.backend, notes=tuple(prepared.notes), kernels=kernels)
