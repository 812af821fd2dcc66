"""What AMD's kernels do by design passes on that hardware alone, and a fault on top of it still shows."""

import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rocmlab
from rocmlab.engine.plan import make_case
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.investigate.fixing import reproduce_alone
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.repro.reproduce import same_failure
from rocmlab.investigation.repro.script_text import script_source
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.machine import Machine
from rocmlab.model.result import Kernel
from rocmlab.ops import operator
from rocmlab.ops.aten.judge import PRODUCT_NAME
from rocmlab.ops.core import hardware
from rocmlab.ops.core.hardware import cause_of
from rocmlab.worker import execute
from tests.investigation.planted import Planted
from tests.rocm import amd_kernels as amd
from tests.rocm.amd_kernels import batch_norms, convolutions, gpu, products

AMD, FORMULA = Machine(kind="rocm"), "miopen-batchnorm-one-pass-variance"


@pytest.fixture(autouse=True)
def as_by_default(monkeypatch):
    for variable in (hardware.ROCBLAS_ALT_VARIABLE, hardware.MIOPEN_ALT_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


def run(op, **axes):
    result = execute.run(make_case(op, axes).to_json(), "cpu", False)
    assert result.verdict in ("pass", "wrong"), result.message
    return replace(result, known=known_fault(result, AMD))


def watched(work):
    torch.manual_seed(0)
    with rocmlab.watch() as seen:
        work()
    assert not any(result.is_own_error for result in seen.call_summary.results)
    return seen


def findings(work):
    return [result for result in watched(work).call_summary.results if result.is_finding]


def in_workers(pool, arguments):
    """`arguments` is source for those of `gpu`."""
    return Planted(pool, f"{inspect.getsource(amd)}\ntorch.kept = gpu({arguments})\ntorch.kept.__enter__()")


def scaled(which, by):
    return lambda name, y: y * by if name == which else y


@pytest.mark.parametrize(
    ("hip", "name", "major", "arch", "tf32"),
    [
        ("7.2", "gfx90a:sramecc+:xnack-", 9, "gfx90a", False),
        ("7.2", "gfx942:sramecc+:xnack-", 9, "gfx942", True),
        ("7.2", "gfx950", 9, "gfx950", True),
        ("7.2", "gfx1201", 12, "gfx1201", False),
        (None, "Tesla T4", 7, "sm_70", False),
        (None, "NVIDIA H100", 9, "sm_90", True),
        (None, "NVIDIA B200", 10, "sm_100", True),
    ],
)
def test_the_hardware_is_read_from_the_device(monkeypatch, hip, name, major, arch, tf32):
    monkeypatch.setattr(torch.version, "hip", hip)
    found = SimpleNamespace(gcnArchName=name, major=major, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    card, cpu = torch.device("cuda"), torch.device("cpu")
    assert (hardware.arch(card), hardware.has_tf32(card)) == (arch, tf32)
    assert (hardware.arch(cpu), hardware.has_tf32(cpu)) == ("", False)


def tf32(fault=lambda y: y):
    rounded = lambda x: amd.cut(x * (1 + 2**-12), 19)  # noqa: E731
    solver = lambda _, compute, a, b: fault(compute(rounded(a), rounded(b)))  # noqa: E731
    return products(rounded, torch.float32, fault), convolutions(solver, [torch.float32])


@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_tf32_is_allowed_only_on_a_gpu_that_has_it(op):
    for arch, verdict in {"gfx942": "pass", "sm_90": "pass", "gfx1201": "wrong", "sm_75": "wrong"}.items():
        with gpu(arch, *tf32()):
            assert run(op, tf32=True, mode="eval").verdict == verdict
    with gpu("gfx942", *tf32()):
        assert run(op, tf32=False, mode="eval").verdict == "wrong"


def test_a_setting_that_the_gpu_ignores_hides_no_fault_in_a_program(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_cublas_allow_tf32", lambda: True)
    for arch, shown in {"gfx942": "pass", "gfx1201": "wrong"}.items():
        with gpu(arch, *tf32(lambda y: y * 1.003)):
            seen = watched(
                lambda: torch.addbmm(torch.randn(9, 9), torch.randn(2, 9, 9), torch.randn(2, 9, 9))
            )
        assert [r.shown for r in seen.call_summary.results if "addbmm" in r.details["op"]] == [shown]


MI200 = products(), convolutions(amd.alternate, [torch.float16])
ON_MI200 = [
    *(
        (op, smoke.axes)
        for op in ("matmul", "conv")
        for smoke in operator(op).smoke
        if "-float16" in smoke.id
    ),
    ("matmul", {"shape": "64x4096x48", "values": "uniform"}),
    ("matmul", {"shape": "40x3x50", "batch": 3, "bias": True, "values": "offset"}),
    ("matmul", {"shape": "32x32x32", "values": "nan"}),
    ("conv", {"shape": "2x16x14x14", "values": "nan"}),
    ("conv", {"shape": "4x3x40x40", "kernel": 1, "out_channels": 2}),
    ("conv", {"shape": "2x8x6x6x6", "values": "uniform", "layout": "channels_last"}),
    ("conv", {"shape": "2x8x9x9", "transposed": True, "stride": 3}),
    ("aten", {"function": "aten.mm.default", "arguments": "x, tensor(64, 256)", "mode": "train"}),
]


@pytest.mark.parametrize(("op", "axes"), ON_MI200)
def test_an_mi200s_float16_gradients_pass_there_and_nowhere_else(op, axes):
    axes = {**axes, "dtype": "float16"}
    with gpu("gfx90a", *MI200):
        result = run(op, **axes)
    assert result.verdict == "pass", result.message
    assert "bfloat16 factors" in result.details["allowances"]
    assert hardware.ALLOWANCE_NOTES["bfloat16 factors"] in result.notes
    with gpu("gfx1030", *MI200):
        assert "bfloat16 factors" not in run(op, **axes).details.get("allowances", ())
    with gpu("sm_90", *MI200, library="Cudnn"):
        assert run(op, **axes).verdict == "wrong"


@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_an_mi200s_variables_move_the_allowance(monkeypatch, op):
    always = products(amd.cut), convolutions(lambda _, compute, a, b: compute(amd.cut(a), amd.cut(b)))
    axes = {"dtype": "float16", "shape": "2x8x12x12" if op == "conv" else "64x64x64", "values": "uniform"}
    axes.update({"dilation": 2} if op == "conv" else {})
    variable = hardware.MIOPEN_ALT_VARIABLE if op == "conv" else hardware.ROCBLAS_ALT_VARIABLE
    with gpu("gfx90a", *always):
        assert run(op, **axes).failed_checks == ("output",)
        monkeypatch.setenv(variable, "1")
        assert run(op, **axes).verdict == "pass"
        monkeypatch.setenv(variable, "0")
        assert "grad_input" in run(op, **axes).failed_checks
    with gpu("gfx90a", *MI200):
        assert run(op, **axes).verdict == "pass"


def test_torchs_own_convolution_on_an_mi200_goes_through_rocblas():
    solver = lambda _, compute, a, b: compute(amd.rocblas(a), amd.rocblas(b))  # noqa: E731
    for arch, verdict in {"gfx90a": "pass", "gfx942": "wrong"}.items():
        with gpu(arch, convolutions(solver), library="Slow2d"):
            assert run("conv", shape="2x16x9x9", dtype="float16", kernel=1).verdict == verdict


@pytest.mark.quick
def test_an_mi200_may_flush_a_few_factors_but_not_a_whole_result():
    with gpu("gfx90a", *MI200):
        assert run("matmul", dtype="float16", mode="eval").verdict == "pass"
        assert run("matmul", dtype="float16", mode="eval", scale=1e-4).verdict == "wrong"
    with gpu("gfx942", *MI200):
        assert run("matmul", dtype="float16", mode="eval").verdict == "wrong"


def test_rdna3s_long_sums_pass_there_and_nowhere_else_and_a_fault_still_shows():
    axes = {"shape": "16x16384x16", "dtype": "float16", "mode": "eval", "bias": "off"}
    with gpu("gfx1100", amd.leaning_products()):
        result = run("matmul", **axes)
    assert result.verdict == "pass" and result.details["allowances"] == ["truncated terms"]
    with gpu("gfx1201", amd.leaning_products()):
        assert run("matmul", **axes).verdict == "wrong"
    with gpu("gfx1100", amd.leaning_products(lambda y: y * 1.003)):
        assert run("matmul", **axes).verdict == "wrong"


def test_only_a_product_is_taken_for_one():
    names = ("addbmm", "_scaled_mm", "mv", "matmul", "_trilinear", "lgamma", "cummax", "upsample_bilinear2d")
    assert [name for name in names if PRODUCT_NAME.search(name)] == list(names[:5])


def test_a_fault_on_an_mi200_is_caught_and_other_dtypes_get_nothing():
    with gpu(
        "gfx90a",
        products(fault=lambda y: y * 1.08),
        convolutions(amd.alternate, fault=scaled("grad_input", 1.08)),
    ):
        assert run("matmul", dtype="float16").failed_checks == ("output", "grad_input", "grad_other")
        assert run("aten", dtype="float16", **ON_MI200[-1][1]).failed_checks == ("output_0", "grad_x")
        result = run("conv", dtype="float16", shape="4x16x16x16")
        assert result.is_serious and result.failed_checks == ("grad_input",)
    with gpu("gfx90a", products(amd.cut, torch.float32)):
        assert "grad_input" in run("matmul").failed_checks


def training_step():
    """With sparse gradients, a layer that is run again in the backward pass, and an unnamed operator."""
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.AdaptiveMaxPool2d(3), nn.Flatten()
    body, head = nn.Sequential(*layers).half(), nn.Linear(72, 40).half()

    def tail(x):
        y = head(x).square()
        return torch.addmm(y[:, :24].detach(), y + 1, torch.rand(40, 24).half()).sin()

    x = body(torch.randn(4, 3, 20, 20).half().requires_grad_())
    checkpoint(tail, x, use_reentrant=True).backward(torch.randn(4, 24).half())


def test_a_programs_backward_pass_on_an_mi200_is_healthy():
    with gpu("gfx90a", *MI200):
        results = watched(training_step).call_summary.results
    assert [result.message for result in results if result.is_finding] == []
    allowed = {
        r.details["function"] for r in results if hardware.ALLOWANCE_NOTES["bfloat16 factors"] in r.notes
    }
    assert {"aten.mm.default", "aten.convolution_backward.default"} <= allowed
    with gpu("sm_90", *MI200, library="Cudnn"):
        assert {"matmul", "conv", "aten"} == {result.case.op for result in findings(training_step)}


def test_a_programs_forward_product_on_an_mi200_gets_no_such_allowance():
    with gpu("gfx90a", products(amd.cut)):
        assert findings(lambda: torch.randn(32, 32).half() @ torch.randn(32, 32).half())


WIDE = {"shape": "1x1024x6x6", "out_channels": 64, "dtype": "float16"}
FORWARD = {"mode": "eval", "dtype": "float16", "shape": "4x32x16x16"}
TALL = {"shape": "1x32x260x20", "dilation": 2}
DILATED = {"shape": "48x8x8x8", "dilation": 2, "out_channels": 32}


@pytest.mark.parametrize(
    ("solver", "axes", "arch", "others"),
    [
        (amd.by_sample, {**DILATED, "dtype": "float16"}, "gfx1201", []),
        (amd.by_sample, {**DILATED, "dtype": "bfloat16"}, "gfx1100", []),
        (amd.winograd(), FORWARD, "gfx1030", []),
        (amd.winograd(), {**FORWARD, "values": "offset"}, "gfx1201", []),
        (amd.winograd(), {**FORWARD, "dtype": "bfloat16"}, "gfx942", ["gfx1100"]),
        (amd.winograd(True), {**WIDE, "shape": "1x4096x6x6", "mode": "eval"}, "gfx1100", ["gfx1201"]),
        (amd.split_sums, {**WIDE, "dilation": 2}, "gfx942", ["gfx1100"]),
        (amd.split_weight_sums, {**TALL, "dtype": "float16"}, "gfx908", ["gfx1100"]),
    ],
)
def test_miopens_16_bit_sums_pass_on_the_gpus_that_have_them(solver, axes, arch, others):
    with gpu(arch, convolutions(solver)):
        result = run("conv", **axes)
    assert result.verdict == "pass", result.message
    assert "16-bit sums" in result.details["allowances"]
    for other, library in [("sm_90", "Cudnn"), *((other, "Miopen") for other in others)]:
        with gpu(other, convolutions(solver), library=library):
            assert run("conv", **axes).verdict == "wrong"
    name = "output" if axes.get("mode") == "eval" else "grad_weight"
    by = 1.06 if axes["dtype"] == "float16" else 1.3
    with gpu(arch, convolutions(solver, fault=scaled(name, by))):
        result = run("conv", **axes)
    assert result.is_serious and result.failed_checks == (name,) and not result.known


def test_a_gradient_with_a_few_large_elements_passes_by_its_own_terms():
    def step():
        x, weight = torch.randn(2, 4, 40, 40).half(), torch.randn(64, 4, 1, 1).half()
        grad = torch.randn(2, 64, 40, 40).half() * (torch.rand(2, 1, 40, 40) < 0.005)
        torch.conv2d(x.requires_grad_(), weight.requires_grad_()).backward(grad)

    with gpu("gfx90a", *MI200):
        assert findings(step) == []


def test_float32_on_miopen_gets_no_allowance():
    with gpu("gfx942", convolutions(lambda _, compute, a, b: compute(a, b) * 1.002, [torch.float32])):
        result = run("conv", shape="4x16x16x16")
    assert result.failed_checks == ("output", "grad_input", "grad_weight") and not result.notes


def test_any_call_gets_miopens_weight_gradient_allowed_too():
    arguments = "tensor(2048, 8, 1), tensor(2048, 8, 1), tensor(8, 8, 1), [8], [1], [0], [1], False, [0], 1"
    axes = {"function": "aten.convolution_backward", "arguments": f"{arguments}, [True, True, True]"}
    for arch, verdict in {"gfx1100": "pass", "sm_90": "wrong"}.items():
        with gpu(arch, convolutions(amd.by_sample)):
            assert run("aten", dtype="float16", **axes).verdict == verdict


def test_bfloat16_split_sums_stay_a_finding_and_are_known():
    axes = {**TALL, "dtype": "bfloat16"}
    for arch, known in {"gfx942": "miopen-conv-bfloat16-split-sums", "gfx1100": None}.items():
        with gpu(arch, convolutions(amd.split_weight_sums)):
            result = run("conv", **axes)
        assert result.failed_checks == ("grad_weight",) and (result.known and result.known.id) == known


def test_a_script_agrees_with_the_judge_about_an_allowance(pool):
    kernels = (
        '"gfx90a", convolutions(alternate, fault=lambda name, y: y * ({} if name == "grad_input" else 1))'
    )
    healthy, faulty = (in_workers(pool, kernels.format(by)) for by in (1, 1.08))
    for lab in (healthy, faulty):
        text = script_source(lab.machine, lab.result("conv", shape="4x16x16x16", dtype="float16"))
        assert "WRONG: grad_input" in faulty.complaint(text) and healthy.complaint(text) == ""


OFF_CENTRE = [
    {"shape": "8x16x16x16", "shift": 300},
    {"shape": "8x16x16x16", "values": "offset", "dtype": "float16", "layout": "channels_last"},
    {"shape": "8x16x16x16", "values": "constant"},
    {"shape": "8x16x16x16", "shift": 1e4, "running_stats": False},
    {"shape": "2x1024x1x1"},
]


@pytest.mark.parametrize("axes", OFF_CENTRE)
@pytest.mark.quick
def test_miopens_variance_stays_a_finding_and_is_named(axes):
    with gpu("gfx1201", batch_norms()):
        result = run("batchnorm", **axes)
    assert result.verdict == "wrong" and result.known and result.known.id == FORMULA, result.details
    assert known_fault(result, Machine(kind="cuda")) is None


@pytest.mark.parametrize(
    ("axes", "fault"),
    [
        ({}, scaled("invstd", 1.002)),
        ({"shift": 30}, scaled("invstd", 1.02)),
        ({"shift": 300}, scaled("grad_input", 1.05)),
        ({"shift": 1000}, lambda name, y: y.roll(1, -1) if name == "output" else y),
        ({"shift": 1000}, lambda name, y: y + (name == "output")),
        ({"values": "constant"}, scaled("output", torch.nan)),
    ],
)
def test_another_fault_of_miopens_batch_norm_is_not_called_that(axes, fault):
    with gpu("gfx1201", batch_norms(fault)):
        result = run("batchnorm", shape="8x16x16x16", **axes)
    assert result.is_serious and not result.known
    assert result.message.split()[0].rstrip(":") not in result.details["explained"]


def test_ordinary_input_passes_and_overflow_is_known_on_miopen():
    with gpu("gfx1201", batch_norms()):
        assert run("batchnorm", shape="8x16x16x16").verdict == "pass"
        assert run("batchnorm", shape="8x16x16x16", values="huge").known.id == "batchnorm-variance-overflow"


def test_the_same_formula_in_another_library_is_not_called_miopens(monkeypatch):
    monkeypatch.setattr("rocmlab.ops.batchnorm.operator.backend_that_ran", lambda output: "native")
    with gpu("gfx1201", batch_norms()):
        result = run("batchnorm", **OFF_CENTRE[0])
    assert result.is_serious and not result.known


# The last sample is wrong in a large batch. With a small one, only the formula's error is left.
LARGE_BATCH = (
    "lambda name, y: y.index_fill(0, torch.tensor(len(y) - 1), 9) if len(y) > 5 and name == 'output' else y"
)


def test_shrinking_a_fault_does_not_drift_into_the_formula(pool):
    lab = in_workers(pool, f"'gfx1201', batch_norms({LARGE_BATCH})")
    fault, formula = (lab.result("batchnorm", shape=f"{n}x4x3", shift=300) for n in (8, 4))
    assert "output" in formula.failed_checks and cause_of(formula) and not cause_of(fault)
    assert not same_failure(fault, formula, AMD) and not same_failure(formula, fault, AMD)
    assert same_failure(replace(formula, details={}), formula, AMD)  # as an older release saved it
    smallest = shrink(lab, lab.machine, fault).smallest
    assert smallest.case["shape"][0] == 6 and not cause_of(smallest)
    # Nor does the search for a case like a program's call.
    like = Culprit("wrong", "batchnorm", result=fault, cases=(formula.case,))
    assert reproduce_alone(lab, lab.machine, like, {}, CaseOptions(False)) is None
    assert cause_of(reproduce_alone(lab, lab.machine, replace(like, result=formula), {}, CaseOptions(False)))


def test_in_a_program_the_formula_is_named_and_gives_way_to_a_fault():
    calls = []

    def late(name, y):
        calls.append(name)
        return y.flip(0) if name == "output" and calls.count(name) > 2 else y

    def steps(count):
        norm = nn.BatchNorm2d(16)
        for _ in range(count):
            norm(torch.randn(8, 16, 8, 8).add(1000).requires_grad_()).backward(torch.randn(8, 16, 8, 8))

    with gpu("gfx1201", batch_norms()):
        seen = watched(lambda: steps(2))
        assert [r.known and r.known.id for r in seen.call_summary.results if r.is_finding] == [FORMULA] * 2
        assert "E[x^2] - mean^2" in repr(seen)
    with gpu("gfx1201", batch_norms(late)):
        culprit = watched(lambda: steps(4)).culprit
    assert (culprit.op, culprit.repeat, culprit.cause) == ("batchnorm", 4, "")


BLAS = ["rocblas_gemvn_kernel<64, 16, int, float>", "Cijk_Ailk_Bjlk_SB_MT64x64x8", "slaset_full_kernel"]


@pytest.mark.parametrize(
    ("op", "axes", "release", "kernels", "backend"),
    [
        ("eig", {}, "2.11.0+rocm7.2", BLAS, "magma"),
        ("eigvals", {}, "2.11.0+rocm7.2", [], "magma"),
        ("eig", {}, "2.9.1+rocm7.2", [], "lapack (on the CPU)"),
        ("eig", {"shape": "2049x2049"}, "2.9.1+rocm7.2", BLAS, "magma"),
        ("eig", {}, "2.14.0+rocm7.14", [], ""),
        ("eigh", {}, "2.11.0+rocm7.2", BLAS, "hipsolver"),
        ("eigh", {"library": "magma"}, "2.6.0+rocm6.2", BLAS, "magma"),
        ("eigh", {"library": "magma"}, "2.13.0+rocm7.2", [*BLAS, "rocsolver::stedc_kernel"], "hipsolver"),
    ],
)
def test_magmas_eig_is_not_taken_for_hipsolvers(monkeypatch, op, axes, release, kernels, backend):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch, "__version__", release)
    trial = SimpleNamespace(case=make_case(op, axes), device=torch.device("cuda"), notes=[], backend="")
    operator(op).backends.from_kernels(
        trial, [Kernel(name, 1, 1.0) for name in ("__amd_rocclr_copyBuffer", *kernels)]
    )
    assert trial.backend == backend


@pytest.mark.parametrize(
    ("arch", "by", "verdict"), [("gfx1100", 2, "pass"), ("", 2, "wrong"), ("sm_90", 80, "wrong")]
)
def test_an_svd_by_rotations_passes_on_a_gpu_alone(arch, by, verdict):
    def drifting(real, x, *rest):
        u, values, vh = real(x, *rest)
        return u * (1 + by * len(x) * torch.finfo(x.dtype).eps), values, vh

    with gpu(arch, {"_linalg_svd": drifting}):
        result = run("aten", function="_linalg_svd", arguments="x, False, True", shape=(200, 200))
    assert result.verdict == verdict
    assert result.details.get("allowances") == (["Jacobi rotations"] if arch else None)
