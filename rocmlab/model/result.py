"""What running a case gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rocmlab.model.case import Case

FINDINGS = ("wrong", "error", "crash", "timeout")
VERDICTS = ("pass", *FINDINGS, "unsupported")
SHOWN = ("pass", *FINDINGS, "minor", "unsupported", "not judged")  # the verdicts as readers see them

# Keys of `Result.details` that several rooms use. `details.py` says what each means.
IN_SEARCH = "in_search"
NOT_RUN = "not_run"
FILES_DIFFER = "files_differ"
UNTESTED = "untested"
UNFINISHED = "unfinished"
BAD_START = "bad_start"


@dataclass(frozen=True)
class Check:
    """One property of the outputs. A numeric check gives the element that is furthest over its budget."""

    name: str
    passed: bool
    error: float | None = None
    budget: float | None = None
    note: str = ""
    minor: bool = False  # it fails, but by no more than the call's narrowest dtype rounds anyway
    # What a repro script needs to repeat the check:
    at: tuple[int, ...] | None = None  # the index of that element
    ceiling: float | None = None  # the largest budget of any element, less its last place
    form: tuple[Any, ...] | None = None  # the right dtype and sizes, if the output has others

    @property
    def ratio(self) -> float | None:
        """The error over the budget, which fails above 1. None for a check that is only yes or no."""
        return self.error / self.budget if self.error is not None and self.budget else None

    @property
    def complaint(self) -> str:
        """What is wrong, in one line."""
        if self.ratio is None:
            return f"{self.name}: {self.note or 'failed'}"
        return f"{self.name} is off by {self.error:.2g}; rounding explains {self.budget:.2g}"


def leading_check(checks: Sequence[Check]) -> Check:
    """Return the check that a result is reported by: the first serious failure, else the first failure."""
    return min(checks, key=lambda check: (check.passed, check.minor))


@dataclass(frozen=True)
class Latency:
    """The time of warm calls, in microseconds. The spread is the interquartile range."""

    median_us: float
    spread_us: float = 0.0
    samples_us: tuple[float, ...] = ()
    clock: str = "wall"
    bandwidth_gbps: float | None = None
    copy_gbps: float | None = None


@dataclass(frozen=True)
class Kernel:
    """A GPU kernel of one call. `converts` marks one that only copies a tensor to another layout."""

    name: str
    count: int
    total_us: float
    converts: bool = False


@dataclass(frozen=True)
class Known:
    """A fault that `data/faults.toml` lists."""

    id: str
    title: str
    scope: str  # where it occurs, as in "on every GPU"
    sources: tuple[str, ...] = ()  # the upstream threads; none if no report was found

    def __str__(self) -> str:
        if self.sources:
            return f"known upstream, {self.scope}"
        return f"known to happen {self.scope}, though we found no public report"


@dataclass(frozen=True)
class Result:
    """What running a case gave. Its fields' names are keys of a run file."""

    case: Case
    verdict: str
    backend: str = ""
    checks: tuple[Check, ...] = ()
    latency: Latency | None = None
    log: str = ""  # all that the process printed during this case, native libraries included
    message: str = ""  # one line: the exception, the signal, the worst check, or why it is unsupported
    notes: tuple[str, ...] = ()
    first_us: float | None = None  # the first call, with any compilation or kernel search
    kernels: tuple[Kernel, ...] = ()
    threads: int | None = None
    machine: str = ""  # the name of one of the run's machines
    depends_on: tuple[Case, ...] = ()  # set when the case fails only after these have run
    details: Mapping[str, Any] = field(default_factory=dict)  # its keys are those of `ResultDetails`
    impact: str = ""  # of a `wrong` result: serious or minor, or empty if it was not rated
    known: Known | None = None
    # Why an `unsupported` case ran, or could have, and got no verdict: `method` if the judge has no way to
    # tell right from wrong for it, `own error` if rocmlab's own code failed.
    unjudged: str = ""
    limit_s: float | None = None  # of a call's `timeout`: the time limit that it missed

    @classmethod
    def of_checks(cls, case: Case, checks: Sequence[Check]) -> Result:
        """Return the result, `pass` or `wrong`, that these checks amount to."""
        failed = [check for check in checks if not check.passed]
        if not failed:
            return cls(case, "pass", checks=tuple(checks))
        impact = "minor" if all(check.minor for check in failed) else "serious"
        return cls(
            case, "wrong", checks=tuple(checks), message=leading_check(checks).complaint, impact=impact
        )

    @property
    def is_finding(self) -> bool:
        return self.verdict in FINDINGS

    @property
    def is_serious(self) -> bool:
        """Whether it is a finding that is not known to be minor. An error, a crash and a hang always are."""
        return self.is_finding and not (self.verdict == "wrong" and self.impact == "minor")

    @property
    def is_minor(self) -> bool:
        return self.is_finding and not self.is_serious

    @property
    def is_unjudged(self) -> bool:
        """Whether the case ran, or could have, and got no verdict."""
        return self.verdict == "unsupported" and bool(self.unjudged)

    @property
    def is_own_error(self) -> bool:
        """Whether rocmlab's own code failed on the case."""
        return self.is_unjudged and self.unjudged == "own error"

    @property
    def shown(self) -> str:
        """The verdict as readers see it: one of SHOWN."""
        if self.is_minor:
            return "minor"
        return "not judged" if self.is_unjudged else self.verdict

    @property
    def failed_checks(self) -> tuple[str, ...]:
        return tuple(check.name for check in self.checks if not check.passed)

    @property
    def ratio(self) -> float | None:
        """The largest error over budget among the numeric checks."""
        return max((check.ratio for check in self.checks if check.ratio is not None), default=None)
