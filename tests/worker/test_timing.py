import itertools

import pytest

from rocmlab.worker import timing
from tests.target import ON_GPU, gpu_only, unsound

pytestmark = pytest.mark.on_device


def sample(durations_us):
    """Time a call that advances a fake clock. Returns the samples and the number of calls."""
    now, calls = [0.0], []

    def call():
        calls.append(next(durations_us))
        now[0] += calls[-1] / 1e6

    return timing.warm_samples(lambda count: timing.wall_samples(call, count, lambda: now[0])), len(calls)


@pytest.mark.quick
def test_slow_early_calls_and_outliers_do_not_move_the_median():
    samples, _ = sample(itertools.chain([9000, 9000], itertools.cycle([1000] * 9 + [50_000])))
    median, spread = timing.median_and_spread(samples)
    assert (round(median), round(spread)) == (1000, 0)


def test_the_number_of_samples_follows_the_length_of_a_call():
    assert len(sample(itertools.repeat(1))[0]) == timing.MOST
    assert len(sample(itertools.repeat(300_000))[0]) == timing.FEWEST
    assert sample(itertools.repeat(5e6))[1] == 4


def test_spread_is_the_interquartile_range():
    assert timing.median_and_spread([1, 2, 3, 4, 5]) == (3, 2)


@pytest.mark.quick
def test_a_timed_result_keeps_its_samples_and_a_copy_to_compare_with(check):
    (result,) = check("batchnorm", shape="4x8x5x5", timing=True).results
    latency = result.latency
    assert min(latency.samples_us) <= latency.median_us + 0.1 <= max(latency.samples_us) + 0.2
    assert round(latency.bandwidth_gbps * latency.median_us * 1e3 / (4 * 8 * 5 * 5 * 4)) == 5
    assert latency.copy_gbps > 0
    assert result.first_us > 0
    assert latency.clock == ("GPU events" if ON_GPU else "wall")


@gpu_only
@pytest.mark.alone
@pytest.mark.parametrize("timer", ["median", "loop"])
def test_the_gpus_work_is_timed_and_not_its_launch(check, timer):
    """Both take as long to launch, and one is 4,096 times the arithmetic."""
    run = check("matmul", shape=["256x256x256", "4096x4096x4096"], mode="eval", timing=True, timer=timer)
    assert not unsound(run.results)
    small, large = (result.latency.median_us for result in run.results)
    assert large > 5 * small
