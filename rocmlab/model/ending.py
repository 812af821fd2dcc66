"""What the result of a program keeps in its `details`."""

from __future__ import annotations

from dataclasses import dataclass, fields

from rocmlab.model.result import Result


@dataclass(frozen=True)
class Ending:
    """How a program's run ended.

    With repeats, all but the counts are of the first run that failed, or else of the last.
    """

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
        """Return the ending that a result's details hold."""
        details = result.details
        stated = {field.name: details[field.name] for field in fields(cls) if field.name in details}
        return cls(**{"failures": int(result.is_finding), **stated})
