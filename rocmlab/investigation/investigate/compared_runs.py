"""What comparing whole runs has shown, and the runs that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rocmlab.investigation.analysis.layer_comparison import FLOAT32, LayerComparison, Parting
from rocmlab.investigation.investigate.runs import WatchedRuns
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.layer_trace import LayerTrace

COARSE, PARTS = "coarse", "parts"  # how a culprit of a comparison has failed


@dataclass(frozen=True)
class ComparedRuns:
    """The comparisons of an investigation, and the layer trace that they began with."""

    trace: LayerTrace  # of the program as it is, or with the fixes of its faulty calls
    comparisons: tuple[LayerComparison, ...] = ()
    with_fix: LayerComparison | None = None  # of the program with a part in float32, against float32
    gaps: tuple[str, ...] = ()  # why a comparison could not be made, each as a clause


def culprit_of(parting: Parting, comparison: LayerComparison, **facts: Any) -> Culprit:
    """Return the call at which two runs part as a culprit, with what the answer says of it as its facts."""
    tensor, step = parting.tensor, parting.tensor.step
    known = {
        "against": comparison.kind,
        "other": comparison.other,
        "dtype": tensor.dtype,
        "role": step.role,
        "inputs_differ": min(parting.fed, 2),
        "output_differs": min(parting.difference, 2),
        "result_differs": max(parting.results.values(), default=0.0),
        "turn": tensor.turn,
    }
    facts = known | facts
    how = COARSE if comparison.kind == FLOAT32 else PARTS
    return Culprit(how, step.name, step.function, step.site, step.backward, passes=tensor.turn, facts=facts)


@contextmanager
def unjudged(runs: WatchedRuns) -> Iterator[None]:
    """Have the block's runs only traced, which is quicker. They show what the program should have given."""
    judges = runs.recorder.judges
    runs.recorder = replace(runs.recorder, judges=False)
    try:
        yield
    finally:
        runs.recorder = replace(runs.recorder, judges=judges)
