"""Running the many cases of one search: shrinking a failure, or trying changes on it.

Where there is a fork, every case gets a fresh worker, which costs 20 ms. Without one, as on Windows, a fresh
worker costs an import of torch. There the runner starts those imports ahead of time, and lets cases share a
worker. But a used worker may remember anything: a broken library, a compiled kernel, a variable that was
read once. So it is believed only while it says what a fresh one has said, and whatever a search claims is
seen in a fresh one. If a shared worker turns out to have misled a search, that search starts again, with a
fresh worker for every case.

A search sees little of this. It is run by `conduct`, begins with `confirm`, and then asks:

    shrinking:        `probe` each smaller case; `confirm_again` the smallest, `confirm_passes` the others
    trying changes:   `run` each change, `time` one that passes, `note_success`; then `still_fails`
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import TypeVar

from rocmlab.engine.activity import doing
from rocmlab.engine.launcher import work_clock
from rocmlab.engine.plan import why_too_big
from rocmlab.engine.pool import Pool
from rocmlab.engine.workers import CaseOptions, result_of
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import DEVICE_ERROR
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

T = TypeVar("T")

FEW_RUNS = 4  # they tell a steady failure from an intermittent one
MOST_RUNS = 12  # those after the first few estimate the rate of an intermittent failure
SAMPLING_S = 3.0  # a slow case is sampled less
MISS = 0.02  # the accepted chance that an intermittent failure hides in every repeat
GONE_MISS = 0.001  # the accepted chance that an intermittent failure is taken to have gone by itself
MOST_REPEATS = 30
_UNSHARED_PROBES = 3  # the workers that are started ahead for probes that share none


class Purpose(Enum):
    """What a search is for. The value is how many fresh workers it needs at least, after its first."""

    SCRIPT = 0
    SHRINK = 2  # one for the smallest case, and one for the passing ones
    WORKAROUND = 3  # hardly any case has fewer changes to try


@dataclass(frozen=True)
class Rate:
    """How often a case failed."""

    failures: int
    runs: int

    @property
    def intermittent(self) -> bool:
        return 0 < self.failures < self.runs

    @property
    def repeats(self) -> int:
        """The number of passes in a row that shows that the failure is gone."""
        return min(MOST_REPEATS, self.runs_to_show(MISS)) if self.intermittent else 1

    def runs_to_show(self, miss: float) -> int:
        """Return in how many runs the failure shows, but for a chance of `miss`."""
        # Half a failure less: an overestimated rate would let a useless change pass.
        chance = (self.failures - 0.5) / self.runs
        return math.ceil(math.log(miss) / math.log(1 - chance))

    def __str__(self) -> str:
        return f"{self.failures} of {self.runs} {'run' if self.runs == 1 else 'runs'}"


@dataclass(frozen=True)
class Experiment:
    """A case as a search wants it run."""

    case: Case
    options: CaseOptions
    after: tuple[Case, ...] = ()  # the cases that its worker runs first
    amend: Callable[[Result], Result] = lambda result: result  # before the result is looked at


def is_fatal(result: Result) -> bool:
    """Return whether such a failure usually ends its worker."""
    if result.verdict == "error":
        return bool(DEVICE_ERROR.search(result.message))
    return result.verdict in ("crash", "timeout")


def start_workers_early(pool: Pool, env: Env, purpose: Purpose) -> None:
    """Begin the imports of torch that a search will need, so that they overlap with the pool's first one."""
    pool.start_ahead(env, 1 + purpose.value)


def run_alone(
    pool: Pool, machine: Machine, case: Case, options: CaseOptions, after: tuple[Case, ...] = ()
) -> Result:
    """Run `case` in a worker that has run nothing but the cases `after`, and return its result."""
    return _run(pool, machine, Experiment(case, options, after), shared=False)


def _run(pool: Pool, machine: Machine, experiment: Experiment, shared: bool) -> Result:
    """Run an experiment once. With `shared`, a used worker will do, unless the case needs earlier ones."""
    experiment.options.stop.check()
    if experiment.after and not why_too_big(experiment.case, machine):
        result = _run_with_history(pool, machine, experiment)
    else:
        options = replace(experiment.options, fresh=not shared, reuse=not pool.forks)
        result = pool.run(experiment.case, machine, options)
    return experiment.amend(result)


def _run_with_history(pool: Pool, machine: Machine, experiment: Experiment) -> Result:
    """Run the case in a worker that has run only the cases `after`."""
    case, options = experiment.case, experiment.options
    earlier = [other for other in experiment.after if not why_too_big(other, machine)]
    pool.hooks.before_run(options.stop)
    reply = pool.call(
        "execute.run_in_order",
        env=case.env,
        options=replace(options, timeout=options.timeout * 2),  # as long again for all the earlier ones
        cases=[other.to_json() for other in (*earlier, case)],
        device=machine.device,
        timed=options.timing,
        prelude=options.prelude,
    )
    result = replace(result_of(case, reply), log=reply.log)
    pool.tell_hooks(result, reply, machine)
    details = {name: value for name, value in result.details.items() if name != "gpu"}
    history = experiment.after if result.is_finding else ()
    return replace(result, machine=machine.name, depends_on=history, details=details)


