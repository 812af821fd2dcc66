"""Running one case: build it, call it, judge it, time it."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check, Result
from rocmlab.ops import operator
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import Trial
from rocmlab.worker import timing, waiting
from rocmlab.worker.serve import one_line

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|not enough memory")
_NO_KERNEL = re.compile(r"not implemented for '\w+'")
_KEPT_BYTES = 1 << 30  # an idle worker gives back cached GPU memory beyond this


def paste(source: str) -> None:
    """Run a workaround as if it followed `import torch`. Only the lab writes these; no run file does."""
    exec("import torch\n" + source, {"__name__": "workaround"})


@contextmanager
def prepared(case: Case, device: str) -> Iterator[Trial]:
    where = torch.device(device)
    with ExitStack() as cleanup:
        if where.type == "cuda":
            if (where.index or 0) >= torch.cuda.device_count() or not torch.cuda.is_available():
                raise LabError(f"with these variables torch has no device {device}")
            torch.cuda.set_device(where.index or 0)
        yield operator(case.op).trial(case, where, cleanup)


def _describe(check: Check) -> str:
    if check.ratio is None:
        return f"{check.name}: {check.note or 'failed'}"
    return f"{check.name} is off by {check.error:.2g}; rounding explains {check.budget:.2g}"


def _judged(trial: Trial, timed: bool) -> Result:
    case, first_us = trial.case, None
    for call in range(case.get("calls", 1)):
        trial.reset()
        timing.synchronize(trial.device)
        start = time.perf_counter()
        outputs = trial.call()
        timing.synchronize(trial.device)
        first_us = first_us or round((time.perf_counter() - start) * 1e6, 1)
        checks = tuple(trial.judge(outputs))
        del outputs
        failed = [check for check in checks if not check.passed]
        if failed:
            if call:
                trial.notes.append(f"The first {call} call(s) were right; call {call + 1} was not.")
            break
    latency = None
    if timed and trial.timed:
        with waiting.recorded(trial.details):
            latency = timing.measure(trial.call, trial.device, trial.bytes_moved, case.get("timer") == "loop")
    message = _describe(failed[0]) if failed else ""
    return Result(
        case, "wrong" if failed else "pass", "", checks, latency, message=message, first_us=first_us
    )


def _raised(case: Case, trial: Trial | None, error: Exception) -> Result:
    message = one_line(error)
    if isinstance(error, LabError):
        return Result(case, "unsupported", message=str(error))
    if _OUT_OF_MEMORY.search(message):
        return Result(case, "unsupported", message=f"too big for the free memory ({message})")
    verdict = "unsupported" if _NO_KERNEL.search(message) else trial and trial.excuse(error)
    if verdict == "pass":
        return Result(case, "pass", checks=(Check("refuses_nan", True, note=message),))
    traceback.print_exception(type(error), error, error.__traceback__)
    return Result(case, verdict or "error", message=message)


def run(case: Mapping[str, Any], device: str, timed: bool) -> Result:
    parsed, trial = Case.from_json(case), None
    try:
        with prepared(parsed, device) as trial:
            result = _judged(trial, timed)
    except Exception as error:
        result = _raised(parsed, trial, error)
    result = replace(result, threads=torch.get_num_threads())
    if trial:
        details = trial.details
        if trial.device.type == "cuda" and result.verdict != "error":
            details["gpu"] = torch.cuda.get_device_name(trial.device)
        result = replace(
            result, backend=trial.backend, notes=tuple(dict.fromkeys(trial.notes)), details=details
        )
        del trial
    if "gpu" in result.details and torch.cuda.memory_reserved() > _KEPT_BYTES:
        torch.cuda.empty_cache()
    return result
