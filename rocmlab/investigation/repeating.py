"""Running many cases for one search, and how often a failure shows, with few starts where there is no fork.

A used worker may remember anything: a broken library, a compiled kernel, a variable that was read once. So it
is believed only while it says what a fresh one has said, and whatever is claimed is seen in a fresh one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from rocmlab.engine.pool import Options, Pool
from rocmlab.investigation.reproduce import FEW_RUNS, Rate, attempt, same_failure
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

MOST_RUNS = 12  # those after the first few estimate the rate of an intermittent failure
FRESH_RUNS = 2  # without fork; a failure may strike only some processes, and then every call in them
SAMPLING_S = 3.0  # a slow case is sampled less
FATAL = ("crash", "timeout")  # the verdicts that end their worker

Run = Callable[[bool], Result]  # whether a used worker will do
Test = Callable[[Result], bool]


class Repeater(AbstractContextManager["Repeater"]):
    """For the search about `result`. Its `with` block ends the interpreters that were started in vain."""

    def __init__(self, pool: Pool, machine: Machine, result: Result) -> None:
        self.pool, self.machine, self.env = pool, machine, result.case.env
        self.reusing = not pool.forks and not result.depends_on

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

    def sample(self, run: Run, fails: Test, fresh: int = FRESH_RUNS, later: int = 0) -> tuple[Result, Rate]:
        """The first failing result, or else a passing one, and how often it fails.

        Without fork, only the first `fresh` runs of a steady failure get new workers. `later` more follow.
        """
        start, results = time.monotonic(), list[Result]()
        while True:
            used = self.reusing and len(results) >= fresh
            self.expect(later + max(fresh - len(results), 0 if used else 1 if self.reusing else FRESH_RUNS))
            result = run(used)
            if used and not (fails(result) and same_failure(results[0], result, self.machine)):
                self.reusing, start, results = False, time.monotonic(), results[:fresh]
                continue
            results.append(result)
            failed = [result for result in results if fails(result)]
            steady = len(failed) == len(results)
            self.reusing = self.reusing and steady
            if not self.pool.forks and steady and len(results) <= fresh and result.verdict != "timeout":
                start = time.monotonic()  # that time went to starting them
                if len(results) == fresh and result.verdict in FATAL:
                    return results[0], Rate(fresh, fresh)
            late = time.monotonic() - start > (SAMPLING_S if steady or not failed else SAMPLING_S * 5)
            if late or len(results) >= (FEW_RUNS if steady else MOST_RUNS):
                return (failed or results)[0], Rate(len(failed), len(results))

    def confirm(
        self, result: Result, like: Result, options: Options, fresh: int = FRESH_RUNS, later: int = 0
    ) -> tuple[Result, Rate]:
        """`sample` the case of `result`, for the same failure as `like`."""
        self.env = result.case.env
        return self.sample(
            lambda used: attempt(self.pool, self.machine, result.case, options, result.depends_on, used),
            lambda again: same_failure(like, again, self.machine),
            fresh,
            later,
        )