class _Misled(Exception):
    """A fresh worker has contradicted what a search took from a shared one."""


@dataclass(frozen=True)
class _Confirmed:
    """The failure that a search is about, as it showed here."""

    experiment: Experiment
    result: Result
    rate: Rate


class SearchRunner:
    """Runs the cases of one search about `result`, in as few workers as is sound.

    `same_failure` tells whether its second result fails as its first does.
    """

    def __init__(
        self,
        pool: Pool,
        machine: Machine,
        result: Result,
        purpose: Purpose,
        same_failure: Callable[[Result, Result], bool],
    ) -> None:
        self.machine = machine
        self._pool, self._purpose, self._same_failure = pool, purpose, same_failure
        self._env = result.case.env  # of the workers that are started ahead
        # Whether cases may share a worker. It ends for good when a used worker disagrees with a fresh one.
        self._sharing = not pool.forks and not result.depends_on and purpose is not Purpose.SCRIPT
        self._begin()

    def _begin(self) -> None:
        """Forget all that belongs to one go at the search."""
        self._confirmed: _Confirmed | None = None
        self._provisional = False  # the failure counts as steady on the word of one process
        self._has_unchecked_success = False  # a change has worked since the failure was last seen
        self._workers_ahead = 1 + self._purpose.value  # how many fresh ones the rest of the search takes

    # For every search.

    def conduct(self, search: Callable[[], T]) -> T:
        """Call `search` and return its answer. If a shared worker misleads it, it is called once more."""
        (answer,) = self.conduct_lazily(lambda: [search()])
        return answer

    def conduct_lazily(self, search: Callable[[], Iterable[T]]) -> Generator[T]:
        """Yield what `search` yields, starting it again as `conduct` does."""
        try:
            with suppress(_Misled):
                yield from search()
                return
            self._sharing = False
            self._begin()
            yield from search()
        finally:
            self._start_ahead(0)  # this ends the workers that were started in vain

    def confirm(self, experiment: Experiment, fails: Callable[[Result], bool]) -> tuple[Result, Rate]:
        """Run the failure that the search is about several times.

        Return the first result that `fails`, or else a passing one, and how often it failed.
        """
        result, rate = self._sample(experiment, fails, workers_after=self._purpose.value)
        self._confirmed = _Confirmed(experiment, result, rate)
        self._provisional = self._sharing
        return result, rate

    @property
    def is_provisional(self) -> bool:
        """Whether the answers since `confirm` rest on a shared worker, so that a fresh one may differ."""
        return self._provisional

    # For shrinking.

    def probe(self, experiment: Experiment) -> Result:
        """Run a variant of the confirmed case as cheaply as possible, and return its result.

        If the failure is intermittent, a pass is repeated until it counts. Whatever the search then claims
        must go through `confirm_again` or `confirm_passes`.
        """
        assert self._confirmed
        if not self._provisional:
            next_probes = _UNSHARED_PROBES
        elif is_fatal(self._confirmed.result):
            next_probes = 1  # to replace the shared worker, which this probe may end
        else:
            next_probes = 0
        for _ in range(self._confirmed.rate.repeats):
            self._start_ahead(Purpose.SHRINK.value + next_probes)
            result = self._run(experiment, shared=self._provisional)
            if result.verdict != "pass":
                break
        if experiment.case.env != self._env and self._same_failure(self._confirmed.result, result):
            self._env = experiment.case.env  # the search goes on from this case
        return result

    @contextmanager
    def fresh_probes(self) -> Iterator[None]:
        """Give each probe of the block a fresh worker."""
        provisional, self._provisional = self._provisional, False
        try:
            yield
        finally:
            self._provisional = provisional

    def confirm_again(self, probe: Experiment) -> tuple[Result, Rate]:
        """Confirm the case that the probes have led to. Return its result and its rate, as `confirm` does.

        A probe may have had a shorter time limit, so the case is sampled with the options of `confirm`.
        """
        first = self._confirmed
        assert first
        experiment = replace(probe, options=first.experiment.options)
        if self._provisional:
            # If the shared worker no longer fails, it has healed or broken, and its answers were worthless.
            if not self._same_failure(first.result, self._run(probe, shared=True)):
                raise _Misled
        elif (experiment.case, experiment.after) == (first.experiment.case, first.experiment.after):
            return first.result, first.rate
        result, rate = self._sample(experiment, partial(self._same_failure, first.result), workers_after=1)
        if self._provisional and rate.failures < rate.runs:
            raise _Misled
        return result, rate

    def confirm_passes(self, experiments: Iterable[Experiment]) -> None:
        """Make sure that cases which passed as probes also pass in a worker that has seen no failure."""
        if not self._provisional:
            return
        for index, experiment in enumerate(experiments):
            if self._run(experiment, shared=index > 0).verdict != "pass":
                raise _Misled

    # For trying changes. What a library has read or chosen on its first call outlasts a change, so each
    # change gets a fresh worker. Without fork, that worker then times it and tries it on other cases.

    def foresee(self, changes: int, env: Env | None = None) -> None:
        """Take a hint that about this many `changes` are still to be run, with the case's variables or `env`.

        It affects only which workers are started ahead.
        """
        self._workers_ahead = changes
        if self._confirmed and not self._provisional:
            self._workers_ahead += 1  # for `still_fails`
        if env is not None:
            self._env = env

    def run(self, experiment: Experiment) -> Result:
        """Run a case in a fresh worker, and return its result.

        If the confirmed failure is intermittent, a pass is repeated until it counts.
        """
        repeats = self._confirmed.rate.repeats if self._confirmed else 1
        for repeats_left in reversed(range(repeats)):
            self._start_ahead(self._workers_ahead + repeats_left)
            result = self._run(experiment, shared=False)
            if result.verdict != "pass":
                break
        return result

    def time(self, experiment: Experiment) -> Result:
        """Return the result of a timed experiment, whose case has been judged with this change already."""
        if self.machine.kind != "cpu" and self.machine.profiles:
            self._start_ahead(self._workers_ahead)  # the profiler takes one more
        return self._run(experiment, shared=self._sharing)

    def holds(self, experiment: Experiment, expected: Callable[[Result], bool]) -> bool:
        """Run a case, and return whether its result is as `expected`. Only a fresh worker can say no."""
        if not self._sharing:
            return expected(self._run(experiment, shared=False))
        used = self._run(experiment, shared=True)
        if expected(used):
            return True
        fresh = self._run(experiment, shared=False)
        self._sharing = fresh.verdict == used.verdict
        return expected(fresh)

    def note_success(self, experiment: Experiment, can_undo: bool) -> None:
        """Note that the change of `experiment` has worked, which `still_fails` must then bear out.

        That takes no further worker if the failure returns where the change has passed, once it is undone.
        """
        if self._provisional and can_undo and not self._has_unchecked_success:
            assert self._confirmed
            undone = replace(experiment, options=replace(experiment.options, undo=True))
            if self._same_failure(self._confirmed.result, self._run(undone, shared=True)):
                return
        self._has_unchecked_success = True

    def still_fails(self, unchanged: Experiment) -> bool:
        """Return whether the failure has outlasted every change that has worked so far.

        Trials also fill the caches of compiled kernels, after which any change would seem to work.
        """
        if not self._has_unchecked_success:
            return True
        runs = FEW_RUNS
        if self._confirmed and self._confirmed.rate.intermittent:
            runs = min(self._confirmed.rate.runs_to_show(GONE_MISS), 2 * MOST_REPEATS)
        failed = []
        with doing("Checking that it still fails without a change"):
            for runs_left in range(runs, 0, -1):
                # One failure settles it, unless only one process has shown the failure to be steady.
                self._start_ahead(runs_left if self._provisional else 1)
                failed.append(self._run(unchanged, shared=False).verdict != "pass")
                if any(failed) and not self._provisional:
                    break
        if self._provisional and any(failed) and not all(failed):
            raise _Misled  # it is intermittent, so each change should have passed several times
        self._provisional = self._has_unchecked_success = False
        return any(failed)

    def _run(self, experiment: Experiment, shared: bool) -> Result:
        return _run(self._pool, self.machine, experiment, shared)

    def _start_ahead(self, workers: int) -> None:
        self._pool.start_ahead(self._env, workers)

    def _sample(
        self, experiment: Experiment, fails: Callable[[Result], bool], workers_after: int
    ) -> tuple[Result, Rate]:
        """Run a case until its rate is known. Return a result, a failing one if any, and the rate.

        While workers are shared, only the first run has a fresh one. A failure may strike only some
        processes, so such a rate holds only once the failure has been seen in a second one.
        """
        self._env = experiment.case.env
        start, results = work_clock(), list[Result]()
        while True:
            shared = self._sharing and bool(results)
            self._start_ahead(workers_after + self._workers_to_sample(len(results)))
            result = self._run(experiment, shared)
            if shared and not self._same_failure(results[0], result):
                self._sharing, start, results = False, work_clock(), results[:1]
                continue
            results.append(result)
            failed = list(filter(fails, results))
            rate = Rate(len(failed), len(results))
            if rate.failures < rate.runs:
                self._sharing = False
            seconds = 5 * SAMPLING_S if rate.intermittent else SAMPLING_S
            if rate.runs >= self._runs_wanted(rate, result) or work_clock() - start > seconds:
                return (failed or results)[0], rate

    def _workers_to_sample(self, runs_done: int) -> int:
        """Return how many fresh workers the rest of a sample will probably take."""
        if self._sharing:
            return 0 if runs_done else 1
        return max(1, FEW_RUNS - runs_done)

    def _runs_wanted(self, rate: Rate, last: Result) -> int:
        if rate.failures < rate.runs:
            return MOST_RUNS
        if self._sharing and is_fatal(last):
            return 1  # it has ended the worker that further runs would have shared
        return FEW_RUNS
