"""Each kind of fault is caught in each of these operators, and what is healthy passes."""

import pytest

from tests.ops.planting import in_call, in_kernel, scaled_gradient
from tests.probes import real
from tests.target import unsound

pytestmark = pytest.mark.on_device

CASES = {
    "attention": ("attention", {"shape": (2, 3, 64, 32), "causal": True}),
    "bmm": ("matmul", {"shape": (48, 200, 40), "batch": 3}),
    "linear": ("matmul", {"shape": (48, 200, 40), "bias": True}),
    "layernorm": ("layernorm", {"shape": (2, 32, 96)}),
    "rmsnorm": ("rmsnorm", {"shape": (2, 32, 96)}),
    "groupnorm": ("groupnorm", {"shape": (2, 8, 32, 32), "groups": 4}),
    "gelu": ("aten", {"function": "gelu", "shape": (3, 48, 40)}),
    "softmax": ("aten", {"function": "_softmax", "arguments": "x, -1, False", "shape": (3, 48, 40)}),
    "aten bmm": ("aten", {"function": "bmm", "arguments": "x, tensor(3, 200, 40)", "shape": (3, 48, 200)}),
}
SHIFTED = {"shape": "2x32x128x128", "groups": 4, "shift": 100}
FAULTS = {
    "element": "y[(-1,) * y.dim()] += y.std()",
    "tile": "y[..., 16:32, 16:32] = 0",
    "head": "y[1] = y[0]",
}


@pytest.mark.parametrize("name", CASES)
def test_a_fifth_of_a_percent_in_float32(check, name):
    op, axes = CASES[name]
    assert check(op, **axes).results[0].verdict == "pass"
    assert check(op, fault=in_call(op, axes, "y *= 1.002"), **axes).results[0].is_serious


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", CASES)
def test_a_part_of_the_output_in_every_dtype(check, name, fault):
    op, axes = CASES[name]
    planted = in_call(op, axes, FAULTS[fault])
    run = check(op, fault=planted, dtype="float32,float16,bfloat16", mode="eval", **axes)
    assert [(r.is_serious, r.failed_checks[0].rstrip("_0")) for r in run.results] == [(True, "output")] * 3


@pytest.mark.parametrize(
    ("name", "at", "gradient"),
    [
        *(("attention", at, name) for at, name in enumerate(("query", "key", "value"))),
        *(("linear", at, name) for at, name in enumerate(("input", "other", "bias"))),
        *(
            (op, at, name)
            for op in ("layernorm", "groupnorm")
            for at, name in ((0, "input"), (2, "weight"), (3, "bias"))
        ),
        ("rmsnorm", 0, "input"),
        ("rmsnorm", 2, "weight"),
    ],
)
def test_one_gradient(check, name, at, gradient):
    op, axes = CASES[name]
    (result,) = check(op, fault=in_call(op, axes, before=scaled_gradient(at)), **axes).results
    assert (result.failed_checks, result.impact) == ((f"grad_{gradient}",), "serious")


def test_one_gradient_of_an_aten_call(check):
    fault = in_kernel("gelu_backward", "y *= 1.002")
    assert check("aten", fault=fault, function="gelu", mode="train").results[0].failed_checks == ("grad_x",)
    assert check("aten", fault=fault, function="gelu_backward", arguments="tensor(64, 64), x").serious


@pytest.mark.parametrize(
    ("dtype", "faults"),
    [
        ("float32", ["y[700:716, 300:316] *= 1.002", "y[1301, 5] += 0.001"]),
        ("bfloat16", ["y[700:716, 300:316] = 0", "y[1301, 5] = torch.inf"]),
    ],
)
def test_one_tile_of_a_product_too_large_to_compute_again(check, dtype, faults):
    axes = {"shape": (2048, 1100, 1024), "dtype": dtype, "mode": "eval", "bias": True}
    axes["other_layout"] = "column_major"  # in any other, a CPU's bfloat16 product takes many seconds
    (healthy,) = check("matmul", **axes).results
    assert healthy.verdict == "pass" and "random projections" in healthy.notes[0]
    for fault in faults:
        (broken,) = check("matmul", fault=in_call("matmul", axes, fault), **axes).results
        assert broken.is_serious and broken.checks[0].at[0] in (*range(700, 716), 1301)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("fault", "op", "axes"),
    [
        real("cpu-layernorm-16-bit-sums", "layernorm", shape="4096x64", dtype="bfloat16", values="uniform"),
        real("cpu-groupnorm-channels-last-variance", "groupnorm", layout="channels_last", **SHIFTED),
        real("cpu-attention-swallows-nan", "attention", values="nan", mode="eval"),
        real("matrix-exp-16-bit", "aten", function="linalg_matrix_exp", shape="5x5", dtype="fp16,bf16"),
    ],
)
def test_real_faults_of_torch_on_a_cpu(check, pool, fault, op, axes):
    if op == "attention":
        few = (4, 8, 15) if pool.machines("cpu")[0].arch == "AVX512" else (4,)  # fewer than a vector holds
        axes = {**axes, "shape": [(2, 4, keys, 8) for keys in few]}
    for result in check(op, **axes).results:
        assert (result.impact, result.known and result.known.id) == ("serious", fault), result.case.label()


def test_contiguous_group_norm_keeps_its_variance(check):
    assert not unsound(check("groupnorm", **SHIFTED).results)
