"""The latency of warm calls, and how much other programs held them back."""

from __future__ import annotations

import ctypes
import math
import platform
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.errors import OUT_OF_MEMORY, one_line
from rocmlab.model.result import Latency
from rocmlab.ops.core.lazy import torch

TimedCall = Callable[[], object]

WARM_UP_US, MEASURE_US = 25e3, 100e3  # enough for clocks to rise and a median to settle
FEWEST, MOST = 5, 200
SLOW_US = 1e6  # a call slower than this is sampled three times, so that timing cannot cause a timeout
FLUSH_BYTES = 256 << 20  # as large as any GPU's last cache
COPY_BYTES = {"cuda": 512 << 20, "cpu": 64 << 20}  # a smaller copy would measure a cache
SCRATCH_SHARE = 0.5  # of a GPU's free memory, at most
LOOP_WARM_UP, LOOP_CALLS = 20, 100
PACE_STEPS, PACE_SAMPLES = 5000, 9  # about a millisecond in all


@cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory, as a GPU's allocator does.

    It hands a large tensor's pages back or keeps them depending on the process's history, and faulting them
    in again can triple a call's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its largest
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def synchronize(device: torch.device) -> None:
    """Wait until a GPU has done its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes() -> float:
    """Return the current GPU's free memory, with what torch has cached.

    Infinite if the runtime does not say.
    """
    try:
        free = torch.cuda.mem_get_info()[0]
    except RuntimeError:
        return math.inf
    return free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def wall_samples(call: TimedCall, count: int, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Return the microseconds of each of `count` calls, by the wall clock."""
    samples = []
    for _ in range(count):
        start = clock()
        call()
        samples.append((clock() - start) * 1e6)
    return samples


def _event_samples(call: TimedCall, count: int, flush: int) -> list[float]:
    """Return the microseconds of each of `count` calls, by GPU events.

    `flush` bytes are written before each.
    """
    cache = torch.empty(flush // 4, dtype=torch.int32, device="cuda")
    event: Any = torch.cuda.Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(count)]
    # Waking autograd's GPU thread takes anything up to hundreds of microseconds, which is only noise here.
    with torch.autograd.set_multithreading_enabled(False):
        for start, end in pairs:
            cache.zero_()  # else an input that fits the cache never comes from memory
            start.record()
            call()
            end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairs]


def warm_samples(take: Callable[[int], list[float]]) -> list[float]:
    """Warm up, then return the samples of about MEASURE_US. `take(n)` times n calls."""
    estimate = max(take(1)[0], 1.0)
    if estimate > SLOW_US:
        return take(3)
    estimate = max(statistics.median(take(min(MOST, int(WARM_UP_US / estimate) + 1))), 1.0)
    return take(min(MOST, max(FEWEST, int(MEASURE_US / estimate))))


def median_and_spread(samples: Sequence[float]) -> tuple[float, float]:
    """Return the median and the interquartile range."""
    if len(samples) == 1:
        return samples[0], 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return median, high - low


def _sampler(call: TimedCall, device: torch.device, flush: int = 0) -> Callable[[int], list[float]]:
    """Return a function that times n calls. On a GPU, `flush` bytes are written before each call."""
    if device.type == "cuda":
        return lambda count: _event_samples(call, count, flush)
    return lambda count: wall_samples(call, count)


@cache
def _measure_copy(device: torch.device) -> float:
    """Return the GB/s that a large copy reads and writes.

    That is the ceiling for an operator that only moves memory.
    """
    source = torch.ones(COPY_BYTES[device.type] // 4, device=device)
    target = source.clone()
    samples = _sampler(lambda: target.copy_(source), device)(7)
    return 2 * source.nbytes / statistics.median(samples[2:]) / 1e3


def copy_gbps(device: torch.device, room: float) -> float | None:
    """Return the rate of a large copy, or None if there are not `room` bytes for one."""
    try:
        return _measure_copy(device) if 2 * COPY_BYTES[device.type] <= room else None
    except (RuntimeError, MemoryError) as error:
        if not OUT_OF_MEMORY.search(one_line(error)):
            raise
    return None


def measure(call: TimedCall, device: torch.device, bytes_moved: int | None, loop: bool) -> Latency:
    """Return the latency of `call`. With `loop` it is the mean of calls in a row, and else the median."""
    keep_freed_memory()
    gpu = device.type == "cuda"
    clock, room = ("GPU events", SCRATCH_SHARE * free_bytes()) if gpu else ("wall", math.inf)
    if loop:

        def many() -> None:
            for _ in range(LOOP_CALLS):
                call()

        _sampler(call, device)(LOOP_WARM_UP)
        samples = [_sampler(many, device)(1)[0] / LOOP_CALLS]
        clock += f", mean of {LOOP_CALLS} calls in a row"
    else:
        samples = warm_samples(_sampler(call, device, int(min(FLUSH_BYTES, room))))
        if room < FLUSH_BYTES:
            clock += ", with too little free memory to be sure of a cold cache"
    median, spread = median_and_spread(samples)
    bandwidth = copy_rate = None
    if bytes_moved and median:
        bandwidth, copy_rate = bytes_moved / median / 1e3, copy_gbps(device, room)
    rounded = tuple(round(sample, 1) for sample in samples)
    return Latency(round(median, 2), round(spread, 2), rounded, clock, bandwidth, copy_rate)


def _pace_us() -> float:
    """Return the time of a fixed loop. It shows a slower clock or a shared core, which cause no wait."""
    samples = timeit.repeat(lambda: sum(range(PACE_STEPS)), number=1, repeat=PACE_SAMPLES)
    return round(statistics.median(samples) * 1e6, 1)


def _waited_ns() -> dict[Path, int]:
    """Return each thread's time in the run queue. It is empty where there is no /proc."""
    waited = {}
    with suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError, IndexError):  # it has just ended
                waited[thread] = int((thread / "schedstat").read_bytes().split()[1])
    return waited


@contextmanager
def recording_load(details: dict[str, Any]) -> Iterator[None]:
    """Add to `details` how much other programs held this one back during the block.

    The samples cannot show it: on a busy machine every call of a threaded kernel can lose the same few time
    slices, and so be steady and a hundred times too slow.
    """
    pace, before = _pace_us(), _waited_ns()
    yield
    details["cpu_pace_us"] = [pace, _pace_us()]
    if after := _waited_ns():
        details["cpu_wait_us"] = sum(ns - before.get(thread, 0) for thread, ns in after.items()) // 1000
