"""Running one case: build it, call it, judge it, time it."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from inspect import isbuiltin
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import DEVICE_ERROR, OUT_OF_MEMORY, LabError, one_line
from rocmlab.model.result import NOT_RUN, Check, Latency, Result
from rocmlab.ops import operator
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import CallFailed, PreparedCall, Tensors
from rocmlab.worker import miopen_search, timing
from rocmlab.worker.describe import gpu_count

_NO_KERNEL = re.compile(r"not implemented for '\w+'|Could not run '[\w:.]+' with arguments from")
# An idle worker gives back its cached GPU memory if that is more than this, or than this share of the free.
_KEPT_BYTES, _KEPT_SHARE = 1 << 30, 1 / 16


def paste(source: str) -> None:
    """Run a workaround as if it followed `import torch`. Only the lab writes these; no run file does."""
    exec("import torch\n" + source, {"__name__": "workaround"})


def device_works(device: str) -> bool:
    """Return whether the device still computes. A GPU that has faulted raises on every later call."""
    return bool((torch.ones(2, device=device) * 2).sum() == 4)


class _NoDevice(LabError):
    """The case's variables hide the GPU."""


class _OwnError(Exception):
    """rocmlab's own code failed, which says nothing of torch."""


@contextmanager
def _own_work(doing: str) -> Iterator[None]:
    """Blame an exception of the block on rocmlab.

    Only the device's refusal to take or return a tensor, and a call that the judge makes, are torch's.
    """
    try:
        yield
    except (LabError, Unjudged):
        raise
    except Exception as error:
        message = one_line(error)
        if OUT_OF_MEMORY.search(message) or DEVICE_ERROR.search(message) or isinstance(error, CallFailed):
            raise
        raise _OwnError(f"rocmlab's own error while {doing}, please report it: {message}") from error


@contextmanager
def prepare_case(case: Case, device: str) -> Iterator[PreparedCall]:
    """Give a `with` block a case's prepared call: its inputs on `device`, with its settings in force."""
    where = torch.device(device)
    with _own_work("loading the operator"):
        op = operator(case.op)
    with ExitStack() as cleanup:
        if where.type == "cuda":
            if (where.index or 0) >= gpu_count():
                raise _NoDevice(f"with these variables torch has no device {device}")
            torch.cuda.set_device(where.index or 0)
        with _own_work("building the inputs"):
            prepared = op.prepare(case, op.call_of(case), where, cleanup)
        yield prepared


def _spying_on_backend(prepared: PreparedCall, note_backend: Any) -> AbstractContextManager[Any]:
    """Return a mode that shows `note_backend` the arguments which reach torch's own function.

    A pasted workaround picks its own tensors and switches, and so the backend, which sets the budget.
    """
    name, prepared.backend = prepared.call.function.rpartition(".")[2], "tensor operations"

    class BackendSpy(torch.overrides.TorchFunctionMode):
        """Notes the backend of each call that reaches the operator's function."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "") == name:
                note_backend(prepared, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    return BackendSpy()


def first_call(prepared: PreparedCall) -> tuple[Tensors, float]:
    """Make the call for the first time. Return its outputs, and the microseconds that it took."""
    op, watching = operator(prepared.case.op), nullcontext()
    prepared.reset()
    if op.backends.from_arguments and op.backends.is_builtin and not isbuiltin(prepared.function):
        watching = _spying_on_backend(prepared, op.backends.from_arguments)  # type: ignore[assignment]
    elif op.backends.from_arguments:
        args, kwargs = prepared.arguments()
        op.backends.from_arguments(prepared, *args, **kwargs)
    timing.synchronize(prepared.device)
    start = time.perf_counter()
    with miopen_search.announcing(prepared.case.get("function", op.name), prepared.device):
        with watching:
            results = prepared.run()
        timing.synchronize(prepared.device)
    return results, round((time.perf_counter() - start) * 1e6, 1)


def _latency(prepared: PreparedCall) -> Latency | None:
    """Time a call, or return None if there is no memory for that. The verdict does not depend on it."""
    bytes_moved, loop = operator(prepared.case.op).costs.bytes_moved, prepared.case.get("timer") == "loop"
    try:
        with timing.recording_load(prepared.details):
            return timing.measure(
                prepared.run, prepared.device, bytes_moved(prepared) if bytes_moved else None, loop
            )
    except (RuntimeError, MemoryError) as error:
        if not OUT_OF_MEMORY.search(one_line(error)):
            raise
    prepared.notes.append("It was judged, but there was not enough free memory to time it.")
    return None


def _judge_and_time(prepared: PreparedCall, timed: bool) -> Result:
    """Make the case's calls until one is wrong, and return the result."""
    case, op = prepared.case, operator(prepared.case.op)
    results, first_us = first_call(prepared)
    for call in range(case.get("calls", 1)):
        if call:
            prepared.reset()
            results = prepared.run()
            timing.synchronize(prepared.device)
        with _own_work("judging"):
            checks = tuple(op.judge(prepared, results))
        results = {}
        if not all(check.passed for check in checks):
            if call:
                prepared.notes.append(f"The first {call} call(s) were right; call {call + 1} was not.")
            break
    latency = _latency(prepared) if timed and prepared.timed else None
    return replace(Result.of_checks(case, checks), latency=latency, first_us=first_us)


