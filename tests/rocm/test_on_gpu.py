"""What only a real GPU can show of the engine. Any vendor's will do."""

import pytest

from rocmlab.engine.plan import make_case
from rocmlab.engine.workers import CaseOptions
from tests.faults import before_batch_norm, in_batch_norm
from tests.investigation.planted import Planted
from tests.target import gpu_only, machine_of

pytestmark = [pytest.mark.on_device, gpu_only]

SMALL = make_case("batchnorm", {"shape": "4x4x4x4"})
# torch's allocator then refuses more, as on a full card, and other programs on the GPU are not disturbed.
ONLY_100_MB = "torch.cuda.set_per_process_memory_fraction(1e8 / torch.cuda.mem_get_info()[1])\n"


@pytest.fixture
def gpu(pool):
    return machine_of(pool)


def test_a_timed_case_has_a_copy_rate_and_its_kernels(pool, gpu):
    result = pool.run(SMALL, gpu, CaseOptions())
    assert result.verdict == "pass", result
    assert not Planted(pool).complaint(f"assert torch.cuda.init() or torch.cuda.device_count() == {gpu.gpus}")
    assert (result.latency.clock, bool(result.kernels)) == ("GPU events", gpu.profiles), result
    assert result.latency.copy_gbps > 0


def test_a_verdict_outlasts_a_timer_without_memory(pool, gpu):
    doubled = in_batch_norm("return real(*args, **kwargs) * (1 if x.dtype == torch.float64 else 2)")
    result = pool.run(SMALL, gpu, CaseOptions(prelude=ONLY_100_MB + doubled))
    assert (result.verdict, result.latency) == ("wrong", None), result


def test_the_timer_makes_do_with_the_memory_that_is_free(pool, gpu):
    says_so = "torch.cuda.mem_get_info = lambda: (10**8, 10**10)\n"
    result = pool.run(SMALL, gpu, CaseOptions(prelude=ONLY_100_MB + says_so))
    assert (result.verdict, result.latency.copy_gbps) == ("pass", None), result


def test_a_call_without_kernels_does_not_discredit_the_profiler(pool, gpu):
    view = make_case("aten", {"function": "aten.alias.default", "arguments": "x"})
    reply = pool.call("trace.run", case=view.to_json(), device=gpu.device)
    assert bool(reply.failure) != gpu.profiles, reply


def test_a_killed_worker_is_replaced(pool, gpu, tmp_path):
    mark = str(tmp_path / "killed")
    once = f"if not os.path.exists({mark!r}): open({mark!r}, 'w').close(); os.kill(os.getpid(), 15)"
    result = pool.run(SMALL, gpu, CaseOptions(False, prelude=before_batch_norm(once)))
    assert (result.verdict, "killed once" in result.notes[-1]) == ("pass", True), result
