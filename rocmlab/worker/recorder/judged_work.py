"""A `Work` in the forms that the recorder needs: as a call whose NaNs are followed, and as one to judge."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from threading import get_ident

from rocmlab.model.case import Case
from rocmlab.model.result import Result
from rocmlab.ops.aten.real_call import RealCall
from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.real_calls import dtype_of, peak
from rocmlab.ops.core.work import Tensors, Work
from rocmlab.worker.recorder.judging import Judgement, judgement_after
from rocmlab.worker.recorder.nonfinite import has_numbers, largest

threads_at_own_work: set[int] = set()  # what they launch is rocmlab's, and is not recorded


@contextmanager
def own_work() -> Iterator[None]:
    """Hide what this thread does in the block from the recorder, and from every dispatch mode."""
    thread = get_ident()
    is_outermost = thread not in threads_at_own_work
    threads_at_own_work.add(thread)
    try:
        with import_module("torch.utils._python_dispatch")._disable_current_modes():
            yield
    finally:
        if is_outermost:
            threads_at_own_work.discard(thread)


class WorkTraits(Traits):
    """The traits of work of one kind and label. Nothing is known of its arithmetic."""

    def __init__(self, work: Work) -> None:
        self.kind, self.label, self.owner = work.kind, work.label, work.owner
        self.name, self.stem, self.is_aten, self.is_collective = work.label, "", False, False
        self.writes, self.outs = ["written"], ["written"]
        self._classify(set())
        self.lists, self.unjudged = False, ""


@dataclass(frozen=True)
class WorkCall(RealCall):
    """Finished work as a call. It is never `whole`, since it has no copies of what the work overwrote."""

    work: Work = field(default=None)  # type: ignore[assignment]
    named_results: Tensors = field(default_factory=dict)


def case_of(work: Work) -> Case:
    """Return the case that stands for the work in a run. It names the work, and cannot be run."""
    floating = [tensor for tensor in work.read if has_numbers(tensor)]
    narrowest = min(floating, key=lambda tensor: tensor.dtype.itemsize, default=None)
    return Case(
        "aten", {"function": work.label, **({} if narrowest is None else {"dtype": dtype_of(narrowest)})}
    )


def judge_work(work: Work, results: Tensors) -> Judgement:
    """Judge finished work against its reference. The result's case is a blank, and no error gets out."""
    try:
        with own_work():
            reference = work.reference()
            if not (checks := work.checks(results, reference)):
                raise Unjudged("it returns no numbers")
            peaks = [peak(true) for true in reference.true.values() if has_numbers(true)]
    except Exception as error:
        return judgement_after(error)
    result = replace(Result.of_checks(Case("aten", {}), checks), backend=work.kind, notes=tuple(work.notes))
    return Judgement(result, reference.whole, largest(peaks) if peaks else math.nan)
