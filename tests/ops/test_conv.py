import pytest

from tests.faults import wrap
from tests.target import machine_of, unsound

pytestmark = pytest.mark.on_device

SCALE_GRADIENT = """
args = list(args)
args[{0}] = args[{0}].view_as(args[{0}])
args[{0}].register_hook(lambda grad: grad * 1.002)
return real(*args, **kwargs)
"""
FAULTS = {
    "output": "return real(*args, **kwargs) * 1.002",
    "grad_input": SCALE_GRADIENT.format(0),
    "grad_weight": SCALE_GRADIENT.format(1),
    "grad_bias": SCALE_GRADIENT.format(2),
}


def planted(body):
    return wrap("torch.nn.functional.conv2d", body)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.quick
def test_a_planted_fault_is_wrong(check, name):
    assert name in check("conv", fault=planted(FAULTS[name])).results[0].failed_checks


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_element_is_wrong(check, dtype):
    fault = planted("y = real(*args, **kwargs); y.data[1, 2, 3, 4] += 0.3; return y")
    assert check("conv", fault=fault, dtype=dtype, shape="2x8x9x9").results[0].failed_checks == ("output",)


def test_the_reference_agrees_with_torch_in_every_geometry(check):
    axes = {"stride": "1,2", "padding": "0,2", "dilation": "1,2", "groups": "1,2", "transposed": "on,off"}
    run = check(
        "conv", shape=["2x4x9", "2x4x7x8", "1x4x5x6x7"], dtype="float64", out_channels=6, kernel="1,3", **axes
    )
    assert not unsound(run.results)
    uneven = {"kernel": (2, 3), "stride": (3, 2), "output_padding": (2, 1), "transposed": True}
    assert check("conv", shape="2x4x7x8", **uneven).results[0].verdict == "pass"


def test_healthy_kernels_pass(check):
    layouts = "contiguous,channels_last"
    axes = {"layout": layouts, "weight_layout": layouts, "vendor": "on,off", "seed": range(2)}
    run = check(
        "conv",
        shape="4x8x12x12",
        dtype="float32,float16,bfloat16",
        values="normal,offset,uniform,nan",
        **axes,
    )
    assert not unsound(run.results)


def test_the_vendor_switch_reaches_the_backend_and_is_undone(check, pool):
    vendor = {"cpu": "onednn", "cuda": "cudnn", "rocm": "miopen"}[machine_of(pool).kind]
    run = check("conv", vendor="off,on", mode="eval")
    assert [result.backend for result in run.results] == ["native", vendor]


def test_a_resnet50_layer_passes(check):
    run = check("conv", shape="4x256x56x56", out_channels=128, stride=2, padding=1, layout="channels_last")
    assert not unsound(run.results)


def test_a_lost_layout_is_only_a_note(check):
    fault = planted("return real(*args, **kwargs).contiguous()")
    (result,) = check("conv", fault=fault, shape="2x8x9x9", layout="channels_last").results
    assert result.verdict == "pass"
    assert "contiguous" in result.notes[0]


@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("where", ["[...]", "[1]", "[0, :, -1, -1]"])
def test_a_nan_belongs_only_where_the_mathematics_puts_it(check, where, vendor):
    fault = planted(f"y = real(*args, **kwargs); y.data{where} = float('nan'); return y")
    (result,) = check("conv", fault=fault, shape="2x4x16x16", values="nan", vendor=vendor).results
    assert result.is_serious and "output" in result.failed_checks
