from dataclasses import replace

import pytest

from rocmlab.engine.plan import make_case
from rocmlab.engine.stop import Stop
from rocmlab.investigation.search.of_call import related_findings, search_call
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Latency, Result
from rocmlab.views.call_search import call_search_document, call_search_headline
from tests.investigation.planted import (
    BATCH_NORM,
    CONV,
    LEAK,
    MIOPEN_BATCH_NORM,
    Planted,
    after_leak,
    wrapped,
)
from tests.target import ON_GPU, VENDOR_IS_ON, machine_of

pytestmark = pytest.mark.on_device

SMALL = (2, 4, 6, 6)


def searched(lab, op, **axes):
    return search_call(lab, lab.machine, lab.result(op, **axes))


@pytest.fixture
def vendor(pool):
    return {"cpu": "oneDNN", "cuda": "cuDNN", "rocm": "MIOpen"}[machine_of(pool).kind]


def changes(tried):
    return [workaround.change for workaround in tried]


@pytest.mark.quick
def test_the_narrowest_change_leads(pool, vendor):
    found = searched(Planted(pool, MIOPEN_BATCH_NORM), "batchnorm", shape=SMALL)
    assert changes(found.workarounds) == [
        f"Turn {vendor} off for batch norm only",
        "Compute batch norm from plain tensor operations",
        f"Turn {vendor} off for every operator",
    ]
    assert all(w.verdict == "pass" and w.median_us > 0 for w in found.workarounds)
    assert {w.verdict for w in found.failed} == {"error"}
    assert found.workarounds[0].snippet.strip() in call_search_document(found).text()


def test_vendor_off_covers_a_convolutions_backward_pass_and_nothing_else(pool, vendor):
    fault = f"""
    original = torch.nn.functional.conv2d
    class Backward(torch.autograd.Function):
        forward = staticmethod(lambda context, y: y.clone())
        backward = staticmethod(lambda context, grad: grad * (2 if {VENDOR_IS_ON} else 1))
    torch.nn.functional.conv2d = lambda *args, **kwargs: Backward.apply(original(*args, **kwargs))
    """
    lab = Planted(pool, fault)
    best = searched(lab, "conv", shape=SMALL).workarounds[0]
    assert best.change == f"Turn {vendor} off for conv2d only" and best.cost > 0
    use = f"""
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    torch.nn.Conv2d(8, 8, 3, device=DEVICE)(torch.randn(8, 8, 32, 32, device=DEVICE)).sum().backward()
names = [event.name for event in profile.events()]
assert "aten::_slow_conv2d_backward" in names, names
assert not any(name.startswith(("aten::mkldnn_", "aten::cudnn_", "aten::miopen_")) for name in names), names
assert {VENDOR_IS_ON}
"""
    assert Planted(pool).complaint(best.snippet + use) == ""


def test_a_convolution_that_fails_with_the_vendors_library_off_gets_it_on(pool, vendor):
    lab = Planted(pool, wrapped(CONV, f"if not ({VENDOR_IS_ON}): raise RuntimeError('no memory for im2col')"))
    best = searched(lab, "conv", shape=SMALL, vendor=False).workarounds[0]
    assert best.change == f"Turn {vendor} on for conv2d only" and best.result.backend != "native"


def test_a_convolution_is_judged_by_the_backend_that_the_workaround_picks(pool, vendor):
    lab = Planted(pool, wrapped(CONV, f"if {VENDOR_IS_ON}: raise RuntimeError('no kernel')"))
    found = searched(lab, "conv", shape=(32, 4, 8, 8), kernel=5, padding=2, dtype="bfloat16")
    best = found.workarounds[0]
    assert (best.change, best.result.backend) == (f"Turn {vendor} off for conv2d only", "native")


@pytest.mark.needs("eig")
def test_a_crash_gets_a_workaround(pool):
    lab = Planted(pool, wrapped("torch.linalg.eigvals", "os.abort()"))
    assert changes(searched(lab, "eigvals").workarounds) == ["Take the eigenvalues from linalg.eig"]


