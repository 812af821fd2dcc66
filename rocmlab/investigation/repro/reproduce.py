"""Running a failure again in a fresh worker, and telling whether two failures are the same one."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocmlab.diagnosis.findings import Finding
from rocmlab.engine.plan import too_big
from rocmlab.engine.pool import Options, Pool
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.model.case import Case
from rocmlab.model.codec import decode_result
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result, leading
from rocmlab.ops.core.causes import by_check, cause_of

FEW_RUNS = 4  # they tell a steady failure from an intermittent one
MISS = 0.02  # the accepted chance that an intermittent failure hides in every repeat
MOST_REPEATS = 30


def attempt(
    pool: Pool, machine: Machine, case: Case, options: Options, after: Sequence[Case] = (), used: bool = False
) -> Result:
    """Run `case` in a worker that has run only the cases `after`. If there are none, a `used` one may do."""
    options.stop.check()
    if not after or too_big(case, machine):
        return pool.run(case, machine, replace(options, fresh=not used, reuse=not pool.forks))
    cases = [*(earlier for earlier in after if not too_big(earlier, machine)), case]
    reply = pool.call(
        "sequence.run",
        env=case.env,
        options=replace(options, timeout=options.timeout * 2),  # as long again for all the earlier ones
        cases=[one.to_json() for one in cases],
        device=machine.device,
        timed=options.timing,
        prelude=options.prelude,
    )
    result = (
        Result(case, reply.failure, message=reply.message) if reply.failure else decode_result(reply.value)
    )
    details = {name: value for name, value in result.details.items() if name != "gpu"}
    history = tuple(after) if result.is_finding else ()
    return replace(result, log=reply.log, machine=machine.name, depends_on=history, details=details)


def diagnoses(result: Result, machine: Machine) -> tuple[Finding, ...]:
    diagnosis = diagnosis_of(result, machine)
    return diagnosis.findings if diagnosis else ()


def _cause(result: Result, machine: Machine) -> str:
    certain = (f.id for f in diagnoses(result, machine) if f.confidence == "high" and f.severity == "error")
    return next(certain, "")


def wording(message: str) -> str:
    """A message without its sizes, addresses and dtypes, which change as a case shrinks."""
    return re.sub(r"0x[0-9a-fA-F]+|\d+(\W+\d+)*|\b(Half|BFloat16|Float|Double)\b", "#", message)


def _same_check(first: Result, second: Result) -> bool:
    """Small inputs often meet a library's known imprecision, so its cause must be the same too."""
    name = leading(first.checks).name
    untold = "explained" not in first.details and first.case == second.case  # as in an older run file
    causes = {(str(by_check(one).get(name)), cause_of(one)) for one in (first, second)}
    return name in second.failed_checks and (untold or len(causes) == 1)


def same_failure(first: Result, second: Result, machine: Machine) -> bool:
    """The same check, signal, exception or diagnosis."""
    if first.verdict != second.verdict:
        return False
    if first.verdict == "wrong":
        if first.impact == "serious" and second.impact == "minor":
            return False
        return not first.checks or _same_check(first, second)
    if first.verdict == "timeout":
        return True
    if first.verdict == "crash" and first.message != second.message:
        return False
    return wording(first.message) == wording(second.message) and _cause(first, machine) == _cause(
        second, machine
    )


@dataclass(frozen=True)
class Rate:
    failures: int
    runs: int

    @property
    def intermittent(self) -> bool:
        return 0 < self.failures < self.runs

    @property
    def repeats(self) -> int:
        """How many passes in a row show that the failure is gone."""
        return min(MOST_REPEATS, self.runs_to_show(MISS)) if self.intermittent else 1

    def runs_to_show(self, miss: float) -> int:
        """In how many runs the failure shows, but for a chance of `miss`."""
        # Half a failure less: an overestimated rate would let a useless change pass.
        chance = (self.failures - 0.5) / self.runs
        return math.ceil(math.log(miss) / math.log(1 - chance))

    def __str__(self) -> str:
        return f"{self.failures} of {self.runs} run{'s' * (self.runs != 1)}"


def time_limit(result: Result, timeout: float) -> float:
    """A timeout is only the same failure under the limit that it missed."""
    missed = re.search(r"after (\d+(?:\.\d+)?) s\b", result.message) if result.verdict == "timeout" else None
    return min(timeout, float(missed[1]) or timeout) if missed else timeout
