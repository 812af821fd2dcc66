"""What the result of a program keeps in its `details`."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from rocmlab.model.result import Result


@dataclass(frozen=True)
class Ending:
    """With repeats, all but the counts are of the first run that failed, or else of the last."""

    status: int | None = None  # None if rocmlab stopped it
    seconds: float | None = None
    peak_bytes: int | None = None  # resident, of its largest process
    gpu_peak_bytes: int | None = None  # of tensors; None unless it used a GPU and Python got to exit
    runs: int = 1
    failures: int = 0
    stdout: str = ""
    digest: str = ""  # of the script's text

    @classmethod
    def of(cls, result: Result) -> Ending:
        """A run file may hold anything."""
        kept = {}
        for field in fields(cls):
            value = result.details.get(field.name)
            if field.type == "str":
                fits = isinstance(value, str)
            else:
                number = isinstance(value, int) or (field.name == "seconds" and isinstance(value, float))
                least = {"status": -(2**63), "runs": 1}.get(field.name, 0)
                fits = number and least <= value < 2**63 and math.isfinite(value)  # type: ignore[operator,arg-type]
            if fits:
                kept[field.name] = value
        return cls(**{"failures": int(result.is_finding), **kept})  # type: ignore[arg-type]