def _refuses_nan(prepared: PreparedCall, error: Exception) -> bool:
    """Return whether an exception is the operator's right refusal of an input that is not finite."""
    pattern = operator(prepared.case.op).errors.nan_refusal
    return (
        bool(pattern and re.search(pattern, str(error)))
        and not prepared.input_before("input").isfinite().all()
    )


def _result_of_error(case: Case, prepared: PreparedCall | None, error: Exception) -> Result:
    """Return the result that an exception amounts to. Only one that is torch's fault is an `error`."""
    error = error.args[0] if isinstance(error, CallFailed) else error
    message = one_line(error)
    if isinstance(error, LabError):
        details = {NOT_RUN: True} if isinstance(error, _NoDevice) else {}
        return Result(case, "unsupported", message=str(error), details=details)
    if isinstance(error, Unjudged):
        return Result(case, "unsupported", message=str(error), unjudged="method")
    if OUT_OF_MEMORY.search(message):
        return Result(
            case, "unsupported", message=f"too big for the free memory ({message})", details={NOT_RUN: True}
        )
    if not isinstance(error, _OwnError):
        if _NO_KERNEL.search(message):
            return Result(case, "unsupported", message=message)
        if prepared and (excuse := operator(case.op).errors.unsupported_reason(prepared, error)):
            return Result(case, "unsupported", message=excuse)
        if prepared and _refuses_nan(prepared, error):
            return Result(case, "pass", checks=(Check("refuses_nan", True, note=message),))
    traceback.print_exception(type(error), error, error.__traceback__)
    if isinstance(error, _OwnError):
        return Result(case, "unsupported", message=str(error), unjudged="own error")
    return Result(case, "error", message=message)


def run(case: Mapping[str, Any], device: str, timed: bool) -> Result:
    """Run a case that came as JSON, and return its result. No exception of the call's escapes."""
    parsed, prepared = Case.from_json(case), None
    try:
        with prepare_case(parsed, device) as prepared:
            result = _judge_and_time(prepared, timed)
    except Exception as error:
        result = _result_of_error(parsed, prepared, error)
    result = replace(result, threads=torch.get_num_threads())
    if prepared:
        details = {**result.details, **prepared.details}
        if prepared.device.type == "cuda" and result.verdict != "error":
            details["gpu"] = torch.cuda.get_device_name(prepared.device)
        result = replace(
            result, backend=prepared.backend, notes=tuple(dict.fromkeys(prepared.notes)), details=details
        )
        del prepared
    if "gpu" in result.details:
        _release_cached_memory()
    return result


def _release_cached_memory() -> None:
    if torch.cuda.memory_reserved() > min(_KEPT_BYTES, _KEPT_SHARE * timing.free_bytes()):
        torch.cuda.empty_cache()


def run_in_order(cases: Sequence[Mapping[str, Any]], device: str, timed: bool, prelude: str) -> Result:
    """Run the cases in this one process, for a fault that needs their history, and return the last result."""
    paste(prelude)
    for case in cases[:-1]:
        run(case, device, timed=False)
    return run(cases[-1], device, timed)
