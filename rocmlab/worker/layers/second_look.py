"""Judging the repeats of a call that the watcher would pass over, where there is a reason to.

Each call is made a second time. A kernel that fails now and then gives two results, and both are judged. The
calls at a step that the lab suspects are judged too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from rocmlab.ops.aten.real_call import RealCall, map_tensors
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import MOST_UNCUT, Named, peak
from rocmlab.worker.recorder.calls import OperatorStep
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.recorder.watcher import Watcher

ROUNDOFFS = 8  # of the largest value: sums in another order explain a smaller difference between two results
MOST_JUDGED = 8  # pairs of results that differ, at one step
SUSPECT_S = 10.0  # for judging a suspect step's calls, besides the very one that the lab has named


def _differ(first: Any, second: Any) -> bool:
    """Return whether two results of one call differ by more than the order of a sum explains."""
    if not has_numbers(first) or torch.equal(first, second):
        return False
    if not torch.equal(first.isfinite(), second.isfinite()):
        return True
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return peak(first - second) > ROUNDOFFS * torch.finfo(first.dtype).eps * peak(first)


class SecondLook:
    """Makes calls through a watcher, and has those judged that give two results or that are suspected.

    A suspect is a function, its line and its module, and the turn of that step which is in doubt.
    """

    def __init__(self, watcher: Watcher, suspects: Sequence[Sequence[Any]]) -> None:
        self._watcher = watcher
        self._suspects = {tuple(suspect[:3]): suspect[3] for suspect in suspects}
        self._judged: Counter[int] = Counter()  # by step
        self._suspect_s = 0.0

    def handle(self, traits: Traits, args: Any, kwargs: Any, arguments: Named) -> Any:
        """Make a call that draws nothing, look at it again, and return its output."""
        watcher, real = self._watcher, self._with_inputs_kept(traits, arguments)
        output = watcher.handle(traits, args, kwargs)
        step = watcher.this_thread().step
        if real and step.last and step.last.traits is traits and step.last.is_readable:
            with suppress(Exception):  # no memory, or a failure that the program has not met
                self._look_again(step, real.with_output(output))
        return output

    def _with_inputs_kept(self, traits: Traits, arguments: Named) -> RealCall | None:
        """Return the call with copies of what it will overwrite, or None if it is not to be repeated."""
        if traits.unjudged or traits.lists or traits.outs or traits.returns_python_number:
            return None
        real = RealCall(traits, arguments, arguments)
        if not traits.writes:
            return real
        with suppress(RuntimeError):
            if (
                sum(t.numel() for t in tensors_in(arguments.get(name) for name in traits.writes))
                <= MOST_UNCUT
            ):
                return real.with_saved_inputs()
        return None

    def _look_again(self, step: OperatorStep, real: RealCall) -> None:
        traits, site = real.traits, step.site
        turn = self._suspects.get((traits.label, site.line, site.module))
        if turn and (self._suspect_s < SUSPECT_S or self._watcher.numbers[step.at] == turn):
            start = perf_counter()
            self._judge(step, real)
            self._suspect_s += perf_counter() - start
        if self._judged[step.number] >= MOST_JUDGED:
            return
        fresh = dict(real.before)
        for name in set(traits.writes) & fresh.keys():
            fresh[name] = map_tensors(fresh[name], torch.clone)
        call = traits.as_arguments(fresh)
        again = RealCall(traits, real.before, fresh, traits.run(*call.positional, **call.keywords))
        if any(map(_differ, real.results, again.results)):
            self._judged[step.number] += 1
            self._judge(step, real)
            self._judge(step, again)

    def _judge(self, step: OperatorStep, real: RealCall) -> None:
        inputs = filter(has_numbers, real.traits.tensors_read(real.before))
        if not any(math.isnan(peak(tensor)) for tensor in inputs):
            self._watcher.findings.judge(step.last, step, real, is_sound=True, is_suspect=True)
