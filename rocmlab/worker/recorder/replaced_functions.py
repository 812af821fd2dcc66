"""Functions of torch that a start-up hook has replaced, in a capture.

A replacement can fail, hang or be slow before it reaches any kernel. So torch's own function is first run
only as far as its kernel, to learn the call. Then the replacement counts in the journal as that call.
"""

from __future__ import annotations

import functools
import inspect
import sys
from operator import attrgetter
from time import perf_counter
from typing import Any, Callable

from rocmlab.ops import operators
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import RankedReader
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.ranked_calls import CaseRecorder


class _ReachedKernel(Exception):
    """Carries a call's traits, arguments and keywords out of the dispatcher, in place of running it."""


def _stop_at_kernel(traits: Traits, args: Any, kwargs: Any, copies: Any) -> Any:
    """End the trial run at this call, with the program's own tensors in place of torch's copies of them."""
    sources = {id(copy): source for copy, source in copies}
    raise _ReachedKernel(traits, tuple(sources.get(id(value), value) for value in args), kwargs)


def _kernel_call(cases: CaseRecorder, builtin: Callable[[], Any]) -> tuple[Any, ...] | None:
    """Return the ranked call that torch's own function would make, or None if it makes none."""
    cases.thread.stand_in = _stop_at_kernel
    try:
        builtin()
    except _ReachedKernel as reached:
        return reached.args
    except Exception:  # bad arguments are the replacement's to refuse
        pass
    finally:
        cases.thread.stand_in = None
    return None


def _run_as_call(
    cases: CaseRecorder, replacement: Callable[[], Any], traits: Traits, args: Any, kwargs: Any
) -> Any:
    """Run a replacement, and count it, time it and mark it in flight as this call."""
    watcher, numbers, call = cases.watcher, cases.watcher.numbers, None
    # This runs above the mode, which would take the measuring for the program's own calls.
    with torch._C._DisableTorchDispatch():
        if ranked := cases.read(traits, args, kwargs):
            forward, key = cases.enter(ranked, traits, args, kwargs), watcher.signature(traits, args, kwargs)
            call = watcher.call_in_case(key, forward.part, traits, args, kwargs)
    if ranked is None or call is None or watcher.is_at_limit:
        return replacement()
    step = watcher.add_step(traits, *watcher.sites.now())
    with watcher.outer_slot(step) as slot:
        count = numbers[call.at] = numbers[call.at] + 1
        if count == 1:
            watcher.findings.introduce(call, step, traits.by_name(args, kwargs), is_measured=False)
        numbers[slot + journal.CALL], numbers[slot + journal.DOING] = call.number, journal.CALLING
        # The calls that it makes are part of it, and no cases themselves.
        cases.thread.stand_in = lambda traits, args, kwargs, copies: watcher.handle(traits, args, kwargs)
        start = perf_counter() - watcher.own_s
        try:
            output = replacement()
            watcher.add_time(call, count, max(0.0, perf_counter() - watcher.own_s - start))
            return output
        except Exception as error:
            with torch._C._DisableTorchDispatch():
                watcher.report_error(call, traits, args, kwargs, error, waited=True)
                cases.keep_failed(ranked, forward)
            raise
        finally:
            cases.thread.stand_in = None


def _wrap(cases: CaseRecorder, path: str, builtin: Callable[..., Any]) -> None:
    """Wrap the replacement that stands at this path below `torch`."""
    module, _, name = path.rpartition(".")
    owner = attrgetter(module)(torch) if module else sys.modules["torch"]
    replacement, is_compiling = getattr(owner, name), torch.compiler.is_compiling

    @functools.wraps(replacement)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not cases.is_open or cases.thread.stand_in or cases.watcher.is_at_limit:
            return replacement(*args, **kwargs)
        work = functools.partial(replacement, *args, **kwargs)
        call = _kernel_call(cases, functools.partial(builtin, *args, **kwargs))
        return _run_as_call(cases, work, *call) if call else work()

    watched.__prepare_scriptable__ = lambda: replacement  # type: ignore[attr-defined]
    setattr(owner, name, watched)


def watch_replaced_functions(cases: CaseRecorder) -> None:
    """Wrap each function of a ranked operator that is no longer torch's own."""
    builtins: dict[str, str] = {}
    for op in operators().values():
        for reader in op.reads.values():
            if isinstance(reader, RankedReader):
                builtins.update(reader.builtins)
    for path, builtin in builtins.items():
        if not inspect.isbuiltin(attrgetter(path)(torch)):
            _wrap(cases, path, attrgetter(builtin)(torch))
