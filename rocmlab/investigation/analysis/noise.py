"""Whether two timings of one case differ by more than two processes on one machine do."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace

from rocmlab.model.result import Latency, Result

# The slower side's best plausible time must exceed the faster side's worst by this much.
GAP = 1.25
# With the host in the timing, placement and clock speed alone move a median by a third.
HOST_RATIO = 1.5
# With several threads, so do the cores that they land on and the cache lines that they share.
THREADED_RATIO = 2.0
# Waiting for the CPU for more than this share of the sampled time makes the median meaningless.
BUSY_SHARE = 0.1
SLICE_US = 1000.0  # a call shorter than the scheduler's time slice was not interrupted
# Other programs also evict the caches and take memory bandwidth, which slows even an uninterrupted call:
# the best of many samples by less, and the best of a few by more.
MANY_SAMPLES, CROWDED_MANY = 30, 1.3
FEW_SAMPLES, CROWDED_FEW = 5, 2.5
DOUBLING = 2.0  # two timings are called the same only if the noise cannot hide this
KERNEL_SHARE = 0.7  # a GPU call with less of its time in kernels is bound by launches
# Launch overhead drifts between processes by as much as itself, but it stays this small.
DRIFT_US, DRIFT_PER_LAUNCH_US = 400.0, 10.0
UNTRACED_RATIO = 1.8  # for a short GPU call with no kernel times: one such took 150 to 255 us on an H100
KERNEL_FLOOR_US = 5.0  # the profiler's figure for a tiny kernel moves by a few microseconds


@dataclass(frozen=True)
class Timing:
    """The times of one case in two runs, and whether they really differ."""

    before_us: float
    after_us: float
    basis: str  # latency, kernel time, or on a busy CPU the best call
    change: str  # slower, faster, same, or noisy: the noise could hide a doubling

    @property
    def ratio(self) -> float:
        """The later time over the earlier one."""
        return self.after_us / self.before_us


@dataclass(frozen=True)
class _TimingBounds:
    """One result's timing. `low` and `high` bound what a repeat on an idle machine would give."""

    median: float
    best: float
    low: float
    high: float
    kernels: float
    launch_bound: bool  # true on a CPU too: the host sets the time
    busy: bool
    threaded: bool
    pace: tuple[float, ...]  # a fixed loop's time, before and after the samples


def _bounds_of(result: Result, latency: Latency) -> _TimingBounds:
    median = latency.median_us
    samples = [sample for sample in latency.samples_us if 0 < sample < math.inf]
    low, high = median - latency.spread_us / 2, median + latency.spread_us / 2
    if len(samples) > 1:
        low, _, high = statistics.quantiles(samples, method="inclusive")
    kernels = sum(kernel.total_us for kernel in result.kernels)
    waited = result.details.get("cpu_wait_us") or 0
    on_host = kernels < KERNEL_SHARE * median
    busy = on_host and waited > BUSY_SHARE * sum(samples) > 0
    if busy:
        high = min(samples)
        uninterrupted = sum(sample < SLICE_US for sample in samples)
        unhindered = (sum(samples) - waited) / len(samples)
        low = high if uninterrupted >= FEW_SAMPLES else min(high, unhindered)
        low /= CROWDED_MANY if uninterrupted >= MANY_SAMPLES else CROWDED_FEW
    if kernels and on_host:
        launches = sum(kernel.count for kernel in result.kernels)
        low = max(kernels, low - DRIFT_US - DRIFT_PER_LAUNCH_US * launches)
    pace = tuple(result.details.get("cpu_pace_us") or ())
    threaded = (result.threads or 1) > 1
    return _TimingBounds(
        median, min(samples, default=median), low, high, kernels, on_host, busy, threaded, pace
    )


def _cpu_slowdown(slow: _TimingBounds, fast: _TimingBounds) -> float:
    """Return how much slower the CPU itself ran for `slow`.

    On a virtual machine that can nearly double a time.
    """
    if not (slow.launch_bound and slow.pace and fast.pace):
        return 1.0
    return max(1.0, statistics.fmean(slow.pace) / min(fast.pace))


def _is_slower(slow: _TimingBounds, fast: _TimingBounds, gpu: bool) -> bool:
    """Return whether `slow` took longer than `fast` by more than noise explains."""
    if not slow.launch_bound and not fast.launch_bound:
        least = GAP if slow.kernels > fast.kernels else math.inf
    else:
        untraced = gpu and not (slow.kernels and fast.kernels) and fast.median < DRIFT_US
        if untraced:
            least = UNTRACED_RATIO
        elif slow.threaded and not gpu:
            least = THREADED_RATIO
        else:
            least = HOST_RATIO
    slowdown = _cpu_slowdown(slow, fast)
    return slow.median >= least * slowdown * fast.median and slow.low > GAP * slowdown * fast.high


def _kernels_are_slower(slow: _TimingBounds, fast: _TimingBounds) -> bool:
    return slow.kernels >= max(HOST_RATIO * fast.kernels, fast.kernels + KERNEL_FLOOR_US)


def compare_timing(before: Result, after: Result, gpu: bool) -> Timing | None:
    """Return how the times of two results of one case compare, or None unless both were timed."""
    if not before.latency or not after.latency:
        return None
    old, new = _bounds_of(before, before.latency), _bounds_of(after, after.latency)
    if not (0 < old.median < math.inf and 0 < new.median < math.inf):
        return None
    basis = "latency"
    if old.busy or new.busy:
        basis, old, new = "best call", replace(old, median=old.best), replace(new, median=new.best)
    for change, slow, fast in (("slower", new, old), ("faster", old, new)):
        if _is_slower(slow, fast, gpu):
            return Timing(old.median, new.median, basis, change)
    if min(old.kernels, new.kernels) > 0 and (old.launch_bound or new.launch_bound):
        for change, slow, fast in (("slower", new, old), ("faster", old, new)):
            if _kernels_are_slower(slow, fast):
                return Timing(old.kernels, new.kernels, "kernel time", change)
        if max(old.median, new.median) < SLICE_US:  # a longer call does real work on the host
            return Timing(old.kernels, new.kernels, "kernel time", "same")
    settled = all(a.high * _cpu_slowdown(b, a) < DOUBLING * b.low for a, b in ((old, new), (new, old)))
    return Timing(old.median, new.median, basis, "same" if settled else "noisy")


def best_case_us(result: Result) -> float:
    """Return the longest that a result's call would take on an idle machine, or infinity if it has no time.

    Load only ever adds time, so of two timings the one with the lower figure here is nearer the truth.
    """
    return _bounds_of(result, result.latency).high if result.latency else math.inf
