import pytest

from rocmlab.engine.plan import make_case
from rocmlab.investigation.search.of_call import search_call
from rocmlab.model.errors import LabError
from tests.investigation.planted import Planted
from tests.ops.planting import in_call
from tests.target import IS_DEVICE_RUN, ON_GPU, gpu_only, unsound

pytestmark = pytest.mark.on_device

MASKS = "none,boolean,additive,padding,window,bias"


def verdicts(run):
    return {result.shown for result in run.results}


def taken(run):
    """Which calls the fused kernels take depends on the device and on the build."""
    return [result for result in run.results if not (IS_DEVICE_RUN and "declines it" in result.message)]


def test_healthy_kernels_pass_in_every_form(check):
    axes = {
        "shape": "2x4x19x16",
        "dtype": "float32,bfloat16,float64" + (",float16" if ON_GPU else ""),
        "backend": "flash,math" + (",efficient,default" if ON_GPU else ""),
        "kv_heads": "4,2",
    }
    assert not unsound(taken(check("attention", mask=MASKS, kv_length="7,33", **axes)))
    assert not unsound(taken(check("attention", causal=True, kv_length="7,33", layout="transposed", **axes)))


@gpu_only
@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_a_fused_kernel_of_the_gpu_passes_and_another_backend_mends_a_fault_in_it(pool, backend):
    axes = {"shape": (2, 4, 128, 64), "dtype": "float16", "causal": True, "backend": backend}
    healthy = Planted(pool).result("attention", **axes)
    if "declines it" in healthy.message:
        pytest.skip(healthy.message)
    assert (healthy.verdict, healthy.backend) == ("pass", backend), healthy.message
    fused = "torch.backends.cuda.{}_sdp_enabled()".format("flash" if backend == "flash" else "mem_efficient")
    lab = Planted(pool, in_call("attention", axes, "y *= 1.05", when=fused))
    best = search_call(lab, lab.machine, lab.result("attention", **axes), first_only=True).workarounds[0]
    assert best.result.backend != backend and "backend" in best.change


@pytest.mark.quick
def test_a_long_one_is_judged_in_blocks(check):
    axes = {"shape": (1, 2, 700, 8), "kv_heads": 1, "causal": True}
    assert verdicts(check("attention", **axes)) == {"pass"}
    fault = in_call("attention", axes, "y[0, 1, 650, 3] += 1e-3")
    assert check("attention", fault=fault, **axes).results[0].checks[0].at == (0, 1, 650, 3)


@pytest.mark.cpu_only
def test_a_silent_fall_to_math_is_a_note_with_the_reason_and_the_memory(check):
    fast, fell = check("attention", shape="2x4x128x64", value_size="64,8").results
    assert (fast.backend, fast.notes) == ("flash", ())
    assert (fell.verdict, fell.backend, fell.details["scores_bytes"]) == (
        "pass",
        "math",
        2 * 8 * 128 * 128 * 4,
    )
    reason = fell.details["declined"]["flash"]
    assert "same last dimension" in reason  # these are torch's words
    assert "1.05 MB" in fell.notes[0] and reason in fell.notes[1]


@pytest.mark.cpu_only
def test_a_backend_that_declines_is_no_finding_and_no_pass(check):
    flash, efficient = check("attention", value_size=8, backend="flash,efficient").results
    assert flash.verdict == efficient.verdict == "unsupported"
    assert "same last dimension" in flash.message and "needs a GPU" in efficient.message
    assert check("attention").results[0].backend == "flash"  # the switches were put back


def test_large_scores_say_how_little_was_checked_and_a_nan_still_shows(check):
    axes = {"shape": (1, 2, 16, 16), "dtype": "float16", "values": "uniform", "scale": -900, "mode": "eval"}
    (result,) = check("attention", **axes).results
    assert result.verdict == "pass" and "only for being finite" in result.notes[0]
    assert check("attention", fault=in_call("attention", axes, "y[0, 0, 3] = torch.nan"), **axes).serious
    assert verdicts(check("attention", values="huge")) == {"not judged"}


def test_a_key_that_wins_by_rounding_is_no_fault(check):
    axes = {"shape": "2x3x128x48", "values": "offset", "mode": "eval", "backend": "flash,math"}
    assert not unsound(taken(check("attention", seed=range(4860, 4870), **axes)))
    assert not unsound(check("attention", shape="2x5x128x88", values="offset", seed=3828).results)


@pytest.mark.torch_fault("cpu-attention-swallows-nan")
@pytest.mark.cpu_only
def test_the_math_backend_mends_the_swallowed_nan_even_where_flash_is_forced(pool):
    lab = Planted(pool)
    found = lab.result("attention", shape=(1, 2, 4, 8), values="nan", backend="flash", mode="eval")
    best = search_call(lab, lab.machine, found, first_only=True).workarounds[0]
    assert (best.change, best.result.backend) == ("Use the math attention backend", "math")


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"shape": "2x4x8"}, "batch x heads"),
        ({"kv_heads": 3}, "equally"),
        ({"causal": True, "mask": "bias"}, "not both"),
    ],
)
def test_an_impossible_case_is_refused(axes, words):
    with pytest.raises(LabError, match=words):
        make_case("attention", axes)


def test_what_an_old_torch_lacks_is_unsupported(cli, torch23):
    ran = cli(
        "run", "attention", "--kv-heads", "4,2", "--shape", "1x4x8x8", "--no-timing", "--python", torch23
    )
    assert ran.returncode == 0 and "has no grouped queries" in ran.stdout, ran.stdout + ran.stderr