@pytest.mark.cpu_only
def test_a_hang_is_waited_for_only_as_long_as_in_the_run(pool):
    lab = Planted(pool, wrapped("torch.linalg.eigh", "if x.dtype == torch.float32: time.sleep(600)"))
    hung = Result(make_case("eigh", {"shape": "2x2"}), "timeout", limit_s=2)
    found = search_call(lab, lab.machine, hung)
    assert (found.baseline.verdict, found.baseline.limit_s) == ("timeout", 2)
    assert changes(found.workarounds) == ["Run linalg.eigh in double precision"]


def test_an_eig_without_magma_goes_through_the_cpu(pool):
    # Without a GPU, a tensor counts as being on the CPU once .cpu() has been called on it.
    moves = "" if ON_GPU else "torch.Tensor.cpu = lambda t: (setattr(t, 'moved', True), t)[1]\n"
    on_gpu = "x.is_cuda" if ON_GPU else "not hasattr(x, 'moved')"
    refusal = f"if {on_gpu}: raise RuntimeError('This requires compiling PyTorch with MAGMA')"
    lab = Planted(pool, moves + wrapped("torch.linalg.eig", refusal))
    machine = lab.machine if ON_GPU else replace(lab.machine, kind="rocm")
    found = search_call(lab, machine, lab.result("eig", library="default" if ON_GPU else "magma"))
    assert found.baseline.verdict == "unsupported"
    assert changes(found.workarounds) == ["Run linalg.eig on the CPU and copy the result back"]


@pytest.mark.cpu_only
def test_an_order_dependent_failure_is_tried_after_its_history(pool):
    lab = Planted(pool, LEAK)
    found = search_call(lab, lab.machine, after_leak(lab))
    assert found.workarounds[0].change == "Run batch norm in float64"
    assert "Turn oneDNN off for batch norm only" in changes(found.failed)


@pytest.mark.cpu_only
def test_luck_does_not_prove_a_workaround(pool, tmp_path):
    every_other = f"""
    with open({str(tmp_path / "calls")!r}, "a") as calls:
        calls.write(".")
        if calls.tell() % 2: raise RuntimeError("now and then")
    """
    found = searched(Planted(pool, wrapped("torch.linalg.eigh", every_other)), "eigh")
    assert found.rate.intermittent and not found.workarounds
    assert call_search_headline(found).startswith("Nothing works")


@pytest.mark.cpu_only
def test_a_variable_read_at_import_is_not_offered_as_a_snippet_to_paste_after_it(pool):
    fault = "import os\nearly = os.environ.get('HIP_ENABLE_DEFERRED_LOADING') == '1'\n" + wrapped(
        "torch.linalg.eigh", "if early or os.environ.get('MIOPEN_FIND_MODE'): raise RuntimeError('bad')"
    )
    lab = Planted(pool, fault)
    late = searched(lab, "eigh", env={"MIOPEN_FIND_MODE": "2"}).to_dict()
    assert [w["change"] for w in late["workarounds"]] == ["Unset MIOPEN_FIND_MODE"]
    early = searched(lab, "eigh", env={"HIP_ENABLE_DEFERRED_LOADING": "1"}).to_dict()
    assert early["workarounds"] == []
    assert "BEFORE `import torch`" in early["before_import"][0]["snippet"]


@pytest.mark.cpu_only
def test_an_override_of_another_generation_is_never_run(pool):
    cases = []

    class Watched(Planted):
        def run(self, case, machine, options):
            cases.append(case)
            return super().run(case, self.machine, options)

    lab = Watched(pool)
    radeon = replace(lab.machine, kind="rocm", arch="gfx1030")
    result = Result(make_case("eigh", {}, {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}), "crash")
    found = search_call(lab, radeon, result)
    assert {case.env["HSA_OVERRIDE_GFX_VERSION"] for case in cases} == {None}
    assert found.workarounds[0].before_import and "can hang the machine" in found.notes[0]


@pytest.mark.cpu_only
def test_a_failure_that_is_gone_is_said_to_be(pool):
    lab = Planted(pool)
    found = search_call(lab, lab.machine, Result(make_case("eigh", {}), "crash"))
    assert not found.workarounds and not found.failed
    assert (
        "does not happen on this machine" in call_search_headline(found)
        and not call_search_document(found).view().finding
    )


