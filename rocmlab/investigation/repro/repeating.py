"""Running many cases for one search, and how often a failure shows, with few starts where there is no fork.

A used worker may remember anything: a broken library, a compiled kernel, a variable that was read once. So it
is believed only while it says what a fresh one has said, and whatever is claimed is seen in a fresh one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from rocmlab.engine.launcher import work_clock
from rocmlab.engine.pool import Options, Pool
from rocmlab.investigation.repro.reproduce import FEW_RUNS, Rate, attempt, same_failure
from rocmlab.model.errors import DEVICE_ERROR
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

MOST_RUNS = 12  # those after the first few estimate the rate of an intermittent failure
SAMPLING_S = 3.0  # a slow case is sampled less

Run = Callable[[bool], Result]  # whether a used worker will do
Test = Callable[[Result], bool]


def is_fatal(result: Result) -> bool:
    """Whether such a failure usually ends its worker."""
    poisons = result.verdict == "error" and DEVICE_ERROR.search(result.message)
    return bool(poisons) or result.verdict in ("crash", "timeout")


class Repeater(AbstractContextManager["Repeater"]):
    """For the search about `result`. Its `with` block ends the interpreters that were started in vain."""

    def __init__(self, pool: Pool, machine: Machine, result: Result, reuse: bool = True) -> None:
        self.pool, self.machine, self.env = pool, machine, result.case.env
        self.reusing = reuse and not pool.forks and not result.depends_on

    def __exit__(self, *exception: object) -> None:
        self.expect(0)

    def expect(self, workers: int) -> None:
        """About this many more fresh workers are needed."""
        self.pool.expect(self.env, workers)

    def as_expected(self, run: Run, expected: Test) -> Result:
        """A used worker's result if it is the expected one, and else a fresh worker's."""
        if not self.reusing:
            return run(False)
        if expected(used := run(True)):
            return used
        fresh = run(False)
        self.reusing = fresh.verdict == used.verdict
        return fresh

    def sample(self, run: Run, fails: Test, later: int = 0) -> tuple[Result, Rate]:
        """The first failing result, or else a passing one, and how often it fails. `later` workers follow.

        While it is `reusing`, only the first run has a fresh worker. A failure may strike only some
        processes, so the caller must see it in a second one before it relies on the rate.
        """
        start, results = work_clock(), list[Result]()
        while True:
            used = self.reusing and bool(results)
            self.expect(later + (not used if self.reusing else max(1, FEW_RUNS - len(results))))
            result = run(used)
            if used and not same_failure(results[0], result, self.machine):
                self.reusing, start, results = False, work_clock(), results[:1]
                continue
            results.append(result)
            failed = [result for result in results if fails(result)]
            steady = len(failed) == len(results)
            self.reusing = self.reusing and steady
            late = work_clock() - start > (SAMPLING_S if steady or not failed else SAMPLING_S * 5)
            most = MOST_RUNS if not steady else 1 if self.reusing and is_fatal(result) else FEW_RUNS
            if late or len(results) >= most:
                return (failed or results)[0], Rate(len(failed), len(results))

    def confirm(self, result: Result, like: Result, options: Options, later: int = 0) -> tuple[Result, Rate]:
        """`sample` the case of `result`, for the same failure as `like`."""
        self.env = result.case.env
        return self.sample(
            lambda used: attempt(self.pool, self.machine, result.case, options, result.depends_on, used),
            lambda again: same_failure(like, again, self.machine),
            later,
        )
