import pytest

from rocmlab.views.headlines import headline
from tests.faults import in_batch_norm
from tests.target import ON_GPU, unsound

pytestmark = pytest.mark.on_device

DTYPES = "float32,float16,bfloat16,float64"
SMALL = {"shape": "8x6x7x5"}
SCALE_GRADIENT = """
args = list(args)
args[{0}] = args[{0}].view_as(args[{0}])
args[{0}].register_hook(lambda grad: grad * 1.002)
return real(*args)
"""
FAULTS = {
    "scale": ("return real(*args) * 1.002", "output"),
    "one element": ("y = real(*args); y.data[3, 2, 1, 0] += 0.01; return y", "output"),
    "one NaN": ("y = real(*args); y.data[3, 2, 1, 0] = float('nan'); return y", "output"),
    "input gradient": (SCALE_GRADIENT.format(0), "grad_input"),
    "weight gradient": (SCALE_GRADIENT.format(3), "grad_weight"),
    "bias gradient": (SCALE_GRADIENT.format(4), "grad_bias"),
    "biased variance": (
        "y = real(*args); args[2].data -= 0.1 * x.data.float().var((0, 2, 3)) / x[:, 0].numel(); return y",
        "running_var",
    ),
    "statistics not updated": ("return real(x, None, None, *args[3:])", "running_mean"),
    "lost layout": ("return real(*args).contiguous()", "layout"),
    "other dtype": ("return real(*args).double()", "output"),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.quick
def test_a_planted_fault_is_wrong(check, name, dtype):
    body, expected = FAULTS[name]
    (result,) = check(
        "batchnorm", fault=in_batch_norm(body), dtype=dtype, layout="channels_last", **SMALL
    ).results
    assert result.verdict == "wrong"
    assert expected in result.failed_checks


@pytest.mark.parametrize("name", ["scale", "input gradient", "weight gradient", "bias gradient"])
def test_a_small_fault_shows_in_a_long_reduction(check, name):
    body, expected = FAULTS[name]
    assert expected in check("batchnorm", fault=in_batch_norm(body)).results[0].failed_checks


def test_variance_from_squares_fails_only_on_offset_input(check):
    body = """
        real(*args)
        mean = x.mean((0, 2, 3), keepdim=True)
        variance = (x * x).mean((0, 2, 3), keepdim=True) - mean * mean
        return (x - mean) * (variance + 1e-5).rsqrt()
    """
    run = check("batchnorm", fault=in_batch_norm(body), values="normal,offset", affine=False, **SMALL)
    assert [result.verdict for result in run.results] == ["pass", "wrong"]


def test_conditioning_does_not_excuse_everything(check):
    axes = {"shape": "1x5x10x10", "values": "constant", "scale": 1e7, "affine": False}
    run = check("batchnorm", fault=in_batch_norm("return real(*args) * 0 + 8"), **axes)
    assert "output" in run.results[0].failed_checks


def test_a_swallowed_nan_is_wrong(check):
    run = check("batchnorm", fault=in_batch_norm("return real(*args).nan_to_num()"), values="nan", **SMALL)
    assert "output" in run.results[0].failed_checks


def test_a_fault_on_a_later_call_needs_calls(check):
    body = "state['n'] = state.get('n', 0) + 1; return real(*args) * (1.01 if state['n'] == 3 else 1)"
    (result,) = check("batchnorm", fault=in_batch_norm(body), calls=4, **SMALL).results
    assert result.verdict == "wrong"
    assert "call 3" in result.notes[0]


def test_healthy_kernels_pass_over_many_seeds(check):
    shapes = ["2x3", "7x5x9", "4x8x5x5", "2x4x3x4x5"]
    values = "normal,offset,constant,uniform,nan"
    run = check("batchnorm", shape=shapes, dtype=DTYPES, values=values, mode="train,eval", seed=range(5))
    assert not unsound(run.results)
    assert {result.backend for result in run.results} <= {"native", *(("cudnn", "miopen") if ON_GPU else ())}


def test_healthy_kernels_pass_in_every_form(check):
    axes = {"param_dtype": "mixed,same", "affine": "on,off", "backward": "on,off", "values": "normal,offset"}
    run = check("batchnorm", shape="4x8x5x5", dtype=DTYPES, layout="contiguous,channels_last", **axes)
    assert not unsound(run.results)
    names = [check.name for check in run.results[0].checks]
    assert names == [
        "output",
        "grad_input",
        "grad_weight",
        "grad_bias",
        "running_mean",
        "running_var",
        "layout",
    ]


@pytest.mark.torch_fault("cpu-batchnorm-drift")
@pytest.mark.cpu_only
def test_the_real_channels_last_fault_is_found(check):
    axes = {"shape": (16, 3, 224, 224), "layout": ["contiguous", "channels_last"], "values": "offset"}
    run = check("batchnorm", env="OMP_NUM_THREADS=2", **axes)
    assert [(result.verdict, result.threads) for result in run.results] == [("pass", 2), ("wrong", 2)]


@pytest.mark.torch_fault("batchnorm-variance-overflow")
def test_an_output_that_fits_is_judged_though_the_variance_overflows(check):
    (result,) = check("batchnorm", values="huge", **SMALL).results
    assert "output" in result.failed_checks
    assert "running_var" not in result.failed_checks


def test_stats_are_judged(check):
    assert not unsound(check("batchnorm_stats", dtype=DTYPES, values="normal,offset", **SMALL).results)
    function = "torch.batch_norm_stats" if ON_GPU else "torch.batch_norm_update_stats"
    fault = f"real = {function}\n{function} = lambda *a: (real(*a)[0], real(*a)[1] * 1.002)"
    assert check("batchnorm_stats", fault=fault, **SMALL).results[0].failed_checks == ("invstd",)


def test_a_momentum_that_is_rounded_to_16_bits_is_allowed_for(check):
    axes = {"dtype": "float16,bfloat16", "param_dtype": "same", "momentum": [0.9, 0.97, 0.999]}
    # A GPU's 16-bit backward pass has a known fault, which would hide the verdict on the statistics.
    run = check("batchnorm", shape=["12x12x12", "6x40x5x5"], seed=range(3), backward=not ON_GPU, **axes)
    assert not unsound(run.results)


@pytest.mark.torch_fault("cpu-batchnorm-16-bit-backward")
@pytest.mark.cpu_only
def test_the_precision_that_a_16_bit_backward_pass_loses_is_minor_and_known(check):
    axes = {"dtype": "float16,bfloat16", "layout": "channels_last,strided", "grad_layout": "contiguous"}
    run = check("batchnorm", shape=["3x5x17", "6x4x9x7"], values="normal,uniform", seed=range(4), **axes)
    assert {(result.impact, result.known and result.known.id) for result in run.findings} == {
        ("minor", "cpu-batchnorm-16-bit-backward")
    }
    assert headline(run.results).startswith("Nothing serious was found")
    fault = in_batch_norm(SCALE_GRADIENT.format(0).replace("1.002", "1.2"))
    planted = check("batchnorm", fault=fault, shape="6x4x9x7", **axes)
    assert {(result.impact, result.known) for result in planted.results} == {("serious", None)}