@pytest.mark.cpu_only
def test_a_passing_case_gets_the_fastest_setting_that_is_correct(pool):
    class FakeClock(Planted):
        def run(self, case, machine, options):
            times = {"double()": 1, "return t.movedim": 20, "def switch": 40}
            us = next((us for word, us in times.items() if word in options.prelude), 100)
            return replace(super().run(case, machine, replace(options, timing=False)), latency=Latency(us))

    lab = FakeClock(pool, wrapped(CONV, "if x.dtype == torch.float64: return real() + 1"))
    found = searched(lab, "conv", shape=SMALL)
    assert [w.cost for w in found.workarounds] == [0.2, 0.4]
    assert call_search_headline(found).startswith("Run conv2d on channels_last tensors: still correct")
    assert {w.change: w.verdict for w in found.failed}["Run conv2d in float64"] == "wrong"


@pytest.mark.cpu_only
def test_a_stop_returns_what_there_is(pool):
    lab, stop = Planted(pool, wrapped(BATCH_NORM, "raise RuntimeError('<b>no</b>')")), Stop()
    result = lab.result("batchnorm", shape=SMALL)
    assert "&lt;b&gt;no" in call_search_document(search_call(lab, lab.machine, result)).view().parts[0]
    stop.request()
    found = search_call(lab, lab.machine, result, stop=stop)
    assert found.stopped and call_search_headline(found).startswith("Stopped")


@pytest.mark.torch_fault("cpu-eigvals-nan-crash")
@pytest.mark.cpu_only
@pytest.mark.parametrize("saved", [False, True])
def test_a_solver_that_survives_a_nan_by_luck_is_not_offered(pool, tmp_path, saved):
    lab, path = Planted(pool), str(tmp_path / "nan.pt")
    assert lab.complaint(f"torch.save(dict(input=torch.full((3, 3), torch.nan)), {path!r})") == ""
    found = searched(lab, "eigvals", shape="3x3", **({"data": path} if saved else {"values": "nan"}))
    assert changes(found.workarounds) == [
        "Make linalg.eigvals raise a clean error on a NaN or an infinity",
        "Take the eigenvalues from linalg.eig",
    ]


# One needs channels_last float32, and the other any float32 input with five channels.
TWO_FAULTS = wrapped(
    BATCH_NORM, "if x.dtype == torch.float32 and (x.shape[1] == 5 or x.stride(1) == 1): return real() + 1"
)


@pytest.mark.cpu_only
def test_a_change_that_mends_both_findings_leads_and_the_others_say_what_they_leave(pool):
    lab = Planted(pool, TWO_FAULTS)
    first = lab.result("batchnorm", shape=SMALL, layout="channels_last")
    second = lab.result("batchnorm", shape=(2, 5, 3, 3))
    others = related_findings(
        RunRecord((lab.machine,), (first, lab.result("batchnorm", shape=SMALL), second)), first
    )
    found = search_call(lab, lab.machine, first, others=others)
    leaves = {w.change: w.leaves for w in found.workarounds}
    assert leaves["Run batch norm on contiguous tensors"] == (second.case,)
    assert (found.workarounds[0].change, found.workarounds[0].leaves) == ("Run batch norm in float64", ())
    assert "also mends the run's 1 other finding" in call_search_headline(found)
    for shown in (call_search_document(found).text(), call_search_document(found).view().parts[0]):
        assert "leaves 1 of the run" in shown


@pytest.mark.cpu_only
def test_a_slow_case_whose_timing_is_noisy_every_other_run_still_gets_its_faster_setting(pool):
    class FakeClock(Planted):
        baselines = 0

        def run(self, case, machine, options):
            result = super().run(case, machine, replace(options, timing=False))
            if options.prelude:
                return replace(result, latency=Latency(160 if "def switch" in options.prelude else 1e5))
            self.baselines += options.timing
            samples = (150, 150, 1e5, 1e5, 2e5) if self.baselines % 2 else (1e5,) * 5
            return replace(result, latency=Latency(1e5, samples_us=samples))

    found = searched(FakeClock(pool), "conv", shape=SMALL)
    assert [(w.change, w.cost) for w in found.workarounds] == [("Turn oneDNN off for conv2d only", 0.0016)]
